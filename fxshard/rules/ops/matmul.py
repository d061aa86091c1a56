"""Matrix products."""

from __future__ import annotations

import math

import torch

from fxshard.ir.graph import Call
from fxshard.rules.factors import Factor, einsum
from fxshard.rules.registry import rule

aten = torch.ops.aten


def _flops(call: Call) -> float:
    return 2.0 * math.prod(call.outputs[0].shape) * call.inputs[-2].shape[-1]


@rule(aten.mm.default, flops=_flops)
def mm(call: Call) -> list[Factor]:
    return einsum(call, "m k, k n -> m n")


@rule(aten.bmm.default, flops=_flops)
def bmm(call: Call) -> list[Factor]:
    return einsum(call, "b m k, b k n -> b m n")


@rule(aten.addmm.default, flops=_flops)
def addmm(call: Call) -> list[Factor]:
    return einsum(call, "m n, m k, k n -> m n", added=[0])
