"""A plan with stages or microbatches: small graphs with plans of their own, and one order of runs and messages."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxshard.ir.graph import Graph, Value
from fxshard.layout import Layout
from fxshard.plan.graph_plan import GraphPlan

Slot = tuple[Value, int | None]  # With the microbatch, if the value exists once for each.
Fold = Literal["sum", "max", "min", "last"]


class Port(NamedTuple):
    """What a segment reads or makes."""

    value: Value
    is_looped: bool = False
    dim: int | None = None  # A run has only its microbatch's index of this dim.
    fold: Fold | None = None  # The runs accumulate into it.

    def slot(self, microbatch: int | None) -> Slot:
        return self.value, microbatch if self.is_looped else None


@dataclass(eq=False)
class Segment:
    """Calls that one stage runs without waiting for another. Its graph has a forward pass only."""

    stage: int
    chunk: int
    is_looped: bool
    is_backward: bool  # It is part of autograd's backward pass.
    is_returning: bool  # That, or of a backward pass that the compiled function holds itself.
    graph: Graph
    plan: GraphPlan
    reads: list[Port]  # For its graph's inputs.
    makes: list[Port]  # For its outputs, and then for what its plan saves.
    transient_bytes: int = 0  # What a run needs at its peak beyond its inputs.
    draws: int = 0  # If it draws from torch's generator, its place among the segments that do, from 1.
    is_deferred: bool = False  # It is the part of a microbatch's backward that no other chunk waits for.
    is_background: bool = False  # It gathers weights, and the stage goes on until it needs them.

    @property
    def results(self) -> list[Port]:
        return [*self.makes, *(port for port in self.reads if port.fold)]

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The mesh axes along which it sends."""
        within = (sent.sending.axis for sent in self.plan.within_calls)
        return frozenset([*within, *(bucket.transfers[0].step.axis for bucket in self.plan.buckets(False))])


class Run(NamedTuple):
    segment: Segment
    microbatch: int | None


class Message(NamedTuple):
    sender: int
    receiver: int
    slots: tuple[Slot, ...]


Delivery = dict[int, Value]  # One result of a pass, for each stage that is to have it.


@dataclass
class Pipeline:
    axis: int | None
    stages: int
    microbatches: int
    segments: list[Segment]
    layouts: dict[Value, Layout]  # Within a stage, of all that ports name.
    deliveries: tuple[list[Delivery], list[Delivery]]  # For forward and backward, in the order of `Graph.results`.
    # Backward runs within forward, for a tangent of one, and autograd's call only scales the gradients.
    is_backward_early: bool = False
    # For each pass. All ranks keep to this one order of messages, so no two can be waiting for each other.
    events: tuple[list[Run | Message], list[Run | Message]] = field(default_factory=lambda: ([], []))

    def events_of(self, stage: int, is_backward: bool) -> list[Run | Message]:
        return [
            event
            for event in self.events[is_backward]
            if (event.segment.stage == stage if isinstance(event, Run) else stage in event[:2])
        ]

    def segments_of(self, stage: int) -> list[Segment]:
        """Returns the segments of one stage, in the order of their first runs."""
        events = (event for is_backward in (False, True) for event in self.events_of(stage, is_backward))
        return list(dict.fromkeys(event.segment for event in events if isinstance(event, Run)))

    def delivered(self, stage: int, is_backward: bool) -> list[Slot]:
        return [(item[stage], None) for item in self.deliveries[is_backward] if stage in item]


def touched(event: Run | Message) -> Iterator[Slot]:
    if isinstance(event, Message):
        return iter(event.slots)
    return (port.slot(event.microbatch) for port in (*event.segment.reads, *event.segment.makes))


def last_uses(events: Sequence[Run | Message], kept: Sequence[Slot]) -> list[list[Slot]]:
    """Returns for each event the slots that no later one touches."""
    seen, dying = set(kept), []
    for event in reversed(events):
        dying.append([slot for slot in dict.fromkeys(touched(event)) if slot not in seen])
        seen.update(dying[-1])
    return dying[::-1]
