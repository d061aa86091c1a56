"""Plans that differ from the chosen one without being absurd, as random ones are: optima under distorted costs."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Hashable
from typing import Any
from unittest import mock

from fxshard.cost.model import CostModel
from fxshard.ir.fingerprint import fingerprint
from fxshard.options import Options
from fxshard.plan import Assignment
from fxshard.plan.contents import Contents, Entry
from fxshard.plan.report import Report
from fxshard.planner.planning import plan_graph
from fxshard.planner.problem import Problem
from fxshard.planner.progress import Progress
from fxshard.planner.solver import MemoryConstrainedSearch

_TRIES = 50


class _Distorted(CostModel):
    def __init__(self, true: CostModel, seed: int) -> None:
        super().__init__(true.mesh, true.hardware, true.device_type)
        generator = random.Random(seed)
        spread = generator.uniform(0.2, 1.2)
        self._factor = functools.cache(lambda key: generator.lognormvariate(0, spread))

    def _scaled(self, seconds: float, key: Hashable) -> float:
        return seconds * self._factor(key)

    def work_seconds(self, call: Any, analysis: Any, strategy: Any, passes: Any) -> float:
        return self._scaled(super().work_seconds(call, analysis, strategy, passes), strategy)

    def state_seconds(self, value: Any, layout: Any, is_trained: bool) -> float:
        return self._scaled(super().state_seconds(value, layout, is_trained), layout)

    def move_seconds(self, source: Any, target: Any, transfer_info: Any, hiding: float = 0.0) -> float:
        return self._scaled(super().move_seconds(source, target, transfer_info, hiding), (source, target))


@functools.cache
def distort_the_solver() -> None:
    """In this process, each plan then differs from the chosen one and all before. Predictions use the true costs."""
    seen: list[Assignment] = []
    seeds = itertools.count()

    def solved(problem: Problem, costs: CostModel) -> Assignment:
        return (
            MemoryConstrainedSearch(problem.graph, problem.boundary, costs, problem.budget, Progress())
            .find("ilp", 0)
            .assignment
        )

    def distorted(problem: Problem, options: Options, saved: Any) -> Entry:
        if not seen:
            seen.append(solved(problem, problem.costs))
        for seed in itertools.islice(seeds, _TRIES):
            if (decided := solved(problem, _Distorted(problem.costs, seed))) not in seen:
                seen.append(decided)
                entry = Entry(Report(), fingerprint(problem.graph), decided)
                return plan_graph(problem, options, Contents(problem.costs.mesh, entries={0: entry}))
        raise RuntimeError(f"{_TRIES} distortions gave no plan beyond the first {len(seen) - 1}. Lower --plans.")

    mock.patch("fxshard.compiler.driver.plan_graph", distorted).start()
