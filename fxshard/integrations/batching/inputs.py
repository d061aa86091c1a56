"""Turns the requests that the scheduler has picked into the few tensors of indices that a step takes."""

from __future__ import annotations

from collections.abc import Sequence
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


class Inputs(NamedTuple):
    tokens: torch.Tensor  # (2 + kinds, token): the ids, the positions, and each kind of layer's slots.
    rows: torch.Tensor  # (kinds, entry)
    spans: torch.Tensor  # (kinds, token, 3)
    last: torch.Tensor  # The tokens whose logits are wanted.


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
    ends = np.cumsum([len(chunk.tokens) for chunk in chunks], dtype=np.int32)
    count = int(ends[-1]) if chunks else 0
    size = padding.tokens(count)
    tokens, spans = np.zeros((2 + len(allocators), size), np.int64), np.ones((len(allocators), size, 3), np.int32)
    tokens[2:] = SPARE_SLOT
    tokens[0, :count] = [token for chunk in chunks for token in chunk.tokens]
    for chunk, end in zip(chunks, ends, strict=True):
        own = slice(end - len(chunk.tokens), end)
        tokens[1, own] = np.arange(chunk.past, chunk.past + len(chunk.tokens))
        spans[:, own, 2] = np.arange(len(chunk.tokens), 0, -1)

    of_kinds = []
    for kind, allocator in enumerate(allocators):
        entries, parts = 0, []
        for chunk, end in zip(chunks, ends, strict=True):
            own = slice(end - len(chunk.tokens), end)
            read, tokens[2 + kind, own], window = _slots(chunk, allocator)
            stops = entries + len(read) + np.arange(1, len(chunk.tokens) + 1)
            spans[kind, own, 0], spans[kind, own, 1] = np.maximum(entries, stops - window), stops
            parts += [read, ~np.arange(own.start, own.stop)]
            entries = stops[-1]
        spans[kind, count:, 0] = entries + np.arange(size - count)
        spans[kind, count:, 1] += spans[kind, count:, 0]
        of_kinds.append(np.concatenate([*parts, ~np.arange(count, size)]))
    rows = np.full((len(allocators), padding.entries(max(map(len, of_kinds)))), SPARE_SLOT, np.int32)
    for kind, named in enumerate(of_kinds):
        rows[kind, : len(named)] = named

    last = np.zeros(padding.tokens(len(chunks)), np.int64)
    wanted = [end - 1 for chunk, end in zip(chunks, ends, strict=True) if chunk.predicts]
    last[: len(wanted)] = wanted
    return Inputs(*map(torch.from_numpy, (tokens, rows, spans, last)))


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
