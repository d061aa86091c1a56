"""States `embedding_bag` as a lookup and a sum, so that its table splits as an embedding's does."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F

from fxshard._torch.numbers import hint
from fxshard.ir.samples import difference, objection, sample


def embedding_bag(expected: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """Returns `embedding_bag` in ops that split, or torch's own result `expected` for the forms not covered here."""
    bound = inspect.signature(F.embedding_bag).bind(*args, **kwargs)
    bound.apply_defaults()
    indices, table, offsets, max_norm, _, by_frequency, mode, is_sparse, shares, has_end, padding = bound.args
    if max_norm is not None or by_frequency or is_sparse or not (indices.numel() and table.is_floating_point()):
        return expected

    form = (indices.ndim, mode, shares is not None, has_end, padding if padding is None else hint(padding) < 0)
    if objection("embedding_bag", form, lambda: _difference(*form)):
        return expected
    return _restated(indices, table, offsets, shares, len(expected), mode, has_end, padding).to(expected.dtype)


def _difference(ndim: int, mode: str, has_shares: bool, has_end: bool, pads_from_end: bool | None) -> str:
    indices = sample((4, 3) if ndim == 2 else (12,), torch.int64, below=5)
    offsets = None if ndim == 2 else torch.tensor([0, 4, 4, 9, *[12] * has_end])
    padding = None if pads_from_end is None else -2 if pads_from_end else 3

    def original(table: torch.Tensor, shares: torch.Tensor | None) -> torch.Tensor:
        settings: Any = {
            "per_sample_weights": shares,
            "include_last_offset": has_end and ndim == 1,
            "padding_idx": padding,
        }
        return F.embedding_bag(indices, table, offsets, mode=mode, **settings)

    def replacement(table: torch.Tensor, shares: torch.Tensor | None) -> torch.Tensor:
        return _restated(indices, table, offsets, shares, 4, mode, has_end, padding)

    inputs = [sample((5, 3), torch.float32), sample(indices.shape, torch.float32, 1) if has_shares else None]
    return difference(original, replacement, inputs)


def _restated(
    indices: torch.Tensor,
    table: torch.Tensor,
    offsets: Any,
    shares: torch.Tensor | None,
    count: int,
    mode: str,
    has_end: bool,
    padding: int | None,
) -> torch.Tensor:
    places = torch.arange(indices.numel(), device=indices.device)
    if indices.ndim == 2:
        bags = places // indices.shape[1]
    else:  # Entries after the last bag's end go to one more bag, which is dropped.
        bags = torch.searchsorted(offsets[: count + has_end].long().contiguous(), places, right=True) - 1
    if padding is not None:
        bags = torch.where(indices.reshape(-1) == padding % len(table), count, bags)
    rows = F.embedding(indices.reshape(-1), table).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if shares is None else rows * shares.reshape(-1, 1)
    blank = rows.new_zeros(count + 1, table.shape[1])
    if mode == "max":
        return _first_largest(rows, bags, places, blank)[:count]
    sums = blank.index_add(0, bags, rows)
    if mode == "mean":
        sums = sums / blank.new_zeros(count + 1).index_add(0, bags, rows.new_ones(len(bags))).clamp(min=1).unsqueeze(1)
    return sums[:count]


def _first_largest(rows: torch.Tensor, bags: torch.Tensor, places: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    """Reduces each bag to its maximum. Among equal values the first gets the whole gradient, as in torch's kernel."""
    lanes, values, none = bags.unsqueeze(1).expand_as(rows), rows.detach(), len(places)
    largest = blank.scatter_reduce(0, lanes, values, "amax", include_self=False)
    candidates = torch.where(values < largest.index_select(0, bags), none, places.unsqueeze(1))
    first = torch.full_like(blank, none, dtype=torch.int64).scatter_reduce(0, lanes, candidates, "amin")
    return torch.where(first < none, rows.gather(0, first.clamp(max=none - 1)), 0.0)
