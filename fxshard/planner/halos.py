"""Lets all shifted views of one tensor share one exchange with the neighbours.

The solver moves each view to where it is read. Here the tensor is widened once instead, by all that those moves would
fetch, and the views are taken again from the widened tensor. What remains of each move is then local.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from fxshard.cost.flow import TransferInfo
from fxshard.cost.model import CostModel
from fxshard.ir.graph import Call, Graph, Value
from fxshard.layout import Layout, Split, ranges, route
from fxshard.plan.graph_plan import Assignment, gradient_layout, result_layouts
from fxshard.rules import Strategy
from fxshard.rules.ops.slices import sliced_window

aten = torch.ops.aten
_MOST_WASTE = 2.0  # A halo runs along the whole tensor, so it may send more than narrow views would by themselves.


@dataclass
class Halos:
    assignment: Assignment  # In which the slices of a widened tensor stay where they are.
    widened: dict[tuple[Value, bool], Layout] = field(default_factory=dict)  # For forward, and for backward.
    reruns: dict[int, Strategy] = field(default_factory=dict)  # By the number of a slice.


@dataclass
class _Family:
    """A tensor and its slices, in one pass."""

    slices: list[int] = field(default_factory=list)
    shifts: set[tuple[Value, Layout]] = field(default_factory=set)  # The moves that the solver has chosen.
    reads: list[tuple[Value, Layout]] = field(default_factory=list)  # By anything but those slices.


def find_halos(graph: Graph, assignment: Assignment, costs: CostModel) -> Halos:
    layouts = assignment.result_layouts(graph)
    made = {graph_input.value: layouts[graph_input] for graph_input in graph.inputs}
    made |= {out.tangent: gradient_layout(layouts[out]) for out in graph.outputs if out.tangent is not None}
    for call, strategy in zip(graph.calls, assignment.calls, strict=True):
        made.update(zip(call.outputs, strategy.outputs, strict=True))
    forward = {graph_input.value for graph_input in graph.inputs} | {
        v for c in graph.calls if not c.is_backward for v in c.outputs
    }

    halos, strategies = Halos(assignment), list(assignment.calls)
    for is_backward in (False, True):
        for root, family in _families(graph, assignment, made, is_backward).items():
            if not any(_sent(made[value], layout, costs) for value, layout in family.shifts):
                continue
            calls = {number: graph.calls[number] for number in family.slices}
            in_place = _slicing(calls, root, made[root])
            narrow = {root: made[root]} | {calls[number].outputs[0]: s.outputs[0] for number, s in in_place.items()}
            wanting = [(value, layout) for value, layout in family.reads if not narrow[value].contains(layout)]
            halo, used = _widen(made[root], wanting, calls)
            # Backward then keeps one tensor, not one with its halo and one without.
            saves_memory = is_backward and root in forward and not calls and len(set(family.reads)) > 1
            if saves_memory or _is_cheaper(root, halo, family, made, costs):
                halos.widened[root, is_backward] = halo
                halos.reruns |= _slicing({n: call for n, call in calls.items() if n in used}, root, halo)
                for number, strategy in in_place.items():
                    strategies[number] = strategy
                made |= narrow
    halos.assignment = dataclasses.replace(assignment, calls=tuple(strategies))
    return halos


def _families(
    graph: Graph, assignment: Assignment, made: dict[Value, Layout], is_backward: bool
) -> dict[Value, _Family]:
    families: dict[Value, _Family] = collections.defaultdict(_Family)
    roots: dict[Value, Value] = {}

    def note(value: Value, layout: Layout, slice_number: int | None = None) -> None:
        if value not in made or layout.is_replicated or not made[value].splits_like(layout):
            return
        root = roots.get(value, value)
        families[root].shifts.add((value, layout))
        if slice_number is None:
            families[root].reads.append((value, layout))
        else:
            families[root].slices.append(slice_number)
            roots[graph.calls[slice_number].outputs[0]] = root

    for number, (call, strategy) in enumerate(zip(graph.calls, assignment.calls, strict=True)):
        if call.is_backward == is_backward:
            for value, layout in zip(call.inputs, strategy.inputs, strict=True):
                note(value, layout, number if call.op == aten.slice.Tensor else None)
    for value, layout in result_layouts(graph, assignment, is_backward):
        note(value, layout)
    return families


def _slicing(calls: dict[int, Call], root: Value, layout: Layout) -> dict[int, Strategy]:
    """Strategies under which nothing moves, starting from `root` in `layout`."""
    layouts, strategies = {root: layout}, {}
    for number, call in calls.items():
        (dim, window), source = sliced_window(call), layouts[call.inputs[0]]
        placements = tuple(
            Split(dim, tuple(map(window.push, p.parts))) if isinstance(p, Split) and p.dim == dim else p
            for p in source.placements
        )
        layouts[call.outputs[0]] = Layout(call.outputs[0].shape, placements)
        strategies[number] = Strategy((source,), (layouts[call.outputs[0]],))
    return strategies


def _widen(layout: Layout, reads: Sequence[tuple[Value, Layout]], calls: dict[int, Call]) -> tuple[Layout, set[int]]:
    """Returns a layout of the root from which all `reads` are local, and the slices that lead to them."""
    makers, used = {call.outputs[0]: number for number, call in calls.items()}, set()
    for value, wanted in reads:
        path = []
        while value in makers:
            used.add(makers[value])
            path.append(sliced_window(calls[makers[value]]))
            value = calls[makers[value]].inputs[0]
        for axis, (placement, other) in enumerate(zip(layout.placements, wanted.placements, strict=True)):
            if isinstance(placement, Split) and isinstance(other, Split):
                parts: Iterable[ranges.Runs] = other.parts
                for dim, window in path:
                    parts = map(window.behind, parts) if dim == placement.dim else parts
                joined = tuple(ranges.normalize(a + b) for a, b in zip(placement.parts, parts, strict=True))
                layout = layout.with_placement(axis, Split(placement.dim, joined))
    return layout, used


def _sent(source: Layout, target: Layout, costs: CostModel) -> float:
    return sum(step.sent_elements for step in route(source, target, costs.mesh))


def _is_cheaper(root: Value, halo: Layout, family: _Family, made: dict[Value, Layout], costs: CostModel) -> bool:
    reshards = [(made[value], layout) for value, layout in family.shifts if _sent(made[value], layout, costs)]
    transfer_info = TransferInfo(root.dtype)
    seconds = sum(sorted(costs.move_seconds(*move, transfer_info) for move in reshards))
    is_frugal = _sent(made[root], halo, costs) <= _MOST_WASTE * sum(sorted(_sent(*move, costs) for move in reshards))
    return is_frugal and costs.move_seconds(made[root], halo, transfer_info) < seconds
