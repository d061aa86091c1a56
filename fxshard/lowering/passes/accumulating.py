"""Adds a product straight into the input that accumulates it, as a weight's gradient does over microbatches."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard.ir import ops
from fxshard.lowering.passes.checking import is_same_as

aten = torch.ops.aten


def accumulate_in_place(graph: Graph) -> None:
    """Adds a matmul straight into its total, sparing `total.copy_(total + a @ b)` a write, a read and a copy."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        total, new = copy.args[:2]
        if (
            total.op != "placeholder"
            or set(total.users) != {new, copy}
            or len(new.users) > 1
            or new.kwargs
            or copy.users
        ):
            continue
        factors, between = _factors(new, total), [node for node in new.all_input_nodes if node is not total]
        between = between if new.target == aten.add.Tensor else []
        if factors is not None and is_same_as([*between, new, copy], ops.add_product_, (total, *factors)):
            new.target, new.args, new.meta["val"] = ops.add_product_, (total, *factors), None
            for node in (copy, *between):
                graph.erase_node(node)


def _factors(new: Node, total: Node) -> tuple[Any, ...] | None:
    if new.target == aten.addmm.default and new.args[0] is total and total not in new.args[1:]:
        return new.args[1:] if total.meta["val"].ndim == 2 else None
    product: Any = new.args[1] if new.target == aten.add.Tensor and new.args[0] is total else None
    if not isinstance(product, Node) or product.target != aten.mm.default or len(product.users) > 1:
        return None
    if product.meta["val"].dtype != total.meta["val"].dtype or repr(product.meta["val"].shape) != repr(
        total.meta["val"].shape
    ):
        return None
    return product.args
