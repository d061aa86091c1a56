"""Packing pieces of tensors into the one buffer that a collective sends, and unpacking what it receives."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxshard.kernels.library import define

MOST_FUSED_PIECES = 8  # Up to here Inductor makes one kernel of `pack`, and fuses it with what makes the pieces.


def pack(pieces: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """The elements of each piece in row-major order, one piece after the other, as `dtype`."""
    return torch.cat([piece.to(dtype).reshape(-1) for piece in pieces])


def unpack(flat: torch.Tensor, sizes: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
    """Stretches of `flat` as `dtype`, each in memory of its own."""
    return [piece.to(dtype, copy=True) for piece in flat.split(list(sizes))]


pack_op = define("pack(Tensor[] pieces, ScalarType dtype) -> Tensor", pack)
unpack_op = define("unpack(Tensor flat, int[] sizes, ScalarType dtype) -> Tensor[]", unpack)
