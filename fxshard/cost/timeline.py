"""Predicted time as a timeline: a rank computes one thing at a time, and each of its links carries one collective."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

COMPUTE = "compute"


class Span(NamedTuple):
    start: float
    stop: float
    what: str


@dataclass
class Timeline:
    overlap: float = 0.0  # As in `Hardware`.
    now: float = 0.0
    compute_seconds: float = 0.0
    lanes: dict[str, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))

    @property
    def exposed_seconds(self) -> float:
        """The time that communication adds to the computing."""
        return max(0.0, self.now - self.compute_seconds)

    @property
    def hidden_seconds(self) -> float:
        sending = sum(span.stop - span.start for name, spans in self.lanes.items() if name != COMPUTE for span in spans)
        return max(0.0, sending - self.exposed_seconds)

    def compute(self, seconds: float, what: str) -> None:
        lane, start = self.lanes[COMPUTE], self.now
        if lane and lane[-1][1:] == (start, what):
            start = lane.pop().start
        self.now += seconds
        self.compute_seconds += seconds
        lane.append(Span(start, self.now, what))

    def send(self, link: str, seconds: float, what: str) -> float:
        """Starts a collective, and returns when it will be done. What cannot overlap delays the computing at once."""
        done = self.copy(link, seconds, what)
        self.now += (1 - self.overlap) * seconds
        return done

    def copy(self, link: str, seconds: float, what: str) -> float:
        """Starts a transfer that delays no computing, as a GPU's copy engines do, and returns when it will be done."""
        lane = self.lanes[link]
        start = max(self.now, lane[-1].stop if lane else 0.0)
        lane.append(Span(start, start + seconds, what))
        return start + seconds

    def wait(self, until: float) -> None:
        self.now = max(self.now, until)
