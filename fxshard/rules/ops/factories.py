"""Ops that make a tensor from no data. Each rank makes only its own part."""

from __future__ import annotations

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call
from fxshard.kernels.keyed_uniform import keyed_uniform
from fxshard.layout.local import index_tensor
from fxshard.rules.factors import Factor, NoRule, labelled
from fxshard.rules.registry import LocalCall, rule

aten, prims = torch.ops.aten, torch.ops.prims


def _local_uniform(call: LocalCall) -> torch.Tensor:
    result = call.whole.outputs[0]
    indices = [index_tensor(call.output_held(dim), result.device) for dim in range(result.ndim)]
    return keyed_uniform(call.arg("seed"), call.arg("stream"), result.shape, indices)


def _local_iota(call: LocalCall) -> torch.Tensor:
    result = call.whole.outputs[0]
    return (index_tensor(call.output_held(0), result.device) * call.arg("step") + call.arg("start")).to(result.dtype)


@rule(aten.full.default, local=lambda call: call.run(size=call.output_shape()))
@rule(prims.iota.default, local=_local_iota)
@rule(ops.uniform, local=_local_uniform)
def any_part(call: Call) -> list[Factor]:
    return labelled(call, [()] * len(call.inputs), [range(call.outputs[0].ndim)])


@rule(aten.scalar_tensor.default, aten.randint.low)
def single_number(call: Call) -> list[Factor]:
    if call.outputs[0].ndim:
        raise NoRule("its random numbers are drawn whole")
    return []
