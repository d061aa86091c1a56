"""Eager ops that pick rows by data. Each rank keeps its own rows, so the result is split unevenly and nothing is sent.

Each function returns `NotImplemented` for a call that it does not cover. Reading the counts waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard.distributed.storage import LocalShard, Wrapper, layout_of, shard_of, store_of, whole
from fxshard.distributed.world import World
from fxshard.ir.geometry import dense_strides
from fxshard.layout import REPLICATE, Layout, Split, ranges
from fxshard.layout.local import locate, take
from fxshard.layout.spec import layout_from_spec

aten = torch.ops.aten


def _by_rows(tensor: Any) -> bool:
    """Returns whether a tensor is split along its first dim alone."""
    if not isinstance(tensor, Wrapper) or not tensor.ndim or not tensor.is_contiguous():
        return False
    splits = [placement for placement in layout_of(tensor).placements if placement != REPLICATE]
    return bool(splits) and all(isinstance(split, Split) and split.dim == 0 for split in splits)


def holding(like: Wrapper, local: torch.Tensor, layout: Layout) -> Wrapper:
    return like._holding(LocalShard(local, layout), dense_strides(layout.shape), store_of(like).world)


def _increases(index: torch.Tensor, size: int) -> bool:
    return bool((index[0] >= 0) & (index[-1] < size) & (index.diff() >= 0).all())


class _Selection:
    """A mask over the first dims of a tensor, or increasing indices of its rows."""

    def __init__(self, index: torch.Tensor, layout: Layout, world: World) -> None:
        self._layout, self._held = layout, layout.held(0, world.rank.coordinate)
        self._index, self._is_mask = index, index.dtype == torch.bool
        splits = layout.splits(0)
        borders = sorted({border for parts in splits.values() for part in parts for run in part for border in run})
        rows = torch.tensor([*borders, layout.shape[0]], device=index.device)
        if self._is_mask:
            counts = torch.nn.functional.pad(index.reshape(len(index), -1).sum(1).cumsum(0), (1, 0))[rows]
        else:
            counts = torch.searchsorted(index.long().contiguous(), rows)
        *before, total = counts.tolist()
        place = dict(zip(borders, before, strict=True))
        placements = (
            Split(0, tuple(ranges.normalize((place[a], place[b]) for a, b in part) for part in splits[axis]))
            if axis in splits
            else REPLICATE
            for axis in range(len(layout.placements))
        )
        self.layout = Layout((total, *layout.shape[index.ndim :]), tuple(placements))
        self._picked = self.layout.held(0, world.rank.coordinate)

    @staticmethod
    def of(indices: Sequence[torch.Tensor | None], layout: Layout, world: World) -> _Selection | None:
        index = indices[0]
        if len(indices) > 1 or index is None or not index.ndim or not index.numel():
            return None
        if index.dtype == torch.bool:
            is_covered = index.shape == layout.shape[: index.ndim]
        else:
            is_covered = index.ndim == 1 and index.dtype != torch.uint8 and not isinstance(index, Wrapper)
            is_covered = is_covered and _increases(index.long(), layout.shape[0])
        return _Selection(whole(index), layout, world) if is_covered else None

    @property
    def local(self) -> torch.Tensor:
        """The index for this rank's part."""
        if self._is_mask:
            return take(self._index, 0, self._held)
        return locate(take(self._index, 0, self._picked).long(), self._held)[0]


def _index(tensor: Any, indices: Sequence[torch.Tensor | None]) -> Any:
    if not _by_rows(tensor) or not (picked := _Selection.of(indices, layout_of(tensor), store_of(tensor).world)):
        return NotImplemented
    return holding(tensor, shard_of(tensor, store_of(tensor).world).local[picked.local], picked.layout)


def _index_select(tensor: Any, dim: int, index: torch.Tensor) -> Any:
    return _index(tensor, [index]) if dim == 0 and index.dtype != torch.bool else NotImplemented


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    is_covered = mask.dtype == torch.bool and torch.broadcast_shapes(tensor.shape, mask.shape) == tensor.shape
    return _index(tensor, [whole(mask).expand(tensor.shape)]) if is_covered else NotImplemented


def _index_put(tensor: torch.Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """Puts picked rows back, as the gradient of picking them does."""
    if not _by_rows(values) or not tensor.ndim or not tensor.is_contiguous() or tensor.dtype != values.dtype:
        return NotImplemented
    world, spec = store_of(values).world, [tuple(layout_of(values).splits(0)), *[None] * (tensor.ndim - 1)]
    shard = shard_of(tensor, world)
    layout = shard.layout if _by_rows(tensor) else layout_from_spec(spec, tensor.shape, world.mesh, "")
    if not (picked := _Selection.of(indices, layout, world)) or picked.layout.shape != values.shape:
        return NotImplemented
    own = shard_of(values, world).to(picked.layout, world)
    return holding(values, shard.to(layout, world).index_put([picked.local], own, accumulate), layout)


def _nonzero(tensor: Wrapper) -> Any:
    """Gathers one byte for each element."""
    return NotImplemented if tensor.dtype == torch.bool else whole(tensor != 0).nonzero()


def _unique(tensor: Wrapper, is_sorted: bool = True, has_inverse: bool = False, has_counts: bool = False) -> Any:
    """Gathers only the distinct values of each rank. Floats are left out, since a NaN cannot be looked up."""
    world, layout = store_of(tensor).world, layout_of(tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool or not tensor.is_contiguous():
        return NotImplemented
    if layout.is_partial or layout.disjoint != layout or REPLICATE in layout.placements:
        return NotImplemented
    local = shard_of(tensor, world).local
    found = world.gather([part.cpu() for part in local.unique(return_counts=True)], "finds a tensor's distinct values")
    values, counts = (torch.cat(parts).to(local.device) for parts in zip(*found, strict=True))
    distinct, places = values.unique(return_inverse=True)
    inverse = holding(tensor, torch.searchsorted(distinct, local.contiguous()), layout) if has_inverse else counts[:0]
    totals = counts.new_zeros(len(distinct)).index_add(0, places, counts) if has_counts else counts.new_empty(0)
    return distinct, inverse, totals


SELECTIONS: dict[Any, Callable[..., Any]] = {
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.masked_select.default: _masked_select,
    aten.index_put.default: _index_put,
    aten.nonzero.default: _nonzero,
    aten._unique2.default: _unique,
}
