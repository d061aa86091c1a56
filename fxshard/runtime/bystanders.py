"""Names the models that a step runs beside its compiled calls, such as a teacher, since every rank runs those whole.

Python's profiling hook watches the module calls of one step. A module hook could change which kernels torch picks.
"""

from __future__ import annotations

import collections
import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.compiling import MODULE_CALL
from fxshard._torch.dynamo import never_compiled, outermost_module, without_dynamo
from fxshard._torch.tensors import tree_leaves
from fxshard.distributed.launch import job_size
from fxshard.distributed.naming import user_line
from fxshard.job import on_close, warn_once
from fxshard.tensor.state import has_reached_graph

_MOST_EVENTS = 500_000  # The next call may never come.
_LARGE_SHARE = 0.2
WATCHING: list[_Watch] = []  # At most one.


class _Watch:
    def __init__(self, owner: object) -> None:
        self.owner, self.compiled_flops, self._events = id(owner), 0.0, 0
        self._flops = collections.defaultdict[int, float](float)  # By the id of the outermost module.
        self._places: dict[int, tuple[str, str]] = {}

    @never_compiled
    def __call__(self, frame: FrameType, event: str, result: Any) -> None:
        self._events += 1
        if event == "return" and frame.f_code is MODULE_CALL:
            self._note(frame.f_locals["self"], result)
        if self._events > _MOST_EVENTS or self not in WATCHING:
            WATCHING[:] = [watch for watch in WATCHING if watch is not self]
            sys.setprofile(None)

    @without_dynamo
    def _note(self, module: torch.nn.Module, result: Any) -> None:
        """Counts two FLOPs for each element of a weight and each row or pixel of the result. Backward adds four."""
        made, model = next(iter(tree_leaves(result)), None), outermost_module()
        is_lookup = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
        if isinstance(made, torch.Tensor) and not (is_lookup or made.is_nested) and made.ndim > 1 and made.numel():
            for weight in module.parameters(recurse=False):
                if type(weight) is torch.nn.Parameter and weight.ndim > 1 and not has_reached_graph(weight):
                    rows = made.numel() / made.shape[-1 if weight.ndim == 2 else 1]
                    self._flops[id(model)] += 2 * weight.numel() * rows * (3 if made.requires_grad else 1)
        if module is model and id(model) in self._flops:
            self._places[id(model)] = user_line(), type(model).__name__

    def report(self) -> None:
        total = self.compiled_flops + sum(self._flops.values())
        for key, (line, name) in self._places.items():
            if (share := self._flops[key] / total) >= _LARGE_SHARE:
                warn_once(
                    f"{line}: {name} runs layers that are not compiled, so every rank holds and computes those whole. "
                    f"That is about {share:.0%} of the step's FLOPs. Compile it with backend='fxshard' too."
                )


def _stop() -> None:
    if WATCHING and sys.getprofile() is WATCHING.pop():
        sys.setprofile(None)


@contextlib.contextmanager
def watching_between(owner: object, starts: bool) -> Iterator[None]:
    """Surrounds a compiled call. A watch `starts` with one, and reports when the same `owner` is called again."""
    if WATCHING and WATCHING[0].owner == id(owner):
        watch = WATCHING[0]
        _stop()
        watch.report()
    elif starts and not WATCHING and job_size() > 1 and not (dist.is_initialized() and dist.get_rank()):
        WATCHING.append(_Watch(owner))
        on_close(_stop)
    if WATCHING and sys.getprofile() is WATCHING[0]:
        sys.setprofile(None)
    yield
    if WATCHING and sys.getprofile() is None:
        sys.setprofile(WATCHING[0])
