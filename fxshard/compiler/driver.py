"""The pipeline, for one graph with given shapes, aliasing and stored layouts.

A live job runs `compile_graph`. `make_plan` and `export` call the same stages, and stop before `generate`.
"""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxshard._torch.inductor import warm_up_cpp_compiler
from fxshard.capture import Capture, Signature, capture
from fxshard.capture.marks import MARKS
from fxshard.compiler import cache
from fxshard.compiler.context import CompileContext
from fxshard.compiler.target import Target
from fxshard.distributed.messages import Post
from fxshard.distributed.pieces import Rank
from fxshard.distributed.transport import transport_of
from fxshard.distributed.world import World
from fxshard.errors import ShardingError, UsageError
from fxshard.ir.fingerprint import fingerprint
from fxshard.ir.printing import graph_text
from fxshard.ir.sizes import has_formulas, hinted
from fxshard.ir.verifying import verify_graph
from fxshard.layout import REPLICATE, Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.lowering import LocalGraph, lift_splits, lower
from fxshard.lowering.codegen import Halves, compile_halves, compile_segment, final_form, load_halves, uses_cuda_graphs
from fxshard.lowering.cpu.fusing import fusing_decompositions
from fxshard.lowering.passes.pipelined_products import Fusion, apply_fusions, possible_fusions
from fxshard.lowering.pipeline import lower_segments
from fxshard.lowering.runner import Runner, unrolled
from fxshard.options import Options
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.contents import Entry, StateSharding
from fxshard.plan.pipeline import Segment
from fxshard.plan.printing import schedule_text
from fxshard.plan.verifying import verify_plan
from fxshard.planner.assembly import assemble
from fxshard.planner.deferring import defer_sums
from fxshard.planner.peaks import Peaks
from fxshard.planner.pipeline.search import stage_axes
from fxshard.planner.planning import pipeline_of, plan_graph, refuse_if_strict, warn_of_costly
from fxshard.planner.problem import Problem, boundary_of, budget_of
from fxshard.planner.rivals import rivals_of
from fxshard.tensor.shardings import spec_for

_dumps = logging.getLogger("fxshard.stages")
Lowered = tuple[LocalGraph, LocalGraph | None]


@dataclass(frozen=True)
class Roots:
    """A graph's inputs: one for each piece of memory among its arguments."""

    signature: Signature
    names: Sequence[str]
    stored: Sequence[Layout | None]  # None where the layout is still open.
    kept: Collection[int] = ()  # Those that outlive a call.
    spread: Collection[int] = ()  # Those that `materialize` has split.
    hints: tuple[int, ...] = ()  # For the symbols, if the signature has formulas.
    static: Collection[int] = ()  # Those that keep their address, which CUDA graphs need not copy.
    defers_sums: bool = False  # Whole weights get each rank's own term of their gradient.
    serves_all_sizes: bool = False  # A split of a dim that changes would suit only sizes that are large enough.
    has_outgrown: bool = False  # An earlier plan of this graph needs too much memory at these sizes.


@dataclass(frozen=True)
class Planned:
    captured: Capture
    roots: Roots
    entry: Entry
    plan: GraphPlan
    trained: frozenset[int]  # Roots.
    peaks: Peaks

    def stored(self, root: int) -> StateSharding:
        dtype, layout = self.captured.graph.inputs[root].value.dtype, self.plan.assignment.inputs[root]
        return StateSharding(dtype, layout, root in self.trained, self.entry.alternatives.get(root))


def compile_graph(
    module: torch.fx.GraphModule,
    key: str | None,
    roots: Roots,
    meshes: Mapping[int, Mesh],
    context: CompileContext,
    target: Target,
    pending_bytes: int,
) -> tuple[Planned, Halves]:
    """Every rank must call this together. `key` names the graph in the disk cache, and `meshes` are its marks'."""
    if context.options.fuse and target.device_type == "cpu":
        warm_up_cpp_compiler()
    captured, seconds = trace(module, key, roots, meshes, target.world)
    with target.world.neutral():
        planned = solve(captured, roots, context, target, pending_bytes)
        planned.entry.report.timings["trace"] = seconds
        diagnose(planned, context.options, target)
        return planned, generate(planned, key, context.options, target)


def trace(
    module: torch.fx.GraphModule, key: str | None, roots: Roots, meshes: Mapping[int, Mesh], world: World
) -> tuple[Capture, float]:
    """From the Dynamo graph to the global one, which must be the same on all ranks. Also gives the seconds taken."""

    def resolve_mark(mark: int, shape: tuple[int, ...]) -> Layout:
        return marked_layout(MARKS[mark][1], shape, meshes[mark], "mark_sharding")

    started = time.perf_counter()
    captured, fingerprints = world.together(
        "tracing",
        lambda: cache.remembered(key, lambda: capture(module, roots.signature, resolve_mark, roots.hints)),
        share=lambda done: fingerprint(done.graph),
    )
    for rank, theirs in zip(world.ranks, fingerprints, strict=True):
        if theirs != fingerprints[0]:
            _dump(f"rank {world.ranks[world.number]}'s graph", lambda: graph_text(captured.graph, roots.names))
            raise ShardingError(
                f"ranks {world.ranks[0]} and {rank} traced different graphs. Compiled code must not depend on the "
                "rank: pass each rank's own data in through fxshard.from_local."
            )
    return captured, time.perf_counter() - started


def solve(captured: Capture, roots: Roots, context: CompileContext, target: Target, pending_bytes: int = 0) -> Planned:
    """A layout for each tensor, and the order of the collectives. `pending_bytes` are other graphs' activations."""
    graph, options, world = captured.graph, context.options, target.world
    verify_graph(graph)
    if (nested := captured.nested) is not None:
        _dump("the global graph with its subgraphs", lambda: graph_text(nested, roots.names), world)
    _dump("the global graph", lambda: graph_text(graph, roots.names), world)
    stored = [
        layout or (context.saved.layout_of(name, graph_input.value.shape) if context.saved else None)
        for layout, name, graph_input in zip(roots.stored, roots.names, graph.inputs, strict=True)
    ]
    pins = _open_pins(roots, stored, options, world.mesh) if options.pipeline else {}
    stored = [pins.get(root, layout) for root, layout in enumerate(stored)]
    boundary = boundary_of(graph, roots.signature, stored, options, world.mesh, roots.spread)
    boundary = replace(boundary, kept=frozenset(roots.kept), unstaged=frozenset(pins))
    if roots.serves_all_sizes:
        shapes = captured.template.shapes.items()
        changing = ((value, dim) for value, shape in shapes for dim, size in enumerate(shape) if has_formulas(size))
        boundary = replace(boundary, unsplit=frozenset(changing))
    earlier, trains = context.contents_on(world.mesh), graph.has_backward
    budget = budget_of(options, target.memory_bytes, target.device_type, earlier, roots.names, trains, pending_bytes)
    has_pool = (
        target.device_type == "cuda" and uses_cuda_graphs(options) and not (options.pipeline or options.cuts_batch)
    )
    budget = replace(budget, has_cuda_graphs=has_pool, leaves_headroom=roots.has_outgrown)
    problem = Problem(graph, roots.names, boundary, target.costs(options), budget, captured.template)
    # One rank plans for all, since ties may break differently.
    stage_axes(problem, options)  # Every rank refuses a wrong axis by itself.
    own, (entry, *_) = world.together(
        "planning",
        lambda: None if world.number else plan_graph(problem, options, context.saved),
        share=lambda entry: replace(entry, plan=None) if entry and entry.staging else entry,
    )
    if entry.staging is not None:
        entry.plan, _ = world.together("planning", lambda: own.plan if own else pipeline_of(problem, entry))
    plan, entry.find_rivals = entry.plan, functools.partial(rivals_of, problem, entry.staging is not None)
    if roots.defers_sums and graph.has_backward and entry.staging is None:
        _, (plan, *_) = world.together(
            "planning", lambda: None if world.number else _deferring(problem, entry), share=lambda plan: plan
        )
    verify_plan(graph, plan, world.mesh)
    _dump("the plan", lambda: schedule_text(graph, plan, world.mesh, roots.names), world)
    return Planned(captured, roots, entry, plan, boundary.trained, Peaks(problem, entry, plan))


def _open_pins(roots: Roots, stored: Sequence[Layout | None], options: Options, mesh: Mesh) -> dict[int, Layout]:
    """With stages, `shardings` says how a weight is split within its stage, and the plan says which that is."""
    pins = {}
    for root in roots.kept:
        name, shape = roots.names[root], roots.signature.roots[root].geometry.shape
        if stored[root] is None and (spec := spec_for(name, options.shardings)) is not None:
            pins[root] = marked_layout(spec, hinted(shape), mesh, name)
            if (
                options.pipeline in mesh.names
                and pins[root].placements[mesh.names.index(options.pipeline)] != REPLICATE
            ):
                raise UsageError(
                    f"{name}: spec {spec!r} names {options.pipeline!r}, the axis of the stages. Leave that out."
                )
    return pins


def _deferring(problem: Problem, entry: Entry) -> GraphPlan:
    assert entry.assignment is not None
    graph, trained = problem.graph, problem.boundary.trained
    return assemble(graph, defer_sums(graph, entry.assignment, trained), problem.costs, trained)


def diagnose(planned: Planned, options: Options, target: Target) -> None:
    refuse_if_strict(planned.plan.fallbacks, options, target.world.mesh)
    if not target.world.number:
        warn_of_costly(planned.plan, target.costs(options))


def lower_for(planned: Planned, rank: Rank, options: Options) -> Lowered:
    """One rank's forward and backward, in local ops and collectives."""
    graph, template = planned.captured.graph, planned.captured.template
    decompositions = fusing_decompositions() if options.fuse else None
    shares = not uses_cuda_graphs(options)  # The memory of a CUDA graph's results cannot be copied on write.
    return lower(graph, planned.plan, rank, planned.roots.signature.geometries, decompositions, template, shares)


def segments_for(planned: Planned, rank: Rank, options: Options) -> dict[Segment, LocalGraph]:
    """The same for a plan with stages or microbatches."""
    graph, geometries = planned.captured.graph, planned.roots.signature.geometries
    decompositions = fusing_decompositions() if options.fuse else None
    return lower_segments(graph, planned.plan, rank, geometries, decompositions, planned.captured.template)


def single_graph_for(planned: Planned, rank: Rank, options: Options) -> LocalGraph:
    """One rank's forward, with any stages and microbatches unrolled."""
    if planned.plan.pipeline is None:
        return lower_for(planned, rank, options)[0]
    graph, geometries = planned.captured.graph, planned.roots.signature.geometries
    return unrolled(graph, planned.plan, rank, geometries, segments_for(planned, rank, options))


def programs_of(planned: Planned, rank: Rank, options: Options) -> Callable[[], list[torch.fx.GraphModule]]:
    """For `Plan.code`. They are lowered again when asked for, since a warm start never has them."""
    if planned.plan.pipeline is not None:
        return lambda: [final_form(local, options) for local in segments_for(planned, rank, options).values()]
    return lambda: [final_form(half, options) for half in lower_for(planned, rank, options) if half is not None]


def generate(planned: Planned, key: str | None, options: Options, target: Target) -> Halves:
    """This rank's code, from Inductor's cache if it is there."""
    started, world, template = time.perf_counter(), target.world, planned.captured.template
    settings = (target.hardware, world.rank, options.mode, options.reduce_dtype, planned.plan.assignment.deferred)
    key = key and cache.key_of(key, planned.entry.fingerprint, described(planned.entry.assignment), *settings)
    if lowered := _with_pipelined_products(planned, options, world):
        key = None  # Each rank would need the others' graphs to know that its entry still holds.
    work = functools.partial(_generate_locally, planned, key, options, world, lowered)
    halves, guards = world.together("compiling", work, share=lambda _: template.guards)
    # Ranks assume different things of their own shards, but must all choose the same specialization.
    template.guards = list(dict.fromkeys(itertools.chain(*guards)))
    planned.entry.modules = programs_of(planned, world.rank, options)
    planned.entry.report.timings["lower"] += time.perf_counter() - started
    return halves


def _with_pipelined_products(planned: Planned, options: Options, world: World) -> Lowered | None:
    """None unless symmetric memory has been found to gain by that. Its workspace may move, which CUDA graphs forbid."""
    if (
        world.device_type != "cuda"
        or planned.captured.template.hints
        or planned.plan.pipeline
        or uses_cuda_graphs(options)
    ):
        return None
    if not any(transport_of(name, is_cpu=False).thresholds.fuses_products for name in world.rank.group_names):
        return None

    def find() -> tuple[Lowered, list[tuple[LocalGraph, dict[int, Fusion]]]]:
        lowered = lower_for(planned, world.rank, options)
        return lowered, [(half, possible_fusions(half)) for half in lowered if half is not None]

    (lowered, halves), offers = world.together("lowering", find, lambda done: [set(ours) for _, ours in done[1]])
    for (half, fusions), offered in zip(halves, zip(*offers, strict=True), strict=True):
        apply_fusions(half, [fusions[number] for number in sorted(set.intersection(*offered))])
    return lowered


def _generate_locally(
    planned: Planned, key: str | None, options: Options, world: World, lowered: Lowered | None
) -> Halves:
    graph, template = planned.captured.graph, planned.captured.template
    if template.hints:
        lift_splits(graph, planned.plan, template, world.device_type)
    if (pipeline := planned.plan.pipeline) is not None:
        segments = segments_for(planned, world.rank, options)
        code = {segment: compile_segment(local, options) for segment, local in segments.items()}
        template.guards += next((local.symbols.guards() for local in segments.values()), [])
        group = "" if pipeline.axis is None else world.rank.group_names[pipeline.axis]
        runner = Runner(graph, planned.plan, world.rank, code, template, Post(group, world.device))
        return Halves(runner.forward, runner.backward if graph.has_backward else None)
    if key and (cache_keys := cache.recall(key)) and (halves := load_halves(cache_keys)):
        return halves
    forward, backward = lowered or lower_for(planned, world.rank, options)
    for name, half in (("forward", forward), ("backward", backward)):
        if half is not None:
            _dump(f"the first rank's {name}", functools.partial(half.module.print_readable, False), world)
    constants, tangents = len(graph.constants), [output for output in graph.outputs if output.tangent is not None]
    static = [*range(constants), *(constants + root for root in planned.roots.static)]
    spare = list(map(tangents.index, graph.side_outputs))
    halves = compile_halves(forward, backward, options, static, spare, world.watchdog)
    template.guards += forward.symbols.guards()
    if key and halves.cache_keys:
        cache.remember(key, halves.cache_keys)
    return halves


def described(assignment: Assignment | None) -> Any:
    """With each strategy written out once."""
    assert assignment is not None
    numbers = {strategy: number for number, strategy in enumerate(dict.fromkeys(assignment.calls))}
    savings = sorted(assignment.recomputed), sorted(assignment.released), assignment.deferred
    return assignment.inputs, assignment.outputs, list(numbers), list(map(numbers.get, assignment.calls)), savings


def _dump(stage: str, text: Callable[[], str], world: World | None = None) -> None:
    """With a `world`, from its first rank alone."""
    if _dumps.isEnabledFor(logging.DEBUG) and not (world and world.number):
        _dumps.debug("fxshard: %s\n%s", stage, text())
