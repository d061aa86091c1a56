"""What kind of work a call is, going by its rule."""

from __future__ import annotations

from fxshard.ir.graph import Call
from fxshard.rules.ops.pointwise import pointwise
from fxshard.rules.registry import rule_for


def is_view(call: Call) -> bool:
    return (rule := rule_for(call.op)) is not None and rule.is_view


def is_heavy(call: Call) -> bool:
    """Whether a call is a kernel of its own, which fuses with nothing."""
    return (rule := rule_for(call.op)) is None or rule.flops is not None


def is_elementwise(call: Call) -> bool:
    return (rule := rule_for(call.op)) is not None and (rule.is_view or rule.factors is pointwise)
