"""The options of one decision, and what each costs by itself."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxshard.cost.model import CostModel
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, Layout, Split, ranges
from fxshard.layout.layout import largest_part
from fxshard.layout.ranges import Parts
from fxshard.plan.graph_plan import gradient_layout
from fxshard.planner.solver.candidates import Variants
from fxshard.rules import Analysis, AxisChoice
from fxshard.rules.strategies import choose, combine

Pick = tuple[int, ...]  # For each mesh axis, the number of a choice.


class Way(NamedTuple):
    """One choice for an axis: to split a factor of a call or a dim of a tensor, or else nothing."""

    target: int | None = None
    size: int = 0
    variants: Variants = ((),)


def _settled(ways: Sequence[Way]) -> list[Parts]:
    """For each axis, the first variant that best divides what the earlier axes leave of its target."""
    chosen_parts: list[Parts] = []
    for way in ways:
        outer = tuple(
            parts for parts, other in zip(chosen_parts, ways, strict=False) if other.target == way.target and parts
        )
        if outer and len(way.variants) > 1:
            chosen_parts.append(min(way.variants, key=lambda parts: largest_part(way.size, (*outer, parts))))
        else:
            chosen_parts.append(way.variants[0])
    return chosen_parts


@dataclass(frozen=True)
class Option:
    pick: Pick
    reads: tuple[Layout, ...]
    makes: tuple[Layout, ...]
    seconds: float
    held_bytes: float  # What it is expected to add to the peak.
    share: float = 1.0


@dataclass(eq=False)
class Menu:
    """The options of a decision, built on demand. Calls that are alike share one."""

    ways: Sequence[Sequence[Way]]  # For each axis. The first is always valid.
    _options: dict[Pick, Option | None] = field(default_factory=dict, init=False)
    _lists: dict[Hashable, tuple[Option, ...]] = field(default_factory=dict, init=False)

    @property
    def counts(self) -> list[int]:
        return [len(ways) for ways in self.ways]

    def _splits(self, pick: Pick) -> list[tuple[int | None, Parts]]:
        ways = [axis_ways[index] for axis_ways, index in zip(self.ways, pick, strict=True)]
        return list(zip((way.target for way in ways), _settled(ways), strict=True))

    def _build(self, pick: Pick) -> Option | None:
        raise NotImplementedError

    def options(self, fixed: Sequence[int | None]) -> tuple[Option, ...]:
        """The valid options that make the given choices. Axes with None are free."""
        key = tuple(fixed)
        if key not in self._lists:
            per_axis = [
                range(count) if index is None else [index] for count, index in zip(self.counts, fixed, strict=True)
            ]
            picks = list(itertools.product(*per_axis))
            self._options.update({pick: self._build(pick) for pick in picks if pick not in self._options})
            self._lists[key] = tuple(option for pick in picks if (option := self._options[pick]) is not None)
        return self._lists[key]


def _wastes_ranks(layout: Layout) -> bool:
    """Whether axes that split one dim overlap so much that together they divide it no better than one does."""
    for dim, size in enumerate(layout.shape):
        alone = [max(map(ranges.count, parts)) for parts in layout.splits(dim).values()]
        dividing = [largest for largest in alone if largest < size]
        if len(dividing) > 1 and layout.largest_shape[dim] >= min(dividing):
            return True
    return False


@dataclass(eq=False)
class CallMenu(Menu):
    call: Call
    analysis: Analysis
    costs: CostModel
    fixed_layouts: frozenset[Layout]
    passes: tuple[float, ...]
    presence: tuple[float, ...]  # For each input and output, how likely it is to be in memory at the peak.

    def _choice(self, axis: int, factor: int | None, parts: Parts) -> AxisChoice | None:
        if (pinned := self.call.pinned) is not None:
            return AxisChoice((pinned.placements[axis],), (pinned.placements[axis],))
        if factor is None:
            return AxisChoice.replicated(self.call)
        return choose(self.call, self.analysis.factors[factor], parts, self.costs.device_type)

    def _build(self, pick: Pick) -> Option | None:
        choices = [self._choice(axis, *split) for axis, split in enumerate(self._splits(pick))]
        if None in choices or (strategy := combine(self.call, list(filter(None, choices)))) is None:
            return None
        layouts = strategy.inputs + strategy.outputs
        if sum(map(bool, pick)) > 1 and self.fixed_layouts.isdisjoint(layouts) and any(map(_wastes_ranks, layouts)):
            return None
        seconds = self.costs.compute_seconds(self.call, self.analysis, strategy, self.passes)
        tensors = zip(self.call.inputs + self.call.outputs, layouts, self.presence, strict=True)
        nbytes = sum(share * layout.largest_numel * value.dtype.itemsize for value, layout, share in tensors)
        return Option(pick, strategy.inputs, strategy.outputs, seconds, nbytes, strategy.share)


@dataclass(eq=False)
class EdgeMenu(Menu):
    """For an input or an output. Its gradient or tangent and its new values are tied to its layout."""

    value: Value
    fixed: Layout | None
    reads: tuple[bool, ...]  # For each tied value, whether it is a gradient.
    makes: tuple[bool, ...]
    costs: CostModel
    is_trained: bool
    element_bytes: float  # With its gradient and its optimizer state.

    def _build(self, pick: Pick) -> Option | None:
        placements = (REPLICATE if dim is None else Split(dim, parts) for dim, parts in self._splits(pick))
        layout = self.fixed or Layout(self.value.shape, tuple(placements))
        if any(pick) and _wastes_ranks(layout):
            return None
        reads, makes = (
            tuple(gradient_layout(layout) if g else layout for g in tied) for tied in (self.reads, self.makes)
        )
        seconds = self.costs.state_seconds(self.value, layout, self.is_trained)
        seconds += self.costs.holding_seconds(self.value, layout)
        return Option(pick, reads, makes, seconds, layout.largest_numel * self.element_bytes)
