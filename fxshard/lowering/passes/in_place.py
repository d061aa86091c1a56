"""Turns `input.copy_(updated(input))` back into writes in place, so that a small write never copies a large shard.

Inductor does this only where the update applies to the input itself, not to a view of it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard._torch.operators import schema
from fxshard.lowering.passes.accumulating import accumulate_in_place
from fxshard.lowering.passes.overlap import (
    IN_PLACE,
    RESHAPES,
    is_view,
    is_window_of,
    isolate_sources,
    wait_before_writes,
)

aten = torch.ops.aten
_ONE_TO_ONE = (*RESHAPES, aten.permute.default, aten.alias.default)


@dataclass
class _Chain:
    """The nodes through which an input becomes its new value."""

    nodes: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)
    done_inside: set[Node] = field(default_factory=set)  # Scatters of a window that has itself been updated in place.


def write_in_place(graph: Graph) -> None:
    wait_before_writes(graph)
    accumulate_in_place(graph)
    isolate_sources(graph)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = copy.args[:2]
        if target.op != "placeholder":
            continue
        chain = _Chain([target])
        if _follow(source, target, target.meta["val"], chain) and _is_safe(graph, chain, copy):
            _rewrite(graph, chain, copy)


def _follow(node: Node, start: Node, tensor: torch.Tensor, chain: _Chain) -> bool:
    """Extends `chain` if `node` is `start`, which is stored as `tensor`, updated and with each element where it was."""
    path = []
    while node is not start:
        if node.target not in (*_ONE_TO_ONE, *IN_PLACE, aten.slice_scatter.default):
            return False
        path.append(node)
        node = node.args[0]  # type: ignore[assignment]
    view = stored = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    for node in reversed(path):
        args: Any = node.args[1:]
        if node.target in _ONE_TO_ONE:
            try:
                view = (aten.view.default if node.target in RESHAPES else node.target)(view, *args)
            except (RuntimeError, ValueError):
                return False  # It would be a copy.
        elif node.target == aten.slice_scatter.default and _follow_window(node, aten.slice(view, *args[1:]), chain):
            chain.done_inside.add(node)
        else:
            chain.writes.append(node)
        chain.nodes.append(node)
    return view.shape == stored.shape and all(
        n == 1 or a == b for n, a, b in zip(view.shape, view.stride(), stored.stride(), strict=True)
    )


def _follow_window(scatter: Node, tensor: torch.Tensor, chain: _Chain) -> bool:
    base: Any = scatter.args[0]
    for window in base.users:
        if is_window_of(window, scatter):
            inner = _Chain([window])
            if _follow(scatter.args[1], window, tensor, inner):  # type: ignore[arg-type]
                chain.nodes += inner.nodes
                chain.writes += inner.writes
                chain.done_inside |= inner.done_inside
                return True
    return False


def _is_safe(graph: Graph, chain: _Chain, copy: Node) -> bool:
    """Returns whether everything that reads a version of the input does so before the next write."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    links, writes = set(chain.nodes), set(chain.writes)
    if not writes or any(order[a] > order[b] for a, b in zip(chain.writes, chain.writes[1:], strict=False)):
        return False
    versions, current = {}, 0
    for node in chain.nodes:
        current += node in writes
        versions[node] = current
    current = 0
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if source in versions]
        if node.op == "output" and sources:
            return False
        if node in writes:
            others = [source for source in sources if source is not node.args[0] or node.args[1:].count(source)]
            if others:
                return False  # It would read what it is overwriting.
            current += 1
        elif node not in links and node is not copy and sources:
            if is_view(node):
                versions[node] = versions[sources[0]]
            elif any(versions[source] != current for source in sources):
                return False
    return True


def _rewrite(graph: Graph, chain: _Chain, copy: Node) -> None:
    for node in chain.writes:
        if node.target in IN_PLACE:
            node.target = IN_PLACE[node.target]
            if not schema(node.target).returns:
                node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
                node.meta["val"] = None
            continue
        base, source, *bounds = node.args
        with graph.inserting_before(node):
            window = graph.call_function(aten.slice.Tensor, (base, *bounds))
            window.meta["val"] = aten.slice(base.meta["val"], *bounds)  # type: ignore[union-attr]
            graph.call_function(aten.copy_.default, (window, source)).meta["val"] = window.meta["val"]
    for node in reversed(chain.nodes):
        if node.target == aten.slice_scatter.default:
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            graph.erase_node(node)
    copy.replace_all_uses_with(copy.args[0])  # type: ignore[arg-type]
    graph.erase_node(copy)
