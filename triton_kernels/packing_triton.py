"""Packing and unpacking in Triton: many copies in one launch."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

_BLOCK = 2048
_PIECES_PER_LAUNCH = 32  # Each is passed as arguments, which unlike a table in memory suits CUDA graphs.


@triton.jit
def _copy(
    sources: tl.tuple,
    targets: tl.tuple,
    sizes: tl.tuple,
    widths: tl.tuple,
    row_strides: tl.tuple,
    first_blocks: tl.tuple,
    PIECES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(PIECES):
        if (block >= first_blocks[i]) & (block < first_blocks[i + 1]):
            elements = (block - first_blocks[i]) * BLOCK + tl.arange(0, BLOCK)
            offsets = (
                elements if widths[i] == sizes[i] else elements // widths[i] * row_strides[i] + elements % widths[i]
            )
            values = tl.load(sources[i] + offsets, elements < sizes[i])
            tl.store(targets[i] + elements, values.to(targets[i].dtype.element_ty), elements < sizes[i])


def _as_rows(piece: torch.Tensor) -> torch.Tensor:
    """A matrix with contiguous rows. A window of one dim of a contiguous tensor needs no copy to become one."""
    width = 1
    for size, stride in reversed(list(zip(piece.shape, piece.stride(), strict=True))):
        if size > 1 and stride != width:
            break
        width *= size
    return piece.reshape(-1, width)


def _copy_all(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    pairs = [(_as_rows(source), target) for source, target in zip(sources, targets, strict=True) if source.numel()]
    for start in range(0, len(pairs), _PIECES_PER_LAUNCH):
        matrices, flats = zip(*pairs[start : start + _PIECES_PER_LAUNCH], strict=True)
        sizes, widths, row_strides = zip(*((m.numel(), m.shape[1], m.stride(0)) for m in matrices), strict=True)
        firsts = tuple(itertools.accumulate((triton.cdiv(size, _BLOCK) for size in sizes), initial=0))
        _copy[(firsts[-1],)](matrices, flats, sizes, widths, row_strides, firsts, len(sizes), _BLOCK)


def pack(pieces: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    sizes = [piece.numel() for piece in pieces]
    flat = pieces[0].new_empty(sum(sizes), dtype=dtype)
    _copy_all(pieces, flat.split(sizes))
    return flat


def unpack(flat: torch.Tensor, sizes: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
    pieces = [flat.new_empty(size, dtype=dtype) for size in sizes]
    _copy_all(flat.split(list(sizes)), pieces)
    return pieces
