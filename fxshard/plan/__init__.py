"""What was decided, as data, text and HTML."""

from fxshard.plan.graph_plan import Assignment, Fallback, GraphPlan
from fxshard.plan.plan import Plan

__all__ = ["Assignment", "Fallback", "GraphPlan", "Plan"]
