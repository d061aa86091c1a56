"""Plans several graphs as one, to agree on the layouts of their weights and of what they hand to each other.

Each graph is then solved and compiled by itself, around those layouts. So the joined graph is never run, and a flaw in
it can only cost time.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch

from fxshard._torch.operators import Operator
from fxshard.capture import Root, Signature
from fxshard.compiler.ahead.tracing import Origin, Traced
from fxshard.compiler.context import Agreement, CompileContext
from fxshard.compiler.posing import Roots, key_of_piece, pose
from fxshard.compiler.target import Target
from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Input, Output, Value
from fxshard.ir.inlining import inlined
from fxshard.layout import Layout
from fxshard.options import Options
from fxshard.planner.planning import find_entry
from fxshard.planner.problem import promised_layout


def plans_jointly(options: Options) -> bool:
    """Returns whether a joint plan is wanted. A saved plan has decided already, and stages follow the modules."""
    return options.plan is None and not options.pipeline and not options.cuts_batch


def plan_jointly(
    pieces: Mapping[int, Traced],
    stored: Callable[[Traced, int], Layout | None],
    context: CompileContext,
    target: Target,
    spread: Collection[str] = (),
) -> Agreement:
    """Plans `pieces`, which are in the order of their calls. `stored` gives the layout of an input from elsewhere."""
    joiner = _Joiner(pieces, functools.partial(promised_layout, options=context.options, mesh=target.world.mesh))
    graph, edges = inlined(joiner.graph), list(joiner.inputs.values())
    names = [traced.names[root] for traced, root, _ in edges]
    described: list[Root] = [traced.signature.roots[root] for traced, root, _ in edges]
    roots = Roots(
        Signature(tuple(described), ()),
        names,
        [stored(traced, root) for traced, root, _ in edges],
        kept=[number for number, (traced, root, _) in enumerate(edges) if root in traced.state | traced.updated],
        spread=[number for number, name in enumerate(names) if name in spread],
    )
    assignment = find_entry(pose(graph, roots, context, target), context.options, None).assignment
    assert assignment is not None
    made = {
        call.outputs[0]: each.outputs[0]
        for call, each in zip(graph.calls, assignment.calls, strict=True)
        if call.op is ops.pin
    }
    outputs = collections.defaultdict[Hashable, dict[int, Layout]](dict)
    for (piece, output), border in joiner.borders.items():
        if made[border].is_complete and not made[border].is_partial:
            outputs[key_of_piece(pieces[piece].captured.graph, pieces[piece].names)][output] = made[border]
    return Agreement({names[root]: assignment.inputs[root] for root in roots.kept}, dict(outputs))


class _Joiner:
    """Builds a graph that calls each piece as a subgraph. What passes between two takes one layout, at a *border*."""

    def __init__(self, pieces: Mapping[int, Traced], promised: Callable[[Output], Layout | None]) -> None:
        self.graph, self._pieces, self._promised = Graph(), pieces, promised
        self.inputs: dict[Hashable, tuple[Traced, int, Input]] = {}  # With the first piece that reads each.
        self.borders: dict[Origin, Value] = {}
        self._made: dict[Origin, Value] = {}
        self._gradients = collections.defaultdict[Value, list[Value]](list)
        operands = {number: self._forward(number, traced) for number, traced in pieces.items()}
        for number, traced in reversed(list(pieces.items())):
            self._backward(number, traced.captured.graph, operands[number])
        for _, _, edge in self.inputs.values():
            edge.gradient = self._sum(self._gradients[edge.value], True) if edge.value in self._gradients else None

    def _forward(self, number: int, traced: Traced) -> list[Value]:
        body = traced.captured.graph
        operands = [self._operand(number, traced, root) for root in range(len(body.inputs))]
        results = self._call(number, body, operands, False)
        self._made.update(((number, output), value) for output, value in enumerate(results[: len(body.outputs)]))
        written = (value for value, edge in zip(operands, body.inputs, strict=True) if edge.written is not None)
        new_values = dict(zip(written, results[len(body.outputs) :], strict=True))
        for edge in self.graph.inputs:
            edge.written = new_values.get(edge.value, edge.written)
        return operands

    def _operand(self, number: int, traced: Traced, root: int) -> Value:
        if origins := [origin for origin in traced.sources.get(root, ()) if origin in self._made]:
            if origins[0] not in self.borders:
                self.borders |= dict.fromkeys(
                    origins, self._border([self._made[at] for at in origins], origins[0], False)
                )
            return self.borders[origins[0]]
        key = traced.names[root] if root in traced.state | traced.updated else (number, root)
        if key not in self.inputs:
            edge = traced.captured.graph.inputs[root]
            self.graph.inputs.append(Input(_like(edge.value), edge.strides))
            self.inputs[key] = traced, root, self.graph.inputs[-1]
        return self.inputs[key][2].value

    def _backward(self, number: int, body: Graph, operands: list[Value]) -> None:
        tangents = []
        for index, output in enumerate(body.outputs):
            border = self.borders.get(origin := (number, index))
            if output.tangent is not None and border is not None and border in self._gradients:
                tangents.append(self._border(self._gradients[border], origin, True))
            elif output.tangent is not None or border is None:  # It leaves the pieces.
                tangent = output.tangent and _like(output.tangent)
                self.graph.outputs.append(Output(self._made[origin], output.strides, output.visible_bytes, tangent))
                tangents += [tangent] if tangent else []
        if body.has_backward:
            by_edge = dict[Input | Output, Value](zip(body.inputs, operands, strict=True))
            for (kind, _, edge), value in zip(
                body.results(True), self._call(number, body, tangents, True), strict=True
            ):
                if kind == "gradient":
                    # Each piece completes its own term, so the sum cannot save a collective.
                    self._gradients[by_edge[edge]].append(self._emit(ops.pin, (value, 0), True))

    def _call(self, number: int, body: Graph, operands: list[Value], is_backward: bool) -> tuple[Value, ...]:
        results = tuple(_like(value) for _, value, _ in body.results(is_backward))
        op, slots = ops.block_backward if is_backward else ops.block, tuple(range(len(results)))
        self.graph.calls.append(Call(op, (number, operands), {}, results, slots, is_backward, body=body))
        return results

    def _border(self, values: list[Value], origin: Origin, is_backward: bool) -> Value:
        """Returns one value for the results of several branches, or for the terms of a gradient."""
        promised = self._promised(self._pieces[origin[0]].captured.graph.outputs[origin[1]])
        return self._emit(ops.pin, (self._sum(values, is_backward), 0), is_backward, promised)

    def _sum(self, values: list[Value], is_backward: bool) -> Value:
        return functools.reduce(lambda *pair: self._emit(torch.ops.aten.add.Tensor, pair, is_backward), values)

    def _emit(self, op: Operator, args: tuple[Any, ...], is_backward: bool, pinned: Layout | None = None) -> Value:
        self.graph.calls.append(Call(op, args, {}, (_like(args[0]),), is_backward=is_backward, pinned=pinned))
        return self.graph.calls[-1].outputs[0]


def _like(value: Value) -> Value:
    return Value(value.shape, value.dtype, value.device)
