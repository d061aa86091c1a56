"""The seam between deciding and doing: solved and random plans are lowered in the same way."""

from fxshard.plan.assembly import assemble
from fxshard.plan.graph_plan import Assignment, Fallback, GraphPlan, Move
from fxshard.plan.plan import Plan

__all__ = ["Assignment", "Fallback", "GraphPlan", "Move", "Plan", "assemble"]
