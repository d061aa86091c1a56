"""Chooses the microbatches, the cuts, and the layouts within a stage."""

from __future__ import annotations

import collections
import dataclasses
import logging
import math
import random
from collections.abc import Sequence

from fxshard.cost.flow import Flow
from fxshard.errors import UsageError
from fxshard.ir import ops
from fxshard.ir.graph import PLAIN_BYTES, Graph, Value
from fxshard.layout.stages import holders_of, within_stage
from fxshard.options import Options
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.graph_plan import Staging
from fxshard.planner.assembly import assemble
from fxshard.planner.memory import Footprint, Holdings
from fxshard.planner.pipeline.assembly import Assembled, StagedProblem
from fxshard.planner.pipeline.cuts import ANYWHERE, Cutter, movable_calls, turning_point
from fxshard.planner.pipeline.linearity import why_backward_must_wait
from fxshard.planner.pipeline.microbatches import Cut, Looped, loop_over_microbatches
from fxshard.planner.problem import Problem
from fxshard.planner.progress import Progress
from fxshard.planner.solver import Boundary, MemoryConstrainedSearch
from fxshard.planner.solver.memory_search import Candidate
from fxshard.planner.solver.rematerializing import Rematerialization, list_rematerializations
from fxshard.rules.kinds import is_heavy
from fxshard.rules.registry import flops_of

_log = logging.getLogger("fxshard")
_MOST_ROUNDS = 8
_WORTHWHILE = 0.97  # A further round of chunks must bring a step down to this share.
_MOST_HELD = 1.1  # Of a stage's share of the weights.
_PASSES_OVER_WEIGHTS = 5  # For each microbatch: two reads, and their gradient written and added up.


def stage_axes(problem: Problem, options: Options) -> list[int | None]:
    """The ways to try: an axis for the stages, or None for microbatches alone. Empty for a plan with neither."""
    mesh, name, graph = problem.costs.mesh, options.pipeline, problem.graph
    if name not in (None, "auto", *mesh.names):
        known = " and ".join(map(repr, mesh.names))
        raise UsageError(
            f"option 'pipeline' names axis {name!r}, but the mesh has {known}. Use one of those, or 'auto'."
        )
    # A graph with no products, such as an optimizer's, works on each tensor where it is.
    if options.solver != "random" and not any(is_heavy(call) and call.outputs for call in graph.calls):
        return []
    unstaged: list[int | None] = [None] if options.microbatches not in ("auto", 1) else []
    axes: list[int | None] = [
        axis for axis, size in enumerate(mesh.shape) if size > 1 and name in ("auto", mesh.names[axis])
    ]
    if name != "auto":
        return axes or unstaged
    return [axis for axis in axes if is_settled_on(problem, axis)] or [*axes[:1], *unstaged] * bool(
        _open_weights(problem)
    )


def _open_weights(problem: Problem) -> list[int]:
    boundary = problem.boundary
    return [root for root in boundary.weights if boundary.inputs[root] is None or root in boundary.unstaged]


def is_settled_on(problem: Problem, axis: int | None) -> bool:
    """Whether an earlier graph has put most of the weights on stages."""
    placed = _placed(problem, axis)
    sizes = [(root in placed, problem.graph.inputs[root].value.nbytes) for root in problem.boundary.weights]
    return 2 * sum(nbytes for is_placed, nbytes in sizes if is_placed) > sum(nbytes for _, nbytes in sizes) or (
        bool(placed) and not _open_weights(problem)
    )


def _placed(problem: Problem, axis: int | None) -> dict[int, frozenset[int]]:
    stages = 1 if axis is None else problem.costs.mesh.shape[axis]
    fixed = ((root, holders_of(layout, axis, stages)) for root, layout in enumerate(problem.boundary.inputs) if layout)
    return {root: holders for root, holders in fixed if holders and len(holders) < stages}


def _staged_inputs(problem: Problem, axis: int | None) -> frozenset[int]:
    """Weights, large state, and state that is written with what one stage computes."""
    graph, boundary = problem.graph, problem.boundary
    is_open = [
        (layout is None or root in boundary.unstaged) and edge.value.ndim and edge.value.nbytes
        for root, (edge, layout) in enumerate(zip(graph.inputs, boundary.inputs, strict=True))
    ]
    staged = {root for root, edge in enumerate(graph.inputs) if is_open[root] and edge.value.nbytes > PLAIN_BYTES}
    staged |= (boundary.weights or set(range(len(graph.inputs)))) | _placed(problem, axis).keys()
    free = {value for call in movable_calls(graph, staged) if not any(map(is_heavy, [call])) for value in call.outputs}
    costly = {value for call in graph.calls for value in call.outputs} - free
    for call in graph.calls:
        costly.update(call.outputs if not costly.isdisjoint(call.inputs) else ())
    written = (root for root, edge in enumerate(graph.inputs) if is_open[root] and edge.written in costly)
    return frozenset(
        root for root in (*staged, *written) if graph.inputs[root].value.ndim and graph.inputs[root].value.nbytes
    )


def _batch(problem: Problem, dim: int) -> dict[Value, Cut]:
    """The arguments that have the batch along `dim`: its size is the commonest there, or else the first."""
    arguments = [
        edge.value
        for root, edge in enumerate(problem.graph.inputs)
        if root not in problem.boundary.kept | problem.boundary.weights
    ]
    is_fixed = [
        value
        for value in arguments
        if value.ndim > dim and isinstance(problem.template.shapes.get(value, value.shape)[dim], int)
    ]
    sizes = collections.Counter(
        value.shape[dim] for value in is_fixed if value.ndim > 1 or max(v.ndim for v in is_fixed) == 1
    )
    size = max(sizes, key=sizes.__getitem__, default=0)
    return {value: Cut(dim) for value in is_fixed if value.shape[dim] == size > 0}


def looped(problem: Problem, axis: int | None, count: int, dim: int) -> Looped:
    graph, batch = problem.graph, _batch(problem, dim)
    weights = [graph.inputs[root].value for root in problem.boundary.weights] or list(batch)
    return loop_over_microbatches(graph, problem.template, count, batch, weights, problem.costs.mesh, axis)


def staged_problem(problem: Problem, staging: Staging, graph: Graph | None = None) -> StagedProblem:
    graph = graph or looped(problem, staging.axis, staging.microbatches, staging.batch_dim).graph
    is_early = staging.microbatches > 1 and graph.has_backward and not why_backward_must_wait(problem.graph)
    return StagedProblem(problem, graph, staging, _staged_inputs(problem, staging.axis), is_early)


def checked_staging(problem: Problem, staging: Staging) -> StagedProblem | None:
    """None unless one from a file suits the graph."""
    is_axis = staging.axis is None or staging.axis in problem.costs.axes
    if (
        not is_axis
        or staging.batch_dim not in (0, 1)
        or staging.microbatches not in _divisors(problem, staging.batch_dim)
    ):
        return None
    staged = staged_problem(problem, staging)
    movable, calls = movable_calls(staged.graph, staged.staged), staged.graph.calls
    chunks = dict(zip(calls, staging.chunks, strict=False))
    homes = {value: chunk for call, chunk in chunks.items() for value in call.outputs}
    is_valid = len(calls) == len(staging.chunks) and all(
        (chunk == ANYWHERE if call in movable else chunk >= 0)
        and (call.op != ops.experts_backward or homes[call.arg("hidden")] == chunk)
        for call, chunk in chunks.items()
    )
    return staged if is_valid else None


def inner_boundary(staged: StagedProblem) -> Boundary:
    boundary, axis = staged.problem.boundary, staged.staging.axis
    inputs, outputs = (
        tuple(layout and within_stage(layout, axis) for layout in side) for side in (boundary.inputs, boundary.outputs)
    )
    alternates = (
        staged.is_backward_early
        or turning_point(staged.graph, boundary.weights) < len(staged.graph.calls) > 0 == staged.graph.has_backward
    )
    in_flight = min(staged.stages, staged.graph.microbatches) if alternates else staged.graph.microbatches
    split = boundary.split if axis is None else frozenset[int]()
    return dataclasses.replace(boundary, inputs=inputs, outputs=outputs, split=split, in_flight=in_flight)


class StagedSearch(MemoryConstrainedSearch):
    def __init__(self, staged: StagedProblem, progress: Progress) -> None:
        super().__init__(staged.graph, inner_boundary(staged), staged.costs, staged.problem.budget, progress)
        self._staged, self._hiding, self._sharing = staged, 0.0, staged.stages
        self.assembled: dict[int, Assembled] = {}  # By the id of its plan.

    def _assembled(self, assignment: Assignment) -> tuple[GraphPlan, Holdings]:
        done = Assembled(self._staged, assignment)
        self.assembled[id(done.plan)] = done
        return done.plan, max(done.footprints, key=lambda footprint: footprint.peak_bytes)

    def _savings(self, plain: Candidate) -> list[Rematerialization]:
        """The stages take turns, since each saving helps only its own."""
        graph, flow, chunks = self.graph, self.space.flow, self._staged.staging.chunks
        plan = assemble(graph, plain.assignment, self.costs, self.boundary.trained, flow)
        savings = list_rematerializations(
            graph, plan, Footprint(graph, plan, flow, self.boundary.trained, self.budget), flow, self.costs
        )
        turns, ranked = collections.Counter[tuple[float, int]](), []
        for saving in savings:
            if graph.microbatches > 1 and not any(graph.calls[number].is_looped for number in saving.recomputed):
                continue
            stage = max((chunks[number] for number in saving.recomputed), default=0) % self._sharing
            turns[key := (float(f"{saving.seconds / saving.nbytes:.2e}"), stage)] += 1
            nbytes, seconds = (
                saving.nbytes * self.boundary.in_flight // self._sharing,
                saving.seconds * graph.microbatches / self._sharing,
            )
            ranked.append((key[0], turns[key], saving._replace(nbytes=max(1, nbytes), seconds=seconds)))
        return [saving for *_, saving in sorted(ranked, key=lambda row: row[:2])]


def search_pipeline(
    problem: Problem, axis: int | None, options: Options, progress: Progress
) -> tuple[Assembled, Candidate, float]:
    """Also gives the seconds spent on assembling."""
    generator = random.Random(options.seed) if options.solver == "random" else None
    counts, spent, limit = _counts(problem, axis, options, generator), 0.0, problem.budget.target_bytes
    results = []
    for wanted in counts:
        staged = _cut(problem, axis, wanted, generator)
        search = StagedSearch(staged, progress)
        best = search.find(options.solver, options.seed)
        results.append((search.assembled[id(best.plan)], best))
        spent += search.assembly_seconds
        if limit is None or best.footprint.peak_bytes <= limit or not progress.seconds_left:
            break
    return *min(results, key=lambda result: result[1].footprint.peak_bytes), spent


def _divisors(problem: Problem, dim: int) -> list[int]:
    size = next((value.shape[dim] for value in _batch(problem, dim)), 1)
    return [count for count in range(1, size + 1) if not size % count]


def _counts(problem: Problem, axis: int | None, options: Options, generator: random.Random | None) -> list[int]:
    """How many microbatches to try: the number that should be fastest, and then more, in case that does not fit."""
    if isinstance(options.microbatches, int):
        return [options.microbatches]
    divisors, costs = _divisors(problem, 0), problem.costs.within_stages(axis)
    if generator is not None:
        return [generator.choice(divisors)]
    graph, hardware, stages = problem.graph, costs.hardware, 1 if axis is None else costs.mesh.shape[axis]
    if any(
        edge.written is not None and edge.value.shape[:1] == (divisors[-1],) and edge.value.ndim > 1
        for edge in graph.inputs
    ):
        return [1]  # Such as a cache, which microbatches could not update in place.
    ranks = costs.mesh.size // stages
    within_host = math.prod(
        costs.mesh.shape[other] for other in costs.axes if not hardware.spans_hosts(other, costs.mesh.shape)
    )
    work = sum(map(costs.arithmetic_seconds, graph.calls)) / ranks
    weights = sum(graph.inputs[root].value.nbytes for root in problem.boundary.weights)
    passes = _PASSES_OVER_WEIGHTS if graph.has_backward else 1
    each = (
        passes * weights / within_host / hardware.memory_bytes_per_second
        + hardware.dispatch_seconds * sum(map(is_heavy, graph.calls)) * 2
    )
    each += 0.0 if axis is None else 2 * stages * hardware.pair(axis, costs.mesh.shape).seconds
    # Hosts within a stage should each be left a sample of their own.
    fitting = [count for count in divisors if count * (ranks // within_host) <= divisors[-1]] or [1]
    best = min(fitting, key=lambda count: (work + count * each) * (1 + (stages - 1) / count))
    return [best, *[count for count in divisors if count >= 2 * best][:1]]


def _looped_flops(graph: Graph) -> float:
    return graph.microbatches * sum(flops_of(call) for call in graph.calls if call.is_looped)


def _cut(problem: Problem, axis: int | None, wanted: int, generator: random.Random | None) -> StagedProblem:
    def attempt(dim: int) -> tuple[Looped, int, int]:
        divisors = _divisors(problem, dim)
        count = next((count for count in divisors if count >= wanted), divisors[-1])
        return looped(problem, axis, count, dim), count, dim

    attempts = [attempt(0)]
    if attempts[0][0].rejoined_bytes and _batch(problem, 1):  # Such as [sequence, batch, width].
        attempts.append(attempt(1))
        if attempts[1][0].rejoined_bytes or _looped_flops(attempts[1][0].graph) < _looped_flops(attempts[0][0].graph):
            attempts.pop()
    (graph, rejoined, culprit), count, dim = attempts[-1]
    if count != wanted:
        _log.info("The batch is cut into %d microbatches, since %d do not divide it.", count, wanted)
    if culprit is not None and rejoined > PLAIN_BYTES and generator is None:
        _log.warning(
            "%s: %s needs the whole batch, so all microbatches wait for each other there.",
            culprit.source or "fxshard",
            culprit.op,
        )
    if count > 1 and graph.has_backward and (reason := why_backward_must_wait(problem.graph)):
        _log.info("All forwards run before all backwards, because %s.", reason)
    return staged_problem(problem, Staging(axis, count, dim, chunks_of(problem, graph, axis, generator)), graph)


def chunks_of(
    problem: Problem, graph: Graph, axis: int | None, generator: random.Random | None, rounds: Sequence[int] = ()
) -> tuple[int, ...]:
    """`rounds` limits how many chunks each stage may have."""
    staged = _staged_inputs(problem, axis)
    if axis is None:
        movable = movable_calls(graph, staged)
        return tuple(ANYWHERE if call in movable else 0 for call in graph.calls)
    stages, costs = problem.costs.mesh.shape[axis], problem.costs.within_stages(axis)
    cutter = Cutter(graph, staged, problem.boundary.weights, costs)
    if generator is not None:
        return cutter.chunks(cutter.at_random(stages, generator))
    if is_settled_on(problem, axis):
        return cutter.chunks(cutter.following(_placed(problem, axis), stages))
    blocks, may_interleave = len(set(Flow(graph).blocks.values())), not graph.microbatches % stages
    most = min(_MOST_ROUNDS, blocks // stages) if may_interleave else 1
    first, *others = (cutter.balanced(stages, count) for count in rounds or range(1, max(1, most) + 1))
    best, (seconds, held) = first, cutter.estimate(first, stages)
    for starts in others:
        other_seconds, other_held = cutter.estimate(starts, stages)
        if other_seconds < _WORTHWHILE * seconds and other_held <= max(held, _MOST_HELD):
            best, seconds = starts, other_seconds
    return cutter.chunks(best)
