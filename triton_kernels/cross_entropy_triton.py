"""Cross-entropy in Triton. Each kernel reads the logits once, and one build serves any `width` of their rows."""

import torch
import triton
import triton.language as tl

from fxshard.kernels.cross_entropy import Statistics, empty_statistics

_LARGEST_BLOCK = 4096


@triton.jit
def _statistics(
    logits: tl.tensor,
    target: tl.tensor,
    smoothing: tl.tensor,
    terms: tl.tensor,
    picked: tl.tensor,
    total: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    wide: tl.constexpr = terms.dtype.element_ty
    # Each lane keeps its own peak, so that the loop needs no reduction.
    peaks, masses = tl.full([BLOCK], -float("inf"), wide), tl.zeros([BLOCK], wide)
    totals = tl.zeros([BLOCK], total.dtype.element_ty)
    for start in range(0, width, BLOCK):
        classes = start + tl.arange(0, BLOCK).to(tl.int64)
        inside = classes < width
        scores = tl.load(logits + classes, inside, other=0.0).to(wide)
        if smoothing is not None:
            totals += scores.to(totals.dtype) * tl.load(smoothing + classes, inside, other=0.0).to(totals.dtype)
        scores = tl.where(inside, scores, -float("inf"))
        raised = tl.maximum(peaks, scores)
        shifts = tl.where(raised == -float("inf"), 0.0, raised)
        masses = masses * tl.exp(peaks - shifts) + tl.exp(scores - shifts)
        peaks = raised
    peak = tl.max(peaks, 0)
    tl.store(terms + 2 * row, peak)
    tl.store(terms + 2 * row + 1, tl.sum(masses * tl.exp(peaks - tl.where(peak == -float("inf"), 0.0, peak)), 0))
    label = tl.load(target + row)
    tl.store(picked + row, tl.load(logits + label, (label >= 0) & (label < width), other=0.0).to(wide))
    tl.store(total + row, tl.sum(totals, 0))


@triton.jit
def _gradient(
    logits: tl.tensor,
    target: tl.tensor,
    smoothing: tl.tensor,
    peak: tl.tensor,
    of_mass: tl.tensor,
    of_picked: tl.tensor,
    of_total: tl.tensor,
    result: tl.tensor,
    row_stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), (width + BLOCK - 1) // BLOCK
    row, classes = program // blocks, program % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = classes < width
    wide: tl.constexpr = peak.dtype.element_ty
    scores = tl.load(logits + row * row_stride + classes, inside, other=0.0).to(wide)
    values = tl.exp(scores - tl.load(peak + row)) * tl.load(of_mass + row)
    values += tl.where(classes == tl.load(target + row), tl.load(of_picked + row), 0.0)
    if smoothing is not None:
        values += tl.load(of_total + row).to(wide) * tl.load(smoothing + classes, inside, other=0.0).to(wide)
    tl.store(result + row * width + classes, values.to(result.dtype.element_ty), inside)


def _prepared(logits: torch.Tensor, *vectors: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [
        logits if logits.stride(1) == 1 else logits.contiguous(),
        *(v if v is None else v.contiguous() for v in vectors),
    ]


def _block(classes: int) -> int:
    return min(_LARGEST_BLOCK, triton.next_power_of_2(classes))


def statistics(logits: torch.Tensor, target: torch.Tensor, smoothing: torch.Tensor | None) -> Statistics:
    (rows, classes), results = logits.shape, empty_statistics(logits, smoothing)
    logits, *vectors = _prepared(logits, target, smoothing)  # type: ignore[assignment]
    _statistics[(rows,)](logits, *vectors, *results, logits.stride(0), classes, _block(classes), num_warps=8)
    return results


def gradient(logits: torch.Tensor, *vectors: torch.Tensor | None) -> torch.Tensor:
    (rows, classes), result = logits.shape, logits.new_empty(logits.shape)
    logits, *others = _prepared(logits, *vectors)  # type: ignore[assignment]
    grid = (rows * triton.cdiv(classes, _block(classes)),)
    _gradient[grid](logits, *others, result, logits.stride(0), classes, _block(classes), num_warps=8)
    return result
