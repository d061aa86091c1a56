"""Convolution, split by batch, by channel and in space.

The input's gradient is a transposed convolution by the time it gets here, so backward means the weight's gradient.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, SUM
from fxshard.rules import tiles
from fxshard.rules.factors import Along, Factor, NoRule, Use, digit, labelled
from fxshard.rules.index_maps import FEW_RUNS
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule
from fxshard.rules.tiles import Kernel, Tile

aten = torch.ops.aten


def _flops(call: Call) -> float:
    result = call.outputs[0] if call.op == aten.convolution.default else call.arg("grad_output")
    dense_side = call.arg("input") if call.arg("transposed") else result
    return 2.0 * math.prod(dense_side.shape) * math.prod(call.arg("weight").shape[1:])


def _kernels(call: Call) -> dict[int, Kernel]:
    result = call.outputs[0] if call.op == aten.convolution.default else call.arg("grad_output")
    sides = (result, call.arg("input")) if call.arg("transposed") else (call.arg("input"), result)
    return tiles.kernels_of(call, sides[0].shape, sides[1].shape, call.arg("weight").shape[2:])


def _run(call: LocalCall, **changes: Any) -> Any:
    tensor, groups = call.arg("input"), call.arg("groups")
    changes["groups"] = groups * tensor.shape[1] // call.whole.arg("input").shape[1] if groups > 1 else 1
    # The kernels work with channels last. Later ops keep that order, so a chain of convolutions converts only once.
    if tensor.ndim == 4 and tensor.dtype != torch.float64 and (tensor.device.type == "cpu" or groups == 1):
        for name in set(call.whole.input_names) - {"bias"}:
            changes[name] = changes.get(name, call.arg(name)).contiguous(memory_format=torch.channels_last)
    return call.run(**changes)


def _with_bias(call: LocalCall, result: torch.Tensor) -> torch.Tensor:
    return result if (bias := call.arg("bias")) is None else result + bias.view([-1] + [1] * (result.ndim - 2))


def _local_forward(call: LocalCall) -> torch.Tensor:
    if not call.arg("input").numel() or not call.arg("weight").numel():
        return _with_bias(call, call.filled())
    kernels = tiles.split_kernels(_kernels(call.whole), call.output_layouts[0])

    def plain(tile: Tile) -> list[torch.Tensor]:
        tensor, pieces = tiles.input_piece(call, "input", kernels, tile)
        return [tiles.output_tile(_run(call, input=tensor), pieces, tile)]

    def transposed(tile: Tile) -> list[torch.Tensor]:
        read = {dim: kernels[dim].feeding.bounds(*bounds) for dim, bounds in tile.items()}
        tensor = tiles.cut(call, "input", read)
        if not tensor.numel():
            shape = [0 if dim in tile else size for dim, size in enumerate(call.output_shape())]
            return [_with_bias(call, tiles.reframe(tensor.new_zeros(shape), tiles.starts(tile), tile))]
        unpadded = {
            name: [0 if dim in tile else n for dim, n in enumerate(tiles.per_dim(call.arg(name), tensor.ndim - 2), 2)]
            for name in ("padding", "output_padding")
        }
        origins = {dim: read[dim][0] * kernel.stride - kernel.padding for dim, kernel in kernels.items()}
        return [_with_bias(call, tiles.reframe(_run(call, input=tensor, bias=None, **unpadded), origins, tile))]

    return tiles.join_tiles(call, list(kernels), transposed if kernels and call.arg("transposed") else plain)[0]


def _local_weight_gradient(call: LocalCall) -> Any:
    if not all(call.arg(name).numel() for name in ("input", "weight", "grad_output")):
        return call.all_filled()
    kernels, terms = tiles.split_kernels(_kernels(call.whole), call.layout("grad_output")), []
    for tile in tiles.tiles(call, call.layout("grad_output"), list(kernels)):
        tensor, pieces = tiles.input_piece(call, "input", kernels, tile)
        made = {dim: kernels[dim].outputs_of(piece) for dim, piece in pieces.items()}
        gradient = tiles.reframe(tiles.cut(call, "grad_output", tile), tiles.starts(tile), made)
        terms.append(_run(call, input=tensor, grad_output=gradient)[1])
    return None, functools.reduce(torch.add, terms), None


@rule(aten.convolution.default, local=_local_forward, flops=_flops)
@rule(aten.convolution_backward.default, local=_local_weight_gradient, flops=_flops)
def convolution(call: Call) -> list[Factor]:
    is_forward, groups = call.op == aten.convolution.default, call.arg("groups")
    if not is_forward and (call.slots != (1,) or call.arg("transposed")):
        raise NoRule("it computes more than the gradient of a plain convolution's weight")
    space = [None] * (call.arg("input").ndim - 2)
    i, o = ("in", "out") if groups == 1 else (None, None)
    before, after = ["batch", i, *space], ["batch", o, *space]
    weight = [i, o, *space] if call.arg("transposed") else [o, i, *space]
    labels = {"input": before, "weight": weight, "bias": [o], "grad_output": after}
    result = "grad_output" if is_forward else "weight"
    added = [position for position, name in enumerate(call.input_names) if name == "bias"]
    factors = labelled(call, [labels[name] for name in call.input_names], [labels[result]], added=added)
    if groups > 1:
        dims = [0 if name in ("weight", "bias") else 1 for name in (*call.input_names, result)]
        grouped = [
            digit(dim, 1, groups, v.shape[dim] // groups)
            for dim, v in zip(dims, call.inputs + call.outputs, strict=True)
        ]
        factors.append(Factor(groups, tuple(grouped[:-1]), (grouped[-1],)))
    for dim, kernel in _kernels(call).items():
        reach = kernel.feeding if call.arg("transposed") else kernel.reading
        uses: dict[str, Use] = {"input": Along(dim, reach), "grad_output": Along(dim)}
        read = tuple(uses.get(name, REPLICATE) for name in call.input_names)
        factors.append(Factor(reach.factor_size, read, (uses.get(result, SUM),), most_runs=FEW_RUNS))
    return factors


linear_in("input bias | weight bias", aten.convolution.default)
linear_in("grad_output", aten.convolution_backward.default)
