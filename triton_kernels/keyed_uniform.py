"""Uniform random numbers keyed by global index, so that a draw is the same however the tensor is split.

Stated in integer tensor ops: Inductor fuses them into the Triton or C++ kernel that consumes the numbers, and the
unfused graph gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

_LOW_32 = 0xFFFFFFFF


def _mix(word: torch.Tensor) -> torch.Tensor:
    """A bijection on 32-bit words held in int64. Multipliers below 2**31 keep the products from overflowing."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _LOW_32
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _LOW_32
    return word ^ (word >> 15)


def keyed_uniform(
    seed: torch.Tensor, stream: int, shape: Sequence[int], indices: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Float32 numbers in [0, 1) for the elements `indices[0] x indices[1] x ...` of a tensor of global `shape`.

    `seed` is a non-negative 0-d int64 tensor. Each `stream` under one seed gives independent numbers, which are
    those of stream 0 under `seed + stream`.
    """
    flat = torch.zeros((), dtype=torch.int64, device=seed.device)
    for size, index in zip(shape, indices, strict=True):
        flat = flat.unsqueeze(-1) * size + index
    seed = seed + stream
    first_key = _mix(_mix(seed & _LOW_32))
    second_key = _mix((seed >> 32) ^ first_key)
    bits = _mix(_mix((flat & _LOW_32) ^ first_key) ^ (flat >> 32) ^ second_key)
    return (bits >> 8).to(torch.float32) * 2.0**-24
