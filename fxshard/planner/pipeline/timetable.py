"""Orders the runs of all segments, by playing a step through with their predicted times.

Where backward may start early, a stage admits only so many microbatches before it has finished one, which gives 1F1B.
With several chunks on a stage, it admits them in the order of Megatron's interleaved schedule.

Deferred segments fill the time in which a stage would wait. Stage s may owe s of them, so it holds no more microbatches
than the first stage does. That is the zero-bubble schedule ZB-H1 (Qi et al., 2024).
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fxshard.cost.model import CostModel
from fxshard.cost.timeline import Span, Timeline
from fxshard.ir.graph import Graph, Value
from fxshard.layout import Layout
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.pipeline import Message, Pipeline, Port, Run, Segment
from fxshard.planner.memory import held_bytes

_SHORTEST_SECONDS = 1e-9  # A message must come strictly before the end of the run that reads it.
Chunkful = tuple[int, int | None]  # A chunk, and a microbatch.


@dataclass
class Timetable:
    events: tuple[list[Run | Message], list[Run | Message]] = field(default_factory=lambda: ([], []))
    lanes: dict[int, list[Span]] = field(default_factory=lambda: collections.defaultdict(list))  # By stage.
    seconds: float = 0.0
    sending_seconds: dict[int, float] = field(default_factory=lambda: collections.defaultdict(float))  # Exposed.


class _Stalled(Exception):
    """A call needs all microbatches at once."""


def timetable(
    pipeline: Pipeline, holders: Mapping[Value, Iterable[int]], costs: CostModel, tangents: Collection[Value] = ()
) -> Timetable:
    """Orders all runs and messages. `holders` has the stages of the inputs and `tangents` that only some have."""
    flows = _Flows(pipeline, holders, () if pipeline.is_backward_early else tangents)
    passes = [
        [s for s in pipeline.segments if (s.is_backward and not pipeline.is_backward_early) == late]
        for late in (False, True)
    ]
    interleaves = pipeline.microbatches > 1 and any(s.is_returning and s.is_looped for s in passes[0])
    tables = []
    for slack in (0, 1, None) if interleaves else (None,):
        table = Timetable()
        try:
            for is_backward, segments in enumerate(passes):
                _Play(pipeline, flows, costs, segments, None if is_backward else slack, table).run(bool(is_backward))
        except _Stalled:
            continue
        tables.append(table)
        if len(tables) == 2:
            break
    # More microbatches in flight hide a slow link, at a price in memory.
    return tables[-1] if tables[-1].seconds < 0.95 * tables[0].seconds else tables[0]


def chain_seconds(
    forward: Sequence[float],
    backward: Sequence[float],
    cut_bytes: Sequence[float],
    stages: int,
    microbatches: int,
    costs: CostModel,
) -> float:
    """Returns a step's time for chunks that take these times on a microbatch, and hand one tensor on and back."""
    chunks = list(range(len(forward)))
    chain = [(chunk, False, forward[chunk]) for chunk in chunks]
    chain += [(chunk, True, backward[chunk]) for chunk in reversed(chunks) if any(backward)]
    sizes = [*cut_bytes, 0, *reversed(cut_bytes)][: len(chain) - 1]
    ports = [[Port(Value((round(nbytes),), torch.uint8, torch.device("cpu")), is_looped=True)] for nbytes in sizes]
    segments = [
        Segment(chunk % stages, chunk, True, False, is_returning, Graph(), _taking(seconds), reads, makes)
        for (chunk, is_returning, seconds), reads, makes in zip(chain, [[], *ports], [*ports, []], strict=True)
    ]
    layouts = {port.value: Layout.replicated(port.value.shape, 0) for (port,) in ports}
    return timetable(Pipeline(costs.stage_axis, stages, microbatches, segments, layouts, ([], [])), {}, costs).seconds


def _taking(seconds: float) -> GraphPlan:
    return GraphPlan(Assignment((), (), ()), timeline=Timeline(now=seconds))


class _Flows:
    """Who waits for whom, and what is sent."""

    def __init__(self, pipeline: Pipeline, holders: Mapping[Value, Iterable[int]], late: Collection[Value]) -> None:
        """`late` are the arguments that only come with the call of backward."""
        makers = {port.value: (segment, port) for segment in pipeline.segments for port in segment.results}
        # For a segment: those that it waits for, each with whether it needs all of their runs.
        self.needs: dict[Segment, dict[Segment, bool]] = collections.defaultdict(dict)
        # After a segment, or as a stage begins forward or backward.
        self.sends: dict[Segment | tuple[int, bool], dict[int, dict[Port, None]]] = collections.defaultdict(dict)
        delivered = (pair for items in pipeline.deliveries for item in items for pair in item.items())
        wants = [
            (segment.stage, port.value, segment)
            for segment in pipeline.segments
            for port in segment.reads
            if not port.fold
        ]
        for stage, value, reader in [*wants, *((stage, value, None) for stage, value in delivered)]:
            if value in makers:
                maker, port = makers[value]
                if reader is not None:
                    is_barrier = not (port.is_looped and reader.is_looped)
                    self.needs[reader][maker] = self.needs[reader].get(maker, False) or is_barrier
                if maker.stage != stage:
                    self.sends[maker].setdefault(stage, {})[Port(value, port.is_looped)] = None
            elif value in holders and stage not in holders[value]:
                self.sends[min(holders[value]), value in late].setdefault(stage, {})[Port(value)] = None
        # Draws keep their order.
        for stage in range(pipeline.stages):
            drawing = [s for s in pipeline.segments if s.stage == stage and s.draws]
            for earlier, later in itertools.pairwise(sorted(drawing, key=lambda segment: segment.draws)):
                self.needs[later][earlier] = True


class _Play:
    def __init__(
        self,
        pipeline: Pipeline,
        flows: _Flows,
        costs: CostModel,
        segments: Sequence[Segment],
        slack: int | None,
        table: Timetable,
    ) -> None:
        self._pipeline, self._flows, self._costs, self._table, self._slack = pipeline, flows, costs, table, slack
        self._stages, self._numbers = (
            range(pipeline.stages),
            {segment: number for number, segment in enumerate(segments)},
        )
        self._runs = {
            s: [Run(s, i) for i in (range(pipeline.microbatches) if s.is_looped else [None])] for s in segments
        }
        self._left = {segment: len(runs) for segment, runs in self._runs.items()}
        self._followers: dict[Segment, list[tuple[Segment, bool]]] = collections.defaultdict(list)
        self._unmet, self._earliest = collections.Counter[Run](), collections.defaultdict[Run, float](float)
        for segment in segments:
            for needed, is_barrier in flows.needs[segment].items():
                if needed in self._runs:
                    self._followers[needed].append((segment, is_barrier))
                    self._unmet.update(self._runs[segment])
        self._ready = [
            {run: None for s in segments if s.stage == stage for run in self._runs[s] if not self._unmet[run]}
            for stage in self._stages
        ]
        self._clocks, self._links = (
            [table.seconds] * pipeline.stages,
            collections.defaultdict[tuple[int, int], float](float),
        )
        self._gathered = [dict[int, float]() for _ in self._stages]  # When each axis is free of background segments.
        self._urgent = {segment for segment in segments if segment.is_looped or self._leads_to_a_loop(segment)}

        returning = [s for s in segments if s.is_looped and s.is_returning and not s.is_deferred]
        self._unfinished = collections.Counter[Chunkful](
            (s.chunk, i) for s in returning for i in range(pipeline.microbatches)
        )
        admitted = {
            (s.chunk, i) for s in segments if s.is_looped and not s.is_returning for i in range(pipeline.microbatches)
        }
        order = sorted(admitted & set(self._unfinished), key=lambda pair: (pair[1] // pipeline.stages, *pair))
        self._queues = [
            collections.deque(pair for pair in order if pair[0] % pipeline.stages == stage) for stage in self._stages
        ]
        self._waiting: set[Chunkful] = set() if slack is None else set(order)
        self._in_flight = [set[Chunkful]() for _ in self._stages]
        self._rounds = max((chunk // pipeline.stages + 1 for chunk, _ in order), default=1)

    def _leads_to_a_loop(self, segment: Segment) -> bool:
        reached, pending = set(), [segment]
        while pending:
            for follower, _ in self._followers[pending.pop()]:
                if follower.is_looped:
                    return True
                pending += [follower] * (follower not in reached)
                reached.add(follower)
        return False

    def _room(self, stage: int) -> int:
        later = self._pipeline.stages - 1 - stage
        if self._rounds == 1:
            return 1 + later * (1 + (self._slack or 0))
        return 1 + later * (2 + (self._slack or 0)) + (self._rounds - 1) * self._pipeline.stages

    def _next(self, stage: int) -> tuple[float, Run] | None:
        """Returns when the stage can start its next run, and which run that is."""
        queue, has_room = self._queues[stage], len(self._in_flight[stage]) < self._room(stage)
        owed = {(run.segment.chunk, run.microbatch) for run in self._ready[stage] if run.segment.is_deferred}

        def is_admitted(run: Run) -> bool:
            pair = (run.segment.chunk, run.microbatch)
            return run.segment.is_returning or pair not in self._waiting or (has_room and pair == queue[0])

        def priority(run: Run) -> tuple[float, ...]:
            segment, index = run.segment, run.microbatch or 0
            chunk = -segment.chunk if segment.is_returning else segment.chunk
            order = (
                (segment.is_returning, index // self._pipeline.stages, chunk, index)
                if segment.is_looped
                else (-1, 0, 0, 0)
            )
            return (
                max(self._clocks[stage], self._earliest[run]),
                segment not in self._urgent,
                segment.is_deferred * (-1 if len(owed) > stage else 1),
                *order,
                self._numbers[segment],
            )

        best = min(filter(is_admitted, self._ready[stage]), key=priority, default=None)
        return None if best is None else (priority(best)[0], best)

    def run(self, is_backward: bool) -> None:
        events, timed = self._table.events[is_backward], list[tuple[float, int, list[Run | Message]]]()
        for stage in self._stages:
            for receiver, ports in self._flows.sends[stage, is_backward].items():
                events.append(Message(stage, receiver, tuple(port.slot(None) for port in ports)))
                self._clocks[receiver] = max(self._clocks[receiver], self._send(stage, receiver, list(ports)))
        upcoming = [self._next(stage) for stage in self._stages]
        while any(upcoming):
            start, run = min(filter(None, upcoming), key=lambda choice: choice[0])
            messages, woken = self._do(run, start)
            timed.append((self._table.lanes[run.segment.stage][-1].stop, len(timed), [run, *messages]))
            for stage in woken:
                upcoming[stage] = self._next(stage)
        if any(self._left.values()):
            raise _Stalled
        events += [event for *_, group in sorted(timed, key=lambda row: row[:2]) for event in group]
        self._table.seconds = max(
            itertools.chain(self._clocks, self._links.values(), *map(dict.values, self._gathered))
        )

    def _do(self, run: Run, start: float) -> tuple[list[Message], set[int]]:
        (segment, index), stage = run, run.segment.stage
        timeline, gathered = segment.plan.timeline, self._gathered[stage]
        # Gathers follow each other, and a collective waits for those before it along its axis.
        first = max([start, *(gathered[axis] for axis in gathered if segment.is_background or axis in segment.axes)])
        stop = first + max(_SHORTEST_SECONDS, timeline.now)
        if segment.is_background:
            gathered.update(dict.fromkeys(segment.axes, stop))
            first, hidden = start, self._costs.hardware.overlap * timeline.exposed_seconds
            self._clocks[stage] = start + max(_SHORTEST_SECONDS, timeline.now - hidden)
        else:
            self._clocks[stage] = stop
        name = f"backward{' for the weights' * segment.is_deferred}" if segment.is_returning else "forward"
        self._table.lanes[stage].append(Span(first, self._clocks[stage], name if index is None else f"{name} {index}"))
        del self._ready[stage][run]
        self._left[segment] -= 1
        self._admit(run)

        is_last, messages, arrivals = not self._left[segment], [], {stage: stop}
        for receiver, ports in self._flows.sends[segment].items():
            if due := [port for port in ports if port.is_looped or is_last]:
                messages.append(Message(stage, receiver, tuple(port.slot(index) for port in due)))
                arrivals[receiver] = self._send(stage, receiver, due)
        woken = {stage}
        for follower, is_barrier in self._followers[segment]:
            for waiting in ([] if not is_last else self._runs[follower]) if is_barrier else [Run(follower, index)]:
                self._earliest[waiting] = max(self._earliest[waiting], arrivals.get(follower.stage, stop))
                self._unmet[waiting] -= 1
                if not self._unmet[waiting]:
                    self._ready[follower.stage][waiting] = None
                    woken.add(follower.stage)
        return messages, woken

    def _admit(self, run: Run) -> None:
        pair, stage = (run.segment.chunk, run.microbatch), run.segment.stage
        if run.segment.is_deferred:
            return
        if run.segment.is_looped and run.segment.is_returning:
            self._unfinished[pair] -= 1
            if not self._unfinished[pair]:
                self._in_flight[stage].discard(pair)
        elif pair in self._waiting:
            self._waiting.remove(pair)
            self._queues[stage].popleft()
            self._in_flight[stage].update([pair] if self._unfinished[pair] else ())

    def _send(self, sender: int, receiver: int, ports: Sequence[Port]) -> float:
        """Returns when it arrives."""
        assert self._pipeline.axis is not None
        link = self._costs.hardware.pair(self._pipeline.axis, self._costs.mesh.shape)
        nbytes = sum(held_bytes(port.value, self._pipeline.layouts[port.value]) for port in ports)
        seconds, start = (
            link.seconds + nbytes / link.bytes_per_second,
            max(self._clocks[sender], self._links[sender, receiver]),
        )
        exposed = (1 - self._costs.hardware.overlap) * seconds
        self._clocks[sender] += exposed
        self._table.sending_seconds[sender] += exposed
        self._links[sender, receiver] = start + seconds
        return start + seconds
