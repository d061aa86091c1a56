"""The plan for one graph. It names values by number, so that it means the same on every rank."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from fxshard.cost import CostModel
from fxshard.graph import Call, Graph, Input, Output, Value
from fxshard.layout import Layout, Step, route
from fxshard.rules import Strategy, analyse


@dataclass(frozen=True)
class Assignment:
    """All that a solver decides."""

    inputs: tuple[Layout, ...]
    calls: tuple[Strategy, ...]
    outputs: tuple[Layout, ...]

    def result_layouts(self, graph: Graph) -> dict[Input | Output, Layout]:
        return dict(zip([*graph.inputs, *graph.outputs], self.inputs + self.outputs, strict=True))


@dataclass(frozen=True)
class Move:
    """One change of a value's layout, which serves all who read it in that layout."""

    value: int
    dtype: torch.dtype
    source: Layout
    target: Layout
    is_backward: bool
    steps: tuple[Step, ...]

    @property
    def comm_bytes(self) -> int:
        return round(sum(step.sent_elements for step in self.steps) * self.dtype.itemsize)


@dataclass(frozen=True)
class Fallback:
    """An op that runs whole on every rank."""

    op: str
    reason: str
    comm_bytes: int  # Sent by each rank to make its inputs whole.
    tensor_bytes: int  # Of its largest tensor.
    source: str


@dataclass
class GraphPlan:
    assignment: Assignment
    moves: list[Move] = field(default_factory=list)
    saved: list[tuple[int, Layout]] = field(default_factory=list)  # What forward keeps for backward.
    fallbacks: list[Fallback] = field(default_factory=list)
    step_seconds: float = 0.0
    flops: float = 0.0  # In products, attention and convolutions, for the whole graph.
    rank_flops: float = 0.0  # The same for the busiest rank.
    timings: dict[str, float] = field(default_factory=dict)

    @property
    def comm_bytes(self) -> int:
        return sum(move.comm_bytes for move in self.moves)


def gradient_layout(stored: Layout) -> Layout:
    """Each term of a partial sum has the whole gradient."""
    return stored.reduced()


def assemble(graph: Graph, assignment: Assignment, costs: CostModel) -> GraphPlan:
    """Works out the changes of layout that an assignment needs, in the order in which they run."""
    schedule = _Schedule(graph, GraphPlan(assignment), costs)
    layouts = assignment.result_layouts(graph)
    for given in graph.inputs:
        schedule.make(given.value, layouts[given])
        schedule.plan.step_seconds += costs.holding_seconds(given.value, layouts[given], is_trained=False)
    for value in graph.constants:
        schedule.make(value, Layout.replicated(value.shape, costs.mesh.ndim))
    for is_backward in (False, True):
        schedule.is_backward = is_backward
        for output in graph.outputs:
            if is_backward and output.tangent is not None:
                schedule.make(output.tangent, gradient_layout(layouts[output]))
        for call, strategy in zip(graph.calls, assignment.calls, strict=True):
            if call.is_backward == is_backward:
                schedule.run(call, strategy)
        for value, layout in result_layouts(graph, assignment, is_backward):
            schedule.need(value, layout)
    return schedule.plan


def result_layouts(graph: Graph, assignment: Assignment, is_backward: bool) -> list[tuple[Value, Layout]]:
    """What one pass hands back, and in which layouts."""
    layouts = assignment.result_layouts(graph)
    return [
        (value, gradient_layout(layouts[owner]) if kind == "gradient" else layouts[owner])
        for kind, value, owner in graph.results(is_backward)
    ]


class _Schedule:
    def __init__(self, graph: Graph, plan: GraphPlan, costs: CostModel) -> None:
        self.plan, self.costs, self.numbers = plan, costs, graph.numbering()
        self.is_backward = False
        self._at_hand: dict[Value, dict[Layout, bool]] = {}  # For each layout, whether backward has it.

    def make(self, value: Value, layout: Layout) -> None:
        self._at_hand.setdefault(value, {})[layout] = self.is_backward

    def need(self, value: Value, layout: Layout) -> int:
        """Returns the bytes that this sends."""
        at_hand = self._at_hand[value]
        source = min(at_hand, key=lambda known: self.costs.move_seconds(known, layout, value.dtype))
        if self.is_backward and not at_hand[source]:
            at_hand[source] = True
            self.plan.saved.append((self.numbers[value], source))
        if source == layout:
            return 0
        steps = route(source, layout, self.costs.mesh)
        self.plan.moves.append(Move(self.numbers[value], value.dtype, source, layout, self.is_backward, steps))
        self.plan.step_seconds += self.costs.move_seconds(source, layout, value.dtype)
        self.make(value, layout)
        return self.plan.moves[-1].comm_bytes

    def run(self, call: Call, strategy: Strategy) -> None:
        comm_bytes = sum(self.need(value, layout) for value, layout in zip(call.inputs, strategy.inputs, strict=True))
        for value, layout in zip(call.outputs, strategy.outputs, strict=True):
            self.make(value, layout)
        analysis = analyse(call)
        self.plan.step_seconds += self.costs.compute_seconds(call, analysis, strategy)
        if analysis.rule is None:
            largest = max((value.nbytes for value in call.inputs + call.outputs), default=0)
            self.plan.fallbacks.append(Fallback(str(call.op), analysis.reason, comm_bytes, largest, call.source))
        elif analysis.rule.flops is not None:
            self.plan.flops += analysis.rule.flops(call)
            self.plan.rank_flops += analysis.rule.flops(call) * strategy.share
