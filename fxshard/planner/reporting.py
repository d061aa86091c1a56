"""Sums a graph's plan up for its report."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

import numpy as np

from fxshard.ir.graph import Graph, Value
from fxshard.layout import Mesh
from fxshard.plan.graph_plan import GraphPlan
from fxshard.plan.report import KINDS, Exchange, Memory, Report
from fxshard.planner.memory import Footprint

_TIMELINE_POINTS = 200
_LARGEST_HOLDERS = 6
_PHASES = ("forward", "backward")


def report_on(graph: Graph, plan: GraphPlan, footprint: Footprint, mesh: Mesh, names: Sequence[str]) -> Report:
    """`names` are those of the graph's inputs."""
    buckets = [
        (phase, bucket) for is_backward, phase in enumerate(_PHASES) for bucket in plan.buckets(bool(is_backward))
    ]
    steps = collections.Counter((phase, t.step, t.dtype, b.collective) for phase, b in buckets for t in b.transfers)
    exchanges = [
        Exchange(
            phase,
            count,
            "shift" if step.is_shift else step.kind,
            mesh.names[step.axis],
            f"{step.source.describe(mesh, dtype)} -> {step.target.describe(mesh, dtype)}",
            round(count * step.sent_by(collective) * dtype.itemsize),
            collective != step.kind,
        )
        for (phase, step, dtype, collective), count in steps.items()
    ]
    exchanges += [
        Exchange(_PHASES[s.is_backward], count, "summary", mesh.names[s.axis], s.op, count * s.comm_bytes, False)
        for s, count in collections.Counter(plan.summaries).items()
    ]
    return Report(
        plan.comm_bytes,
        len(buckets) + len(plan.summaries),
        plan.step_seconds,
        plan.flops,
        plan.rank_flops,
        sum(isinstance(action, int) and not graph.calls[action].is_backward for action in plan.actions[True]),
        plan.gap,
        plan.is_joint,
        tuple(exchanges),
        tuple(plan.fallbacks),
        _memory(graph, footprint, mesh, names),
    )


def _memory(graph: Graph, footprint: Footprint, mesh: Mesh, names: Sequence[str]) -> Memory:
    labels: dict[Value | None, str] = {v: call.source or str(call.op) for call in graph.calls for v in call.outputs}
    for graph_input, name in zip(graph.inputs, names, strict=True):
        labels[graph_input.value] = re.sub(r"(?<![^.])\d+(?=\.)", "*", name)
        labels[graph_input.gradient] = f"the gradient of {labels[graph_input.value]}"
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
        footprint.backward_tick / len(totals) if graph.has_backward else 1.0,
    )
