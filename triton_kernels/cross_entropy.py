"""Cross-entropy over one rank's classes. Only a few numbers for each row cross ranks, never the logits.

`target` counts from the rank's first class, and is negative for a class that it lacks. `smoothing` weighs the classes
for label smoothing.
"""

from __future__ import annotations

import torch

from fxshard.kernels.library import define
from fxshard.kernels.softmax_merge import finite_peak

Statistics = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def empty_statistics(logits: torch.Tensor, *others: torch.Tensor | None) -> Statistics:
    """The last of the `others` is `smoothing`, and the smoothed sum is at least as wide as that."""
    rows, dtype = logits.shape[0], wide(logits.dtype)
    total = logits.new_empty(rows, dtype=dtype if others[-1] is None else torch.promote_types(dtype, others[-1].dtype))
    return logits.new_empty(rows, 2, dtype=dtype), logits.new_empty(rows, dtype=dtype), total


def statistics(logits: torch.Tensor, target: torch.Tensor, smoothing: torch.Tensor | None) -> Statistics:
    """For each row: the terms of its softmax (peak and mass), the target's logit, and the smoothed sum of logits."""
    logits = logits.to(wide(logits.dtype))
    peak = logits.amax(1, keepdim=True)
    mass = (logits - finite_peak(peak)).exp().sum(1, keepdim=True)
    picked = torch.where(target >= 0, logits.gather(1, target.clamp(min=0).unsqueeze(1)).squeeze(1), 0.0)
    total = torch.zeros_like(picked) if smoothing is None else (logits * smoothing).sum(1)
    return torch.cat([peak, mass], 1), picked, total


def gradient(
    logits: torch.Tensor,
    target: torch.Tensor,
    smoothing: torch.Tensor | None,
    peak: torch.Tensor,
    of_mass: torch.Tensor,
    of_picked: torch.Tensor,
    of_total: torch.Tensor,
) -> torch.Tensor:
    """The logits' gradient, from the peak over all ranks and the gradients of the other statistics."""
    narrow = torch.int32 if logits.shape[1] < 1 << 31 else torch.int64  # Vectors of int64 are slow on CPUs.
    is_target = torch.arange(logits.shape[1], dtype=narrow, device=logits.device) == target.unsqueeze(1).to(narrow)
    result = (logits.to(peak.dtype) - peak.unsqueeze(1)).exp() * of_mass.unsqueeze(1)
    result = result + torch.where(is_target, of_picked.unsqueeze(1), 0.0)
    if smoothing is not None:
        result = result + of_total.to(peak.dtype).unsqueeze(1) * smoothing.to(peak.dtype)
    return result.to(logits.dtype)


statistics_op = define(
    "cross_entropy_statistics(Tensor logits, Tensor target, Tensor? smoothing) -> (Tensor, Tensor, Tensor)",
    statistics,
    empty_statistics,
)
# For the chunked form, whose loop Inductor cannot see into. Elsewhere it makes one kernel of the reference.
gradient_op = define(
    "cross_entropy_gradient(Tensor logits, Tensor target, Tensor? smoothing, Tensor peak, Tensor of_mass, "
    "Tensor of_picked, Tensor of_total) -> Tensor",
    gradient,
)
