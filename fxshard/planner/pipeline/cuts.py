"""Cuts a graph into chunks of balanced time and weights, where little crosses from one to the next.

Forward is cut in its own order. Each call of backward goes with the call of forward that it belongs to.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import random
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from fxshard.cost.flow import Flow
from fxshard.cost.model import CostModel
from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Value
from fxshard.planner.pipeline.timetable import chain_seconds
from fxshard.planner.schemes import weight_sources
from fxshard.rules import Strategy
from fxshard.rules.kinds import is_elementwise, is_heavy, is_view

ANYWHERE = -1  # In place of a chunk: each stage that needs the call runs it for itself.
_MOST_PLACES = 1000  # At which a cut is considered.
_POWER = 8  # Chunks' times are summed to this power, which favours the slowest and still evens out the rest.
WEIGHT_SLACK = 0.09  # Of a stage's share of the weights.
_REPEATED_WIDTH = 16  # A cut within a checkpoint makes backward wait for the stage before it too.
_WIDTH_PRICE = 0.02  # Of a chunk's time, for a cut of the usual width. It keeps cuts narrow on any link.
_EXCESS_PRICE = 0.4  # The same for each further such width, so a cut goes within a layer only to even out much.


def is_remade(call: Call) -> bool:
    """Returns whether a call is so cheap, like a view, that whoever reads its result makes that anew."""
    return is_view(call) and call.op not in (ops.pin, ops.attention_results)


def is_shared_draw(call: Call) -> bool:
    """Returns whether every stage makes this random draw, which keeps their generators in step."""
    return call.is_random and not call.draws_by_shard


def movable_calls(graph: Graph, staged: Collection[int]) -> set[Call]:
    """Returns the calls that any stage can run: views, casts of weights, and light work on what all have."""
    bound, weights, movable = {graph.inputs[root].value for root in staged}, weight_sources(graph, staged), set[Call]()
    for call in graph.calls:
        is_free = is_shared_draw(call) or (bound.isdisjoint(call.inputs) and not (is_heavy(call) and call.outputs))
        if is_free or is_remade(call) or (call.outputs and call.outputs[0] in weights):
            movable.add(call)
        bound.update(() if is_free else call.outputs)
    return movable


def turning_point(graph: Graph, weights: Collection[int]) -> int:
    """Returns the number of the first call of backward, even if the compiled function differentiates by itself."""
    sources, latest, seen = weight_sources(graph, weights), None, set[int]()
    for number, call in enumerate(graph.calls):
        read = {sources[value] for value in call.inputs if value in sources} if is_heavy(call) else set()
        if call.is_backward or (not graph.has_backward and latest in read and len(seen) > 1):
            return number
        latest = max(read - seen, default=latest)
        seen |= read
    return len(graph.calls)


class Cutter:
    def __init__(self, graph: Graph, staged: Collection[int], weights: Collection[int], costs: CostModel) -> None:
        self._graph, self._costs, self._staged = graph, costs, staged
        self._movable, self._turn = movable_calls(graph, staged), turning_point(graph, weights)
        self._makers = {value: call for call in graph.calls for value in call.outputs}
        self._forward = [call for call in graph.calls[: self._turn] if call not in self._movable]
        self._places = {call: place for place, call in enumerate(self._forward)}
        self._sources: dict[Value, frozenset[Value]] = {}
        self._readers: dict[Value, list[int]] = collections.defaultdict(list)  # By their places in forward.
        for call in graph.calls:
            read = frozenset[Value]().union(*map(self._behind, call.inputs))
            if call in self._movable:
                is_new = not read or (not is_remade(call) and read.isdisjoint(graph.inputs[r].value for r in staged))
                self._sources.update(
                    (v, frozenset([v]) if is_new and not call.is_backward else read) for v in call.outputs
                )
            for value in read if call in self._places else ():
                self._readers[value].append(self._places[call])
        self._originals: dict[Call, Call] = {}  # For the calls that `checkpoint` repeats in backward.
        self._weights = {graph.inputs[root].value for root in staged}
        self._attach_backward()
        self._measure(weights)

    def _behind(self, value: Value) -> frozenset[Value]:
        """Returns what must be at hand to make a value anew. A value that every stage can make stands for itself."""
        return self._sources.get(value, frozenset([value]))

    def _reads(self, call: Call) -> set[Value]:
        return set[Value]().union(*map(self._behind, call.inputs))

    def _attach_backward(self) -> None:
        owners, last = self._gradient_makers(), max(0, len(self._forward) - 1)
        returning = [call for call in self._graph.calls[self._turn :] if call not in self._movable]
        gradients = dict.fromkeys(self._graph.arguments(backward=True), last)  # Each with the place of its maker.
        repeated: dict[Value, set[Value]] = {}  # What backward computes again, with what it does so from.
        originals = {self._likeness(call): call for call in reversed(self._forward)}
        for call in returning:
            reads = self._reads(call)
            saved = set[Value]().union(*(repeated.get(value, {value}) for value in reads if value not in gradients))
            if (
                call.is_backward
                and gradients.keys().isdisjoint(reads)
                and self._depends_on_forward_alone(reads, repeated)
            ):
                if (original := originals.get(self._likeness(call))) is not None:
                    self._originals[call], self._places[call] = original, self._places[original]
                    saved = set(original.outputs)
                repeated.update(dict.fromkeys(call.outputs, saved))
                continue
            ceiling = min((gradients[value] for value in reads if value in gradients), default=last)
            anchors = [self._readers[value] for value in ([owners[call]] if call in owners else saved)]
            place = min((at[max(0, bisect.bisect_right(at, ceiling) - 1)] for at in anchors if at), default=ceiling)
            self._places[call] = self._places.get(self._twin(call), place)  # type: ignore[arg-type]
            gradients.update(dict.fromkeys(call.outputs, self._places[call]))
        wanted: dict[Value, int] = {}
        for call in reversed(returning):
            place = self._places.setdefault(call, next((wanted[v] for v in call.outputs if v in wanted), last))
            for value in self._reads(call):
                wanted[value] = place

    def _likeness(self, call: Call) -> Hashable:
        """Returns a key that a call of forward shares with its repetition, apart from views and casts."""
        reads = self._reads(call)
        makers = {self._makers[value] for value in reads if value in self._makers} - self._movable
        return (
            call.op,
            frozenset(self._originals.get(maker, maker) for maker in makers),
            frozenset(reads & self._weights),
        )

    def _depends_on_forward_alone(self, reads: set[Value], repeated: Collection[Value]) -> bool:
        makers = (self._makers.get(value) for value in reads if value not in repeated)
        return all(maker is None or not maker.is_backward or maker in self._movable for maker in makers)

    def _twin(self, call: Call) -> Call | None:
        return self._makers.get(call.arg("hidden")) if call.op == ops.experts_backward else None

    def _gradient_makers(self) -> dict[Call, Value]:
        """Returns the calls from the sum over the batch to a weight's gradient, each with that weight."""
        owners = {}
        for edge in (self._graph.inputs[root] for root in self._staged):
            pending = [edge.gradient]
            while pending:
                call = self._makers.get(pending.pop())  # type: ignore[arg-type]
                if call is not None and call.is_backward and call not in owners and len(call.outputs) == 1:
                    owners[call] = edge.value
                    if is_elementwise(call) or call.op == ops.total:
                        pending += [v for v in call.inputs if np.prod(v.shape) == np.prod(edge.value.shape)]
        return owners

    def _measure(self, weights: Collection[int]) -> None:
        graph, costs, flow, count = self._graph, self._costs, Flow(self._graph), len(self._forward)
        self._ranks = int(np.prod([costs.mesh.shape[axis] for axis in costs.axes]))
        seconds, held, changes = np.zeros((2, count + 1)), np.zeros(count + 1), np.zeros(count + 2)
        places: dict[Value, list[int]] = {}  # Of its maker and its readers.
        for number, call in enumerate(graph.calls):
            if (place := self._places.get(call)) is None:
                continue
            cost = costs.of_call(call, Strategy.whole(call, 0), flow.passes(call)).seconds / self._ranks
            seconds[int(number >= self._turn), min(count, place + 1)] += cost * (
                graph.microbatches if call.is_looped else 1
            )
            places |= {
                value: [place]
                for value in call.outputs
                if graph.microbatches == 1 or (call.is_looped and value not in graph.totals)
            }
            for value in self._reads(call) & places.keys():
                places[value].append(place)
        for value, users in places.items():
            width = value.nbytes * (_REPEATED_WIDTH if self._makers[value] in self._originals else 1)
            changes[min(users) + 1] += width
            changes[max(users) + 1] -= width
        landmarks = {place for place, call in enumerate(self._forward) if is_heavy(call)}
        for value in (graph.inputs[root].value for root in weights):
            if readers := self._readers[value]:
                landmarks.add(readers[0])
                held[readers[0] + 1] += value.nbytes * (len(readers) == 1)  # A tied one may be on several stages.
        self._passes, self._held, self._widths = seconds.cumsum(1), held.cumsum(), changes.cumsum()[:-1]
        self._seconds = self._passes.sum(0)
        gaps = itertools.pairwise(sorted(landmarks))
        inner = sorted((self._narrowest(first + 1, last) for first, last in gaps), key=lambda at: self._widths[at])
        self._candidates = np.array(sorted({0, *inner[:_MOST_PLACES], count}))

    def _narrowest(self, first: int, last: int) -> int:
        """Returns the narrowest place to cut before. Among equals it takes a block's border, or the first."""

        def is_inside(place: int) -> bool:
            return 0 < place < len(self._forward) and self._forward[place - 1].block == self._forward[place].block

        return min(range(first, last + 1), key=lambda place: (self._widths[place], is_inside(place)))

    def balanced(self, stages: int, rounds: int) -> list[int]:
        """Returns where each chunk but the first starts, if each stage has `rounds` of them."""
        at, chunks = self._candidates, stages * rounds
        share, widths = max(self._seconds[-1] / chunks, 1e-30), self._widths[at]
        usual = max(1.0, min(widths[1:-1], default=1.0), float(np.quantile(widths, 0.1)))
        least = _WIDTH_PRICE * widths / usual + _EXCESS_PRICE * np.maximum(0, widths / usual - 1)
        crossing = np.maximum(self._message_seconds(widths), least * share)
        seconds, held = (totals[at][None] - totals[at][:, None] for totals in (self._seconds, self._held))
        room = max(1.0, self._held[-1]) * (1 / chunks + WEIGHT_SLACK / stages)
        scale = share + 2 * self._message_seconds(np.array(usual))  # Slow links must not outweigh the weights' room.
        price = ((seconds + crossing[None] + crossing[:, None]) / scale) ** _POWER
        price = np.where(np.tri(len(at), k=-1, dtype=bool), np.inf, price + 1e9 * np.maximum(0, held / room - 1))
        best, origins = price[0], []
        for _ in range(chunks - 1):
            totals = best[:, None] + price
            best = totals.min(0)
            origins.append(totals.argmin(0))
        ends = itertools.accumulate(reversed(origins), lambda end, origin: origin[end], initial=len(at) - 1)
        return [int(at[end]) for end in list(ends)[:0:-1]]

    def _message_seconds(self, widths: np.ndarray) -> np.ndarray:
        """Returns the time that messages of these widths take from each side's computing in a step."""
        assert self._costs.stage_axis is not None
        link, hardware = self._costs.hardware.pair(self._costs.stage_axis, self._costs.mesh.shape), self._costs.hardware
        sending = widths / self._ranks / link.bytes_per_second / 2 + link.seconds * (widths > 0)
        return (1 - hardware.overlap) * self._graph.microbatches * sending

    def estimate(self, starts: Sequence[int], stages: int) -> tuple[float, float]:
        """Returns the seconds of a step, and the most weights that a stage has as a multiple of its share."""
        borders, count = np.array([0, *starts, len(self._forward)]), self._graph.microbatches
        held = np.diff(self._held[borders]).reshape(-1, stages).sum(0).max() * stages / max(1.0, self._held[-1])
        forward, backward = (np.diff(self._passes[:, borders]) / count).tolist()
        widths = (self._widths[borders[1:-1]] / self._ranks / (1 + any(backward))).tolist()
        return chain_seconds(forward, backward, widths, stages, count, self._costs), held

    def mean_width(self, starts: Sequence[int]) -> float:
        """Returns the bytes that cross each of these cuts, on average."""
        return float(self._widths[list(starts)].mean())

    def following(self, holders: Mapping[int, Collection[int]], stages: int) -> list[int]:
        """Returns the starts of chunks that take each call to a stage where its weights already are."""
        reads = sorted((at, root) for root in holders for at in self._readers[self._graph.inputs[root].value])
        starts, previous = list[int](), -1
        for place, root in reads:
            while len(starts) % stages not in holders[root]:
                starts.append(self._narrowest(min(previous + 1, place), place))
            previous = place
        return starts

    def at_random(self, stages: int, generator: random.Random) -> list[int]:
        chunks = stages * generator.choice([1, 1, 2, 3])
        return sorted(generator.randint(0, len(self._forward)) for _ in range(chunks - 1))

    def chunks(self, starts: Sequence[int]) -> tuple[int, ...]:
        """Returns the chunk of each call of the graph."""
        chunks = {call: bisect.bisect_right(starts, place) for call, place in self._places.items()}
        wanted: dict[Value, set[int]] = collections.defaultdict(set)
        returning = [call for call in self._graph.calls[self._turn :] if call in chunks]
        for call in returning:
            for value in self._reads(call):
                wanted[value].add(chunks[call])
        # What only another chunk needs, of tensors that go there anyway, is better made there.
        for call in reversed(returning):
            readers = set[int]().union(*(wanted[value] for value in call.outputs))
            if len(readers) == 1 and is_elementwise(call) and all(readers <= wanted[v] for v in self._reads(call)):
                chunks[call] = readers.pop()
        return tuple(chunks.get(call, ANYWHERE) for call in self._graph.calls)
