"""Keeps the replicas of a weight identical.

A gradient that every rank computes for itself may differ between them in its last bits. An optimizer would add those
differences up, and Adam magnifies them. So the plan ends with a collective for each such gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fxshard.cost.model import CostModel
from fxshard.ir.graph import Call, Graph, Value
from fxshard.layout import REPLICATE, Step
from fxshard.plan.graph_plan import Held
from fxshard.rules.kinds import is_elementwise


def drifting_values(graph: Graph, trained: Collection[int], costs: CostModel) -> set[Value]:
    """For the solver: results that may differ between replicas, and are a gradient but for elementwise calls."""
    reached, drifting = {graph.inputs[index].gradient for index in trained}, set[Value]()
    for call in reversed(graph.calls):
        if call.is_backward and (made := reached.intersection(call.outputs)):
            drifting.update(filter(None, made) if costs.may_differ(call) else ())
            reached.update(call.inputs if is_elementwise(call) else ())
    return drifting


class Drift:
    """Follows a plan, to find the axes along which the replicas of each tensor may differ."""

    def __init__(self, costs: CostModel) -> None:
        self._costs, self._axes = costs, dict[Held, frozenset[int]]()

    def axes_of(self, held: Held) -> frozenset[int]:
        return self._axes.get(held, frozenset())

    def call(self, call: Call, reads: Iterable[Held], makes: Iterable[Held]) -> None:
        inherited, may_differ = frozenset[int]().union(*map(self.axes_of, reads)), self._costs.may_differ(call)
        for value, layout in makes if may_differ or inherited else ():
            replicated = frozenset(axis for axis, placement in enumerate(layout.placements) if placement == REPLICATE)
            self._axes[value, layout] = replicated if may_differ else replicated & inherited

    def step(self, value: Value, step: Step) -> None:
        self._axes[value, step.target] = self.axes_of((value, step.source)) - {step.axis}
