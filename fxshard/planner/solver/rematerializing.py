"""Ways for backward to spend time in place of memory: moving a tensor again, and repeating some of forward."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from fxshard.cost.flow import Flow
from fxshard.cost.model import CostModel
from fxshard.ir.graph import SMALL_BYTES, Graph, Value
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.graph_plan import SAVINGS
from fxshard.planner.memory import Footprint, held_bytes
from fxshard.rules.kinds import is_elementwise, is_view

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
_LONGEST_CHAIN = 12
_SMALL_SHARE = 1 / 16  # What is no larger than this share of a value may be kept in its place.


class Saving(NamedTuple):
    """A way to spend time in place of memory. Its last four fields are what it adds to those of an `Assignment`."""

    nbytes: int
    seconds: float
    recomputed: tuple[int, ...] = ()
    released: tuple[int, ...] = ()
    offloaded: tuple[int, ...] = ()
    offloaded_state: tuple[int, ...] = ()

    @property
    def price(self) -> float:
        """Seconds for each byte, rounded so that savings which are alike keep their order."""
        return float(f"{self.seconds / self.nbytes:.2e}")


def with_savings(assignment: Assignment, savings: Collection[Saving]) -> Assignment:
    added: dict[str, Any] = {
        name: getattr(assignment, name).union(*(getattr(saving, name) for saving in savings)) for name in SAVINGS
    }
    return dataclasses.replace(assignment, **added)


def list_rematerializations(
    graph: Graph, plan: GraphPlan, footprint: Footprint, flow: Flow, costs: CostModel
) -> list[Saving]:
    """Returns the savings for a plan that has none yet, cheapest for each byte first, and then earliest in forward."""
    numbers, moving = graph.numbering(), collections.Counter[int]()
    for move in plan.reshards:
        if not move.is_backward:
            moving[move.value] += costs.move_seconds(
                move.source, move.target, flow.transfer_info(footprint.values[move.value]), hiding=1.0
            )  # type: ignore[assignment]
    made = dict(zip((graph_input.value for graph_input in graph.inputs), plan.assignment.inputs, strict=True))
    views = collections.defaultdict(list)
    for number, (call, strategy) in enumerate(zip(graph.calls, plan.assignment.calls, strict=True)):
        made.update(zip(call.outputs, strategy.outputs, strict=True))
        if is_view(call) and not call.is_backward:
            views[flow.base(call.outputs[0])].append(number)

    saved, moved = collections.Counter[Value](), collections.Counter[Value]()
    for block in dict.fromkeys(footprint.saved):
        assert block.held is not None
        saved[flow.base(block.held[0])] += block.nbytes
        moved[flow.base(block.held[0])] += block.nbytes * block.is_moved

    savings, inputs = [], {graph_input.value for graph_input in graph.inputs}
    for base in (base for base in moved if base in made):
        family = [numbers[base], *(numbers[graph.calls[number].outputs[0]] for number in views[base])]
        nbytes = moved[base] - (0 if base in inputs or saved[base] > moved[base] else held_bytes(base, made[base]))
        savings.append(Saving(nbytes, sum(moving[number] for number in family), tuple(views[base]), tuple(family)))

    def seconds_of(calls: Iterable[int]) -> float:
        return sum(
            costs.of_call(call := graph.calls[n], plan.assignment.calls[n], flow.passes(call)).seconds
            + sum(moving[numbers[value]] for value in call.outputs)
            for n in calls
        )

    singly = set[int]()  # A stretch would gain no more from these, and pay no more for them.
    for value, calls in [*_cheap_chains(graph, flow, saved), *_single_products(graph, flow, saved)]:
        calls += views[value]
        savings.append(Saving(saved[value], seconds_of(calls), tuple(calls)))
        saved[value] = 1
        singly.update(calls)
    of_blocks = collections.defaultdict[int | None, list[tuple[list[int], set[Value]]]](list)
    for calls, crossing, repeated_block in _stretches(graph, flow, saved):
        values = [value for number in calls for value in graph.calls[number].outputs]
        newly_saved = sum(held_bytes(value, made[value]) for value in crossing if not saved[value])
        seconds = seconds_of(number for number in calls if number not in singly)
        savings.append(Saving(sum(saved[value] for value in values) - newly_saved, seconds, tuple(calls)))
        of_blocks[repeated_block].append((calls, crossing))

    # Repeating a whole block, as a checkpoint around it would, also drops what lies between its stretches.
    makers = {value: number for number, call in enumerate(graph.calls) if not call.is_random for value in call.outputs}
    for stretches in (stretches for number, stretches in of_blocks.items() if number is not None):
        between = {value for _, crossing in stretches for value in crossing - stretches[-1][1] if value in makers}
        calls = sorted({makers[value] for value in between}.union(*(repeated for repeated, _ in stretches)))
        savings.append(Saving(sum(held_bytes(v, made[v]) for v in between), seconds_of(calls), tuple(calls)))
    return sorted((saving for saving in savings if saving.nbytes > 0), key=lambda saving: saving.price)


def _cheap_chains(graph: Graph, flow: Flow, saved: Collection[Value]) -> Iterator[tuple[Value, list[int]]]:
    """Yields saved values that a few elementwise calls make of what is saved anyway, such as a gated activation."""
    makers = {value: index for index, call in enumerate(graph.calls) if not call.is_backward for value in call.outputs}
    watched = {graph_input.value for graph_input in graph.inputs if graph_input.is_watched}
    for value in [value for value in saved if value in makers and value not in flow.early]:
        calls, pending = set[int](), [value]
        while pending and len(calls) <= _LONGEST_CHAIN:
            call = graph.calls[makers[pending[-1]]] if pending[-1] in makers else None
            if call is None or call.is_random or not is_elementwise(call):
                break
            calls.add(makers[pending.pop()])
            large = (tensor for tensor in call.inputs if tensor.nbytes > _SMALL_SHARE * value.nbytes)
            pending += [tensor for tensor in large if tensor not in saved and tensor not in watched]
        if not pending:
            yield value, sorted(calls)


def _single_products(graph: Graph, flow: Flow, saved: Collection[Value]) -> Iterator[tuple[Value, list[int]]]:
    """Yields saved products whose factors are saved anyway. A wide one frees more for its time than a block does."""
    at_hand = {*saved, *(graph_input.value for graph_input in graph.inputs if graph_input.is_watched)}
    for number, call in enumerate(graph.calls):
        is_saved = call.op in PRODUCTS and not call.is_backward and call.outputs[0] in saved
        if is_saved and all(flow.base(value) in at_hand or value.nbytes <= SMALL_BYTES for value in call.inputs):
            yield call.outputs[0], [number]


def _stretches(graph: Graph, flow: Flow, saved: Iterable[Value]) -> Iterator[tuple[list[int], set[Value], int | None]]:
    """Yields the calls to repeat in each stretch of forward but the last, the values that leave it, and its block.

    A stretch ends with a repeated block, and where little crosses compared with what it saves, as after attention.
    """
    forward, saved = [call for call in graph.calls if not call.is_backward], set(saved) - flow.early
    last_read = {flow.base(value): index for index, call in enumerate(forward) for value in call.inputs}
    last_read |= {flow.base(value): len(forward) for _, value, _ in graph.results(backward=False)}
    sizes = [value.nbytes for value in saved]
    # Backward would have to copy an input that eager's never reads, in case it is written to in between.
    costly = {
        graph_input.value
        for graph_input in graph.inputs
        if not graph_input.is_watched and graph_input.value.nbytes > SMALL_BYTES
    }
    ratio = min(8.0, max(2.0, math.sqrt(sum(sizes) / max([1, *sizes]))))

    made = [[] if is_view(call) else [value for value in call.outputs if value not in flow.early] for call in forward]
    totals = [0, *itertools.accumulate(sum(value.nbytes for value in fresh if value in saved) for fresh in made)]
    blocks = list(map(flow.blocks.get, forward))
    ends = {block: index for index, block in enumerate(blocks) if block is not None}

    first, live = 0, set[Value]()
    for index, block in enumerate(blocks[:-1]):
        live = {value for value in (*live, *made[index]) if last_read.get(value, 0) > index}
        end, least = index if block is None else ends[block], ratio * sum(value.nbytes for value in live)
        is_border = index == end and (block, blocks[index + 1]) != (None, None)
        is_worth_it = totals[index + 1] - totals[first] >= least
        if live and (is_border or (is_worth_it and (block is None or totals[end + 1] - totals[index + 1] >= least))):
            calls = [
                number
                for number, later in enumerate(forward[first : index + 1], start=first)
                if live.isdisjoint(later.outputs) and not later.is_random
                if is_view(later) or costly.isdisjoint(map(flow.base, later.inputs))
            ]
            yield calls, live, block
            first, live = index + 1, live if index < end else set()
