"""Leaves the gradients of whole weights as each rank's own term, for `no_sync`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from fxshard.ir.graph import Graph, Value
from fxshard.layout import REPLICATE, SUM
from fxshard.plan import Assignment
from fxshard.rules import Strategy, analyse


def defer_sums(graph: Graph, assignment: Assignment, trained: Collection[int]) -> Assignment:
    """Leaves a replicated weight's gradient unsummed where only linear calls follow its partial sum."""
    strategies = list(assignment.calls)
    makers = {value: number for number, call in enumerate(graph.calls) if call.is_backward for value in call.outputs}

    def linear_calls(value: Value | None, axis: int) -> list[int] | None:
        """Returns the linear calls between partial sums and `value`, or None if anything else leads to it."""
        if value is None or (number := makers.get(value)) is None:
            return None
        call = graph.calls[number]
        if strategies[number].outputs[call.outputs.index(value)].placements[axis] == SUM:
            return []
        is_linear = any(set(factor.inputs + factor.outputs) == {SUM} for factor in analyse(call).factors)
        if not is_linear or not call.inputs or call.pinned is not None:
            return None
        earlier = [linear_calls(source, axis) for source in call.inputs]
        return None if None in earlier else [number, *(other for calls in earlier for other in calls or ())]

    deferred = []
    for root in sorted(trained):
        for axis, placement in enumerate(assignment.inputs[root].placements):
            if placement == REPLICATE and (calls := linear_calls(graph.inputs[root].gradient, axis)) is not None:
                deferred.append((root, axis))
                for number in calls:
                    strategies[number] = _on_terms(strategies[number], axis)
    return dataclasses.replace(assignment, calls=tuple(strategies), deferred=tuple(deferred))


def _on_terms(strategy: Strategy, axis: int) -> Strategy:
    reads, makes = ([old.with_placement(axis, SUM) for old in side] for side in (strategy.inputs, strategy.outputs))
    return Strategy(tuple(reads), tuple(makes), strategy.share)
