"""The borders between what runs once and what runs for each microbatch. A pipeline's runner carries these out."""

from __future__ import annotations

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call
from fxshard.kernels.keyed_uniform import keyed_uniform
from fxshard.layout.local import index_tensor
from fxshard.rules.factors import Factor, all_but, labelled, linear
from fxshard.rules.registry import LocalCall, rule


def _labels(stacked_ndim: int, dim: int) -> tuple[list[int | None], list[int | None]]:
    labels = all_but(stacked_ndim, [dim])
    return labels, [label for label in labels if label is not None]


@rule(ops.microbatch, is_view=True)
def microbatch(call: Call) -> list[Factor]:
    stacked, single = _labels(call.inputs[0].ndim, call.arg("dim"))
    return labelled(call, [stacked], [single])


@rule(ops.stacked)
def stacked(call: Call) -> list[Factor]:
    every, single = _labels(call.outputs[0].ndim, call.arg("dim"))
    return labelled(call, [single], [every]) + linear(call)


@rule(ops.total)
def total(call: Call) -> list[Factor]:
    dims = range(call.inputs[0].ndim)
    return labelled(call, [dims], [dims]) + (linear(call) if call.arg("fold") == "sum" else [])


def _local_uniform(call: LocalCall) -> torch.Tensor:
    result = call.whole.outputs[0]
    indices = [index_tensor(call.output_held(dim), result.device) for dim in range(result.ndim)]
    indices[call.arg("dim")] = call.arg("index")
    shape = [size * (call.arg("parts") if dim == call.arg("dim") else 1) for dim, size in enumerate(result.shape)]
    return keyed_uniform(call.arg("seed"), call.arg("stream"), shape, indices)


@rule(ops.uniform_part, local=_local_uniform)
def uniform_part(call: Call) -> list[Factor]:
    return labelled(call, [(), [call.arg("dim")]], [range(call.outputs[0].ndim)])
