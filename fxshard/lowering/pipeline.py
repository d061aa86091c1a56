"""One rank's segments as local graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fxshard.distributed.pieces import Rank
from fxshard.ir.garbage import collecting_seldom
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import Graph, Input, Output, Value
from fxshard.ir.sizes import Instance, Symbols, Template
from fxshard.layout.stages import holders_of, within_stage
from fxshard.lowering.trace import LocalGraph, Tracer, local_geometry
from fxshard.plan import GraphPlan
from fxshard.plan.pipeline import Pipeline


def stage_of(pipeline: Pipeline, rank: Rank) -> int:
    return 0 if pipeline.axis is None else rank.coordinate[pipeline.axis]


def group_between_stages(plan: GraphPlan, rank: Rank) -> str:
    """Returns the name of the process group that carries a rank's messages. A single stage has none."""
    return "" if plan.pipeline is None or plan.pipeline.axis is None else rank.group_names[plan.pipeline.axis]


def argument_geometries(
    graph: Graph, plan: GraphPlan, rank: Rank, root_geometries: Sequence[Geometry], instance: Instance
) -> dict[Value, Geometry]:
    """Returns the geometries in which a stage's runner has its constants, inputs and tangents."""
    pipeline = plan.pipeline
    assert pipeline is not None
    layouts, stage = plan.assignment.result_layouts(graph), stage_of(pipeline, rank)
    geometries = {value: Geometry.of(constant) for value, constant in graph.constants.items()}
    edges: list[tuple[Value | None, Input | Output]] = [
        *((edge.value, edge) for edge in graph.inputs),
        *((edge.tangent, edge) for edge in graph.outputs),
    ]
    for number, (value, edge) in enumerate(edges):
        holders = holders_of(layouts[edge], pipeline.axis, pipeline.stages)
        if value is None or (holders is not None and stage not in holders):
            continue
        if number < len(graph.inputs) and layouts[edge].is_replicated:
            geometries[value] = instance.sizes.of(root_geometries[number])
        else:
            inner = within_stage(
                layouts[edge] if number < len(graph.inputs) else layouts[edge].reduced(), pipeline.axis
            )
            geometries[value] = local_geometry(edge, instance.layout(edge.value, inner), rank)
    return geometries


@collecting_seldom()
def lower_segments(
    graph: Graph,
    plan: GraphPlan,
    rank: Rank,
    root_geometries: Sequence[Geometry],
    decompositions: dict[Any, Callable[..., Any]] | None,
    template: Template,
) -> list[LocalGraph]:
    """Traces a stage's segments. Each takes an earlier one's results with their strides, and all else as dense."""
    pipeline = plan.pipeline
    assert pipeline is not None
    symbols, stage = Symbols(template.hints), stage_of(pipeline, rank)
    instance = Instance(template, symbols)
    known, lowered = argument_geometries(graph, plan, rank, root_geometries, instance), []

    def geometry_of(value: Value, dim: int | None) -> Geometry:
        dense = Geometry.dense(
            instance.layout(value, pipeline.layouts[value]).local_shape(rank.coordinate), value.dtype
        )
        shape, strides, _, dtype = known.get(value, dense)
        kept = [index for index in range(len(shape)) if index != dim]
        return Geometry(tuple(shape[index] for index in kept), tuple(strides[index] for index in kept), 0, dtype)

    for segment in pipeline.segments_of(stage):
        tracer = Tracer(segment.graph, segment.plan, rank, decompositions, template, symbols, shares=False)
        lowered.append(local := tracer.forward([geometry_of(port.value, port.dim) for port in segment.reads]))
        for port, geometry in zip(segment.makes, local.returned, strict=True):
            if port.dim is None:
                known[port.value] = geometry
        kind = f"{'backward' if segment.is_returning else 'forward'}{' of each microbatch' * segment.is_looped}"
        local.module.meta["title"] = f"chunk {segment.chunk}, {kind}{', for the weights' * segment.is_deferred}"
    return lowered
