"""What the tangents of a graph's outputs reach in its backward. A set of tangents has one bit for each output."""

from __future__ import annotations

import functools
import operator

import torch

from fxshard.ir.graph import Graph, Value


def _reach(graph: Graph) -> dict[Value, int]:
    reach = {output.tangent: 1 << index for index, output in enumerate(graph.outputs) if output.tangent is not None}
    for call in graph.calls:
        bits = 0
        for value in call.inputs:
            bits |= reach.get(value, 0)
        reach.update(dict.fromkeys(call.outputs, bits))
    return reach


def tangents_reaching_gradients(graph: Graph) -> list[int]:
    """Returns for each input the tangents that its gradient depends on, as bits."""
    reach = _reach(graph)
    return [0 if graph_input.gradient is None else reach.get(graph_input.gradient, 0) for graph_input in graph.inputs]


def is_needed(graph: Graph, value: Value, arrived: int) -> bool:
    """Returns whether the memory of a value from forward may affect the gradients, if the other tangents are zero."""
    for call in reversed(graph.calls):
        if value in call.outputs and (
            getattr(call.op, "is_view", True) or call.op == torch.ops.aten._unsafe_view.default
        ):
            value = next(iter(call.inputs), value)
    reach, derived, met = _reach(graph), {value}, 0
    for call in graph.calls:
        if derived.intersection(call.inputs):
            bits = functools.reduce(operator.or_, (reach.get(tensor, 0) for tensor in call.inputs))
            met |= bits
            derived.update(() if bits else call.outputs)
    is_read_alone = any(
        tensor in derived
        for graph_input in graph.inputs
        for tensor in (graph_input.gradient, graph_input.written_in_backward)
    )
    return is_read_alone or not met or bool(met & arrived)
