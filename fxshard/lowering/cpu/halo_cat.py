"""Lets a kernel read a shard and its halo where they lie, in place of a joined copy of the two.

Inductor does that by itself on CUDA. On the CPU it would copy, which doubles the time of a stencil.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxshard.ir.graph import SMALL_BYTES
from fxshard.lowering.passes.checking import Faster

_MOST_PIECES = 3
_LARGEST_RIM = 0.1  # As a share of the main piece.
_SHORTEST_ROW = 16  # A choice between pieces that changes within a vector register costs more than the copy.


def for_thin_rim(tensors: Sequence[torch.Tensor], dim: int = 0) -> Faster | None:
    """Returns a faster form of a `cat` that adds a thin rim to a large tensor, if this is one."""
    return Faster(_selected) if _has_thin_rim(tensors, dim) else None


def _has_thin_rim(tensors: Sequence[torch.Tensor], dim: int) -> bool:
    if not all(isinstance(tensor.numel(), int) for tensor in tensors):
        return False  # Where sizes change, these tests would become guards.
    main = max(tensors, key=torch.numel)
    return (
        main.device.type == "cpu"
        and main.nbytes > SMALL_BYTES
        and main.stride(dim) >= _SHORTEST_ROW
        and 1 < len(tensors) <= _MOST_PIECES
        and all(tensor.numel() and tensor.dtype == main.dtype for tensor in tensors)
        and sum(map(torch.numel, tensors)) <= (1 + _LARGEST_RIM) * main.numel()
        and main.is_floating_point()
    )


def _selected(tensors: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    dim %= tensors[0].ndim
    size, inner = sum(tensor.shape[dim] for tensor in tensors), tensors[0].ndim - 1 - dim
    position, start, joined = torch.arange(size, device="cpu").view([-1] + [1] * inner), 0, None
    for tensor in tensors:
        padded = torch.constant_pad_nd(tensor, [0, 0] * inner + [start, size - start - tensor.shape[dim]])
        joined = padded if joined is None else torch.where(position >= start, padded, joined)
        start += tensor.shape[dim]
    assert joined is not None
    return joined
