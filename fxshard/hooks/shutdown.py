"""A hook in `ProcessGroup.shutdown`, where NCCL would wait for ever after an error."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from fxshard.hooks.patching import replace


def around_shutdown(around: Callable[[Callable[[], None]], None]) -> None:
    """Hands `around` each group's shutdown when the default group is destroyed, for which torch has no hook."""
    group_type: Any = torch.distributed.ProcessGroup
    original = group_type.shutdown

    def shutdown(group: Any) -> None:
        if torch.distributed.group.WORLD in (sys._getframe(1).f_locals.get("pg"), None):
            around(lambda: original(group))
        else:  # Other groups may come and go.
            original(group)

    replace(group_type, "shutdown", shutdown)
