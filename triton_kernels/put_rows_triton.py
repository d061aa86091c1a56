"""The write of owned rows in Triton: one masked store."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 512


@triton.jit
def _put_rows(
    tensor: tl.tensor,
    indices: tl.tuple,
    index_strides: tl.tuple,
    index_limits: tl.tuple,
    owned: tl.tensor,
    values: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    value_strides: tl.tuple,
    elements: tl.tensor,
    INDEXED: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`sizes`, `strides` and `value_strides` list the dims of `values` from the innermost, so the rows come last."""
    rest = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = rest < elements
    place, source = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for dim in tl.static_range(KEPT):
        place += rest % sizes[dim] * strides[dim]
        source += rest % sizes[dim] * value_strides[dim]
        rest = rest // sizes[dim]
    inside = inside & (tl.load(owned + rest, inside, other=0) != 0)
    for dim in tl.static_range(INDEXED):
        index = tl.load(indices[dim] + rest, inside, other=0).to(tl.int64)
        inside = inside & (index >= 0) & (index < index_limits[dim])
        place += index * index_strides[dim]
    tl.store(tensor + place, tl.load(values + source + rest * value_strides[KEPT], inside), inside)


def put_rows_(
    tensor: torch.Tensor,
    dims: Sequence[int],
    indices: Sequence[torch.Tensor],
    owned: torch.Tensor,
    values: torch.Tensor,
) -> None:
    if tensor.is_complex():
        tensor, values = torch.view_as_real(tensor), torch.view_as_real(values)
    kept = [dim for dim in reversed(range(tensor.ndim)) if dim not in dims]
    elements = math.prod(values.shape)
    _put_rows[(triton.cdiv(elements, _BLOCK),)](
        tensor,
        tuple(index.contiguous() for index in indices),
        tuple(map(tensor.stride, dims)),
        tuple(map(tensor.size, dims)),
        owned.contiguous().view(torch.uint8),
        values,
        tuple(values.shape[::-1]),
        (*map(tensor.stride, kept), 0),
        values.stride()[::-1],
        elements,
        len(dims),
        len(kept),
        _BLOCK,
    )


def put_rows(tensor: torch.Tensor, *rows: Any) -> torch.Tensor:
    result = tensor.clone()
    put_rows_(result, *rows)
    return result
