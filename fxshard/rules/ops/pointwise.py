"""Ops that compute each element from the same element of their broadcast inputs."""

from __future__ import annotations

import math

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call, Value
from fxshard.rules.factors import Factor, labelled, linear
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import RULES, TAGGED_POINTWISE, rule

aten, prims = torch.ops.aten, torch.ops.prims

_UNTAGGED = (
    aten.copy.default, aten.fill, aten.zero, aten.masked_fill, aten.where.self, aten.floor_divide, aten.rsub,
    aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.complex, aten.polar, aten._conj_physical,
    aten.elu_backward, aten.gelu_backward, aten.hardtanh_backward, aten.leaky_relu_backward, aten.softplus_backward,
    aten.hardsigmoid, aten.hardsigmoid_backward, aten.hardswish, aten.hardswish_backward,
    aten._to_copy, prims.convert_element_type,
)  # fmt: skip


@rule(*_UNTAGGED)
def pointwise(call: Call) -> list[Factor]:
    dims = range(call.outputs[0].ndim)
    factors = labelled(call, [dims] * len(call.inputs), [dims] * len(call.outputs))
    return factors + linear(call) if _is_linear(call) else factors


RULES[TAGGED_POINTWISE] = RULES[aten.copy.default]


def _is_linear(call: Call) -> bool:
    result = call.outputs[0]
    if not linear(call):
        return False
    # A narrower type would round each term, or overflow where the total does not.
    if any(torch.promote_types(value.dtype, result.dtype) != result.dtype for value in call.inputs):
        return False
    if call.op in (aten.add.Tensor, aten.sub.Tensor):
        return len(call.inputs) == 2
    if call.op in (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar):
        # Only by a known number: terms of both signs times infinity would add up to NaN.
        scale = call.args[1]
        is_finite = isinstance(scale, torch.SymInt) or (isinstance(scale, int | float) and math.isfinite(scale))
        return isinstance(call.args[0], Value) and is_finite and scale != 0
    return call.op in (aten.neg.default, aten.clone.default, aten._to_copy.default, prims.convert_element_type.default)


@rule(ops.pin, local=lambda call: call.arg("self"), is_view=True)
def pin(call: Call) -> list[Factor]:
    dims = range(call.outputs[0].ndim)
    return labelled(call, [dims], [dims])


linear_in("self other", aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar, aten.where.self)
linear_in("self | other", aten.mul.Tensor)
linear_in("self", aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.neg.default, aten.clone.default)
linear_in("self", aten._to_copy.default, aten._conj_physical.default, ops.pin)
linear_in("a", prims.convert_element_type.default)
linear_in("self value", aten.masked_fill.Scalar, aten.masked_fill.Tensor)
linear_in(
    "grad_output", aten.elu_backward, aten.gelu_backward, aten.hardtanh_backward, aten.leaky_relu_backward,
    aten.softplus_backward, aten.hardsigmoid_backward, aten.hardswish_backward, aten.logit_backward,
    aten.native_dropout_backward, aten.sigmoid_backward, aten.silu_backward, aten.tanh_backward,
    aten.threshold_backward,
)  # fmt: skip
