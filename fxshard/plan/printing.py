"""A graph's plan as text: its calls in their order, with layouts, and the reshards and collectives between them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from fxshard.formats.units import format_bytes
from fxshard.ir.graph import Graph, Value
from fxshard.ir.printing import call_text, passes_text, value_names
from fxshard.layout import Mesh
from fxshard.plan.actions import Finish, HostCopies, Start, Transfer
from fxshard.plan.graph_plan import GraphPlan, starting_layouts


def schedule_text(graph: Graph, plan: GraphPlan, mesh: Mesh, input_names: Sequence[str]) -> str:
    if plan.pipeline is not None:
        return "\n".join(
            f"stage {part.stage}, chunk {part.chunk}{', for each microbatch' * part.is_looped}:\n"
            + schedule_text(part.graph, part.plan, mesh, [""] * len(part.graph.inputs))
            for part in plan.pipeline.segments
        )
    names, values = value_names(graph), list(graph.numbering())
    layouts = dict(itertools.chain(*(starting_layouts(graph, plan, mesh.ndim, back) for back in (True, False))))
    buckets = {bucket: f"#{number}" for number, bucket in enumerate(plan.buckets(False) + plan.buckets(True))}

    def reshard(transfer: Transfer) -> str:
        value = values[transfer.value]
        return f"{names[value]}: {transfer.step.target.describe(mesh, value.dtype)}"

    def body(is_backward: bool) -> Iterator[str]:
        for action in plan.steps(is_backward):
            if isinstance(action, HostCopies):
                fetched, evicted = (", ".join(names[values[number]] for number, _ in each) for each in action[1:])
                yield f"await host copies, then fetch({fetched}) and evict({evicted})"
            elif isinstance(action, Transfer):
                yield f"{reshard(action)} = local reshard"
            elif isinstance(action, Start):
                bucket = action.bucket
                sent = ", ".join(names[values[transfer.value]] for transfer in bucket.transfers)
                axis = mesh.names[bucket.transfers[0].step.axis]
                started = f"start {buckets[bucket]} = {bucket.collective}({sent}) along {axis}"
                yield f"{started}  # {format_bytes(bucket.comm_bytes)}"
            elif isinstance(action, Finish):
                yield f"{', '.join(map(reshard, action.bucket.transfers))} = wait {buckets[action.bucket]}"
            else:
                call, strategy = plan.call_of(graph, action)
                made = zip(call.outputs, strategy.outputs, strict=True)
                yield call_text(call, names, [layout.describe(mesh, value.dtype) for value, layout in made])

    def type_of(value: Value) -> str:
        return layouts[value].describe(mesh, value.dtype)

    return passes_text(graph, input_names, type_of, body)
