"""Puts a copy of its body in place of each call of a subgraph.

Plans are made for the flat graph, so that each copy may get layouts of its own, and prefetching and buckets reach from
one into the next. A copied call keeps the number of its `block`, by which lowering finds the copies that are alike.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import torch

from fxshard._torch.operators import Operator
from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Input, Output, Value, freeze, map_leaves

aten = torch.ops.aten


def inlined(graph: Graph) -> Graph:
    """Returns the flat graph. Plans name values and calls by their places in it."""
    inliner = _Inliner(graph)
    for call in graph.calls:
        if call.body is None:
            inliner.keep(call)
        else:
            inliner.expand(call, call.body)
    return inliner.finished()


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self._nested, self._flat = graph, Graph(constants=dict(graph.constants), literals=set(graph.literals))
        self._outer: dict[Value, Value] = {}  # For results of subgraphs.
        self._inner: dict[int, dict[Value, Value]] = {}  # For each copy, its body's values.
        self._copies: list[list[Call]] = []  # The calls of each copy of a pass, and each call between those.
        self._known: dict[Hashable, Call] = {}
        self._shifted: tuple[int, Value] | None = None  # An offset, and the seed plus that.

    def keep(self, call: Call) -> None:
        self._copies.append([])
        if call.outputs[:1] == (self._nested.seed,):
            self._outer[call.outputs[0]] = self._seed(call)
            return
        args, kwargs = map_leaves(Value, self._outer_value, (call.args, call.kwargs))
        if call.op is ops.uniform:
            args, self._flat.streams = (args[0], self._flat.streams, *args[2:]), self._flat.streams + 1
        self._copies[-1].append(dataclasses.replace(call, args=args, kwargs=kwargs))

    def expand(self, call: Call, body: Graph) -> None:
        number, operands = call.args[0], map(self._outer_value, call.inputs)
        values = self._inner.setdefault(number, {value: value for value in body.constants})
        self._flat.constants |= body.constants
        self._flat.literals |= body.literals
        values.update(zip(body.arguments(call.is_backward), operands, strict=True))
        self._copies.append([])
        for inner in body.calls:
            if inner.is_backward == call.is_backward:
                is_seed = inner.outputs[:1] == (body.seed,)
                made = [self._streams(inner, body.streams, number)] if is_seed else self._copy(inner, values, number)
                values.update(zip(inner.outputs, made, strict=True))
        results = (values[value] for _, value, _ in body.results(call.is_backward))
        self._outer.update(zip(call.outputs, results, strict=True))

    def finished(self) -> Graph:
        flat, nested = self._flat, self._nested
        # What later copies share with the first goes ahead of it, which leaves all of them alike.
        flat.calls = [call for calls in self._copies for call in sorted(calls, key=lambda c: c.block is not None)]
        flat.inputs = [Input(**map_leaves(Value, self._outer_value, vars(edge))) for edge in nested.inputs]
        flat.outputs = [Output(**map_leaves(Value, self._outer_value, vars(edge))) for edge in nested.outputs]
        return flat

    def _outer_value(self, value: Value) -> Value:
        return self._outer.get(value, value)

    def _copy(self, call: Call, values: dict[Value, Value], number: int) -> Sequence[Value]:
        """Copies a call of a body. Work that copies have in common, such as preparing a mask, is done once."""
        args, kwargs = map_leaves(Value, values.__getitem__, (call.args, call.kwargs))
        key = (call, freeze((args, kwargs), id))
        if key in self._known and call.outputs and not call.is_random:
            self._known[key].block = None
        else:
            outputs = tuple(Value(value.shape, value.dtype, value.device) for value in call.outputs)
            self._known[key] = dataclasses.replace(call, args=args, kwargs=kwargs, outputs=outputs, block=number)
            self._copies[-1].append(self._known[key])
        return self._known[key].outputs

    def _seed(self, draw: Call) -> Value:
        """Returns the seed on a draw's device. One draw from torch's generator serves the whole graph."""
        if self._flat.seed is None:
            self._flat.seed = draw.outputs[0]
            self._copies[-1].append(dataclasses.replace(draw))
        seed, wanted = self._flat.seed, draw.outputs[0]
        if seed.device == wanted.device:
            return seed
        return self._add(draw, aten._to_copy.default, (seed,), device=wanted.device)

    def _streams(self, draw: Call, count: int, number: int) -> Value:
        """Returns a seed whose first `count` streams are the graph's next ones. All copies compute it alike."""
        first, self._flat.streams = self._flat.streams, self._flat.streams + count
        if not self._shifted or (self._shifted[0], self._shifted[1].device) != (first - count, draw.outputs[0].device):
            self._shifted = first - count, self._add(draw, aten.add.Tensor, (self._seed(draw), first - count))
        self._shifted = first, self._add(draw, aten.add.Tensor, (self._shifted[1], count))
        self._copies[-1][-1].block = number
        return self._shifted[1]

    def _add(self, draw: Call, op: Operator, args: tuple[object, ...], **kwargs: object) -> Value:
        seed = dataclasses.replace(draw.outputs[0])
        self._copies[-1].append(Call(op, args, kwargs, (seed,), is_backward=draw.is_backward, source=draw.source))
        return seed
