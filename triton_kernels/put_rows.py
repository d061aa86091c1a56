"""A write by index that takes effect only for the rows that this rank owns. No shape depends on which those are.

Row `i` is where each of `dims` has the position `indices[...][i]`, which must be in range even if it is not `owned`.
`values` has one entry for each row, with the dims that are not indexed after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxshard.kernels.library import define

aten = torch.ops.aten


def stand_ins(owned: torch.Tensor, dim: int) -> torch.Tensor:
    """For each write along `dim`: itself if this rank owns it, else the last one that it does own.

    Repeating the last write changes nothing, even among writes to one place.
    """
    number = torch.arange(owned.shape[dim], device=owned.device).view([-1] + [1] * (owned.ndim - dim - 1))
    return torch.where(owned, number, torch.where(owned, number, 0).amax(dim, keepdim=True))


def _as_index_put(
    tensor: torch.Tensor,
    dims: Sequence[int],
    indices: Sequence[torch.Tensor],
    owned: torch.Tensor,
    values: torch.Tensor,
) -> tuple[list[torch.Tensor | None], torch.Tensor]:
    order = stand_ins(owned, 0)
    chosen = {dim: index.index_select(0, order) for dim, index in zip(dims, indices, strict=True)}
    places = [chosen.get(dim) for dim in range(dims[-1] + 1)]
    values = values.index_select(0, order).movedim(0, dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0)
    # A rank that owns none of the rows writes back what is already there.
    return places, torch.where(owned.any(), values, aten.index(tensor, places))


def put_rows(tensor: torch.Tensor, *rows: Any) -> torch.Tensor:
    return aten.index_put.default(tensor, *_as_index_put(tensor, *rows))


def put_rows_(tensor: torch.Tensor, *rows: Any) -> None:
    aten.index_put_.default(tensor, *_as_index_put(tensor, *rows))


_ROWS = "int[] dims, Tensor[] indices, Tensor owned, Tensor values"
put_rows_op = define(f"put_rows(Tensor self, {_ROWS}) -> Tensor", put_rows, lambda tensor, *rows: tensor.clone())
put_rows_in_place_op = define(f"put_rows_(Tensor(a!) self, {_ROWS}) -> ()", put_rows_, lambda *args: None)
