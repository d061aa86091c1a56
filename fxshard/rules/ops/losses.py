"""Cross-entropy, alone and fused with its projection, split by rows or by classes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from fxshard._torch.operators import assert_async
from fxshard.ir.graph import Call
from fxshard.kernels import cross_entropy, library
from fxshard.kernels.linear_cross_entropy import classes_in_chunk, linear_gradients_op, linear_statistics_op
from fxshard.layout import SOFTMAX, SUM, Layout
from fxshard.layout.local import locate
from fxshard.rules.factors import Factor, labelled
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, Scratch, rule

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


def _scratch(call: Call, layouts: Sequence[Layout]) -> Scratch:
    """Returns the scratch memory: chunks of logits, the rows that each reads again, and in backward their gradient."""
    (rows, width), (classes, _) = (layout.largest_shape for layout in layouts[:2])
    chunk, dtype = min(classes, classes_in_chunk(rows)), call.arg("hidden").dtype
    chunks, narrow, wide = -(-classes // max(1, chunk)), dtype.itemsize, cross_entropy.wide(dtype).itemsize
    if call.op == linear_statistics_op:
        return Scratch(rows * chunk * narrow, rows * narrow * (2 * classes + chunks * width), 5 * chunks)
    held = rows * (max(2 * chunk, chunk + width) * narrow + width * wide)
    moved = rows * (5 * classes * narrow + chunks * width * (4 * narrow + 2 * wide)) + classes * width * narrow
    return Scratch(held, moved, 7 * chunks)


def _factors(call: Call, results: list[list[str | None]]) -> list[Factor]:
    inputs = [_LABELS.get(name, ["row"]) for name in call.input_names]
    return labelled(call, inputs, [results[slot] for slot in call.slots])


@rule(cross_entropy.statistics_op, local=_local)
@rule(linear_statistics_op, local=_local, flops=_flops, scratch=_scratch)
def statistics(call: Call) -> list[Factor]:
    factors = _factors(call, [["row", None], ["row"], ["row"]])
    return [dataclasses.replace(f, outputs=(SOFTMAX, SUM, SUM)) if SUM in f.outputs else f for f in factors]


@rule(linear_gradients_op, local=_local, flops=_flops, scratch=_scratch)
def gradients(call: Call) -> list[Factor]:
    return _factors(call, [_LABELS[name] for name in ("hidden", "weight", "bias")])


linear_in("of_mass of_picked of_total", linear_gradients_op)
