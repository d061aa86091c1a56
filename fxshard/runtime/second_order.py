"""Runs a graph that is differentiated with `create_graph=True`. Its backward is then a compiled graph of its own."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fxshard._torch.ambient import Neutral
from fxshard._torch.autograd import wanted_inputs
from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.tensors import is_transformed
from fxshard.capture.tape import Tape
from fxshard.compiler.branching import Compiler
from fxshard.distributed.storage import Wrapper
from fxshard.ir.geometry import copy_in_order

_Gradients = list[torch.Tensor | None]


class SecondOrder:
    def __init__(self, tape: Tape, compiler: Compiler) -> None:
        self._tape, self._compiler, self._forward = tape, compiler, compiler(tape.forward)
        self._default_dtype = torch.get_default_dtype()
        self._backwards: dict[Hashable, Callable[..., Any]] = {}

    def results(self, roots: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns the graph's fresh outputs, and then its residuals."""
        with Neutral(default_dtype=self._default_dtype), torch.enable_grad():
            return _Twice.apply(self, len(roots), *roots, *self._forward(*roots))

    def outputs(self, roots: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self.results(roots)[: self._tape.outputs]

    def gradients(
        self,
        roots: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor | None],
        wanted: Sequence[int],
    ) -> _Gradients:
        """Returns a differentiable gradient for each `wanted` root, and None for the others."""
        arrived = {at: each for at, each in enumerate(tangents) if each is not None and results[at].requires_grad}
        if not arrived or not wanted:
            return [None] * len(roots)
        if (key := (tuple(arrived), tuple(wanted))) not in self._backwards:
            sharded = [root for root in wanted if isinstance(roots[root], Wrapper)]
            self._backwards[key] = self._compiler(self._tape.backward(*key, internal=sharded))
        # The record has each tangent in its result's strides, which its views count on.
        laid_out = (_with_strides_of(results[at], tangent.to_dense()) for at, tangent in arrived.items())
        with Neutral(default_dtype=self._default_dtype):
            made = dict(zip(wanted, self._backwards[key](*roots, *results, *laid_out), strict=True))
        return list(map(made.get, range(len(roots))))


def _with_strides_of(result: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    return tangent if tangent.stride() == result.stride() else copy_in_order(tangent, result.stride())


class _Twice(torch.autograd.Function):
    """Passes a plain backward on to the compiled forward's own node, and takes one that creates a graph itself."""

    @staticmethod
    def forward(ctx: Any, owner: SecondOrder, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tuple(result.detach() for result in tensors[count:])
        ctx.owner, ctx.count = owner, count
        ctx.save_for_backward(*tensors[:count], *results)
        ctx.set_materialize_grads(False)
        pairs = zip(results, tensors[count:], strict=True)
        ctx.mark_non_differentiable(*(result for result, source in pairs if not source.requires_grad))
        return results

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if not torch.is_grad_enabled() or any(tangent is not None and is_transformed(tangent) for tangent in tangents):
            return None, None, *[None] * ctx.count, *tangents
        saved, wanted = ctx.saved_tensors, [root for root in wanted_inputs(ctx) if root < ctx.count]
        gradients = ctx.owner.gradients(saved[: ctx.count], saved[ctx.count :], tangents, wanted)
        return None, None, *gradients, *[None] * len(tangents)
