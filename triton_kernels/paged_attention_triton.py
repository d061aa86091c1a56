"""Paged attention in Triton. A program serves one key head, for a few neighbouring tokens of one request."""

import torch
import triton
import triton.language as tl

from fxshard.kernels.paged_attention import empty_result

_LANES = 64  # Pairs of a token and a query head in one program.
_TILE_BYTES = 16 << 10  # Of keys or of values, in one turn of the loop.


@triton.jit
def _load_rows(
    new: tl.tensor,
    new_strides: tl.tuple,
    cached: tl.tensor,
    cached_strides: tl.tuple,
    rows: tl.tensor,
    inside: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    columns, is_new = tl.arange(0, BLOCK)[None, :], rows[:, None] < 0
    wanted = inside[:, None] & (columns < WIDTH)
    of_new = new + (-1 - rows[:, None]) * new_strides[0] + head * new_strides[1] + columns * new_strides[2]
    of_cached = cached + rows[:, None] * cached_strides[0] + head * cached_strides[1] + columns * cached_strides[2]
    return tl.where(is_new, tl.load(of_new, wanted & is_new, other=0), tl.load(of_cached, wanted & ~is_new, other=0))


@triton.jit
def _paged_attention(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    result: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    keys_strides: tl.tuple,
    values_strides: tl.tuple,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ENTRIES: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A request's tokens are dealt out from its end. The program of the first token of each share does that share."""
    leader, head, TOKENS = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), LANES // GROUP
    left, left_before = tl.load(spans + 3 * leader + 2), tl.load(spans + 3 * leader - 1, leader > 0, other=1)
    if (left % TOKENS == 0) | (left_before == 1):
        count, lanes = (left - 1) % TOKENS + 1, tl.arange(0, LANES)
        token, query_head, is_live = leader + lanes // GROUP, head * GROUP + lanes % GROUP, lanes // GROUP < count
        first, stop = tl.load(spans + 3 * token, is_live, other=0), tl.load(spans + 3 * token + 1, is_live, other=0)
        columns = tl.arange(0, KEY_BLOCK)[None, :]
        places = (token * query_strides[0] + query_head * query_strides[1])[:, None] + columns * query_strides[2]
        queries = tl.load(query + places, is_live[:, None] & (columns < KEY_WIDTH), other=0)

        peak, mass = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
        total = tl.zeros([LANES, VALUE_BLOCK], tl.float32)
        start, end = tl.load(spans + 3 * leader), tl.max(stop, 0)
        while start < end:
            entries = start + tl.arange(0, ENTRIES)
            inside = entries < end
            named = tl.load(rows + entries, inside, other=0).to(tl.int64)
            tile = _load_rows(key, key_strides, keys, keys_strides, named, inside, head, KEY_WIDTH, KEY_BLOCK)
            scores = tl.dot(queries, tl.trans(tile), input_precision="ieee") * scale
            is_visible = (entries[None, :] >= first[:, None]) & (entries[None, :] < stop[:, None])
            scores = tl.where(is_visible, scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            tile = _load_rows(
                value, value_strides, values, values_strides, named, inside, head, VALUE_WIDTH, VALUE_BLOCK
            )
            total = total * decay[:, None] + tl.dot(weights.to(tile.dtype), tile, input_precision="ieee")
            peak, mass = higher, mass * decay + tl.sum(weights, 1)
            start += ENTRIES

        widths = tl.arange(0, VALUE_BLOCK)[None, :]
        targets = result + ((token * HEADS + query_head) * VALUE_WIDTH)[:, None] + widths
        tl.store(targets, total / tl.where(is_live, mass, 1.0)[:, None], is_live[:, None] & (widths < VALUE_WIDTH))


def paged_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rows: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    if not (result := empty_result(query, key, value)).numel():
        return result
    tensors, group = (query, key, value, keys, values), query.shape[1] // key.shape[1]
    blocks = [max(16, triton.next_power_of_2(tensor.shape[2])) for tensor in (key, value)]
    _paged_attention[(len(query), key.shape[1])](
        *tensors,
        rows.contiguous(),
        spans.contiguous(),
        result,
        *(tensor.stride() for tensor in tensors),
        scale,
        query.shape[1],
        group,
        key.shape[2],
        value.shape[2],
        max(_LANES, triton.next_power_of_2(group)),
        min(max(16, _TILE_BYTES // (max(blocks) * key.itemsize)), 64),
        *blocks,
    )
    return result
