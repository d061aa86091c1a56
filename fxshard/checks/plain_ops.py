"""A mode in which eager ops on sharded tensors use no rule: each gathers its operands and runs torch's own kernel."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

_mode = threading.local()


def uses_rules() -> bool:
    return not getattr(_mode, "is_on", False)


@contextlib.contextmanager
def without_rules() -> Iterator[None]:
    """Makes eager ops gather their operands and use no rule. Backward runs in this thread meanwhile."""
    _mode.is_on = True
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _mode.is_on = False
