"""Turns the requests that the scheduler has picked into the few tensors of indices that a step takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

SPARE_SLOT = 0  # The library never gives out the first block. Tokens that only pad, or are never read, go there.


class Chunk(NamedTuple):
    """One request's part of a step."""

    request_id: str
    tokens: Sequence[int]
    past: int  # The tokens before these.
    predicts: bool


class Places(NamedTuple):
    """Where the layers of one kind write and read in a step. `kernels/paged_attention.py` explains the last two."""

    slots: torch.Tensor  # For the new tokens.
    rows: torch.Tensor
    spans: torch.Tensor


class Inputs(NamedTuple):
    """The first dim of each tensor changes from step to step."""

    ids: torch.Tensor
    positions: torch.Tensor
    last: torch.Tensor  # The tokens whose logits are wanted.
    places: tuple[Places, ...]

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        places = tuple(Places(*map(function, each)) for each in self.places)
        return Inputs(function(self.ids), function(self.positions), function(self.last), places)


class Padding(NamedTuple):
    """Sizes are rounded up to a few leading bits, since each new one costs a little, or a CUDA graph."""

    token_bits: int
    least_entries: int
    least_tokens: int = 2  # A size of 1 would take a graph of its own.

    def tokens(self, count: int) -> int:
        return _rounded(max(count, self.least_tokens), self.token_bits)

    def entries(self, count: int) -> int:
        return _rounded(max(count, self.least_entries), 1)


def _rounded(count: int, bits: int) -> int:
    step = 1 << max(0, count.bit_length() - bits)
    return -(-count // step) * step


def inputs_of(chunks: Sequence[Chunk], allocators: Sequence[Any], padding: Padding) -> Inputs:
    """Returns a step's inputs, on the host. A token that pads is a request of its own, with no past."""
    ends = list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))
    size = padding.tokens(ends[-1] if chunks else 0)
    ids, positions = np.zeros(size, np.int64), np.zeros(size, np.int64)
    for chunk, end in zip(chunks, ends, strict=True):
        ids[end - len(chunk.tokens) : end] = chunk.tokens
        positions[end - len(chunk.tokens) : end] = np.arange(chunk.past, chunk.past + len(chunk.tokens))
    last = np.zeros(padding.tokens(len(chunks)), np.int64)
    wanted = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.predicts]
    last[: len(wanted)] = wanted
    places = tuple(_places(chunks, allocator, size, padding) for allocator in allocators)
    return Inputs(torch.from_numpy(ids), torch.from_numpy(positions), torch.from_numpy(last), places)


def _places(chunks: Sequence[Chunk], allocator: Any, size: int, padding: Padding) -> Places:
    slots, spans = np.full(size, SPARE_SLOT, np.int64), np.ones((size, 3), np.int32)
    first, entries, parts = 0, 0, []
    for chunk in chunks:
        count, own = len(chunk.tokens), slice(first, first + len(chunk.tokens))
        read, slots[own], window = _slots(chunk, allocator)
        steps = np.arange(count)
        stops = steps + (entries + len(read) + 1)
        spans[own, 0], spans[own, 1], spans[own, 2] = np.maximum(entries, stops - window), stops, count - steps
        parts += [read, ~(first + steps)]
        first, entries = own.stop, entries + len(read) + count
    spans[first:, 0] = entries + np.arange(size - first)
    spans[first:, 1] += spans[first:, 0]
    named = np.concatenate([*parts, ~np.arange(first, size)])
    rows = np.full(padding.entries(len(named)), SPARE_SLOT, np.int32)
    rows[: len(named)] = named
    return Places(*map(torch.from_numpy, (slots, rows, spans)))


def _slots(chunk: Chunk, allocator: Any) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns the slots that a request reads and writes, and its window. A window's slots are used in a ring."""
    page, end = allocator.tokens_per_page, chunk.past + len(chunk.tokens)
    window = getattr(allocator, "sliding_window", end)
    slots = (np.array(allocator.block_table[chunk.request_id])[:, None] * page + np.arange(page)).ravel()
    if end <= window:
        return slots[: chunk.past], slots[chunk.past : end], window
    written = slots[np.arange(chunk.past, end) % window]
    written[:-window] = SPARE_SLOT
    return slots[np.arange(max(0, chunk.past - window + 1), chunk.past) % window], written, window
