"""Ways to keep tensors in host memory, and the order in which to take those and rematerializations."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from fxshard.cost.flow import Flow
from fxshard.cost.hardware import Hardware
from fxshard.ir.graph import SMALL_BYTES, Graph, Value
from fxshard.plan import Assignment, GraphPlan
from fxshard.planner.memory import Allocation, Budget, Footprint, held_bytes
from fxshard.planner.offloading import update_seconds
from fxshard.planner.solver.rematerializing import Saving
from fxshard.planner.solver.space import Boundary
from fxshard.rules.kinds import is_heavy, is_view

_EXPOSED_SHARE = 0.15  # Of a copy that has enough computing to hide behind.


class Offloads:
    """The savings that host memory offers one graph."""

    def __init__(self, graph: Graph, boundary: Boundary, flow: Flow, hardware: Hardware, budget: Budget) -> None:
        self._graph, self._boundary, self._flow, self._hardware, self._budget = graph, boundary, flow, hardware, budget

    @functools.cached_property
    def _numbers(self) -> dict[Value, int]:
        return self._graph.numbering()

    @functools.cached_property
    def _derived(self) -> dict[int, list[int]]:
        """For each input, the light calls that follow from it and other state alone, such as casts and dequantizing."""
        graph, derived = self._graph, collections.defaultdict(list)
        sources = {graph.inputs[root].value: {root} for root in self._boundary.kept if self._is_read_only(root)}
        sources |= {constant: set() for constant in graph.constants}
        for number, call in enumerate(graph.calls):
            is_light = not (call.is_backward or call.is_random or is_heavy(call))
            if is_light and call.outputs and all(value in sources for value in call.inputs):
                roots = set[int]().union(*map(sources.__getitem__, call.inputs))
                sources.update(dict.fromkeys(call.outputs, roots))
                for root in roots:
                    derived[root].append(number)
        return derived

    def _is_read_only(self, root: int) -> bool:
        edge = self._graph.inputs[root]
        return edge.written is None and edge.written_in_backward is None

    def _movable(self, roots: Collection[int]) -> list[int]:
        large = (root for root in roots if self._graph.inputs[root].value.nbytes > SMALL_BYTES)
        return sorted(root for root in large if root in self._boundary.movable and self._is_read_only(root))

    def given(self) -> list[Saving]:
        """Returns what says that the inputs which are on the host already stay there."""
        states = (
            Saving(0, 0, offloaded_state=(root,)) for root in self._boundary.state_on_host & self._boundary.trained
        )
        return [*map(self._of_weight, filter(self._is_read_only, sorted(self._boundary.on_host))), *states]

    def _of_weight(self, root: int, nbytes: int = 0, seconds: float = 0.0) -> Saving:
        state = (root,) * (root in self._boundary.trained)
        return Saving(nbytes, seconds, tuple(self._derived[root]), (root,), (root,), state)

    def of_state(self, assignment: Assignment) -> Iterator[Saving]:
        for root in self._movable(self._boundary.trained - assignment.offloaded_state):
            weight = self._graph.inputs[root].value, assignment.inputs[root]
            if nbytes := round(weight[1].largest_numel * self._budget.optimizer_state_bytes):
                yield Saving(nbytes, update_seconds(weight, False, self._hardware), offloaded_state=(root,))

    def _exposed_seconds(self, nbytes: int, all_bytes: int, plan: GraphPlan) -> float:
        """Returns the time of copying a tensor in each pass, as one of `all_bytes` that share the time to hide in."""
        passes = 1 + self._graph.has_backward
        hidden = min(1.0, plan.timeline.compute_seconds / (passes * self._hardware.host_seconds(all_bytes)))
        return passes * self._hardware.host_seconds(nbytes) * max(_EXPOSED_SHARE, 1 - hidden)

    def _of_weights(self, plan: GraphPlan) -> Iterator[Saving]:
        roots, layouts = self._movable(self._boundary.kept - plan.assignment.offloaded), plan.assignment.inputs
        sizes = {root: held_bytes(self._graph.inputs[root].value, layouts[root]) for root in roots}
        total = sum(sizes.values())
        for root, nbytes in sizes.items():
            updating = self._hardware.host_seconds(nbytes) * (root in self._boundary.trained)
            yield self._of_weight(root, nbytes, self._exposed_seconds(nbytes, total, plan) + updating)

    def _with_activations(self, plan: GraphPlan, footprint: Footprint, others: Sequence[Saving]) -> list[Saving]:
        """Returns `others`, with the eviction of each activation that is dearer to recompute, or cannot be."""
        graph, flow, sizes = self._graph, self._flow, collections.Counter[Value]()
        staying = {flow.base(value) for _, value, _ in graph.results(backward=False)} | flow.written | flow.early
        for block in dict.fromkeys(footprint.saved):
            if block.held and not block.is_moved and block.nbytes > SMALL_BYTES:
                sizes[flow.base(block.held[0])] += block.nbytes
        views = collections.defaultdict(list)
        for number, call in enumerate(graph.calls):
            if is_view(call) and not call.is_backward:
                views[flow.base(call.outputs[0])].append(number)
        exposed = 2 * self._hardware.host_seconds(1)
        cheaper = [saving for saving in others if saving.price <= exposed]
        remade = {value for saving in cheaper for at in saving.recomputed for value in graph.calls[at].outputs}
        evicted = {value: nbytes for value, nbytes in sizes.items() if value not in staying and value not in remade}
        total, evictions = sum(evicted.values()), []
        for value, nbytes in evicted.items():
            seconds, own = self._exposed_seconds(nbytes, total, plan), (self._numbers[value],)
            evictions.append(Saving(nbytes, seconds, tuple(views[value]), own, own))
        return [*others, *evictions]

    def in_order(self, plan: GraphPlan, footprint: Footprint, rematerializations: Sequence[Saving]) -> list[Saving]:
        """Returns all savings, each the cheapest that lowers the peak which those before it leave, by its `nbytes`.

        The order does not depend on the limit, so a lower limit only takes more of them.
        """
        savings = self._with_activations(plan, footprint, rematerializations)
        savings += [*self.of_state(plan.assignment), *self._of_weights(plan)]
        held, blocks = footprint.timeline.sum(0), _SavedBlocks(self._graph, footprint, self._flow)
        reliefs = _Reliefs([self._relief(saving, plan, blocks, len(held) - 1) for saving in savings])
        seconds = np.array([saving.seconds for saving in savings]) * (1 + 1e-9 * np.arange(len(savings)))  # No ties.
        states = {each.offloaded_state for each in savings if each.offloaded_state and not each.offloaded}
        # A weight follows its optimizer state to the host.
        followers = {
            each.offloaded_state: at
            for at, each in enumerate(savings)
            if each.offloaded and each.offloaded_state in states
        }
        is_open, room = np.ones(len(savings), bool), self._budget.host_bytes - footprint.on_host.total()
        is_open[list(followers.values())] = False
        ordered: list[Saving] = []
        while (gains := reliefs.at(int(held.argmax())) * is_open).any():
            best = int(np.where(gains > 0, seconds / np.maximum(gains, 1), np.inf).argmin())
            is_open[best], saving, before = False, savings[best], held.max()
            if (needed := saving.nbytes * bool(saving.offloaded or saving.offloaded_state)) <= room:
                room -= needed
                reliefs.take(best, held)
                ordered.append(saving._replace(nbytes=int(before - held.max())))
                if saving.offloaded_state in followers:
                    is_open[followers.pop(saving.offloaded_state)] = True
        return ordered

    def _relief(self, saving: Saving, plan: GraphPlan, saved: _SavedBlocks, last_tick: int) -> list[Allocation]:
        """Returns the memory that a saving frees."""
        blocks, inputs = saved.freed_by(saving), self._graph.inputs
        is_state = bool(saving.offloaded_state) and not saving.offloaded
        if is_state or any(number < len(inputs) for number in saving.offloaded):
            blocks.append(Allocation(saving.nbytes, "", 0, last_tick))
        for root in saving.offloaded_state if is_state else ():  # The update's temporaries.
            nbytes = held_bytes(inputs[root].value, plan.assignment.inputs[root])
            blocks.append(Allocation(nbytes, "", last_tick, last_tick))
        return blocks


class _Reliefs:
    """The allocations that each saving would free. Several may name the same one."""

    def __init__(self, blocks: Sequence[Sequence[Allocation]]) -> None:
        self._blocks, self._rows = blocks, collections.defaultdict[Allocation, list[int]](list)
        pairs = [(owner, block) for owner, own in enumerate(blocks) for block in own]
        table = np.array([(owner, block.first, block.last, block.nbytes) for owner, block in pairs], dtype=np.int64)
        self._owners, self._first, self._last, self._nbytes = table.reshape(-1, 4).T
        for row, (_, block) in enumerate(pairs):
            self._rows[block].append(row)

    def at(self, tick: int) -> np.ndarray:
        """Returns the bytes that each saving would still free at a tick."""
        is_alive = (self._first <= tick) & (tick <= self._last)
        return np.bincount(self._owners, self._nbytes * is_alive, len(self._blocks))

    def take(self, saving: int, held: np.ndarray) -> None:
        """Subtracts what a saving frees from the bytes that are `held` at each tick."""
        for block in self._blocks[saving]:
            held[block.first : block.last + 1] -= self._nbytes[self._rows[block][0]]
            self._nbytes[self._rows[block]] = 0


class _SavedBlocks:
    def __init__(self, graph: Graph, footprint: Footprint, flow: Flow) -> None:
        self._graph, self._values, self._by_base = graph, footprint.values, collections.defaultdict(list)
        for block in dict.fromkeys(footprint.saved):
            self._by_base[block.held and flow.base(block.held[0])].append(block)

    def freed_by(self, saving: Saving) -> list[Allocation]:
        gone = [value for number in saving.recomputed for value in self._graph.calls[number].outputs]
        gone += map(self._values.__getitem__, saving.offloaded)
        moved = (block for number in saving.released for block in self._by_base[self._values[number]] if block.is_moved)
        return list(dict.fromkeys([*(block for value in gone for block in self._by_base[value]), *moved]))
