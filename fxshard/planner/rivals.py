"""Prices the schemes that an expert would write by hand, to set beside a plan.

Each is the solver's best plan that stores and reads the weights as that scheme does, with as much recomputing as it
needs to fit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from fxshard.ir.garbage import collecting_seldom
from fxshard.ir.graph import Call, Value
from fxshard.layout import Layout, Split
from fxshard.plan.contents import Entry
from fxshard.plan.report import Rival
from fxshard.planner.problem import Problem
from fxshard.planner.progress import Progress
from fxshard.planner.schemes import weight_sources
from fxshard.planner.solver import MemoryConstrainedSearch
from fxshard.planner.solver.space import Decision
from fxshard.planner.solver.strategy_sets import PricedStrategy
from fxshard.rules.kinds import is_elementwise

_BREACH = 1e3  # Its price, in steps of all the work on one rank.
_SEARCH_SECONDS = 60.0
_MOST_CALLS_IN_STAGES = 10_000  # Schemes without stages take minutes to fit such a model into memory.
# Whether the weights are stored split along an axis, and whether products read them split.
_DDP, _FSDP, _TP = (False, False), (True, False), (True, True)


@collecting_seldom()
def rivals_of(problem: Problem, entry: Entry) -> tuple[Rival, ...]:
    graph, boundary, costs = problem.graph, problem.boundary, problem.costs
    if not boundary.trained or not (axes := costs.axes) or (entry.staging and len(graph.calls) > _MOST_CALLS_IN_STAGES):
        return ()
    inputs = tuple(None if root in boundary.weights else layout for root, layout in enumerate(boundary.inputs))
    boundary = dataclasses.replace(boundary, inputs=inputs, split=frozenset())
    search = MemoryConstrainedSearch(graph, boundary, costs, problem.budget, Progress(_SEARCH_SECONDS))
    schemes = {
        "DDP": dict.fromkeys(axes, _DDP),
        "FSDP": dict.fromkeys(axes, _FSDP),
        "Megatron" + " in FSDP" * (len(axes) > 1): dict.fromkeys(axes, _FSDP) | {axes[-1]: _TP},
    }
    weights, limit, rivals = weight_sources(graph, boundary.weights), problem.budget.limit_bytes, []
    for name, roles in schemes.items():
        best = search.find_within(_breaches(roles, weights), _BREACH) if search.progress.seconds_left else None
        if best is None or not search.progress.seconds_left:  # An unfinished search may not have reached the scheme.
            rivals.append(Rival(name, None, 0, fits=True))
            continue
        peak = best.footprint.peak_bytes
        rivals.append(Rival(name, best.plan.step_seconds, peak, limit is None or peak <= limit))
    return tuple(rivals)


def _breaches(
    roles: Mapping[int, tuple[bool, bool]], weights: Mapping[Value, int]
) -> Callable[[Decision, PricedStrategy], float]:
    def count(tensors: Iterable[tuple[Value, Layout]], is_read: bool) -> int:
        return sum(
            isinstance(layout.placements[axis], Split) != role[is_read]
            for value, layout in tensors
            for axis, role in roles.items()
            if value in weights and (value.ndim > 1 or role != _TP)
        )

    def breaches(decision: Decision, option: PricedStrategy) -> float:
        if not isinstance(call := decision.node, Call):
            return count([(call, option.makes[0])] if option.makes else [], is_read=False)
        if is_elementwise(call) and len(call.inputs) == 1:
            return 0
        return count(zip(call.inputs, option.reads, strict=True), is_read=True)

    return breaches
