"""Compares the operator for experts with the calls that it replaces, on a few narrow tokens."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.numbers import hint
from fxshard.capture.repeats import structure
from fxshard.ir import graph as ir
from fxshard.ir.samples import difference, objection, sample
from fxshard.rules.ops.grouped import grouped
from fxshard.rules.registry import rule_for

_TOKENS, _WIDTH = 16, 8  # Grouped products need rows of whole 16 bytes.


def experts_objection(
    nodes: Collection[Node], result: Node, operands: Sequence[Any], count: int, replacement: Any
) -> str:
    """Returns why the rewrite of experts is wrong, or "". `operands` are the tokens, choices, weights and biases."""
    graph = Graph()
    inputs = [graph.placeholder(f"input_{number}") for number in range(len(operands))]
    copies = {operand: copy for operand, copy in zip(operands, inputs, strict=True) if operand is not None}
    for node in sorted(set(nodes) - copies.keys()):
        if not copies.keys() >= set(node.all_input_nodes):
            return "its calls read something besides the tokens, their choices and the weights"
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        copy.args, copy.kwargs = torch.fx.node.map_aggregate((copy.args, copy.kwargs), _on_cpu)
        if node.target is torch.histc or node.target == "histc":  # Only CUDA's takes integers.
            with graph.inserting_before(copy):
                copy.update_arg(0, graph.call_method("float", copy.args[:1]))
    graph.output(copies[result])
    module = GraphModule({}, graph)
    examples: list[Any] = [operand and operand.meta["example_value"] for operand in operands]
    (experts, _, hidden), inner = map(hint, examples[2].shape), hint(examples[3].shape[1])
    shapes = [(_TOKENS, _WIDTH), (_TOKENS * count,), (experts, _WIDTH, hidden), (experts, inner, _WIDTH)]
    shapes += [(experts, hidden), (experts, _WIDTH)]
    kinds = tuple(None if like is None else (shape, like.dtype) for shape, like in zip(shapes, examples, strict=True))

    def find() -> str:
        return difference(
            module, replacement, [kind and sample(*kind, seed, experts) for seed, kind in enumerate(kinds)]
        )

    return objection("a mixture of experts", (structure(module), kinds, repr(replacement)), find)


def _on_cpu(argument: Any) -> Any:
    is_device = isinstance(argument, torch.device) or (isinstance(argument, str) and argument.startswith("cuda"))
    return "cpu" if is_device else argument


def note_unmatched_experts(graph: ir.Graph) -> None:
    """Marks the grouped matmuls that are still behind a sort, so that the plan lists them as near matches."""
    is_sorted = False
    for call in graph.calls:
        is_sorted |= getattr(call.op, "overloadpacket", None) == torch.ops.aten.sort
        if is_sorted and not call.is_backward and (rule := rule_for(call.op)) is not None and rule.factors is grouped:
            call.missed = (
                "a mixture of experts whose tokens go to their experts' ranks, but every rank sorts all tokens"
            )
