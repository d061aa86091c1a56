"""Where a tensor lies in its storage, and the view ops that lead there from a dense tensor over that storage.

Strides mean nothing to a shard. Stating every view as slices of a reshape is what lets it stay with its data.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxshard._torch.numbers import hint, same

aten = torch.ops.aten
ViewStep = tuple[Any, tuple[Any, ...]]  # An op, and its arguments after the tensor.


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    @staticmethod
    def dense(shape: Sequence[int], dtype: torch.dtype, like: Sequence[int] | None = None) -> Geometry:
        """Returns a geometry without gaps, with its dims in the order of the strides `like`."""
        return Geometry(tuple(shape), dense_strides(shape, like), 0, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of storage, each once."""
        return same_strides(self.shape, self.strides, dense_strides(self.shape, self.strides))

    @property
    def repeats_elements(self) -> bool:
        return self.numel > 0 and any(
            size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @property
    def byte_range(self) -> tuple[int, int]:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)) + 1
        return self.offset * self.dtype.itemsize, (self.offset + (reach if self.numel else 0)) * self.dtype.itemsize

    def covers(self, view: Geometry) -> bool:
        """Returns whether `view_steps` can lead from here to `view`."""
        (start, stop), (low, high) = self.byte_range, view.byte_range
        return self.is_dense and start % view.dtype.itemsize == 0 and (low == high or start <= low <= high <= stop)

    def shifted(self, start_bytes: int) -> Geometry:
        """Returns this geometry as seen from a storage that begins `start_bytes` later."""
        return self._replace(offset=self.offset - start_bytes // self.dtype.itemsize)

    def empty(self, device: torch.device | str) -> torch.Tensor:
        if not self.offset:
            return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        storage = torch.empty(self.byte_range[1] // self.dtype.itemsize, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.strides, self.offset).detach()


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dims from outermost to innermost. Broadcast dims say nothing about order and go first."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]) or -math.inf)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def dense_strides(shape: Sequence[int], like: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if like is None else memory_order(like)):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    dims = zip(shape, first, second, strict=True)
    return 0 in shape or all(size == 1 or (hint(a) == hint(b) and a == b) for size, a, b in dims)


def copy_in_order(tensor: torch.Tensor, like: Sequence[int]) -> torch.Tensor:
    """Returns a dense copy with dims in the order of the strides `like`."""
    order = memory_order(like)
    if order == sorted(order):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def in_order(tensor: torch.Tensor, like: Sequence[int]) -> torch.Tensor:
    """Returns `tensor` if it is dense with its dims in the order of the strides `like`, and otherwise such a copy."""
    if same_strides(tensor.shape, tensor.stride(), dense_strides(tensor.shape, like)):
        return tensor
    return copy_in_order(tensor, like)


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns `tensor`, or a copy of it, with just these strides. It must be constant along any that is 0."""
    if same_strides(tensor.shape, tensor.stride(), strides):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).as_strided(tensor.shape, strides)


def reshape_stops(before: Sequence[int], after: Sequence[int]) -> list[list[int]]:
    """Returns the shapes to pass through. Dims that do not nest, as in 6 x 4 to 4 x 6, are merged on the way.

    Shards can then shift by single elements, where the rows of the two shapes have few borders in common.
    """
    if same(before, after):
        return []
    if not all(isinstance(size, int) for size in (*before, *after)):
        return [list(after)]
    ours, theirs = ({math.prod(shape[dim:]) for dim in range(len(shape) + 1)} for shape in (before, after))
    if 0 in ours or not any(max(a, b) % min(a, b) for a in ours for b in theirs):
        return [list(after)]
    common = sorted(ours & theirs, reverse=True)
    return [[outer // inner for outer, inner in itertools.pairwise(common)], list(after)]


class _Cut(NamedTuple):
    """One dim of a reshaped root, the slice taken of it, and the dim of the view that this becomes."""

    size: int
    start: int
    step: int = 1
    length: int = 1
    view_dim: int | None = None


class _Steps:
    """Collects view ops, leaving out those that would change nothing."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape, self.steps = list(shape), list[ViewStep]()

    def permute(self, order: list[int]) -> None:
        if order != sorted(order):
            self.steps.append((aten.permute.default, (order,)))
            self.shape = [self.shape[dim] for dim in order]

    def reshape(self, shape: Sequence[int]) -> None:
        self.steps += [(aten.view.default, (stop,)) for stop in reshape_stops(self.shape, shape)]
        self.shape = list(shape)

    def slice(self, dim: int, start: int, length: int, step: int = 1) -> None:
        if length != self.shape[dim]:
            self.steps.append((aten.slice.Tensor, (dim, start, start + max(0, (length - 1) * step + 1), step)))
            self.shape[dim] = length

    def window(self, start: int, length: int) -> None:
        self.reshape([math.prod(self.shape)])
        self.slice(0, start, length)

    def retype(self, old: torch.dtype, new: torch.dtype) -> None:
        if old.itemsize != new.itemsize:
            if not self.shape or self.shape[-1] * old.itemsize % new.itemsize:
                total = math.prod(self.shape)
                self.window(0, total - total % max(1, new.itemsize // old.itemsize))
            if 1 in self.shape:  # Such dims may have any stride, but `view(dtype)` minds which.
                self.steps.append((aten.view.default, (list(self.shape),)))
            self.shape[-1] = self.shape[-1] * old.itemsize // new.itemsize
        if old != new:
            self.steps.append((aten.view.dtype, (new,)))


def view_steps(root: Geometry, view: Geometry) -> list[ViewStep]:
    """Returns the ops that turn a tensor at `root` into one at `view`, which it must cover.

    Only a view that no slices can express, such as a diagonal, ends in `as_strided`, on a 1-D tensor from its start.
    """
    if root._replace(strides=()) == view._replace(strides=()) and same_strides(root.shape, root.strides, view.strides):
        return []
    path = _Steps(root.shape)
    path.permute(memory_order(root.strides))
    path.retype(root.dtype, view.dtype)
    if view.numel == 0:
        path.window(0, 0)
        path.reshape(view.shape)
        return path.steps

    offset = view.shifted(root.byte_range[0]).offset
    dims = [dim for dim in memory_order(view.strides) if view.shape[dim] > 1 and view.strides[dim]]
    cuts = _find_cuts(path.shape, view, dims, offset)
    if cuts is None:
        path.window(
            offset,
            min(math.prod(path.shape) - offset, max(_reach(view, dims), view.shape[dims[0]] * view.strides[dims[0]])),
        )
        cuts = _find_cuts(path.shape, view, dims, 0)
    if cuts is None:
        return [*path.steps, (aten.as_strided.default, (list(view.shape), list(view.strides)))]

    path.reshape([cut.size for cut in cuts])
    for dim, cut in enumerate(cuts):
        path.slice(dim, cut.start, cut.length, cut.step)
    kept = [dim for dim, cut in enumerate(cuts) if cut.view_dim is not None]
    moved = dict(zip(kept, sorted(kept, key=lambda dim: cuts[dim].view_dim or 0), strict=True))
    path.permute([moved.get(dim, dim) for dim in range(len(cuts))])
    path.reshape([size if dim in dims else 1 for dim, size in enumerate(view.shape)])
    if view.repeats_elements:
        path.steps.append((aten.expand.default, (list(view.shape),)))
    return path.steps


def _reach(view: Geometry, dims: Sequence[int]) -> int:
    return 1 + sum((view.shape[dim] - 1) * view.strides[dim] for dim in dims)


def _find_cuts(shape: list[int], view: Geometry, dims: list[int], offset: int) -> list[_Cut] | None:
    """Peels dims off a contiguous block from the outside in, keeping the block's own dims where the view allows."""
    block, borders, cuts = math.prod(shape), dense_strides(shape), []
    for done in range(len(dims) + 1):
        for border in borders:
            if border < block and block % border == 0 and offset % border + _reach(view, dims[done:]) <= border:
                cuts.append(_Cut(block // border, offset // border))
                block, offset = border, offset % border
        if done == len(dims):
            break
        dim, inner = dims[done], _reach(view, dims[done + 1 :])
        common = math.gcd(block, view.strides[dim])
        fitting = [unit for unit in (*borders, common) if common % unit == 0 and offset % unit + inner <= unit]
        if not fitting:
            return None
        unit = fitting[0]
        cuts.append(_Cut(block // unit, offset // unit, view.strides[dim] // unit, view.shape[dim], dim))
        block, offset = unit, offset % unit
    return cuts


def replay(root: torch.Tensor, steps: Sequence[ViewStep]) -> torch.Tensor:
    for op, args in steps:
        root = op(root, *args)
    return root
