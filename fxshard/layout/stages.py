"""Tensors that live on some stages only. Along that axis each coordinate holds all of one dim, or none of it."""

from __future__ import annotations

from collections.abc import Collection

from fxshard.layout import ranges
from fxshard.layout.layout import REPLICATE, Layout, Split


def on_stages(layout: Layout, axis: int, holders: Collection[int], stages: int) -> Layout:
    """A tensor with no elements to leave out is on all."""
    if len(holders) == stages or not layout.shape or 0 in layout.shape:
        return layout.with_placement(axis, REPLICATE)
    parts = tuple(ranges.span(0, layout.shape[0] * (stage in holders)) for stage in range(stages))
    return layout.with_placement(axis, Split(0, parts))


def holders_of(layout: Layout, axis: int | None, stages: int) -> frozenset[int] | None:
    """The stages that have the tensor. None if it is really split among them, or partial."""
    if axis is None or (placement := layout.placements[axis]) == REPLICATE:
        return frozenset(range(stages))
    return placement.holders(layout.shape) if isinstance(placement, Split) else None


def within_stage(layout: Layout, axis: int | None) -> Layout:
    return layout if axis is None else layout.with_placement(axis, REPLICATE)
