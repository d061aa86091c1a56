"""From factors to the layouts in which a call reads its inputs and makes its outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxshard._torch.numbers import cached, hint
from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, Layout, Partial, Placement, Split, ranges
from fxshard.layout.ranges import Parts
from fxshard.rules.factors import Along, Factor, Use, is_float8
from fxshard.rules.index_maps import Digit, IndexMap


@dataclass(frozen=True)
class AxisChoice:
    """How one mesh axis divides a call."""

    inputs: tuple[Placement, ...]
    outputs: tuple[Placement, ...]
    share: float = 1.0  # Of the work, for the busiest coordinate.

    @staticmethod
    def replicated(call: Call) -> AxisChoice:
        return AxisChoice((REPLICATE,) * len(call.inputs), (REPLICATE,) * len(call.outputs))


@dataclass(frozen=True)
class Strategy:
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    share: float = 1.0


@cached(1 << 14)
def push(through: IndexMap | None, parts: Parts) -> Parts | None:
    """The split of a dim that a split of the factor amounts to."""
    return parts if through is None else _all_or_none([through.push(part) for part in parts])


@cached(1 << 14)
def pull(through: IndexMap | None, parts: Parts, roughly: bool = False) -> Parts | None:
    """The split of the factor that suits this split of a dim. `roughly` accepts a reshape that moves some elements."""
    if roughly and isinstance(through, Digit) and through.outer == 1:
        return tuple(map(through.rounded, parts))
    return parts if through is None else _all_or_none([through.pull(part) for part in parts])


def _all_or_none(parts: Sequence[ranges.Runs | None]) -> Parts | None:
    present = tuple(part for part in parts if part is not None)
    return present if len(present) == len(parts) else None


def choose(call: Call, factor: Factor, parts: Parts, device_type: str) -> AxisChoice | None:
    """The choice that splits `factor` into `parts`, if that is possible on a mesh of `device_type`."""
    is_combined = factor.summary_bytes or any(isinstance(use, Partial) for use in factor.outputs)
    if is_combined and not ranges.is_partition(parts, factor.size):
        return None  # Overlaps would be counted twice.
    if any(len(part) > factor.most_runs for part in parts):
        return None
    placements = []
    for value, use in zip(call.inputs + call.outputs, factor.inputs + factor.outputs, strict=True):
        placement = _placement(use, parts)
        if placement is None or (placement != REPLICATE and value.device.type != device_type):
            return None
        if isinstance(placement, Partial) and is_float8(value):
            return None
        placements.append(placement)
    share = max(hint(ranges.count(part)) for part in parts) / hint(factor.size) if factor.size else 1.0
    return AxisChoice(tuple(placements[: len(call.inputs)]), tuple(placements[len(call.inputs) :]), share)


def _placement(use: Use, parts: Parts) -> Placement | None:
    if not isinstance(use, Along):
        return use
    pushed = push(use.through, parts)
    return None if pushed is None else Split(use.dim, pushed)


def combine(call: Call, choices: Sequence[AxisChoice]) -> Strategy | None:
    """The strategy with one choice for each mesh axis, unless those mix kinds of partial, whose order would matter."""
    for placements in zip(*(choice.inputs + choice.outputs for choice in choices), strict=True):
        if len({placement for placement in placements if isinstance(placement, Partial)}) > 1:
            return None
    share = 1.0
    for choice in choices:
        share *= choice.share
    return Strategy(
        tuple(Layout(value.shape, tuple(c.inputs[i] for c in choices)) for i, value in enumerate(call.inputs)),
        tuple(Layout(value.shape, tuple(c.outputs[i] for c in choices)) for i, value in enumerate(call.outputs)),
        share,
    )


def is_offered(call: Call, factors: Sequence[Factor], strategy: Strategy, device_type: str) -> bool:
    """Whether `choose` and `combine` can arrive at a strategy that came from elsewhere."""
    layouts, values = strategy.inputs + strategy.outputs, call.inputs + call.outputs
    if len(strategy.inputs) != len(call.inputs) or [layout.shape for layout in layouts] != [
        value.shape for value in values
    ]:
        return False
    if call.pinned is not None:
        return set(layouts) == {call.pinned}

    def choices(placements: Sequence[Placement]) -> Iterator[AxisChoice | None]:
        yield AxisChoice.replicated(call)
        for factor in factors:
            yield choose(call, factor, (), device_type) if factor.passes_partial else None
            for placement, use in zip(placements, factor.inputs + factor.outputs, strict=True):
                if isinstance(placement, Split) and isinstance(use, Along) and use.dim == placement.dim:
                    parts = pull(use.through, placement.parts) or ()
                    covers = ranges.normalize(run for part in parts for run in part) == ranges.span(0, factor.size)
                    yield choose(call, factor, parts, device_type) if parts and covers else None

    picked = [
        next(
            (
                choice
                for choice in choices(axis_placements)
                if choice and choice.inputs + choice.outputs == axis_placements
            ),
            None,
        )
        for axis_placements in zip(*(layout.placements for layout in layouts), strict=True)
    ]
    return None not in picked and combine(call, list(filter(None, picked))) is not None


def exchanges(factors: Sequence[Factor], strategy: Strategy) -> Iterator[tuple[int, int]]:
    """The axes along which ranks gather summaries within a call, each with the bytes that a rank sends."""
    for factor in factors:
        if factor.summary_bytes and isinstance(use := factor.inputs[0], Along):
            shape = strategy.inputs[0].largest_shape
            nbytes = factor.summary_bytes * math.prod(shape[: use.dim] + shape[use.dim + 1 :])
            for axis, parts in strategy.inputs[0].splits(use.dim).items():
                yield axis, nbytes * (len(parts) - 1)
                nbytes *= len(parts)
