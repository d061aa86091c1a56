"""Makes a library take the job for one process, for as long as it works on a global batch.

Libraries multiply, divide and slice by their number of processes wherever they assume that each has rows of its own.
With that number at one, and the batch's size at the global one, all such code computes what one process would.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from fxshard.integrations.models import attribute_replaced

_FLAG = "_is_one_process"


def as_one_process(owner: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `is_one_process(owner)` true within the context. `owner` is what the library asks for the number."""
    return attribute_replaced(owner, _FLAG, True)


def is_one_process(owner: Any) -> bool:
    return getattr(owner, _FLAG, False)


@dataclasses.dataclass
class Alone:
    """Stands for the state of a job, but for its size. The rank stays, since it decides who writes and logs."""

    state: Any
    num_processes: int = 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self.state, name)

    def __reduce__(self) -> Any:
        return next, (iter([self.state]),)
