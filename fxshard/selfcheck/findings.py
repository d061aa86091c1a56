"""What one check has found, and its line in the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxshard._torch.tensors import tree_leaves
from fxshard.distributed.storage import whole
from fxshard.formats.units import format_bytes, format_seconds


class Comparison(NamedTuple):
    predicted: float
    measured: float | None


class Finding(NamedTuple):
    difference: float  # From eager, as a share of a tensor's largest value.
    tolerance: float
    seconds: Comparison | None = None
    peak_bytes: Comparison | None = None
    note: str = ""

    @property
    def is_right(self) -> bool:
        return self.difference <= self.tolerance


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]  # Every rank calls it together.


def difference(actual: Any, expected: Any) -> float:
    """Returns the largest difference between two trees of tensors. It is infinite for other shapes, or for a NaN."""
    largest = 0.0
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        ours, theirs = (whole(tensor.detach()).cpu().double() for tensor in (ours, theirs))
        if ours.shape != theirs.shape or not (ours.isfinite().all() and theirs.isfinite().all()):
            largest = math.inf
        elif not torch.equal(ours, theirs):
            largest = max(largest, float((ours - theirs).abs().max() / theirs.abs().max()))
    return largest


def worst(findings: Sequence[Finding]) -> Finding:
    """Combines the findings of all ranks into their largest difference, time and peak."""

    def largest(comparisons: Sequence[Comparison | None]) -> Comparison | None:
        return max(filter(None, comparisons), key=lambda comparison: comparison.measured or 0.0, default=None)

    return max(findings, key=lambda finding: finding.difference)._replace(
        seconds=largest([finding.seconds for finding in findings]),
        peak_bytes=largest([finding.peak_bytes for finding in findings]),
    )


_WIDTHS = (44, 6, 10, 21, 23, 0)


def _line(*cells: str) -> str:
    return "| " + " | ".join(cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True)) + " |"


HEADER = "\n".join(
    [
        _line("Check", "Result", "Difference", "Time (predicted)", "Peak (predicted)", "Note"),
        _line(*("-" * max(4, width) for width in _WIDTHS)),
    ]
)


def line_of(name: str, finding: Finding) -> str:
    def compared(comparison: Comparison | None, text: Callable[[float], str]) -> str:
        if comparison is None:
            return ""
        return (
            f"{'unknown' if comparison.measured is None else text(comparison.measured)} ({text(comparison.predicted)})"
        )

    return _line(
        name,
        "ok" if finding.is_right else "FAILED",
        f"{finding.difference:.1e}" if finding.difference else "0",
        compared(finding.seconds, format_seconds),
        compared(finding.peak_bytes, format_bytes),
        " ".join(finding.note.replace("|", "/").split()),
    )
