"""What kind of work a call is, going by its rule."""

from __future__ import annotations

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call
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
