"""Cross-entropy, alone and fused with its projection, split by rows or by classes."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from fxshard._torch.operators import assert_async
from fxshard.ir.graph import Call
from fxshard.kernels import cross_entropy, library
from fxshard.kernels.linear_cross_entropy import linear_gradients_op, linear_statistics_op
from fxshard.layout import SOFTMAX, SUM
from fxshard.layout.local import locate
from fxshard.rules.factors import Factor, labelled
from fxshard.rules.registry import LocalCall, rule

_LABELS: dict[str, list[str | None]] = {
    "logits": ["row", "class"],
    "hidden": ["row", None],
    "weight": ["class", None],
    "bias": ["class"],
    "smoothing": ["class"],
}


def _local(call: LocalCall) -> Any:
    name, dim = ("logits", 1) if call.whole.has("logits") else ("weight", 0)
    target, classes = call.arg("target"), call.layout(name).shape[dim]
    if not target.numel() or not call.held(name, dim):
        results = call.all_filled()
        if call.whole.op != linear_gradients_op:
            results[0] = torch.where(torch.arange(2, device=target.device) == 0, -math.inf, call.filled())
        return results
    assert_async(((target >= 0) & (target < classes)).all(), f"cross_entropy: a target is not in [0, {classes})")
    position, owned = locate(target, call.held(name, dim))
    target = torch.where(owned, position, -1)
    if call.whole.op == cross_entropy.statistics_op and not library.is_used_on(target.device):
        return cross_entropy.statistics(call.arg("logits"), target, call.arg("smoothing"))
    return call.run(target=target)


def _flops(call: Call) -> float:
    products = len(call.outputs) if call.op == linear_gradients_op else 1
    return 2.0 * products * call.arg("hidden").shape[0] * math.prod(call.arg("weight").shape)


def _factors(call: Call, results: list[list[str | None]]) -> list[Factor]:
    inputs = [_LABELS.get(name, ["row"]) for name in call.input_names]
    return labelled(call, inputs, [results[slot] for slot in call.slots])


@rule(cross_entropy.statistics_op, local=_local)
@rule(linear_statistics_op, local=_local, flops=_flops)
def statistics(call: Call) -> list[Factor]:
    factors = _factors(call, [["row", None], ["row"], ["row"]])
    return [dataclasses.replace(f, outputs=(SOFTMAX, SUM, SUM)) if SUM in f.outputs else f for f in factors]


@rule(linear_gradients_op, local=_local, flops=_flops)
def gradients(call: Call) -> list[Factor]:
    return _factors(call, [_LABELS[name] for name in ("hidden", "weight", "bias")])
