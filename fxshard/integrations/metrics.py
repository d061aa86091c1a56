"""torchmetrics adds up the ranks' states. Where each rank has seen all rows, it would count them once for each rank."""

from __future__ import annotations

import functools
import sys
from typing import Any


def count_rows_once() -> None:
    if "torchmetrics" in sys.modules:
        _leave_unsynced(sys.modules["torchmetrics"].Metric)


@functools.cache
def _leave_unsynced(metric: Any) -> None:
    metric.sync = functools.wraps(metric.sync)(lambda *_, **__: None)
