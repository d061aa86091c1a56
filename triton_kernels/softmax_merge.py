"""The log-sum-exp merge, for a softmax whose keys or classes are split between ranks.

Each rank has *terms*: along the last dim, a peak `m` and then sums that are scaled by `exp(-m)`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch


def finite_peak(peak: torch.Tensor) -> torch.Tensor:
    """What to subtract before `exp`. A rank whose scores are all masked has sums of zero, not of NaN."""
    return torch.where(peak == -math.inf, 0.0, peak)


def softmax_merge(terms: Sequence[torch.Tensor]) -> torch.Tensor:
    """The terms of all ranks' scores together."""
    peaks = [term[..., :1].expand_as(term) for term in terms]  # With one shape throughout, it is one kernel.
    peak = functools.reduce(torch.maximum, peaks)
    scaled = (term * (term_peak - finite_peak(peak)).exp() for term, term_peak in zip(terms, peaks, strict=True))
    sums = functools.reduce(torch.add, scaled)
    return torch.where(torch.arange(sums.shape[-1], device=sums.device) == 0, peak, sums)
