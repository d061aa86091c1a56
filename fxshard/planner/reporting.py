"""Sums a graph's plan up for its report."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fxshard.cost.timeline import Span
from fxshard.ir.graph import Graph, Value
from fxshard.layout import Mesh
from fxshard.plan.graph_plan import Assignment, GraphPlan
from fxshard.plan.report import KINDS, Exchange, Memory, Report, Times
from fxshard.planner.memory import Holdings
from fxshard.planner.problem import Problem
from fxshard.planner.schemes import scheme_of, weight_sources
from fxshard.rules.kinds import is_elementwise

_TIMELINE_POINTS = 200
_MOST_SPANS = 600  # In a lane.
_LARGEST_HOLDERS = 6
_MOST_MODULES = 3
PHASES = ("forward", "backward")


class Runs(NamedTuple):
    """A graph that the busiest rank runs in a step."""

    graph: Graph
    plan: GraphPlan
    times: int = 1
    is_backward: bool = False  # All of it is.


def report_on(problem: Problem, assignment: Assignment, plan: GraphPlan, footprint: Holdings) -> Report:
    graph, mesh, runs = problem.graph, problem.costs.mesh, [Runs(problem.graph, plan)]
    return Report(
        plan.comm_bytes,
        count_collectives(runs),
        plan.step_seconds,
        plan.flops,
        plan.rank_flops,
        sum(isinstance(action, int) and not graph.calls[action].is_backward for action in plan.actions[True]),
        plan.gap,
        plan.is_joint,
        exchanges_of(runs, mesh, module_names(problem)),
        tuple(plan.fallbacks),
        memory_of(footprint, mesh, value_labels(graph, problem.names)),
        scheme=scheme_of(graph, assignment, problem.boundary.weights, problem.costs),
        times=Times(plan.timeline.compute_seconds, plan.timeline.exposed_seconds, plan.optimizer_seconds),
        lanes=coarse_lanes(plan.timeline.lanes),
    )


def count_collectives(runs: Iterable[Runs]) -> int:
    return sum(
        times * (len(plan.buckets(False) + plan.buckets(True)) + sum(s.sending.collectives for s in plan.within_calls))
        for _, plan, times, _ in runs
    )


def _generic(name: str) -> str:
    """Returns a name without its place in a named list: `layers.3.1.bias` becomes `layers.*.1.bias`."""
    return re.sub(r"([^.\d]\d*\.)\d+(?=\.)", r"\1*", name)


def module_names(problem: Problem) -> dict[Value, str]:
    """Returns each value's module: the one whose weight or gradient it is, or else the last that it passed."""
    graph, weights = problem.graph, problem.boundary.weights
    modules = {root: _generic(problem.names[root]).rpartition(".")[0] or problem.names[root] for root in weights}
    sources = weight_sources(graph, weights)
    names, places = {value: modules[root] for value, root in sources.items()}, dict[Value, int]()
    for place, call in enumerate(graph.calls):
        known = [value for value in call.inputs if value in names]
        if latest := max(known, key=lambda value: (value in sources, places.get(value, 0)), default=None):
            names.update(dict.fromkeys(call.outputs, names[latest]))
            places.update(dict.fromkeys(call.outputs, place))
    gradients = {gradient: modules[root] for root in weights if (gradient := graph.inputs[root].gradient)}
    for call in reversed(graph.calls):
        if len(call.inputs) == 1 and is_elementwise(call) and call.outputs[0] in gradients:
            gradients.update(dict.fromkeys(call.inputs, gradients[call.outputs[0]]))
    return names | gradients


def exchanges_of(runs: Iterable[Runs], mesh: Mesh, modules: Mapping[Value, str]) -> tuple[Exchange, ...]:
    counts, sizes = collections.Counter[Exchange](), collections.defaultdict[Exchange, float](float)
    names: dict[Exchange, dict[str, None]] = collections.defaultdict(dict)
    for run in runs:
        for row, count, nbytes, value in _sent_by(run, mesh):
            counts[row] += run.times * count
            sizes[row] += run.times * nbytes
            names[row].update({modules[value]: None} if value in modules else {})
    return tuple(
        Exchange(row.phase, count, row.kind, row.axis, row.what, round(sizes[row]), row.is_direct, _listed(names[row]))
        for row, count in counts.items()
    )


def _sent_by(run: Runs, mesh: Mesh) -> Iterator[tuple[Exchange, int, float, Value]]:
    values, texts = list(run.graph.numbering()), {}
    for is_backward in (False, True):
        for bucket in run.plan.buckets(is_backward):
            for transfer in bucket.transfers:
                if (key := (step := transfer.step, transfer.dtype)) not in texts:
                    texts[key] = " -> ".join(side.describe(mesh, transfer.dtype) for side in (step.source, step.target))
                phase, kind = PHASES[is_backward or run.is_backward], "shift" if step.is_shift else step.kind
                row = Exchange(phase, 0, kind, mesh.names[step.axis], texts[key], 0, bucket.collective != step.kind)
                yield row, 1, bucket.sent_bytes(transfer), values[transfer.value]
    for sent in run.plan.within_calls:
        call, phase = run.graph.calls[sent.call], PHASES[sent.is_backward or run.is_backward]
        row = Exchange(phase, 0, sent.sending.kind, mesh.names[sent.sending.axis], str(call.op), 0, False)
        yield row, sent.sending.collectives, sent.comm_bytes, call.outputs[0]


def _listed(names: Iterable[str]) -> str:
    """Joins names into text such as `layers.*.mlp.{gate_proj, up_proj}`."""
    leaves = collections.defaultdict(list)
    for parent, _, leaf in (name.rpartition(".") for name in names):
        leaves[parent].append(leaf)
    groups = [
        f"{parent}{'.' * bool(parent)}{own[0] if len(own) == 1 else '{' + ', '.join(own[: 2 * _MOST_MODULES]) + '}'}"
        for parent, own in leaves.items()
    ]
    return ", ".join(groups[:_MOST_MODULES] + ["..."] * (len(groups) > _MOST_MODULES))


def coarse_lanes(lanes: Mapping[str, Sequence[Span]]) -> dict[str, tuple[Span, ...]]:
    """Joins neighbouring spans where there are many. They keep their total time, and the longest one's name."""

    def joined(spans: Sequence[Span]) -> Span:
        longest = max(spans, key=lambda span: span.stop - span.start)
        return Span(spans[0].start, spans[0].start + sum(span.stop - span.start for span in spans), longest.what)

    coarse = {}
    for name, spans in lanes.items():
        size = -(-len(spans) // _MOST_SPANS) or 1
        rows = (joined(spans[first : first + size]) for first in range(0, len(spans), size))
        coarse[name] = tuple(Span(float(f"{start:.6g}"), float(f"{stop:.6g}"), what) for start, stop, what in rows)
    return coarse


def value_labels(graph: Graph, names: Sequence[str]) -> dict[Value, str]:
    """Returns labels for a graph's values. `names` are those of its inputs."""
    labels = {value: call.source or str(call.op) for call in graph.calls for value in call.outputs}
    for graph_input, name in zip(graph.inputs, names, strict=True):
        labels[graph_input.value] = _generic(name)
        if graph_input.gradient is not None:
            labels[graph_input.gradient] = f"the gradient of {_generic(name)}"
    return labels


def memory_of(footprint: Holdings, mesh: Mesh, labels: Mapping[Value, str]) -> Memory:
    sizes, counts = collections.Counter[tuple](), collections.Counter[tuple]()
    for block in footprint.blocks:
        if block.held is not None and block.first <= footprint.peak_tick <= block.last:
            key = (labels.get(block.held[0], "an incoming gradient"), block.held[0].dtype, block.held[1])
            sizes[key] += block.nbytes
            counts[key] += 1
    holders = [
        (f"{counts[key]} x {key[2].describe(mesh, key[1])}, {key[0]}", nbytes)
        for key, nbytes in sizes.most_common(_LARGEST_HOLDERS)
    ]
    totals = footprint.timeline.sum(0)
    spans = np.array_split(np.arange(len(totals)), min(len(totals), _TIMELINE_POINTS))
    ticks = [span[totals[span].argmax()] for span in spans]
    rows = {kind: row for kind, row in zip(KINDS, footprint.timeline, strict=True) if row.any()}
    return Memory(
        footprint.peak_bytes,
        {kind: int(row[footprint.peak_tick]) for kind, row in rows.items() if row[footprint.peak_tick]},
        tuple(holders),
        {kind: tuple(row[ticks].tolist()) for kind, row in rows.items()},
        1.0 if footprint.backward_tick is None else footprint.backward_tick / len(totals),
        dict(+footprint.on_host),
    )
