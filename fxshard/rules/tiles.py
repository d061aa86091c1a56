"""Running a sliding kernel on the tiles of an image that one rank holds.

A tile's piece of the input starts at a multiple of the stride. The unchanged op then gives the tile's outputs, at the
image's edges too, along with a few at the cuts that are wrong and are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch

from fxshard.ir.graph import Call
from fxshard.layout import Layout, ranges
from fxshard.layout.local import take
from fxshard.rules.index_maps import Reach
from fxshard.rules.registry import LocalCall

Tile = dict[int, tuple[int, int]]  # For each dim of the image that is split, a start and a stop.


class TilePiece(NamedTuple):
    start: int
    stop: int
    first_output: int


@dataclass(frozen=True)
class Kernel:
    """Along one dim. For a transposed convolution, inputs and outputs are those of the one that it transposes."""

    inputs: int
    outputs: int
    extent: int
    stride: int
    padding: int

    @property
    def reading(self) -> Reach:
        """The inputs that outputs depend on."""
        return Reach(self.outputs, self.inputs, -self.padding, self.extent - 1 - self.padding, scale=self.stride)

    @property
    def feeding(self) -> Reach:
        """The outputs that depend on inputs."""
        low = self.padding - self.extent + self.stride
        return Reach(self.inputs, self.outputs, low, self.padding, divisor=self.stride)

    def piece(self, start: int, stop: int) -> TilePiece:
        """Returns the piece of input for these outputs. It is no shorter than the kernel, which some ops insist on."""
        high = self.reading.bounds(start, stop)[1]
        first = max(0, min(start * self.stride - self.padding, high - self.extent) // self.stride)
        return TilePiece(first * self.stride, max(high, min(self.inputs, first * self.stride + self.extent)), first)

    def outputs_of(self, piece: TilePiece, ceil_mode: bool = False) -> tuple[int, int]:
        length = piece.stop - piece.start
        last = (length + 2 * self.padding - self.extent + (self.stride - 1) * ceil_mode) // self.stride
        last -= ceil_mode and last * self.stride >= length + self.padding
        return piece.first_output, piece.first_output + last + 1


def per_dim(setting: int | Sequence[int], dims: int) -> list[int]:
    """Expands a setting in which one number may stand for all dims."""
    numbers = [setting] if isinstance(setting, int) else list(setting)
    return numbers * dims if len(numbers) == 1 else numbers


def kernels_of(call: Call, inputs: Sequence[int], outputs: Sequence[int], sizes: Sequence[int]) -> dict[int, Kernel]:
    """Returns the kernel along each of the last `len(sizes)` dims."""
    settings = (call.arg("stride") or sizes, call.arg("padding"), call.arg("dilation") if call.has("dilation") else 1)
    rows = zip(sizes, *(per_dim(setting, len(sizes)) for setting in settings), strict=True)
    return {
        dim: Kernel(inputs[dim], outputs[dim], (size - 1) * dilation + 1, stride, padding)
        for dim, (size, stride, padding, dilation) in enumerate(rows, start=len(inputs) - len(sizes))
    }


def split_kernels(kernels: Mapping[int, Kernel], layout: Layout) -> dict[int, Kernel]:
    return {dim: kernel for dim, kernel in kernels.items() if layout.splits(dim)}


def tiles(call: LocalCall, layout: Layout, dims: Sequence[int]) -> Iterator[Tile]:
    """Yields a rank's tiles. There is usually one, but axes that split the same dim can leave several."""
    for runs in product(*(layout.held(dim, call.coordinate) for dim in dims)):
        yield dict(zip(dims, runs, strict=True))


def join_tiles(
    call: LocalCall, dims: Sequence[int], compute: Callable[[Tile], Sequence[torch.Tensor]]
) -> list[torch.Tensor]:
    """Returns the local outputs, from those of each tile."""
    layout = call.output_layouts[0]
    results = [compute(tile) for tile in tiles(call, layout, dims)]
    for dim in reversed(dims):
        if (count := len(layout.held(dim, call.coordinate))) > 1:
            rows = (results[start : start + count] for start in range(0, len(results), count))
            results = [[torch.cat(parts, dim) for parts in zip(*row, strict=True)] for row in rows]
    return list(results[0])


def cut(call: LocalCall, name: str, tile: Tile) -> torch.Tensor:
    """Returns a tile that this rank holds of an argument."""
    tensor = call.arg(name)
    for dim, bounds in tile.items():
        tensor = take(tensor, dim, ranges.positions(ranges.span(*bounds), call.held(name, dim)))
    return tensor


def reframe(tensor: torch.Tensor, origins: Mapping[int, int], tile: Tile) -> torch.Tensor:
    """Returns `tile` of an image that is zero but for `tensor`, which begins at `origins`."""
    padding = [0] * (2 * tensor.ndim)
    for dim, (start, stop) in tile.items():
        low, high = (min(max(border - origins[dim], 0), tensor.shape[dim]) for border in (start, stop))
        before = origins[dim] + low - start if low < high else 0
        padding[2 * (tensor.ndim - 1 - dim)] = before
        padding[2 * (tensor.ndim - 1 - dim) + 1] = stop - start - before - (high - low)
        tensor = take(tensor, dim, ranges.span(low, high))
    if not any(padding):
        return tensor
    if not tensor.numel():
        return tensor.new_zeros([tile[d][1] - tile[d][0] if d in tile else n for d, n in enumerate(tensor.shape)])
    return torch.constant_pad_nd(tensor, padding)


def starts(tile: Mapping[int, Sequence[int]]) -> dict[int, int]:
    return {dim: bounds[0] for dim, bounds in tile.items()}


def input_piece(
    call: LocalCall, name: str, kernels: Mapping[int, Kernel], tile: Tile
) -> tuple[torch.Tensor, dict[int, TilePiece]]:
    """Returns what to run the op on, for a tile of its output."""
    read = {dim: kernels[dim].reading.bounds(*bounds) for dim, bounds in tile.items()}
    pieces = {dim: kernels[dim].piece(*bounds) for dim, bounds in tile.items()}
    return reframe(cut(call, name, read), starts(read), {dim: piece[:2] for dim, piece in pieces.items()}), pieces


def output_tile(result: torch.Tensor, pieces: Mapping[int, TilePiece], tile: Tile) -> torch.Tensor:
    return reframe(result, {dim: piece.first_output for dim, piece in pieces.items()}, tile)
