"""Cross-entropy fused with the output projection. Logits exist a chunk at a time, and backward computes them again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import linear

from fxshard.kernels.cross_entropy import Statistics, empty_statistics, gradient_op, statistics_op, wide
from fxshard.kernels.library import define
from fxshard.kernels.softmax_merge import softmax_merge

CHUNK_ELEMENTS = 1 << 25
# Each chunk reads all rows, and in backward adds to their gradient. With this many classes, that costs little.
FEWEST_CLASSES = 8192
Gradients = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]


def classes_in_chunk(rows: int) -> int:
    """Chunks divide the classes, so each pass reads each row of the weight, and writes its gradient, just once."""
    fitting = max(1, CHUNK_ELEMENTS // max(1, rows))
    return max(FEWEST_CLASSES, 1 << (fitting.bit_length() - 1))


def _chunks(classes: int, rows: int) -> Iterator[slice]:
    step = classes_in_chunk(rows)
    return (slice(start, start + step) for start in range(0, classes, step))


def _part(vector: torch.Tensor | None, classes: slice) -> torch.Tensor | None:
    return None if vector is None else vector[classes]


def statistics(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    smoothing: torch.Tensor | None,
) -> Statistics:
    """Those of `linear(hidden, weight, bias)`."""
    parts = []
    for classes in _chunks(len(weight), len(hidden)):
        own = torch.where(target < classes.stop, target - classes.start, -1)
        parts.append(
            statistics_op(linear(hidden, weight[classes], _part(bias, classes)), own, _part(smoothing, classes))
        )
    terms, picked, totals = zip(*parts, strict=True)
    return softmax_merge(terms), torch.stack(picked).sum(0), torch.stack(totals).sum(0)


def gradients(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    target: torch.Tensor,
    smoothing: torch.Tensor | None,
    peak: torch.Tensor,
    of_mass: torch.Tensor,
    of_picked: torch.Tensor,
    of_total: torch.Tensor,
    for_weight: bool,
) -> Gradients:
    """Of `hidden`, `weight` and `bias`."""
    of_hidden, of_weight, of_bias = _empty_gradients(hidden, weight, for_weight)
    total = torch.zeros_like(of_hidden, dtype=wide(hidden.dtype))
    for classes in _chunks(len(weight), len(hidden)):
        logits, own_smoothing = linear(hidden, weight[classes], _part(bias, classes)), _part(smoothing, classes)
        logits = gradient_op(logits, target - classes.start, own_smoothing, peak, of_mass, of_picked, of_total)
        total += logits @ weight[classes]
        of_bias[classes] = 0 if bias is None else logits.sum(0)
        if of_weight is not None:
            torch.mm(logits.t(), hidden, out=of_weight[classes])
        del logits  # Or it would live beside the next chunk's two.
    return of_hidden.copy_(total), of_weight, of_bias


def _empty_gradients(hidden: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Gradients:
    of_weight = weight.new_empty(weight.shape) if rest[-1] else None
    return hidden.new_empty(hidden.shape), of_weight, weight.new_empty(weight.shape[0])


_INPUTS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? smoothing"
linear_statistics_op = define(
    f"linear_cross_entropy_statistics({_INPUTS}) -> (Tensor, Tensor, Tensor)",
    statistics,
    empty_statistics,
    has_triton=False,
)
linear_gradients_op = define(
    f"linear_cross_entropy_gradients({_INPUTS}, Tensor peak, Tensor of_mass, Tensor of_picked, Tensor of_total, "
    "bool for_weight) -> (Tensor, Tensor?, Tensor)",
    gradients,
    _empty_gradients,
    has_triton=False,
)
