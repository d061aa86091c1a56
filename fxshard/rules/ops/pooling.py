"""Pooling, split by batch, by channel and in space. The indices of maxima count through the whole image."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxshard.ir.graph import Call
from fxshard.layout.local import locate
from fxshard.rules import tiles
from fxshard.rules.factors import Along, Factor, labelled
from fxshard.rules.index_maps import FEW_RUNS
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule
from fxshard.rules.tiles import Kernel, Tile

aten = torch.ops.aten


def _space(call: Call) -> int:
    return 3 if "3d" in call.op.__name__ else 2


def _kernels(call: Call) -> dict[int, Kernel]:
    pooled = call.arg("grad_output") if call.has("grad_output") else call.outputs[0]
    sizes = tiles.per_dim(call.arg("kernel_size"), _space(call))
    return tiles.kernels_of(call, call.arg("self").shape, pooled.shape, sizes)


def _coordinates(flat: torch.Tensor, shape: Sequence[int]) -> list[torch.Tensor]:
    return [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)]


def _flat(coordinates: Sequence[torch.Tensor], shape: Sequence[int]) -> Any:
    return sum(along * math.prod(shape[dim + 1 :]) for dim, along in enumerate(coordinates))


def _local_forward(call: LocalCall) -> Any:
    kernels, space = tiles.split_kernels(_kernels(call.whole), call.output_layouts[0]), _space(call.whole)
    if not kernels:
        return call.run()

    def pool(tile: Tile) -> list[torch.Tensor]:
        tensor, pieces = tiles.input_piece(call, "self", kernels, tile)
        results = call.run(self=tensor)
        if isinstance(results, torch.Tensor):
            return [tiles.output_tile(results, pieces, tile)]
        maxima, indices = (tiles.output_tile(result, pieces, tile) for result in results)
        within = enumerate(_coordinates(indices, tensor.shape[-space:]), start=tensor.ndim - space)
        places = [along + pieces[dim].start if dim in pieces else along for dim, along in within]
        return [maxima, _flat(places, call.layout("self").shape[-space:])]

    return tiles.join_tiles(call, list(kernels), pool)


def _local_average_gradient(call: LocalCall) -> torch.Tensor:
    kernels = tiles.split_kernels(_kernels(call.whole), call.output_layouts[0])
    if not kernels:
        return call.run()

    def spread(tile: Tile) -> list[torch.Tensor]:
        read = {dim: kernels[dim].feeding.bounds(*bounds) for dim, bounds in tile.items()}
        gradient = tiles.cut(call, "grad_output", read)
        if not gradient.numel():
            return [torch.zeros_like(tiles.cut(call, "self", tile))]
        pieces = {dim: kernels[dim].piece(*bounds) for dim, bounds in read.items()}
        made = {dim: kernels[dim].outputs_of(piece, call.arg("ceil_mode")) for dim, piece in pieces.items()}
        shape = [pieces[d].stop - pieces[d].start if d in pieces else n for d, n in enumerate(call.output_shape())]
        result = call.run(grad_output=tiles.reframe(gradient, tiles.starts(read), made), self=gradient.new_zeros(shape))
        return [tiles.reframe(result, tiles.starts(pieces), tile)]

    return tiles.join_tiles(call, list(kernels), spread)[0]


def _local_maximum_gradient(call: LocalCall) -> torch.Tensor:
    layout, gradient, shape = call.output_layouts[0], call.arg("grad_output"), call.output_shape()
    if not tiles.split_kernels(_kernels(call.whole), layout):
        return call.run()
    if not gradient.numel():
        return call.filled()
    first, places = gradient.ndim - _space(call.whole), []
    for dim, along in enumerate(_coordinates(call.arg("indices"), layout.shape[first:]), start=first):
        if layout.splits(dim):
            along, owned = locate(along, call.output_held(dim))
            gradient = torch.where(owned, gradient, 0)
        places.append(along)
    index = _flat(places, shape[first:]).flatten(first)
    return call.filled().flatten(first).scatter_add(first, index, gradient.flatten(first)).view(shape)


@rule(
    aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool3d_backward.default, aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default,
    aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default,
    aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default,
)  # fmt: skip
def whole_images(call: Call) -> list[Factor]:
    labels = ["batch", "channel", *[None] * _space(call)]
    return labelled(call, [labels] * len(call.inputs), [labels] * len(call.outputs))


@rule(
    aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default, aten.avg_pool2d.default,
    aten.avg_pool3d.default, local=_local_forward,
)  # fmt: skip
def pool(call: Call) -> list[Factor]:
    return whole_images(call) + [
        Factor(kernel.outputs, (Along(dim, kernel.reading),), (Along(dim),) * len(call.outputs), most_runs=FEW_RUNS)
        for dim, kernel in _kernels(call).items()
    ]


@rule(aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default, local=_local_average_gradient)
@rule(
    aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default,
    local=_local_maximum_gradient,
)  # fmt: skip
def pool_gradient(call: Call) -> list[Factor]:
    factors = whole_images(call)
    for dim, kernel in _kernels(call).items():
        read = tuple(Along(dim, None if name == "self" else kernel.feeding) for name in call.input_names)
        factors.append(Factor(kernel.inputs, read, (Along(dim),), most_runs=FEW_RUNS))
    return factors


linear_in(
    "grad_output", aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default,
    aten.adaptive_max_pool2d_backward.default, aten.adaptive_max_pool3d_backward.default,
    aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default,
    aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default,
)  # fmt: skip
