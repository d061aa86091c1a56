"""Keeps the replicas of a tensor identical wherever a difference in their last bits would grow.

What every rank computes for itself may be rounded differently on each: kernels add with atomics, and each rank tunes
its own. An optimizer would add such differences up, a top-k would send a token to other experts on two ranks, and the
program would take other branches. So the plan gives all replicas the first one's bits, by a collective, for gradients,
for what a decision reads, and for what leaves the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fxshard.cost.flow import Flow
from fxshard.cost.model import CostModel
from fxshard.ir.graph import Call, Graph, Value
from fxshard.layout import REPLICATE, Step
from fxshard.plan.graph_plan import Held
from fxshard.rules.kinds import is_elementwise, is_view


def decisive_values(graph: Graph) -> set[Value]:
    """Returns the floats that decide indices or masks, unless those only gate a gradient, as ReLU's does."""
    of_tangents = set(graph.arguments(backward=True))
    for call in graph.calls:
        of_tangents.update(call.outputs if of_tangents.intersection(call.inputs) else ())
    matters = {value for is_backward in (False, True) for _, value, _ in graph.results(is_backward)}
    decisive = set[Value]()
    for call in reversed(graph.calls):
        decides = any(value in matters and not _is_rounded(value) for value in call.outputs) and not call.is_random
        if decides or call.borders:  # A body takes its inputs to be the same on all ranks.
            decisive.update(filter(_is_rounded, call.inputs))
        if not matters.isdisjoint(call.outputs) if is_view(call) else of_tangents.isdisjoint(call.inputs):
            matters.update(call.inputs)
    return decisive


def _is_rounded(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def agreed_results(graph: Graph, trained: Collection[int], flow: Flow) -> set[Value]:
    """Outputs, weights' gradients, and inputs that are updated all over. A cache would be sent whole for one row."""
    written = (
        value for is_backward in (False, True) for kind, value, _ in graph.results(is_backward) if kind == "write"
    )
    results = {value for value in written if (maker := flow.maker(flow.base(value))) and is_elementwise(maker)}
    results.update(output.value for output in graph.outputs)
    return results | set(filter(None, (graph.inputs[root].gradient for root in trained)))


def drifting_values(graph: Graph, trained: Collection[int], costs: CostModel, flow: Flow) -> set[Value]:
    """Returns the results that may differ between replicas, and must agree but for elementwise calls."""
    reached, drifting = decisive_values(graph) | agreed_results(graph, trained, flow), set[Value]()
    for call in reversed(graph.calls):
        if made := reached.intersection(call.outputs):
            drifting.update(filter(_is_rounded, made) if costs.may_differ(call) else ())
            reached.update(call.inputs if is_elementwise(call) or not costs.may_differ(call) else ())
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
            self._axes[value, layout] = replicated if may_differ and _is_rounded(value) else replicated & inherited

    def step(self, value: Value, step: Step) -> None:
        self._axes[value, step.target] = self.axes_of((value, step.source)) - {step.axis}
