"""A pin of the experts' dim asks for expert parallelism. Any other pin says only how a weight is stored."""

from __future__ import annotations

from collections.abc import Mapping

from fxshard.cost.flow import Flow
from fxshard.ir import ops
from fxshard.ir.graph import Call, Value
from fxshard.layout import Layout
from fxshard.planner.solver.strategy_sets import AxisStrategy
from fxshard.rules import Along, Analysis
from fxshard.rules.kinds import is_elementwise

Choices = tuple[tuple[AxisStrategy, ...], ...]  # For each mesh axis.


def with_experts_in_place(
    per_axis: Choices, call: Call, analysis: Analysis, pins: Mapping[Value, Layout | None], flow: Flow
) -> Choices:
    """Returns a call's choices, without those that would gather experts along an axis that they are pinned to."""
    if call.op not in (ops.experts, ops.experts_backward):
        return per_axis
    weight, position = call.arg("up"), call.input_names.index("up")
    while (maker := flow.maker(weight)) is not None and len(maker.inputs) == 1 and is_elementwise(maker):
        weight = maker.inputs[0]
    if (pin := pins.get(weight)) is None or pin.shape[0] != call.arg("up").shape[0]:
        return per_axis

    def splits_experts(choice: AxisStrategy) -> bool:
        use = None if choice.target is None else analysis.factors[choice.target].inputs[position]
        return isinstance(use, Along) and use.dim == 0

    # The rule lists the experts' own factor before those that dispatch, so the first choice is still always valid.
    return tuple(
        (tuple(filter(splits_experts, choices)) or choices) if axis in pin.splits(0) else choices
        for axis, choices in enumerate(per_axis)
    )
