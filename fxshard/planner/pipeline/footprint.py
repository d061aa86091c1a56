"""Predicts the memory of one stage, by following what its runs hand on to each other."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fxshard.plan.graph_plan import Held
from fxshard.plan.pipeline import Message, Pipeline, Run, Segment, Slot, last_uses
from fxshard.plan.report import KINDS
from fxshard.planner.memory import Allocation, Budget, Holdings, held_bytes
from fxshard.rules.kinds import is_view

_INPUT, _, _, _GRADIENT, _SAVED, _GATHERED, _BUFFER, _TEMPORARY, _PENDING, _ = KINDS


class StageFootprint(Holdings):
    def __init__(
        self,
        pipeline: Pipeline,
        stage: int,
        inputs: Sequence[Held],
        trained: Collection[Held],
        offloaded: Collection[Held],
        budget: Budget,
    ) -> None:
        """`inputs` and `trained` are those that the stage holds. The `offloaded` have their state on the host."""
        super().__init__(budget)
        self.saved_bytes = 0
        self._of_background: list[Allocation] = []  # What is freed on the second stream serves only that one.
        self._pipeline, self._aliases = pipeline, dict[Segment, dict[int, int]]()
        self._live: dict[Slot, Allocation] = {
            (held[0], None): self._add(held_bytes(*held), _INPUT, held) for held in inputs
        }
        lasting = [
            *self._live.values(),
            *self._add_state(trained, offloaded),
            self._add(budget.pending_bytes, _PENDING),
        ]
        forward, backward = (pipeline.events_of(stage, is_backward) for is_backward in (False, True))
        results = [*pipeline.delivered(stage, False), *pipeline.delivered(stage, True)]
        for number, (event, dying) in enumerate(
            zip(forward + backward, last_uses(forward + backward, results), strict=True)
        ):
            self._now += 1
            if number == len(forward):
                self.backward_tick = self._now
                self.saved_bytes = sum(block.nbytes for block in set(self._live.values()).difference(lasting))
            if isinstance(event, Message):
                for slot in event.slots if event.receiver == stage else ():
                    self._make(slot, _BUFFER)
            else:
                self._run(event)
            for slot in dying:
                if (block := self._live.pop(slot, None)) is not None:
                    block.last = self._now
        self._update(trained, offloaded, [*lasting, *self._live.values(), *self._of_background])
        self._sum_up()

    def _make(self, slot: Slot, kind: str) -> Allocation:
        held = slot[0], self._pipeline.layouts[slot[0]]
        self._live[slot] = self._add(held_bytes(*held), kind, held)
        return self._live[slot]

    def _run(self, run: Run) -> None:
        segment, index = run
        kind = _GRADIENT if segment.is_returning else _SAVED
        for port in segment.results:
            if (port.fold or port.dim is not None) and port.slot(index) not in self._live:
                self._make(port.slot(index), kind if segment.is_returning else _TEMPORARY)
        fresh, aliases = 0, self._aliases_of(segment)
        for place, port in enumerate(segment.makes):
            source = self._live.get(segment.reads[aliases[place]].slot(index)) if place in aliases else None
            if source is not None:
                self._live[port.slot(index)] = source
            elif port.dim is None:
                block = self._make(port.slot(index), kind if segment.is_looped or segment.is_returning else _GATHERED)
                fresh += block.nbytes
        made = [(port.slot(index)[0], self._pipeline.layouts[port.slot(index)[0]]) for port in segment.makes]
        reserved = sum(block.nbytes for block in self._of_background) * segment.is_background
        transient = self._add(max(0, segment.transient_bytes - fresh - reserved), _TEMPORARY)
        self._of_background += [transient] * segment.is_background
        transient.grows_with = max(made, key=lambda held: held_bytes(*held), default=None)

    def _aliases_of(self, segment: Segment) -> dict[int, int]:
        """Returns, for each result that is only a view of an input, the places of the two."""
        if segment not in self._aliases:
            graph, plan = segment.graph, segment.plan
            values, roots = list(graph.numbering()), {edge.value: place for place, edge in enumerate(graph.inputs)}
            moved = {values[move.value] for move in plan.reshards if any(step.kind != "local" for step in move.steps)}
            for call in filter(is_view, graph.calls):
                if call.inputs[0] in roots and call.inputs[0] not in moved:
                    roots[call.outputs[0]] = roots[call.inputs[0]]
            saved = enumerate((values[number] for number, _ in plan.saved), start=len(graph.outputs))
            self._aliases[segment] = {
                at: roots[value] for at, value in saved if value in roots and segment.makes[at].dim is None
            }
        return self._aliases[segment]
