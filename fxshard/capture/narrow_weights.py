"""Tells the partitioner to keep weights for backward in their narrowest form, in which they also travel."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxshard.capture.signature import Root


def keep_weights_narrow(joint: GraphModule, roots: Sequence[Root]) -> None:
    pairs = zip(joint.graph.find_nodes(op="placeholder"), roots, strict=False)
    weights = {node: root for node, root in pairs if root.is_parameter}
    frozen = {node for node, root in weights.items() if not root.requires_grad}
    # Saving a dequantized weight would undo its quantization.
    quantized = {node for node in frozen if _holds_codes(weights[node].geometry.dtype)}
    for node in _made_from(frozen, joint) if quantized else ():
        if not quantized.isdisjoint(node.all_input_nodes):
            quantized.add(node)
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
    # A checkpoint would find each scale of float8 training again, and send the weight again.
    for node in _made_from(weights, joint):
        is_float8 = (
            (dtype := getattr(node.meta.get("val"), "dtype", None)) and dtype.is_floating_point and dtype.itemsize == 1
        )
        if (
            is_float8
            and "recompute" in node.meta
            and node not in quantized
            and not getattr(node.target, "is_view", False)
        ):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _made_from(sources: Collection[Node], joint: GraphModule) -> Iterator[Node]:
    """Yields the calls whose results depend on nothing but `sources`."""
    known = set(sources)
    for node in joint.graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if node.op not in ("placeholder", "output") and not is_random and known.issuperset(node.all_input_nodes):
            known.add(node)
            yield node


def _holds_codes(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)
