"""Names the user's source line and lists of ranks, for messages."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence

import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def user_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_filename == contextlib.__file__
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def list_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {shown}"
