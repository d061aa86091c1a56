"""`make_plan`."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxshard.ahead.tracing import Trace, Traced, trace_model
from fxshard.capture.stand_ins import model_from_config
from fxshard.cost.hardware import Hardware, default_hardware, load_profile
from fxshard.cost.model import CostModel
from fxshard.distributed.pieces import Rank
from fxshard.distributed.world import shape_of
from fxshard.errors import UsageError
from fxshard.ir.graph import leaves
from fxshard.layout import Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.lowering import lower
from fxshard.options import Options, parse_mesh
from fxshard.plan import Plan
from fxshard.plan.contents import Contents, Stored, refuse_if_for_another
from fxshard.plan.plan import contents_of
from fxshard.planner.planning import (
    DoesNotFit,
    Problem,
    boundary_of,
    budget_of,
    eager_entry,
    plan_graph,
    refuse_if_strict,
)
from fxshard.planner.progress import Progress
from fxshard.tensor.shardings import spec_for


def make_plan(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, mesh: Any, **options: Any
) -> Plan:
    """Plans and lowers `model(*args, **kwargs)`, with backward if gradients are enabled. Only shapes are read.

    `model` may be a Hugging Face config, and `mesh` a number of devices. `options` are those of the backend.
    """
    parsed, progress = Options.parse(options), Progress()
    if not isinstance(args, tuple | list):
        raise UsageError(f"make_plan: args is a {type(args).__name__}. Pass a tuple of the model's arguments.")
    on_cuda = any(tensor.is_cuda for tensor in leaves(torch.Tensor, (args, dict(kwargs or {}))))
    hardware = load_profile(parsed.hardware) if parsed.hardware else default_hardware("cuda" if on_cuda else "cpu")
    meshes = _meshes(mesh, hardware) if type(mesh) is int else [shape_of(parse_mesh(mesh))]
    saved = contents_of(parsed.plan)
    if hasattr(model, "model_type") and not callable(model):
        model = model_from_config(model, torch.bfloat16 if hardware.device_type == "cuda" else torch.float32)
    trace = trace_model(model, args, kwargs or {}, hardware.device_type, progress)
    for marked in trace.meshes:
        if not (meshes := [marked for own in meshes if own.shape == marked.shape or type(mesh) is int][:1]):
            raise UsageError(f"make_plan: mark_sharding uses the mesh {marked}, not {mesh}. Use one mesh for both.")
    return plan_trace(trace, meshes, hardware, parsed, saved, progress)


def _meshes(devices: int, hardware: Hardware) -> list[Mesh]:
    """One axis, and two for each size of the inner one that fits in a host."""
    flat = Mesh.from_dict({"rank": devices})
    sizes = [n for n in range(2, hardware.ranks_per_host + 1) if n < devices and devices % n == 0]
    return [flat, *(Mesh((devices // inner, inner), ("outer", "inner")) for inner in sizes)]


def plan_trace(
    trace: Trace,
    meshes: Sequence[Mesh],
    hardware: Hardware,
    options: Options,
    saved: Contents | None,
    progress: Progress,
) -> Plan:
    """On the fastest of `meshes` on which it fits."""
    found, misfits = [], []
    for mesh in meshes:
        progress.report(f"planning for the mesh {mesh}")
        try:
            found.append(Plan(plan_on(trace, mesh, hardware, options, saved)))
        except DoesNotFit as misfit:
            misfits.append(misfit)
    if not found:
        raise min(misfits, key=lambda misfit: misfit.least_bytes)
    searched = {stage: sum(plan.timings[stage] for plan in found) for stage in ("solve", "lower")}
    best = min(found, key=lambda plan: (max(plan.peak_bytes, hardware.memory_bytes or 1e30), plan.step_seconds))
    contents, started = best._contents, time.perf_counter()
    refuse_if_strict(best.fallbacks, options, contents.mesh)

    progress.report("lowering for the first rank")
    rank = Rank(contents.mesh, (0,) * contents.mesh.ndim, contents.mesh.names)
    for traced, entry in zip(trace.graphs, contents.entries.values(), strict=False):
        graph = traced.captured.graph
        assert entry.plan is not None
        halves = lower(graph, entry.plan, rank, traced.signature.geometries)
        entry.modules = [half.module for half in halves if half is not None].copy
    searched["lower"] += time.perf_counter() - started
    for number, entry in enumerate(contents.entries.values()):
        entry.report.timings.update({k: v * (not number) for k, v in {"trace": trace.seconds, **searched}.items()})
    return best


def plan_on(trace: Trace, mesh: Mesh, hardware: Hardware, options: Options, saved: Contents | None) -> Contents:
    contents = Contents(mesh, trace.parameters)
    costs = CostModel(mesh, hardware, reduce_dtype=options.reduce_dtype, stands_in_for=hardware.device_type)
    if saved is not None:
        refuse_if_for_another(saved, mesh, trace.parameters, is_whole_model=True)
    for number, traced in enumerate(trace.graphs):
        graph = traced.captured.graph
        stored = [_stored_layout(traced, at, contents, options, saved) for at in range(len(graph.inputs))]
        boundary = boundary_of(graph, traced.signature, stored, options, mesh)
        pending = sum(entry.plan.saved_bytes for entry in contents.entries.values() if entry.plan)
        budget = budget_of(
            options, hardware.memory_bytes, hardware.device_type, contents, traced.names, graph.has_backward, pending
        )
        entry = plan_graph(Problem(graph, traced.names, boundary, costs, budget), options, saved)
        assert entry.assignment is not None
        tensors = {
            traced.names[at]: Stored(
                graph.inputs[at].value.dtype, layout, at in boundary.trained, entry.alternatives.get(at)
            )
            for at, layout in enumerate(entry.assignment.inputs)
            if at in traced.state or (at in traced.updated and not layout.is_replicated)
        }
        contents.record(number, entry, tensors)
    for reason in trace.refusals:
        contents.record(reason, eager_entry(reason, 0), {})
    return contents


def _stored_layout(
    traced: Traced, at: int, earlier: Contents, options: Options, saved: Contents | None
) -> Layout | None:
    name, shape = traced.names[at], traced.signature.roots[at].geometry.shape
    if at in traced.sources:
        graph, output = traced.sources[at]
        return earlier.entries[graph].assignment.outputs[output]  # type: ignore[union-attr]
    if at not in traced.state | traced.updated:
        return Layout.replicated(shape, earlier.mesh.ndim)
    if at in traced.state and (spec := spec_for(name, options.shardings)) is not None:
        return marked_layout(spec, shape, earlier.mesh, name)
    return earlier.layout_of(name, shape) or (saved.layout_of(name, shape) if saved else None)
