"""The plan for one graph. It names values by number, so that it means the same on every rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from fxshard.cost.timeline import Timeline
from fxshard.ir.graph import Call, Graph, Input, Output, Value
from fxshard.layout import SUM, Layout, Step
from fxshard.plan.actions import Action, Bucket, HostCopies, Numbered, Rerun, Start
from fxshard.rules import Strategy
from fxshard.rules.strategies import Sending

if TYPE_CHECKING:
    from fxshard.plan.pipeline import Pipeline

Held = tuple[Value, Layout]
SAVINGS = ("recomputed", "released", "offloaded", "offloaded_state")  # The fields that trade time for memory.
NEARLY_MATCHES = "it nearly matches "


@dataclass(frozen=True)
class Assignment:
    """All that a solver decides."""

    inputs: tuple[Layout, ...]
    calls: tuple[Strategy, ...]
    outputs: tuple[Layout, ...]
    recomputed: frozenset[int] = frozenset()  # Calls of forward that backward repeats if it needs their results.
    released: frozenset[int] = frozenset()  # Values that forward keeps only in their smallest layout.
    deferred: tuple[tuple[int, int], ...] = ()  # Inputs, each with an axis along which its gradient stays partial.
    offloaded: frozenset[int] = frozenset()  # Values in host memory: inputs for good, and others between the passes.
    offloaded_state: frozenset[int] = frozenset()  # Inputs whose optimizer state is in host memory.

    def result_layouts(self, graph: Graph) -> dict[Input | Output, Layout]:
        return dict(zip([*graph.inputs, *graph.outputs], self.inputs + self.outputs, strict=True))

    def gradient_layouts(self, graph: Graph, layouts: Mapping[Input | Output, Layout]) -> dict[Input | Output, Layout]:
        """Returns the layout of each input's gradient, given the inputs' `layouts`."""
        gradients: dict[Input | Output, Layout] = {edge: gradient_layout(layouts[edge]) for edge in graph.inputs}
        for root, axis in self.deferred:
            gradients[graph.inputs[root]] = gradients[graph.inputs[root]].with_placement(axis, SUM)
        return gradients


@dataclass(frozen=True)
class Staging:
    """How a graph is cut into microbatches and stages."""

    axis: int | None  # Of the stages. None for microbatches alone.
    microbatches: int
    batch_dim: int  # Of the arguments.
    chunks: tuple[int, ...]  # For each call of a microbatch's graph. Chunk c is on stage c modulo the stages.
    splits_backward: bool = False  # The weights' gradients wait until the other stages have what they need.


@dataclass(frozen=True)
class Reshard:
    """One change of a value's layout, which serves all who read it in that layout."""

    value: int
    dtype: torch.dtype
    source: Layout
    target: Layout
    is_backward: bool
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class WithinCall:
    """What the ranks along an axis send each other within a call, such as their totals for a `cumsum`."""

    call: int
    sending: Sending
    is_backward: bool

    @property
    def comm_bytes(self) -> int:
        return self.sending.comm_bytes


@dataclass(frozen=True)
class Fallback:
    """An op that runs whole on every rank, or that narrowly misses a faster form."""

    op: str
    reason: str
    comm_bytes: int  # Sent by each rank to make its inputs whole.
    tensor_bytes: int  # Of its largest tensor.
    source: str

    @property
    def runs_whole(self) -> bool:
        return not self.reason.startswith(NEARLY_MATCHES)


@dataclass
class GraphPlan:
    assignment: Assignment
    reshards: list[Reshard] = field(default_factory=list)
    actions: tuple[list[Action], list[Action]] = field(default_factory=lambda: ([], []))  # Forward, and backward.
    # For each pass, the positions among its actions where a repeated block starts or ends.
    borders: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))
    host_copies: tuple[list[HostCopies], list[HostCopies]] = field(default_factory=lambda: ([], []))
    saved: list[Numbered] = field(default_factory=list)  # What forward keeps for backward.
    within_calls: list[WithinCall] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    fallback_arithmetic_seconds: list[float] = field(default_factory=list)  # For each of those.
    saved_bytes: int = 0  # The memory of `saved`, apart from the inputs and the outputs.
    timeline: Timeline = field(default_factory=Timeline)  # Of both passes.
    optimizer_seconds: float = 0.0  # With what else inputs cost outside the graph.
    flops: float = 0.0  # In products, attention and convolutions, for the whole graph.
    rank_flops: float = 0.0  # The same for the busiest rank.
    gap: float = 0.0  # The share of its cost that a better plan could save at most.
    is_joint: bool = True  # If not, that is known only of plans that differ from this one on a single mesh axis.
    alternatives: dict[int, tuple[Layout, float]] = field(default_factory=dict)  # By input, with the seconds added.
    pipeline: Pipeline | None = None  # Its segments then have all the calls and collectives.
    staged_bytes: int = 0  # What a rank of one of its stages sends.

    def call_of(self, graph: Graph, action: int | Rerun) -> tuple[Call, Strategy]:
        number, strategy = (action, self.assignment.calls[action]) if isinstance(action, int) else action
        return graph.calls[number], strategy

    def steps(self, is_backward: bool) -> list[Action | HostCopies]:
        """Returns the actions of a pass, with its host copies in their places."""
        steps: list[Action | HostCopies] = list(self.actions[is_backward])
        for copies in reversed(self.host_copies[is_backward]):
            steps.insert(copies.position, copies)
        return steps

    @property
    def offloaded_inputs(self) -> set[Numbered]:
        return {held for held in enumerate(self.assignment.inputs) if held[0] in self.assignment.offloaded}

    def watched(self, graph: Graph) -> list[Input | Output]:
        """Returns what must not be written to between the passes. No copy is kept of an input that is offloaded."""
        fetched = {graph.inputs[root] for root, _ in self.offloaded_inputs.intersection(self.saved)}
        return [
            edge for edge in list[Input | Output]([*graph.inputs, *graph.outputs]) if edge.is_watched or edge in fetched
        ]

    @property
    def evicted(self) -> set[Numbered]:
        """The saved tensors that wait for backward in host memory."""
        return {held for copies in self.host_copies[False] for held in copies.evictions}

    def buckets(self, is_backward: bool) -> list[Bucket]:
        return [action.bucket for action in self.actions[is_backward] if isinstance(action, Start)]

    def sends(self, is_backward: bool) -> bool:
        return (
            self.pipeline is not None
            or bool(self.buckets(is_backward))
            or any(sent.is_backward == is_backward for sent in self.within_calls)
        )

    @property
    def step_seconds(self) -> float:
        return self.timeline.now + self.optimizer_seconds

    @property
    def comm_bytes(self) -> int:
        sent: list[Bucket | WithinCall] = [*self.buckets(False), *self.buckets(True), *self.within_calls]
        return self.staged_bytes + sum(item.comm_bytes for item in sent)


def gradient_layout(stored: Layout) -> Layout:
    """Returns the layout of a tensor's gradient. Each rank's share of a partial sum has the whole gradient."""
    return stored.reduced()


def starting_layouts(graph: Graph, plan: GraphPlan, axes: int, is_backward: bool) -> list[Held]:
    """Returns what one pass is given, in order: the constants and the inputs, or what is saved and the tangents."""
    layouts = plan.assignment.result_layouts(graph)
    if not is_backward:
        constants = [(value, Layout.replicated(value.shape, axes)) for value in graph.constants]
        return constants + [(edge.value, layouts[edge]) for edge in graph.inputs]
    values = list(graph.numbering())
    tangents = [(edge.tangent, gradient_layout(layouts[edge])) for edge in graph.outputs if edge.tangent is not None]
    return [(values[number], layout) for number, layout in plan.saved] + tangents


def result_layouts(graph: Graph, assignment: Assignment, is_backward: bool) -> list[tuple[Value, Layout]]:
    """Returns what one pass hands back, and in which layouts."""
    layouts = assignment.result_layouts(graph)
    gradients = assignment.gradient_layouts(graph, layouts)
    return [
        (value, (gradients if kind == "gradient" else layouts)[owner])
        for kind, value, owner in graph.results(is_backward)
    ]
