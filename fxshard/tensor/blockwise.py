"""Steps of optimizers whose state is quantized in blocks, which run along a weight's flattened elements.

The state is cut between blocks, so each block has the scale that it has in one process. A weight that is cut elsewhere
goes to the state for the update, with its gradient, and comes back.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxshard.checks.digests import checksum
from fxshard.checks.history import history_of, record_plain, record_settings
from fxshard.distributed.storage import LocalShard, Wrapper, is_root, layout_of, shard_of, store_of, whole
from fxshard.layout import Layout, Mesh, Split, ranges
from fxshard.layout.ranges import Parts
from fxshard.tensor.sharded import wrapped
from fxshard.tensor.swap import reshard_in_place, shard_in_place, unshard_in_place

State = tuple[torch.Tensor, int]  # With how many of the weight's elements each of its own stands for.


def between_blocks(layout: Layout, block: int, mesh: Mesh) -> Layout:
    """Returns `layout` if each rank has whole blocks under it, and else a split of rows along the same axes."""
    splits = {axis: split for axis, split in enumerate(layout.placements) if isinstance(split, Split)}
    if block == 1 or not splits:
        return layout
    rows, step = layout.shape[0], block // math.gcd(block, math.prod(layout.shape[1:]))
    borders = {border for split in splits.values() for runs in split.parts for run in runs for border in run}
    if not any(split.dim for split in splits.values()) and not any(border % step for border in borders - {rows}):
        return layout
    levels = ranges.nested_chunks(math.ceil(rows / step), [mesh.shape[axis] for axis in splits])
    for axis, parts in zip(splits, levels, strict=True):
        layout = layout.with_placement(axis, Split(0, _scaled(parts, step, 1, rows)))
    return layout


def _scaled(parts: Parts, times: int, over: int, size: int) -> Parts:
    def scale(border: int) -> int:
        return min(size, -(-border * times // over))

    return tuple(ranges.normalize((scale(start), scale(stop)) for start, stop in runs) for runs in parts)


def _of_state(layout: Layout, shape: tuple[int, ...], elements: int) -> Layout:
    """Returns the layout of state with the weight's dims or one flat dim, perhaps after one that stacks several."""

    def place(split: Split) -> Split:
        if elements == 1:
            return Split(split.dim + len(shape) - len(layout.shape), split.parts)
        return Split(len(shape) - 1, _scaled(split.parts, math.prod(layout.shape[1:]), elements, shape[-1]))

    return Layout(shape, tuple(place(each) if isinstance(each, Split) else each for each in layout.placements))


class BlockUpdate:
    """One update of one weight. The optimizer's own code runs on `weight`, `gradient` and `states`, which are plain."""

    def __init__(
        self, weight: torch.Tensor, gradient: torch.Tensor, states: Sequence[State], settings: Mapping[str, Any]
    ) -> None:
        self._whole, tensors = weight, [tensor for tensor, _ in states]
        self.weight: torch.Tensor
        if not isinstance(weight, Wrapper):
            for sharded in (tensor for tensor in tensors if isinstance(tensor, Wrapper)):
                unshard_in_place(sharded)
            self.weight, self.gradient, self.states = weight, whole(gradient), tensors
            return
        world, block = store_of(weight).world, max(elements for _, elements in states)
        self._layout = layout = between_blocks(layout_of(weight).reduced(), block, world.mesh)
        for tensor, elements in states:
            wanted = _of_state(layout, tuple(tensor.shape), elements)
            if not isinstance(tensor, Wrapper):
                record_plain(history_of(weight), tensor, "the optimizer's state", "updates a weight", world)
                shard_in_place(tensor, wanted, world)
            elif store_of(tensor).layout != wanted or not store_of(tensor).world.matches(world):
                reshard_in_place(tensor, wanted, world)
        if not isinstance(gradient, Wrapper):
            record_plain(history_of(weight), gradient, "a gradient", "updates a weight", world, is_gradient=True)
        record_settings(dict(settings), weight)
        self._history = checksum([history_of(t) for t in (weight, gradient, *tensors) if isinstance(t, Wrapper)])
        self._stores = [store_of(tensor) for tensor in tensors if isinstance(tensor, Wrapper)]
        self.weight, self.gradient = (shard_of(t, world).to(layout, world).contiguous() for t in (weight, gradient))
        self.states = [store.local for store in self._stores]

    def finish(self) -> None:
        """Brings the updated values to where the weight is stored."""
        if not isinstance(weight := self._whole, Wrapper):
            return
        for store in self._stores:
            store.history = self._history
        if is_root(weight) and self.weight is store_of(weight).local:
            store_of(weight).history = self._history
            torch.autograd.graph.increment_version(weight)
        else:
            strides = torch.empty(weight.shape, device="meta").stride()
            weight.copy_(wrapped(LocalShard(self.weight, self._layout), strides, store_of(weight).world, self._history))
