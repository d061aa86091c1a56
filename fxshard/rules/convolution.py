"""Convolution and pooling, split by batch and by channel."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxshard.graph import Call
from fxshard.rules.factors import Factor, NoRule, digit, labelled
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten


def _flops(call: Call) -> float:
    is_forward = call.op == aten.convolution.default
    result = call.outputs[0] if is_forward else call.arg("grad_output")
    dense_side = call.arg("input") if call.arg("transposed") else result
    return 2.0 * math.prod(dense_side.shape) * math.prod(call.arg("weight").shape[1:]) * len(call.outputs)


def _local(call: LocalCall) -> Any:
    tensor, weight = call.arg("input"), call.arg("weight")
    if not tensor.numel() or not weight.numel():
        if call.whole.op != aten.convolution.default:
            return call.all_filled()
        bias = call.arg("bias")
        return call.filled() if bias is None else call.filled() + bias.view([-1] + [1] * (tensor.ndim - 2))
    groups = call.arg("groups")
    changes = {"groups": groups * tensor.shape[1] // call.whole.arg("input").shape[1] if groups > 1 else 1}
    # The kernels work with channels last. Later ops keep that order, so a chain of convolutions converts only once.
    if tensor.ndim == 4 and tensor.dtype != torch.float64 and (tensor.device.type == "cpu" or groups == 1):
        images = (name for name in call.whole.input_names if name != "bias")
        changes |= {name: call.arg(name).contiguous(memory_format=torch.channels_last) for name in images}
    return call.run(**changes)


@rule(aten.convolution.default, aten.convolution_backward.default, local=_local, flops=_flops)
def convolution(call: Call) -> list[Factor]:
    is_forward, groups = call.op == aten.convolution.default, call.arg("groups")
    if not is_forward and 2 in call.slots:
        raise NoRule("it also computes the gradient of the bias")
    space = [None] * (call.arg("input").ndim - 2)
    i, o = ("in", "out") if groups == 1 else (None, None)
    before, after = ["batch", i, *space], ["batch", o, *space]
    weight = [i, o, *space] if call.arg("transposed") else [o, i, *space]
    labels = {"input": before, "weight": weight, "bias": [o], "grad_output": after}
    results = ["grad_output"] if is_forward else [("input", "weight")[slot] for slot in call.slots]
    names = [*call.input_names, *results]
    added = [position for position, name in enumerate(call.input_names) if name == "bias"]
    factors = labelled(
        call, [labels[name] for name in call.input_names], [labels[name] for name in results], added=added
    )
    if groups > 1:
        dims = [0 if name in ("weight", "bias") else 1 for name in names]
        uses = [
            digit(dim, 1, groups, v.shape[dim] // groups)
            for dim, v in zip(dims, call.inputs + call.outputs, strict=True)
        ]
        factors.append(Factor(groups, tuple(uses[: len(call.inputs)]), tuple(uses[len(call.inputs) :])))
    return factors


@rule(
    aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default, aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default,
)  # fmt: skip
def pool_2d(call: Call) -> list[Factor]:
    labels = ["batch", "channel", None, None]
    return labelled(call, [labels] * len(call.inputs), [labels] * len(call.outputs))
