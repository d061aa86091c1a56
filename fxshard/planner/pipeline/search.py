"""Chooses the microbatches, the cuts, and the layouts within a stage."""

from __future__ import annotations

import collections
import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import replace

from fxshard.cost.flow import Flow
from fxshard.errors import UsageError
from fxshard.ir.graph import PLAIN_BYTES, Graph
from fxshard.options import Options
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.graph_plan import Staging
from fxshard.planner.assembly import assemble
from fxshard.planner.memory import Footprint, Holdings
from fxshard.planner.pipeline.assembly import Assembled, StagedProblem
from fxshard.planner.pipeline.cuts import ANYWHERE, Cutter, movable_calls
from fxshard.planner.pipeline.linearity import why_backward_must_wait
from fxshard.planner.pipeline.microbatches import Looped
from fxshard.planner.pipeline.posing import (
    batch_arguments,
    batch_divisors,
    inner_boundary,
    is_settled_on,
    looped,
    open_weights,
    placed_inputs,
    staged_inputs,
    staged_problem,
)
from fxshard.planner.problem import Problem
from fxshard.planner.progress import Progress
from fxshard.planner.solver import MemoryConstrainedSearch
from fxshard.planner.solver.memory_search import Candidate
from fxshard.planner.solver.rematerializing import Saving, list_rematerializations
from fxshard.rules.kinds import is_heavy
from fxshard.rules.registry import flops_of

_log = logging.getLogger("fxshard")
_MOST_ROUNDS = 8
_WORTHWHILE = 0.99  # A further round of chunks, or a split backward, must bring a step down to this share.
_MOST_HELD = 1.1  # Of a stage's share of the weights.
_MOST_WIDENING = 1.25  # Of the cuts, by further rounds of chunks.
_PASSES_OVER_WEIGHTS = 5  # For each microbatch: two reads, and their gradient written and added up.


def stage_axes(problem: Problem, options: Options) -> list[int | None]:
    """Returns what to try: an axis for the stages, or None for microbatches alone. It is empty for neither."""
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
    if settled := [axis for axis in axes if is_settled_on(problem, axis)]:
        return settled
    return [*axes[:1], *unstaged] if open_weights(problem) else []


class StagedSearch(MemoryConstrainedSearch):
    def __init__(self, staged: StagedProblem, progress: Progress) -> None:
        super().__init__(staged.graph, inner_boundary(staged), staged.costs, staged.problem.budget, progress)
        self._staged, self._hiding, self._sharing = staged, 0.0, staged.stages
        self.assembled: dict[int, Assembled] = {}  # By the id of its plan.

    def _assembled(self, assignment: Assignment) -> tuple[GraphPlan, Holdings]:
        done = Assembled(self._staged, assignment)
        self.assembled[id(done.plan)] = done
        return done.plan, max(done.footprints, key=lambda footprint: footprint.peak_bytes)

    def _given(self) -> list[Saving]:
        """Segments fetch nothing, so their kernels read a weight that is on the host where it is."""
        return [saving for saving in super()._given() if not saving.offloaded]

    def _stage_of(self, saving: Saving, plain: Candidate) -> int:
        if saving.offloaded_state:
            return min(self.assembled[id(plain.plan)].holders[saving.offloaded_state[0]])
        return max((self._staged.staging.chunks[number] for number in saving.recomputed), default=0) % self._sharing

    def _peaks(self, candidate: Candidate) -> list[int]:
        return [footprint.peak_bytes for footprint in self.assembled[id(candidate.plan)].footprints]

    def _savings(self, plain: Candidate) -> list[Saving]:
        """Returns the rematerializations with the stages taking turns, since each saving helps only its own."""
        graph, flow = self.graph, self.space.flow
        plan = assemble(graph, plain.assignment, self.costs, self.boundary.trained, flow)
        savings = list_rematerializations(
            graph, plan, Footprint(graph, plan, flow, self.boundary.trained, self.budget), flow, self.costs
        )
        turns, ranked = collections.Counter[tuple[float, int]](), []
        for saving in savings:
            if graph.microbatches > 1 and not any(graph.calls[number].is_looped for number in saving.recomputed):
                continue
            turns[key := (saving.price, self._stage_of(saving, plain))] += 1
            nbytes, seconds = (
                saving.nbytes * self.boundary.in_flight // self._sharing,
                saving.seconds * graph.microbatches / self._sharing,
            )
            ranked.append((key[0], turns[key], saving._replace(nbytes=max(1, nbytes), seconds=seconds)))
        room = self.budget.host_bytes * self._sharing
        for saving in self.offloads.of_state(plain.assignment):
            turns[key := (saving.price, self._stage_of(saving, plain))] += 1
            shared = saving._replace(
                nbytes=max(1, saving.nbytes // self._sharing), seconds=saving.seconds / self._sharing
            )
            room -= saving.nbytes
            ranked += [(key[0], turns[key], shared)] * (room >= 0)
        return [saving for *_, saving in sorted(ranked, key=lambda row: row[:2])]


def search_pipeline(
    problem: Problem, axis: int | None, options: Options, progress: Progress
) -> tuple[Assembled, Candidate, float]:
    """Returns the best plan with stages along `axis`, its candidate, and the seconds spent on assembling."""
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
    (done, best), started = min(results, key=lambda result: result[1].footprint.peak_bytes), time.perf_counter()
    if axis is not None and done.pipeline.microbatches > 1:
        done = _with_best_backward(done, best.assignment, generator)
    return done, best, spent + time.perf_counter() - started


def _with_best_backward(whole: Assembled, assignment: Assignment, generator: random.Random | None) -> Assembled:
    """Returns the plan with a split backward if that is faster and fits as well, and otherwise `whole`."""
    is_random = generator is not None and generator.random() < 0.5
    may_gain = whole.busy_seconds(whole.busiest) < _WORTHWHILE * whole.table.seconds and generator is None
    if not (is_random or may_gain) or not whole.placer.deferrable():
        return whole
    staged = whole.staged
    split = Assembled(replace(staged, staging=replace(staged.staging, splits_backward=True)), assignment)
    split.plan.gap, split.plan.is_joint = whole.plan.gap, whole.plan.is_joint
    before, after = (max(footprint.peak_bytes for footprint in each.footprints) for each in (whole, split))
    fits = after <= max(before, staged.problem.budget.target_bytes or after)
    return split if fits and (is_random or split.table.seconds < _WORTHWHILE * whole.table.seconds) else whole


def microbatches_to_fit(problem: Problem, unlimited: Holdings, is_last_resort: bool) -> int:
    """Returns about the fewest microbatches whose activations fit with no saving, or 1 if cutting would not help."""
    graph, limit = problem.graph, problem.budget.aim_bytes
    counts = batch_divisors(problem, 0)
    if limit is None or _writes_batch(graph, counts[-1]) or (graph.has_backward and why_backward_must_wait(graph)):
        return 1
    lasting, activations = unlimited.lasting_and_activation_bytes()
    counts = [count for count in counts if count * problem.costs.mesh.size <= counts[-1] or is_last_resort] or [1]
    may_help = is_last_resort and (lasting < limit or problem.budget.host_bytes)
    return next(
        (count for count in counts[1:] if lasting + activations / count <= limit), counts[-1] if may_help else 1
    )


def _writes_batch(graph: Graph, batch: int) -> bool:
    """Returns whether the graph updates something like a cache, which microbatches could not do in place."""
    return any(
        edge.written is not None and edge.value.shape[:1] == (batch,) and edge.value.ndim > 1 for edge in graph.inputs
    )


def _counts(problem: Problem, axis: int | None, options: Options, generator: random.Random | None) -> list[int]:
    """Returns the numbers of microbatches to try: the fastest, and a larger one in case that does not fit."""
    if isinstance(options.microbatches, int):
        return [options.microbatches]
    divisors, costs = batch_divisors(problem, 0), problem.costs.within_stages(axis)
    if generator is not None:
        return [generator.choice(divisors)]
    graph, hardware, stages = problem.graph, costs.hardware, 1 if axis is None else costs.mesh.shape[axis]
    if _writes_batch(graph, divisors[-1]):
        return [1]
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
        divisors = batch_divisors(problem, dim)
        count = next((count for count in divisors if count >= wanted), divisors[-1])
        return looped(problem, axis, count, dim), count, dim

    attempts = [attempt(0)]
    if attempts[0][0].rejoined_bytes and batch_arguments(problem, 1):  # Such as [sequence, batch, width].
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
    """Returns the chunk of each call. `rounds` limits how many chunks each stage may have."""
    staged = staged_inputs(problem, axis)
    if axis is None:
        movable = movable_calls(graph, staged)
        return tuple(ANYWHERE if call in movable else 0 for call in graph.calls)
    stages, costs = problem.costs.mesh.shape[axis], problem.costs.within_stages(axis)
    cutter = Cutter(graph, staged, problem.boundary.weights, costs)
    if generator is not None:
        return cutter.chunks(cutter.at_random(stages, generator))
    if is_settled_on(problem, axis):
        placed = placed_inputs(problem, axis)
        lasting = {root: placed[root] for root in placed.keys() & (problem.boundary.weights | problem.boundary.kept)}
        return cutter.chunks(cutter.following(lasting or placed, stages))
    blocks, may_interleave = len(set(Flow(graph).blocks.values())), not graph.microbatches % stages
    most = min(_MOST_ROUNDS, blocks // stages) if may_interleave else 1
    first, *others = (cutter.balanced(stages, count) for count in rounds or range(1, max(1, most) + 1))
    best, (seconds, held) = first, cutter.estimate(first, stages)
    for starts in (each for each in others if cutter.mean_width(each) <= _MOST_WIDENING * cutter.mean_width(first)):
        other_seconds, other_held = cutter.estimate(starts, stages)
        if other_seconds < _WORTHWHILE * seconds and other_held <= max(held, _MOST_HELD):
            best, seconds = starts, other_seconds
    return cutter.chunks(best)
