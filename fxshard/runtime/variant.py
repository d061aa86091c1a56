"""The pipeline, for one graph with given shapes, aliasing and stored layouts."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard._torch.inductor import release_cuda_graphs_before_shutdown
from fxshard.capture import Capture, Signature, View, capture
from fxshard.capture.marks import MARKS
from fxshard.capture.results import Argument, Result
from fxshard.compiler import warm
from fxshard.compiler.calibration import device_bytes, hardware_for
from fxshard.compiler.site import Site
from fxshard.cost.hardware import Hardware, load_profile
from fxshard.cost.model import CostModel
from fxshard.distributed.world import World
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.layout_table import dtype_name
from fxshard.layout import Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.lowering import lift_splits, lower
from fxshard.lowering.codegen import compile_halves, load_halves, uses_cuda_graphs
from fxshard.lowering.cpu.fusing import fusing_decompositions
from fxshard.options import Options
from fxshard.plan import Assignment
from fxshard.plan.contents import Entry
from fxshard.planner.planning import Problem, boundary_of, budget_of, plan_graph, refuse_if_strict, warn_of_costly
from fxshard.runtime.program import Program, pending_bytes
from fxshard.tensor.sharded import ShardedTensor


@dataclass(frozen=True)
class Roots:
    signature: Signature
    names: Sequence[str]
    stored: Sequence[Layout | None]  # None where the layout is still open.
    kept: Collection[int]  # Those that outlive a call.
    spread: Collection[int]  # Those that `materialize` has split.
    hints: tuple[int, ...] = ()  # For the symbols, if the signature has formulas.
    static: Collection[int] = ()  # Those that keep their address, which CUDA graphs need not copy.


@dataclass
class Variant:
    captured: Capture
    entry: Entry
    program: Program
    layouts: tuple[Layout, ...]  # Of the roots.
    free: Collection[int]  # The roots whose layouts the plan chose.
    trained: Collection[int]
    results: Sequence[Result]
    small: Sequence[int] = ()  # Outputs that must be plain at these sizes, whatever the plan says.
    calls: list[int] = field(default_factory=lambda: [0])  # One count, for all sizes.

    def __call__(self, args: Sequence[Any], roots: list[torch.Tensor]) -> list[Any]:
        self.calls[0] += 1
        outputs = self.program(roots)
        if self.small:
            outputs, fresh = list(outputs), [at for at, own in enumerate(self.program.outputs) if own.replaces is None]
            for at in map(fresh.__getitem__, self.small):
                outputs[at] = outputs[at].full_tensor() if isinstance(outputs[at], ShardedTensor) else outputs[at]  # type: ignore[attr-defined]
        return results_of(self.captured, self.results, args, roots, outputs)


def results_of(
    captured: Capture,
    described: Sequence[Result],
    args: Sequence[Any],
    roots: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> list[Any]:
    """What the Dynamo graph returns, from the outputs of its global graph."""
    tensors = list(roots)
    for output, tensor in zip(captured.graph.outputs, outputs, strict=True):
        if output.replaces is None:
            tensors.append(tensor)
        else:
            with torch.enable_grad():
                roots[output.replaces].copy_(tensor)
    made: dict[int, torch.Tensor] = {}  # One tensor that is returned twice stays one object.
    results = []
    for result in described:
        if isinstance(result, View):
            if id(result) not in made:
                made[id(result)] = result.of(tensors[result.root])
            results.append(made[id(result)])
        else:
            results.append(args[result.position] if isinstance(result, Argument) else result.value)
    torch.set_grad_enabled(captured.leaves_grad_enabled)
    return results


def build_variant(
    module: torch.fx.GraphModule,
    key: str | None,
    roots: Roots,
    mark_meshes: Mapping[int, Mesh],
    site: Site,
    world: World,
) -> Variant:
    """Every rank must call this together. `key` names the graph and its signature in the disk cache."""
    captured, entry, trained = plan_variant(module, key, roots, mark_meshes, site, world)
    started, key = time.perf_counter(), key and warm.key_of(key, _hardware(site.options, world))
    template = captured.template
    program, guards = world.together(
        "compiling", lambda: _compile(captured, entry, roots, site.options, world, key), lambda _: template.guards
    )
    # Ranks assume different things of their own shards, but must all choose the same variant.
    template.guards = list(dict.fromkeys(itertools.chain(*guards)))
    entry.report.timings["lower"] += time.perf_counter() - started
    free = {at for at, layout in enumerate(roots.stored) if layout is None}
    assert entry.assignment is not None
    return Variant(captured, entry, program, entry.assignment.inputs, free, trained, captured.results)


def plan_variant(
    module: torch.fx.GraphModule,
    key: str | None,
    roots: Roots,
    mark_meshes: Mapping[int, Mesh],
    site: Site,
    world: World,
) -> tuple[Capture, Entry, frozenset[int]]:
    """Also gives the roots that are trained."""
    options = site.options
    _require_same_options(options, world)
    hardware = _hardware(options, world)
    started = time.perf_counter()
    captured = _capture_everywhere(module, key, roots, mark_meshes, world)
    graph, trace_seconds = captured.graph, time.perf_counter() - started

    stored = [
        layout or (site.saved.layout_of(name, given.value.shape) if site.saved else None)
        for layout, name, given in zip(roots.stored, roots.names, graph.inputs, strict=True)
    ]
    boundary = boundary_of(graph, roots.signature, stored, options, world.mesh, roots.spread)
    memory = hardware.memory_bytes or device_bytes(world)
    earlier = site.use_plan(world.mesh)
    budget = budget_of(options, memory, world.device_type, earlier, roots.names, graph.has_backward, pending_bytes())
    costs = CostModel(world.mesh, hardware, world.device_type, options.reduce_dtype)
    problem = Problem(graph, roots.names, boundary, costs, budget)
    # One rank plans for all, since ties may break differently.
    is_first = not any(world.rank.coordinate)
    _, (entry, *_) = world.together(
        "planning", lambda: plan_graph(problem, options, site.saved) if is_first else None, share=lambda own: own
    )
    refuse_if_strict(entry.report.fallbacks, options, world.mesh)
    if is_first:
        warn_of_costly(entry.plan, costs)
    entry.report.timings["trace"] = trace_seconds
    return captured, entry, boundary.trained


def _require_same_options(options: Options, world: World) -> None:
    reports = world.gather(options.to_compare(), "compares the options")
    for rank, report in zip(world.ranks, reports, strict=True):
        for name in (name for name in report if report[name] != reports[0][name]):
            raise UsageError(
                f"option {name!r} is {reports[0][name]} on rank {world.ranks[0]}, and {report[name]} on rank {rank}. "
                "Pass the same options on every rank."
            )


def _hardware(options: Options, world: World) -> Hardware:
    if (name := options.hardware) is None:
        return hardware_for(world)
    # Ranks must agree on the costs, since those decide what shares a collective.
    return world.together("reading the hardware profile", lambda: load_profile(name), share=lambda own: own)[1][0]


def _capture_everywhere(
    module: torch.fx.GraphModule, key: str | None, roots: Roots, mark_meshes: Mapping[int, Mesh], world: World
) -> Capture:
    def resolve_mark(mark: int, shape: tuple[int, ...]) -> Layout:
        return marked_layout(MARKS[mark][1], shape, mark_meshes[mark], "mark_sharding")

    captured, fingerprints = world.together(
        "tracing",
        lambda: warm.remembered(key, lambda: capture(module, roots.signature, resolve_mark, roots.hints)),
        share=lambda done: done.graph.fingerprint(),
    )
    for rank, fingerprint in zip(world.ranks, fingerprints, strict=True):
        if fingerprint != fingerprints[0]:
            raise ShardingError(
                f"ranks {world.ranks[0]} and {rank} traced different graphs. Compiled code must not depend on "
                "the rank: "
                "pass each rank's own data in through fxshard.from_local."
            )
    return captured


def _compile(captured: Capture, entry: Entry, roots: Roots, options: Options, world: World, key: str | None) -> Program:
    assert entry.plan is not None and entry.assignment is not None
    graph, template = captured.graph, captured.template
    if template.hints:
        lift_splits(graph, entry.plan, template, world.device_type)
    is_captured = world.device_type == "cuda" and uses_cuda_graphs(options)
    if is_captured and world.mesh.size > 1:
        release_cuda_graphs_before_shutdown()
    # The memory of a CUDA graph's results cannot be copied on write.
    lowered = functools.partial(
        lower, graph, entry.plan, world.rank, roots.signature.geometries, template=template, shares=not is_captured
    )
    entry.modules = lambda: [half.module for half in lowered() if half is not None]
    key = key and warm.key_of(key, _digest(entry.assignment), world.rank, options.mode, options.reduce_dtype)
    halves = load_halves(recipe) if key and (recipe := warm.recall(key)) else None
    if halves is None:
        constants = len(graph.constants)
        static = [*range(constants), *(constants + at for at in roots.static)]
        forward, backward = lowered(fusing_decompositions() if options.fuse else None)
        differentiable = [output for output in graph.outputs if output.tangent is not None]
        halves = compile_halves(forward, backward, options, static, list(map(differentiable.index, graph.side_outputs)))
        template.guards += forward.symbols.guards()
        if key and halves.recipe:
            warm.remember(key, halves.recipe)
    given = [
        f"{dtype_name(own.value.dtype)}{list(own.value.shape)}"
        for at, own in enumerate(graph.inputs)
        if at not in roots.kept
    ]
    return Program(graph, entry.plan, halves, world, f"the graph {entry.fingerprint[:6]} for ({', '.join(given[:4])})")


def _digest(assignment: Assignment) -> Any:
    """With each strategy written out once."""
    distinct = {strategy: number for number, strategy in enumerate(dict.fromkeys(assignment.calls))}
    savings = sorted(assignment.recomputed), sorted(assignment.released)
    return assignment.inputs, assignment.outputs, list(distinct), [distinct[own] for own in assignment.calls], savings
