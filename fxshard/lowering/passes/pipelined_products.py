"""Fuses an all-gather into the products that read it, and a product into its reduce-scatter.

Symmetric memory then sends one block of rows while it multiplies another. All ranks must fuse the same collectives,
though their graphs may differ. So each lists what it could fuse, by the collective's number, and applies what all can.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxshard._torch.operators import collectives, is_collective
from fxshard._torch.symmetric import symmetric_ops
from fxshard.distributed.transport import transport_of
from fxshard.distributed.transport.symmetric_memory import DTYPES
from fxshard.lowering.passes.overlap import RESHAPES, is_view
from fxshard.lowering.trace import LocalGraph

aten, prims = torch.ops.aten, torch.ops.prims
Fusion = Callable[[], None]


def possible_fusions(local: LocalGraph) -> dict[int, Fusion]:
    """Returns the fusions of collectives and matmuls that a graph with fixed sizes allows."""
    finders = {collectives.all_gather_into_tensor.default: _gather, collectives.reduce_scatter_tensor.default: _scatter}
    starts = [node for node in local.module.graph.nodes if is_collective(node.target)]
    order = {node: position for position, node in enumerate(local.module.graph.nodes)}
    fusions = {
        number: finders[start.target](local, start, order)
        for number, start in enumerate(starts)
        if start.target in finders and len(start.users) == 1 and _value(start).dtype in DTYPES
    }
    return {number: fusion for number, fusion in fusions.items() if fusion is not None}


def apply_fusions(local: LocalGraph, fusions: Sequence[Fusion]) -> None:
    for fuse in fusions:
        fuse()
    local.module.graph.eliminate_dead_code()
    local.module.graph.lint()
    local.module.recompile()


def _value(node: Any) -> Any:
    return node.meta["val"]


def _dim_of(node: Node, position: int) -> Any:
    return node.args[position] if len(node.args) > position else 0


def _split_behind(cat: Node) -> Node | None:
    """Returns the split whose pieces `cat` joins, if it joins them all in order and nothing else reads them."""
    pieces: Any = cat.args[0] if cat.target == aten.cat.default else []
    if not pieces or any(piece.target is not operator.getitem or len(piece.users) > 1 for piece in pieces):
        return None
    split = pieces[0].args[0]
    is_whole = [piece.args for piece in pieces] == [(split, number) for number in range(len(_value(split)))]
    return split if split.target == aten.split.Tensor and is_whole and len(split.users) == len(pieces) else None


def _views_of(node: Node) -> Iterator[Node]:
    for user in filter(is_view, node.users):
        yield user
        yield from _views_of(user)


def _rows_behind(node: Any) -> Node:
    """Returns what `node` is a reshape of, with the same last dim."""
    while node.target in RESHAPES and _value(node.args[0]).shape[-1:] == _value(node).shape[-1:]:
        node = node.args[0]
    return node


def _is_gathered(node: Any) -> bool:
    """Returns whether a matmul's operand comes from an all-gather, with which it is fused instead."""
    node = _rows_behind(node)
    source = (_split_behind(node) or node).all_input_nodes[:1] if node.target == aten.cat.default else [node]
    return any(is_collective(wait.target) for wait in source)


def _multiplies_from_left(node: Node) -> bool:
    views = [node, *_views_of(node)]
    return any(user.target == aten.mm.default and user.args[0] is view for view in views for user in view.users)


def _gather(local: LocalGraph, start: Node, order: dict[Node, int]) -> Fusion | None:
    (wait,), (_, ranks, group) = start.users, start.args
    whole, dim = wait, 0
    for cat in (cat for split in wait.users for piece in split.users for cat in piece.users):
        split = _split_behind(cat)
        if split is not None and list(wait.users) == [split] and not _dim_of(split, 2) and len(split.users) == ranks:
            whole, dim = cat, _dim_of(cat, 1)
    least = transport_of(str(group), is_cpu=False).thresholds.least_gathered_bytes
    if _value(whole).nbytes < least or not 0 <= dim < _value(whole).ndim - 1:
        return None
    views = sorted(_views_of(whole), key=order.__getitem__)
    readers = sorted({user for node in (whole, *views) for user in node.users} - set(views), key=order.__getitem__)

    def steps_to(operand: Any) -> list[Node] | None:
        """Returns the views and casts that must move up for an operand to be at hand."""
        if _is_gathered(operand) and _multiplies_from_left(_rows_behind(operand)):
            return None  # It is this gather's result, or that of one which may move.
        is_early = order[operand] < order[readers[0]]
        if not is_view(operand) and (is_early or operand.target != prims.convert_element_type.default):
            return [] if is_early else None
        earlier = steps_to(operand.args[0])
        return earlier if earlier is None or is_early else [*earlier, operand]

    def can_join(reader: Node) -> bool:
        is_near = local.segments.get(reader) == local.segments.get(readers[0])
        is_product = reader.target == aten.mm.default and _rows_behind(reader.args[0]) is whole
        return is_near and is_product and steps_to(reader.args[1]) is not None

    if not readers or not can_join(readers[0]):
        return None
    products = {reader: steps_to(reader.args[1]) or [] for reader in readers if can_join(reader)}

    def fuse() -> None:
        first, add = readers[0], functools.partial(_add, local, readers[0])
        for step in dict.fromkeys(step for steps in products.values() for step in steps):
            _move(local, step, first)
        weights = [product.args[1] for product in products]
        fused = add(symmetric_ops().fused_all_gather_matmul.default, start.args[0], weights, dim, group)
        gathered, results = add(operator.getitem, fused, 0), add(operator.getitem, fused, 1)
        _replace(whole, gathered, add)
        for view in (view for view in views if order[view] < order[first]):
            _move(local, view, first)
        for number, product in enumerate(products):
            _replace(product, add(operator.getitem, results, number), add)
        _erase(start)

    return fuse


def _scatter(local: LocalGraph, start: Node, order: dict[Node, int]) -> Fusion | None:
    (wait,), group, terms, dim = start.users, start.args[-1], start.all_input_nodes[0], 0
    if (split := _split_behind(terms)) is not None and len(terms.users) == 1 and not _dim_of(terms, 1):
        terms, dim = split.all_input_nodes[0], _dim_of(split, 2)
    product, shape = _rows_behind(terms), _value(terms).shape
    least = transport_of(str(group), is_cpu=False).thresholds.least_scattered_bytes
    if (
        product.target != aten.mm.default
        or _is_gathered(product.args[0])
        or _value(terms).nbytes < least
        or not 0 <= dim < len(shape) - 1
    ):
        return None
    if any(len(node.users) > 1 for node in (product, *_views_of(product)) if node.target != aten.split.Tensor):
        return None

    def fuse() -> None:
        add, (left, right) = functools.partial(_add, local, start), product.args
        rows = add(aten.reshape.default, left, [*shape[:-1], _value(left).shape[1]])
        _replace(wait, add(symmetric_ops().fused_matmul_reduce_scatter.default, rows, right, "sum", dim, group), add)
        _erase(start)

    return fuse


def _move(local: LocalGraph, node: Node, before: Node) -> None:
    before.prepend(node)
    if before in local.segments:
        local.segments[node] = local.segments[before]


def _add(local: LocalGraph, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    _move(local, node := local.module.graph.call_function(op, args, kwargs), before)
    with local.symbols.mode:
        node.meta["val"] = op(*torch.fx.map_arg(args, _value), **kwargs)
    return node


def _replace(old: Node, new: Node, add: Callable[..., Node]) -> None:
    """Replaces a node by a fused op's result. That has the split dim outermost, and what follows expects rows."""
    dense = new if _value(new).is_contiguous() else add(aten.clone.default, new, memory_format=torch.contiguous_format)
    old.replace_all_uses_with(add(aten.view.default, dense, list(_value(old).shape)))


def _erase(dead: Node) -> None:
    """Erases a node and all that follows from it. A wait counts as a side effect, and would otherwise stay."""
    while dead.users:
        _erase(next(iter(dead.users)))
    dead.graph.erase_node(dead)
