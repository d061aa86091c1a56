"""Tensors that live on some stages only. Along that axis each coordinate holds all of one dim, or none of it."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable

from fxshard.layout import ranges
from fxshard.layout.layout import REPLICATE, Layout, Split


def on_stages(layout: Layout, axis: int, holders: Collection[int], stages: int) -> Layout:
    """Returns the layout of a tensor that only the stages `holders` have. An empty or 0-d tensor is on all."""
    if len(holders) == stages or not layout.shape or 0 in layout.shape:
        return layout.with_placement(axis, REPLICATE)
    parts = tuple(ranges.span(0, layout.shape[0] * (stage in holders)) for stage in range(stages))
    return layout.with_placement(axis, Split(0, parts))


def holders_of(layout: Layout, axis: int | None, stages: int) -> frozenset[int] | None:
    """Returns the stages that have the tensor, or None if it is really split among them, or partial."""
    if axis is None or (placement := layout.placements[axis]) == REPLICATE:
        return frozenset(range(stages))
    return placement.holders(layout.shape) if isinstance(placement, Split) else None


def fullest_bytes(sizes: Iterable[tuple[Layout, float]]) -> float:
    """Returns the sum of the sizes on the stage where that is largest."""
    everywhere, on_stage = 0.0, collections.defaultdict[int, float](float)
    for layout, nbytes in sizes:
        held = (p.holders(layout.shape) for p in layout.placements if isinstance(p, Split))
        stages = next(filter(None, held), ())
        everywhere += nbytes * (not stages)
        for stage in stages:
            on_stage[stage] += nbytes
    return everywhere + max(on_stage.values(), default=0.0)


def within_stage(layout: Layout, axis: int | None) -> Layout:
    return layout if axis is None else layout.with_placement(axis, REPLICATE)
