"""Keeps a partial write apart from the values that it is computed from.

When `x[1:] = f(x[:-1])` happens in place, Inductor fuses `f` into the write, which then reads what it has already
overwritten. It makes such writes in place by itself too, so every scatter is guarded, not only fxshard's.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard._torch.operators import collectives
from fxshard.ir import ops
from fxshard.ir.graph import leaves
from fxshard.kernels.put_rows import put_rows_in_place_op, put_rows_op

aten = torch.ops.aten

IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
    put_rows_op: put_rows_in_place_op,
}
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_SCATTERS = (*IN_PLACE, aten.slice_scatter.default, aten.select_scatter.default)
_NEVER_FUSED = (
    ops.fresh, aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default,
    collectives.wait_tensor.default,
)  # fmt: skip


def is_view(node: Node) -> bool:
    """Returns whether `node` may share memory with its first argument."""
    return getattr(node.target, "is_view", False) or node.target in (*RESHAPES, operator.getitem)


def is_window_of(node: Node, scatter: Node) -> bool:
    """Returns whether `node` reads just the elements that `scatter` replaces."""

    def bounds(args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*args, *(0, None, None, 1)[len(args) :])

    is_pair = node.target == aten.slice.Tensor and scatter.target == aten.slice_scatter.default
    return is_pair and node.args[0] is scatter.args[0] and bounds(node.args[1:]) == bounds(scatter.args[2:])


def _memories(graph: Graph) -> dict[Node, Node]:
    """Returns for each node the one whose memory it would have if all scatters were done in place."""
    memory: dict[Node, Node] = {}
    for node in graph.nodes:
        follows = node.op == "call_function" and (is_view(node) or node.target in _SCATTERS)
        memory[node] = memory[node.args[0]] if follows else node
    return memory


def wait_before_writes(graph: Graph) -> None:
    """Awaits each collective before its input is overwritten, which passes that write in place would not."""
    memory, in_flight = _memories(graph), dict[Node, Collection[Node]]()
    inputs = set(graph.find_nodes(op="placeholder"))
    waits = {
        wait.args[0]: wait for wait in graph.find_nodes(op="call_function", target=collectives.wait_tensor.default)
    }
    for node in list(graph.nodes):
        if node.target in (*_SCATTERS, aten.copy_.default, collectives.all_reduce.default):
            written = memory[node.args[0]]
            for wait in [wait for wait, read in in_flight.items() if written in read]:
                node.prepend(wait)
                del in_flight[wait]
        if node in waits:  # One that an earlier part of the pass has started may be reading any input.
            in_flight[waits[node]] = inputs if node in inputs else [memory[node.args[0]]]
        in_flight.pop(node, None)


def isolate_sources(graph: Graph) -> None:
    memory = _memories(graph)
    targets = dict.fromkeys(memory[node] for node in graph.nodes if node.target in _SCATTERS)
    bits = {target: 1 << number for number, target in enumerate(targets)}
    readers: dict[Node, int] = {}  # The bits of the scattered-to memories that each may read when it is fused.

    def is_elementwise(source: Node, scatter: Node) -> bool:
        """Returns whether each element of `source` reads the destination only at the place where it will be written."""
        pending, seen = [source], set()
        while pending:
            node = pending.pop()
            if node in seen or not bits[memory[scatter]] & readers[node] or is_window_of(node, scatter):
                continue
            seen.add(node)
            is_nested = node.target in _SCATTERS and memory[node] is memory[scatter]  # It is guarded by itself.
            if is_nested or (node.target in RESHAPES and _is_updated_window(node, scatter)):
                pending.append(node.args[0])  # type: ignore[arg-type]
            elif torch.Tag.pointwise in getattr(node.target, "tags", ()) and memory[node] is not memory[scatter]:
                pending += node.all_input_nodes
            else:
                return False
        return True

    for node in list(graph.nodes):
        if node.target in _SCATTERS:
            for source in dict.fromkeys(leaves(Node, node.args[1:])):
                if not is_elementwise(source, node):
                    readers[_pass_a_copy(graph, source, node)] = 0
        sources = () if node.target in _NEVER_FUSED else node.all_input_nodes
        readers[node] = functools.reduce(operator.or_, map(readers.__getitem__, sources), bits.get(memory[node], 0))


def _is_updated_window(node: Node, scatter: Node) -> bool:
    """Returns whether `node` is the scatter's own window, reshaped and updated but with its elements in their order."""
    while node.target in (*RESHAPES, *_SCATTERS):
        node = node.args[0]  # type: ignore[assignment]
    return is_window_of(node, scatter)


def _pass_a_copy(graph: Graph, source: Node, scatter: Node) -> Node:
    with graph.inserting_before(scatter):
        copy = graph.call_function(aten.clone.default, (source,))  # It fuses with whatever computes the source.
        graph.call_function(ops.hold_, (copy,)).meta["val"] = None
    copy.meta["val"] = source.meta["val"].clone()
    operands = torch.fx.map_arg(scatter.args[1:], lambda operand: copy if operand is source else operand)
    scatter.args = (scatter.args[0], *operands)
    return copy
