"""Decides when a pass copies its offloaded tensors to the device and back.

The pass is cut into windows, such as one for each layer. While a window runs, what the next one reads is fetched, and
what the last one has saved for backward is evicted.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from fxshard.cost.flow import Flow
from fxshard.cost.hardware import Hardware
from fxshard.ir.graph import Graph
from fxshard.plan.actions import Action, Finish, HostCopies, Numbered, Start, Transfer
from fxshard.plan.graph_plan import GraphPlan, Held, result_layouts
from fxshard.planner.memory import held_bytes
from fxshard.rules.kinds import is_heavy

_MOST_WINDOWS = 32  # Beside those that repeated blocks give, since each distinct one is compiled by itself.


def add_host_copies(graph: Graph, plan: GraphPlan, flow: Flow) -> None:
    """Fills in `plan.host_copies`, once the actions of both passes are known."""
    weights = plan.offloaded_inputs
    saved = {held for held in plan.saved if held[0] in plan.assignment.offloaded and held[0] >= len(graph.inputs)}
    forward, backward = (_Windows(graph, plan, flow, is_backward, weights | saved) for is_backward in (False, True))
    windows = {held: number for number, makes in enumerate(forward.makes) for held in makes if held in saved}
    # What the last window makes stays, since backward needs it first.
    evictions = [[held for held in makes if windows.get(held) == at] for at, makes in enumerate(forward.makes[:-1])]
    plan.host_copies[False].extend(forward.copies(weights, evictions))
    plan.host_copies[True].extend(backward.copies(weights.union(*evictions), []))


def update_seconds(weight: Held, is_offloaded: bool, hardware: Hardware) -> float:
    """Returns what it adds to an AdamW step if a weight's state is on the host, and perhaps the weight too."""
    return hardware.host_seconds((2 + is_offloaded) * held_bytes(*weight))


class _Windows:
    def __init__(
        self, graph: Graph, plan: GraphPlan, flow: Flow, is_backward: bool, offloaded: Collection[Numbered]
    ) -> None:
        self._graph, self._plan, self._numbers = graph, plan, graph.numbering()
        values, actions, borders = list(self._numbers), plan.actions[is_backward], set(plan.borders[is_backward])
        sizes = {held: held_bytes(values[held[0]], held[1]) for held in offloaded}
        self.reads, self.makes, self._ends = [dict[Numbered, None]()], [dict[Numbered, None]()], list[int]()
        least_bytes, has_work = sum(sizes.values()) / _MOST_WINDOWS, False
        for end, action in enumerate(actions, start=1):
            for window, touched in zip((self.reads[-1], self.makes[-1]), self._touched(action), strict=True):
                window.update(dict.fromkeys(held for held in touched if held in sizes))
            call = graph.calls[action] if isinstance(action, int) and is_heavy(graph.calls[action]) else None
            has_work |= call is not None
            # A write stays in place only within one window, and a block is best compiled as one.
            enough = least_bytes if call not in flow.blocks else math.inf if flow.written else 2 * least_bytes
            is_full = call is not None and sum(map(sizes.__getitem__, self.reads[-1] | self.makes[-1])) >= enough
            if (is_full or (has_work and end in borders)) and end < len(actions):
                self._ends.append(end)
                self.reads.append({})
                self.makes.append({})
                has_work = False
        self._ends.append(len(actions))
        results = result_layouts(graph, plan.assignment, is_backward)
        self.reads[-1].update({(self._numbers[value], layout): None for value, layout in results})

    def _touched(self, action: Action) -> tuple[list[Numbered], list[Numbered]]:
        """Returns what an action reads, and what it makes."""
        if isinstance(action, Transfer | Start | Finish):
            moves = [action] if isinstance(action, Transfer) else action.bucket.transfers
            reads = [(move.value, move.step.source) for move in moves if not isinstance(action, Finish)]
            return reads, [(move.value, move.step.target) for move in moves if not isinstance(action, Start)]
        call, strategy = self._plan.call_of(self._graph, action)
        reads = list(zip(map(self._numbers.__getitem__, call.inputs), strategy.inputs, strict=True))
        return reads, list(zip(map(self._numbers.__getitem__, call.outputs), strategy.outputs, strict=True))

    def copies(self, on_host: Collection[Numbered], evictions: Sequence[Sequence[Numbered]]) -> list[HostCopies]:
        """Returns the copies of the pass. A tensor that neighbouring windows read is fetched once."""
        fetches = [
            [held for held in reads if held in on_host and held not in before]
            for before, reads in itertools.pairwise([{}, *self.reads])
        ]
        rows = itertools.zip_longest([0, 0, *self._ends], fetches, [(), (), *evictions], fillvalue=list[Numbered]())
        copies = [HostCopies(at, tuple(fetched), tuple(evicted)) for at, fetched, evicted in rows]  # type: ignore[arg-type]
        is_busy = [bool(each.fetches or each.evictions) for each in copies]
        return [each for each, *near in zip(copies, is_busy, [False, *is_busy], strict=False) if any(near)]
