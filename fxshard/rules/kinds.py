"""What kind of work a call is, going by its rule."""

from __future__ import annotations

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph
from fxshard.rules.factors import is_float8
from fxshard.rules.ops.pointwise import pointwise
from fxshard.rules.registry import rule_for

aten = torch.ops.aten
_EXACT = (
    aten.amax, aten.amin, aten.cat, aten.constant_pad_nd, aten.embedding, aten.flip, aten.gather, aten.index,
    aten.index_select, aten.max, aten.min, aten.repeat, aten.roll, aten.select_scatter, aten.slice_scatter, aten.sort,
    aten.topk, *(op.overloadpacket for op in (ops.uniform, ops.uniform_part, ops.microbatch, ops.stacked, ops.pin)),
)  # fmt: skip


def is_view(call: Call) -> bool:
    return (rule := rule_for(call.op)) is not None and rule.is_view


def is_heavy(call: Call) -> bool:
    """Returns whether a call is a kernel of its own, which fuses with nothing."""
    return (rule := rule_for(call.op)) is None or rule.flops is not None


def is_elementwise(call: Call) -> bool:
    return (rule := rule_for(call.op)) is not None and (rule.is_view or rule.factors is pointwise)


def is_exact(call: Call) -> bool:
    """Returns whether a call's results have the same bits under any kernel, as it only moves, selects or counts."""
    return getattr(call.op, "overloadpacket", None) in _EXACT or not call.inputs


def is_scaling(call: Call) -> bool:
    """Returns whether a call is of a kind that lies between a tensor and its float8 copy."""
    is_light = is_elementwise(call) or call.op in (aten.max.default, aten.amax.default)
    return is_light and len(call.outputs) == 1 and bool(call.inputs)


def has_float8(graph: Graph) -> bool:
    return any(is_float8(value) for call in graph.calls for value in call.outputs)
