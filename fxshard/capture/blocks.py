"""Stands in for a repeated block while the graph around it is traced, so that its body is traced only once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fxshard._torch.operators import is_inside_functorch
from fxshard._torch.tensors import storage_id
from fxshard._torch.tracing import dispatch_state, real_tensors
from fxshard.capture.results import Result, rebuild_results
from fxshard.capture.signature import Constant, Root, Signature, View
from fxshard.errors import Uncapturable
from fxshard.ir import ops
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import Graph, Input, Output
from fxshard.ir.sizes import Symbols

_tracing = threading.local()


@dataclass(frozen=True)
class Body:
    """A block, traced for one signature."""

    graph: Graph
    results: tuple[Result, ...]

    @property
    def written(self) -> list[int]:
        """The inputs that it writes to, whether autograd records that or not."""
        replaced = [output.replaces for output in self.graph.outputs if output.replaces is not None]
        return replaced + [root for root, edge in enumerate(self.graph.inputs) if edge.written is not None]


class Blocks:
    """The bodies of one graph. A first run traces them, and AOTAutograd's runs then only look them up."""

    def __init__(self, symbols: Symbols, trace: Callable[[GraphModule, Signature], Body | None]) -> None:
        self._symbols, self._trace = symbols, trace
        self._bodies: dict[Hashable, Body | None] = {}
        self.calls: list[Body] = []  # By the number that the stand-in ops take.
        self.is_complete = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before, _tracing.calls = getattr(_tracing, "calls", None), self.calls
        try:
            yield
        finally:
            _tracing.calls = before

    def call(
        self, module: GraphModule, args: Sequence[Any], numbers: dict[int, Any], parameters: Collection[int]
    ) -> list[Any] | None:
        """Calls a block as a subgraph and returns its results, or None if this call has to be traced op by op.

        `numbers` has the floats that Dynamo passes as tensors. Those and the `parameters` are known by their ids.
        """
        roots = [arg for arg in args if isinstance(arg, torch.Tensor) and id(arg) not in numbers]
        if is_inside_functorch() or any(t.layout != torch.strided or t.is_conj() or t.is_neg() for t in roots):
            return None
        signature = self._symbols.formulas(_signature(args, numbers, parameters))
        key = (module, repr(signature), repr(dispatch_state()))
        if key not in self._bodies and not self.is_complete:
            with real_tensors():
                self._bodies[key] = self._trace(module, signature)
        body, storages = self._bodies.get(key), list(map(storage_id, roots))
        # The body was traced on tensors that share no memory.
        if body is None or any(storages.count(storages[root]) > 1 for root in body.written):
            return None
        self.calls.append(body)
        made = _Call.apply(len(self.calls) - 1, *roots)
        outputs, new_values = made[: len(body.graph.outputs)], iter(made[len(body.graph.outputs) :])
        for edge, root in zip(body.graph.inputs, roots, strict=True):
            if edge.written is not None:
                root.copy_(next(new_values))
        return rebuild_results(body.graph, body.results, args, roots, outputs)


def _signature(args: Sequence[Any], numbers: dict[int, Any], parameters: Collection[int]) -> Signature:
    roots, arguments = list[Root](), list[View | Constant]()
    for arg in args:
        if isinstance(arg, torch.Tensor) and id(arg) not in numbers:
            geometry, is_parameter = Geometry.of(arg)._replace(offset=0), id(arg) in parameters
            arguments.append(View(len(roots)))
            roots.append(Root(geometry, arg.device, arg.requires_grad, is_parameter, is_parameter))
        else:
            arguments.append(Constant(numbers[id(arg)], True) if id(arg) in numbers else Constant(arg))
    return Signature(tuple(roots), tuple(arguments))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, number: int, *roots: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.number, ctx.graph = number, (graph := _tracing.calls[number].graph)
        made = ops.block(number, roots)
        edges = zip([*graph.inputs, *graph.outputs], [*roots, *made], strict=False)
        # These are saved only so that the graph around the block notices a write to them.
        ctx.save_for_backward(*(tensor for edge, tensor in edges if edge.is_watched))
        ctx.differentiable = [slot for slot, output in enumerate(graph.outputs) if output.tangent is not None]
        ctx.mark_non_differentiable(*(tensor for slot, tensor in enumerate(made) if slot not in ctx.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        needed = [tangents[slot] for slot in ctx.differentiable]
        if any(tangent is None for tangent in needed):  # Zeros would give gradients where eager gives None.
            raise Uncapturable("no gradient reaches a result of a repeated block")
        gradients = iter(ops.block_backward(ctx.number, needed, ctx.saved_tensors))
        return None, *(None if edge.gradient is None else next(gradients) for edge in ctx.graph.inputs)


def _empty(edge: Input | Output) -> torch.Tensor:
    return Geometry.dense(edge.value.shape, edge.value.dtype, like=edge.strides).empty(edge.value.device)


@torch.library.register_fake("fxshard::block")
def _fake_forward(number: int, roots: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    graph = _tracing.calls[number].graph
    strides = ((output.value, output.strides) for output in graph.outputs)
    outputs = [Geometry(value.shape, stride, 0, value.dtype).empty(value.device) for value, stride in strides]
    return outputs + [_empty(edge) for edge in graph.inputs if edge.written is not None]


@torch.library.register_fake("fxshard::block_backward")
def _fake_backward(number: int, tangents: Sequence[torch.Tensor], watched: Any) -> list[torch.Tensor]:
    return [_empty(edge) for edge in _tracing.calls[number].graph.inputs if edge.gradient is not None]
