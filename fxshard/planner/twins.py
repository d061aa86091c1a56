"""Splits some backward calls as their forward is.

Fused attention with dropout would otherwise draw another mask, and experts would not find the rows that they kept.
"""

from __future__ import annotations

import dataclasses

from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph
from fxshard.layout import Layout, Split
from fxshard.plan.graph_plan import Assignment
from fxshard.rules import Along, AxisChoice, Strategy, analyse
from fxshard.rules.ops.attention_dropout import paired_calls
from fxshard.rules.strategies import choose, combine, identify, pull


def match_twins(graph: Graph, assignment: Assignment, device_type: str) -> Assignment:
    """Splits the backward of attention with dropout as its forward is. The solver nearly always has by itself."""
    strategies = dict(zip(graph.calls, assignment.calls, strict=True))
    for forward, backward in paired_calls(graph).items():
        layouts = dict(zip(forward.input_names, strategies[forward].inputs, strict=True))
        for call in backward:
            strategies[call] = _reading(call, layouts["query"], layouts["key"], device_type)
    kept = {call.outputs[-1]: call for call in graph.calls if call.op == ops.experts}
    for call in (call for call in graph.calls if call.op == ops.experts_backward):
        if (twin := kept.get(call.arg("hidden"))) is not None:  # A pipeline's segment has only one of the two.
            strategies[call] = _with_factors_of(call, twin, strategies[twin], device_type)
    return dataclasses.replace(assignment, calls=tuple(strategies.values()))


def _with_factors_of(call: Call, twin: Call, twins: Strategy, device_type: str) -> Strategy:
    choices = []
    for placements in zip(*(layout.placements for layout in twins.inputs + twins.outputs), strict=True):
        split = next(identify(twin, analyse(twin).factors, placements, device_type), None)
        choice = choose(call, analyse(call).factors[split[0]], split[1], device_type) if split else None
        choices.append(choice or AxisChoice.replicated(call))
    strategy = combine(call, choices)
    assert strategy is not None and strategy.inputs[-2:] == twins.outputs[-2:], (
        f"{call.op} is not split as its forward is"
    )
    return strategy


def _reading(call: Call, query: Layout, key: Layout, device_type: str) -> Strategy:
    query_at, key_at = map(call.input_names.index, ("query", "key"))

    def choice_on(axis: int) -> AxisChoice:
        placement = query.placements[axis]
        for factor in analyse(call).factors if isinstance(placement, Split) else ():
            use = factor.inputs[query_at]
            if isinstance(use, Along) and isinstance(placement, Split) and use.dim == placement.dim:
                parts = pull(use.through, placement.parts)
                choice = choose(call, factor, parts, device_type) if parts else None
                if choice and (choice.inputs[query_at], choice.inputs[key_at]) == (placement, key.placements[axis]):
                    return choice
        return AxisChoice.replicated(call)

    strategy = combine(call, [choice_on(axis) for axis in range(len(query.placements))])
    assert strategy is not None and strategy.inputs[query_at] == query, f"{call.op} cannot be split as its forward is"
    return strategy
