"""Checks that one piece of code serves a call for every microbatch.

A rule may split a factor by looking at which indices a rank holds, as a lookup in a split table does. Microbatches
share their code, so only a split under which each of them runs the very same ops as a smaller call will do.
"""

from __future__ import annotations

from typing import Any

import torch

from fxshard._torch.operators import TorchDispatchMode
from fxshard._torch.tracing import FakeTensor, new_fake_mode
from fxshard.ir.graph import Call, map_leaves
from fxshard.layout.ranges import Parts
from fxshard.rules import Factor, LocalCall, Strategy, analyse
from fxshard.rules.execute import execute
from fxshard.rules.strategies import choose, combine


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def described(tensor: torch.Tensor) -> Any:
            return tuple(tensor.shape) if isinstance(tensor, FakeTensor) else tensor.tolist()

        if func.namespace != "prim":
            self.ops.append((func, repr(map_leaves(torch.Tensor, described, (args, kwargs or {})))))
        return func(*args, **(kwargs or {}))


def is_same_for_all(call: Call, factor: Factor, parts: Parts, smaller: Call) -> bool:
    """Returns whether every microbatch runs the same ops as `smaller`, the call with the shapes that `parts` leave."""
    analysis = analyse(call)
    if analysis.rule is None or analyse(smaller).rule is None:
        return False
    if analysis.rule.local is LocalCall.run or call.draws_by_shard:
        return True
    choice = choose(call, factor, parts, (call.inputs + call.outputs)[0].device.type)
    if choice is None or (split := combine(call, [choice])) is None:
        return False
    try:
        expected = _ops_of(smaller, Strategy.whole(smaller, 1), 0)
        return all(_ops_of(call, split, index) == expected for index in {0, len(parts) // 2, len(parts) - 1})
    except (RuntimeError, IndexError):  # An argument names a size of the whole.
        return False


def _ops_of(call: Call, strategy: Strategy, index: int) -> list[Any]:
    with new_fake_mode(), torch.no_grad():
        inputs = [
            torch.empty(layout.local_shape((index,)), dtype=value.dtype, device=value.device)
            for value, layout in zip(call.inputs, strategy.inputs, strict=True)
        ]
        with _Recorder() as recorder:
            execute(call, analyse(call), strategy, inputs, (index,))
    return recorder.ops
