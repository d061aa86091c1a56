"""Picks a strategy for one eager op: the one that sends and computes least, given where its inputs are now."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fxshard.ir.graph import Call
from fxshard.layout import SUM, Layout, Mesh, Split, ranges, route
from fxshard.rules import Along, Analysis, AxisChoice, Strategy
from fxshard.rules.registry import flops_of
from fxshard.rules.strategies import choose, combine, pull

_FLOPS_PER_ELEMENT = {"cpu": 64, "cuda": 2048}  # About what a device computes while it sends one.


def cheapest_strategy(
    call: Call,
    analysis: Analysis,
    layouts: Sequence[Layout],
    mesh: Mesh,
    device_type: str,
    in_place: bool = False,
) -> Strategy | None:
    """Returns the cheapest strategy. `in_place` keeps the first input's layout, and may leave none."""
    per_axis = [_choices(call, analysis, layouts, axis, device_type) for axis in range(mesh.ndim)]
    strategies = filter(None, (combine(call, choices) for choices in itertools.product(*per_axis)))
    if in_place:
        strategies = filter(lambda strategy: strategy.inputs[0] == strategy.outputs[0] == layouts[0], strategies)

    work = flops_of(call) / _FLOPS_PER_ELEMENT.get(device_type, _FLOPS_PER_ELEMENT["cuda"])

    def cost(strategy: Strategy) -> tuple[float, int]:
        reshards = list(zip(layouts, strategy.inputs, strict=True))
        if analysis.rule is None or not analysis.rule.is_view:
            reshards += [(made, made.reduced()) for made in strategy.outputs]
        steps = [step for source, target in reshards for step in route(source, target, mesh)]
        return sum(step.sent_elements for step in steps) + work * strategy.share, len(steps)

    return min(strategies, key=cost, default=None)


def _choices(
    call: Call, analysis: Analysis, layouts: Sequence[Layout], axis: int, device_type: str
) -> list[AxisChoice]:
    strategies = []
    for factor in analysis.factors:
        for layout, use in zip(layouts, factor.inputs, strict=True):
            placement = layout.placements[axis]
            if factor.passes_partial and placement == SUM:
                strategies.append(choose(call, factor, (), device_type))
            elif isinstance(use, Along) and isinstance(placement, Split) and placement.dim == use.dim:
                parts = pull(use.through, placement.parts, roughly=True)
                strategies.append(
                    choose(call, factor, parts or ranges.chunk(factor.size, len(placement.parts)), device_type)
                )
    return list(dict.fromkeys([*filter(None, strategies), AxisChoice.replicated(call)]))
