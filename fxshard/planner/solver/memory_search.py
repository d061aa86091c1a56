"""Finds the fastest plan whose peak memory is within a limit.

Each search puts a higher price on memory, and so splits more. Its result then takes as few savings as make it fit.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fxshard.cost.model import CostModel
from fxshard.formats.units import format_bytes
from fxshard.ir.graph import Graph
from fxshard.plan import Assignment, GraphPlan
from fxshard.planner.assembly import assemble
from fxshard.planner.memory import Budget, Footprint, Holdings
from fxshard.planner.progress import Progress
from fxshard.planner.solver.objective import Objective
from fxshard.planner.solver.offloading import Offloads
from fxshard.planner.solver.rematerializing import Saving, list_rematerializations, with_savings
from fxshard.planner.solver.search import Solution, best_choices, first_choices, random_choices
from fxshard.planner.solver.space import Boundary, Decision, Space
from fxshard.planner.solver.strategy_sets import PricedStrategy

# What all of the allowed memory costs in each search, in steps of the fastest plan.
_PRICES = (0.03, 0.15, 0.8, 4.0, 30.0, 1000.0)
_MOST_REFITS, _MOST_RETURNS = 4, 2
_WORTH_A_TRY = 0.005  # As a share of a step.
_MARGIN = 1.5
_NEGLIGIBLE = 1e-3  # As a share of the cost.
_BROKEN_PROMISE = 0.04  # Of a step: communication that a search took to be hidden, and the timeline shows is not.


@dataclass
class Candidate:
    plan: GraphPlan
    footprint: Holdings
    chosen: list[PricedStrategy]
    assignment: Assignment  # As decided, before halos were shared.
    savings: Sequence[Saving] = ()
    saving_seconds: float = 0.0


@dataclass
class _Outlook:
    """What a candidate is expected to come to with savings. Once those are `taken`, what it does come to."""

    plain: Candidate
    savings: list[Saving]
    peak_bytes: int
    seconds: float
    taken: Candidate | None = None


class MemoryConstrainedSearch:
    def __init__(self, graph: Graph, boundary: Boundary, costs: CostModel, budget: Budget, progress: Progress) -> None:
        self.graph, self.boundary, self.costs, self.budget, self.progress = graph, boundary, costs, budget, progress
        self.assembly_seconds = 0.0
        self.unlimited: Candidate | None = None  # The fastest plan, whatever its memory, once `find` has run.
        self._hiding, self._may_tie = 1.0, True
        self._sharing = 1  # How many ranks divide what the objective takes one rank to hold.

    @functools.cached_property
    def space(self) -> Space:
        return Space(self.graph, self.boundary, self.costs, self.budget.optimizer_state_bytes, self._may_tie)

    @functools.cached_property
    def offloads(self) -> Offloads:
        return Offloads(self.graph, self.boundary, self.space.flow, self.costs.hardware, self.budget)

    def find(self, solver: str, seed: int) -> Candidate:
        """Returns the fastest plan that fits, or if nothing fits, the one that needs least memory."""
        is_random, limit = solver == "random", self.budget.aim_bytes
        self._may_tie = not is_random
        self.progress.report(f"{len(self.graph.calls)} calls come to {len(self.space.decisions)} decisions")
        free = Objective(self.space, hiding=self._hiding)
        fastest = Solution(random_choices(self.space, seed), 0, 0) if is_random else best_choices(free, self.progress)
        best = self._evaluate(fastest.chosen)
        if not is_random:
            free, fastest, best = self._with_real_overlap(free, fastest, best)
        best.plan.gap, best.plan.is_joint = fastest.gap, fastest.is_joint
        self.unlimited = best
        if limit is not None and best.footprint.peak_bytes > limit:
            best = (
                self._fitted(self._outlook(best, limit), limit)
                if is_random
                else self._tighten(free, best, fastest, limit)
            )
        best.plan.alternatives = free.alternatives(best.chosen) if self.progress.seconds_left else {}
        return best

    def find_within(self, breaches: Callable[[Decision, PricedStrategy], float], price: float) -> Candidate:
        """Returns the fastest plan with the fewest breaches of a scheme. `price` is in steps on a single rank."""
        seconds, limit = price * self.space.ideal_seconds * self.costs.mesh.size, self.budget.aim_bytes
        objective = Objective(self.space, penalty=lambda *choice: seconds * breaches(*choice))
        chosen = None
        for _ in range(2):  # Until the last axis has been searched, penalties drown all other costs.
            chosen = best_choices(objective, self.progress, start=chosen or first_choices(self.space)).chosen
        assert chosen is not None
        best = self._evaluate(chosen)
        return best if limit is None else self._fitted(self._outlook(best, limit), limit)

    def _with_real_overlap(
        self, objective: Objective, solution: Solution, best: Candidate
    ) -> tuple[Objective, Solution, Candidate]:
        """Searches again if there is less computing to hide transfers behind than the objective took there to be."""
        promised = dataclasses.replace(objective, hiding=0.0).total(solution.chosen) - solution.cost
        hidden = best.plan.timeline.hidden_seconds
        if promised - hidden <= _BROKEN_PROMISE * best.plan.step_seconds or not self.progress.seconds_left:
            return objective, solution, best
        sober = dataclasses.replace(objective, hiding=hidden / promised / 2)
        solved = best_choices(sober, self.progress, start=solution.chosen)
        if solved.cost < sober.total(solution.chosen) * (1 - _NEGLIGIBLE):
            other = self._evaluate(solved.chosen)
            if other.plan.step_seconds < best.plan.step_seconds:
                return sober, solved, other
        return objective, solution, best

    def _evaluate(self, chosen: list[PricedStrategy], assignment: Assignment | None = None) -> Candidate:
        started, assignment = (
            time.perf_counter(),
            assignment or with_savings(self.space.assignment(chosen), self._given()),
        )
        candidate = Candidate(*self._assembled(assignment), chosen, assignment)
        self.assembly_seconds += time.perf_counter() - started
        return candidate

    def _given(self) -> list[Saving]:
        """Returns the savings that an earlier graph has settled."""
        return self.offloads.given()

    def _assembled(self, assignment: Assignment) -> tuple[GraphPlan, Holdings]:
        trained, flow = self.boundary.trained, self.space.flow
        plan = assemble(self.graph, assignment, self.costs, trained, flow)
        return plan, Footprint(self.graph, plan, flow, trained, self.budget)

    def _savings(self, plain: Candidate) -> list[Saving]:
        assert isinstance(plain.footprint, Footprint)
        graph, plan, footprint = self.graph, plain.plan, plain.footprint
        savings = list_rematerializations(graph, plan, footprint, self.space.flow, self.costs) * graph.has_backward
        return self.offloads.in_order(plan, footprint, savings) if self.budget.host_bytes else savings

    def _tighten(self, free: Objective, unlimited: Candidate, fastest: Solution, limit: int) -> Candidate:
        """Trades time for memory. Assembling is slow, so savings are only estimated until a result looks the best."""
        chosen = fastest.chosen
        outlooks = [self._outlook(unlimited, limit)]

        def best() -> _Outlook:
            return min(outlooks, key=lambda outlook: (max(limit, outlook.peak_bytes), outlook.seconds))

        def settled() -> Candidate:
            while (first := best()).taken is None:
                first.taken = taken = self._fitted(first, limit)
                first.peak_bytes, first.seconds = taken.footprint.peak_bytes, taken.plan.step_seconds
            return first.taken

        for share in _PRICES:
            if not self.progress.seconds_left:
                break
            self.progress.report(f"trading time for memory, with {format_bytes(best().peak_bytes)} so far")
            objective = dataclasses.replace(free, price=share * fastest.cost / limit / self._sharing)
            solved = best_choices(objective, self.progress, start=chosen)
            if solved.cost > objective.total(chosen) * (1 - _NEGLIGIBLE):
                continue
            chosen = solved.chosen
            seconds = unlimited.plan.step_seconds + (free.total(chosen) - fastest.cost) / self._sharing
            is_slower = best().peak_bytes <= limit and seconds >= best().seconds
            if is_slower and settled().footprint.peak_bytes <= limit and seconds >= best().seconds:
                break
            outlooks.append(self._outlook(self._evaluate(chosen), limit))
            if outlooks[-1].plain.footprint.peak_bytes <= limit:
                break
        result = settled()
        if result.footprint.peak_bytes > limit:
            result = self._with_fewer(
                min(outlooks, key=lambda outlook: outlook.plain.footprint.peak_bytes), result, limit
            )
        cost = free.total(result.chosen) + result.saving_seconds * self._sharing
        # The only sure bound is the one without a limit.
        result.plan.gap, result.plan.is_joint = fastest._replace(cost=cost).gap, fastest.is_joint
        return result

    def _outlook(self, plain: Candidate, limit: int) -> _Outlook:
        peak, seconds, savings = plain.footprint.peak_bytes, plain.plan.step_seconds, []
        if peak > limit and (self.graph.has_backward or self.budget.host_bytes):
            savings = self._savings(plain)
        for saving in savings:
            if peak > limit:
                peak, seconds = peak - saving.nbytes, seconds + saving.seconds
        return _Outlook(plain, savings, peak, seconds)

    def _fitted(self, outlook: _Outlook, limit: int) -> Candidate:
        """Returns the candidate with about the fewest savings that make it fit, or else with all that help."""
        tried, savings, count = {0: outlook.plain}, outlook.savings, 0
        totals = [0, *itertools.accumulate(saving.nbytes for saving in savings)]
        while (excess := tried[count].footprint.peak_bytes - limit) > 0 and count < len(savings):
            # Savings overlap, and move the peak, so each try asks for more than the last one lacked.
            wanted, too_few = totals[count] + excess * _MARGIN ** (len(tried) - 1), count
            count = min(bisect.bisect_left(totals, wanted), len(savings))
            count = len(savings) if len(tried) > _MOST_REFITS else count
            tried[count] = self._taking(outlook.plain, savings[:count])
        if excess > 0 or not count:
            return min(tried.values(), key=lambda candidate: candidate.footprint.peak_bytes)

        def fits(fewer: int) -> bool:
            tried[fewer] = self._taking(outlook.plain, savings[:fewer])
            return tried[fewer].footprint.peak_bytes <= limit

        if self.budget.host_bytes:  # A needless copy to the host costs far more than a needless recomputation.
            return tried[bisect.bisect_left(range(count), True, lo=too_few + 1, key=fits)]
        return self._without_needless(outlook.plain, list(tried.values()), limit)

    def _without_needless(self, plain: Candidate, tried: list[Candidate], limit: int) -> Candidate:
        """Gives back what the last of `tried`, which fits, has saved in vain. Each stage has a peak of its own."""
        best, own = tried[-1], collections.defaultdict[int, list[Saving]](list)
        for saving in best.savings:
            own[self._stage_of(saving, plain)].append(saving)
        for returns in range(_MOST_RETURNS + 1):
            peaks, kept = collections.defaultdict[int, dict[int, int]](dict), list[Saving]()
            for each in (*tried, best):  # With `best` last, each stage has a count that is known to fit.
                counts = collections.Counter(self._stage_of(saving, plain) for saving in each.savings)
                for stage, peak in enumerate(self._peaks(each)):
                    peaks[stage][counts[stage]] = peak
            for stage, savings in own.items():
                kept += savings[: _fewest(savings, peaks[stage], limit, may_guess=returns < _MOST_RETURNS)]
            spared = sum(saving.seconds for saving in best.savings) - sum(saving.seconds for saving in kept)
            if spared < _WORTH_A_TRY * best.plan.step_seconds or not self.progress.seconds_left:
                break
            tried.append(self._taking(plain, kept))
            if tried[-1].footprint.peak_bytes <= limit and tried[-1].plan.step_seconds <= best.plan.step_seconds:
                best = tried[-1]
        return best

    def _stage_of(self, saving: Saving, plain: Candidate) -> int:
        return 0

    def _peaks(self, candidate: Candidate) -> list[int]:
        """Returns the peak of each stage."""
        return [candidate.footprint.peak_bytes]

    def _with_fewer(self, outlook: _Outlook, best: Candidate, limit: int) -> Candidate:
        """Tries fewer savings, as a last resort. The poorest may raise the peak, so the rest alone may fit."""
        for power in range(len(outlook.savings).bit_length()):
            if best.footprint.peak_bytes > limit and self.progress.seconds_left:
                tried = self._taking(outlook.plain, outlook.savings[: -(2**power)])
                best = min(best, tried, key=lambda candidate: candidate.footprint.peak_bytes)
        return best

    def _taking(self, plain: Candidate, savings: list[Saving]) -> Candidate:
        candidate = self._evaluate(plain.chosen, with_savings(plain.assignment, savings))
        candidate.savings = savings
        candidate.saving_seconds = candidate.plan.step_seconds - plain.plan.step_seconds
        return candidate


def _fewest(savings: Sequence[Saving], peaks: Mapping[int, int], limit: int, may_guess: bool) -> int:
    """Returns how many of `savings` are enough. `peaks` has the peak for some counts, and a guess lies between two."""
    enough = min(count for count, peak in peaks.items() if peak <= limit)
    if not enough or not may_guess:
        return enough
    too_few = max(count for count in peaks if count < enough)
    totals = [0, *itertools.accumulate(saving.nbytes for saving in savings)]
    needless = (totals[enough] - totals[too_few]) * (limit - peaks[enough]) / (peaks[too_few] - peaks[enough])
    return bisect.bisect_left(totals, totals[enough] - needless)
