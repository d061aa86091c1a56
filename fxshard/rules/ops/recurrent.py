"""A layer of an RNN splits along its batch. Each of its steps needs all of the last one's state."""

from __future__ import annotations

import math

import torch

from fxshard.ir.graph import Call, Value
from fxshard.rules import recurrent_layers  # noqa: F401  It defines the ops.
from fxshard.rules.factors import Factor, labelled
from fxshard.rules.registry import rule

_BACKWARD = torch.ops.fxshard.recurrent_layer_backward.default


def _flops(call: Call) -> float:
    x, *others = call.arg("tensors")
    weights = sum(math.prod(value.shape) for value in others if value.ndim == 2)
    return 2.0 * x.shape[0] * x.shape[1] * weights * (2 if call.op == _BACKWARD else 1)


@rule(torch.ops.fxshard.recurrent_layer.default, _BACKWARD, flops=_flops)
def layer(call: Call) -> list[Factor]:
    def labels(value: Value) -> list[str | None]:
        return ["batch"] if value.dtype == torch.int64 else [None, "batch", None] if value.ndim == 3 else []

    return labelled(call, map(labels, call.inputs), map(labels, call.outputs))
