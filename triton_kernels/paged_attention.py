"""Attention for the tokens of many requests at once, which reads keys and values where they lie in a paged cache.

`query`, `key` and `value` are (token, head, width), and the caches `keys` and `values` are (slot, head, width). Each
entry of `rows` names a slot, or as `~token` one of the new tokens. A token's row of `spans` gives the first entry that
it attends to, the entry after its last, and how many tokens its request has left from this one on. Those bounds never
fall within a request. No shape depends on the lengths of the requests.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from fxshard.kernels.library import define

Tensor = torch.Tensor


def gathered(new: Tensor, cached: Tensor, rows: Tensor) -> Tensor:
    """Returns the keys or the values that `rows` name."""
    is_new = (rows < 0)[:, None, None]
    return torch.where(is_new, new.index_select(0, (~rows).clamp(min=0)), cached.index_select(0, rows.clamp(min=0)))


def is_visible(spans: Tensor, entries: Tensor) -> Tensor:
    """Returns whether each token attends to each of the entries."""
    return (entries >= spans[:, :1]) & (entries < spans[:, 1:2])


def requests(spans: Tensor) -> Iterator[slice]:
    """Yields the tokens of each request."""
    first, left = 0, spans[:, 2].tolist()
    while first < len(left):
        yield slice(first, first := first + left[first])


def attend_for_request(
    tokens: slice,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    rows: Tensor,
    spans: Tensor,
    scale: float,
) -> Tensor:
    query, spans = query[tokens], spans[tokens]
    (first, _, _), (last_first, stop, _) = spans[0].tolist(), spans[-1].tolist()
    if is_causal := last_first == first and stop - first == len(query):  # It has no past, and no window has moved.
        key, value, mask = key[tokens], value[tokens], None
    else:
        key, value = gathered(key, keys, rows[first:stop]), gathered(value, values, rows[first:stop])
        mask = is_visible(spans, torch.arange(first, stop, device=spans.device))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)


def empty_result(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, rows: Tensor, spans: Tensor, scale: float
) -> Tensor:
    result = empty_result(query, key, value)
    for tokens in requests(spans) if result.numel() else ():
        result[tokens] = attend_for_request(tokens, query, key, value, keys, values, rows, spans, scale)
    return result


paged_attention_op = define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor keys, Tensor values, Tensor rows, Tensor spans, "
    "float scale) -> Tensor",
    paged_attention,
    empty_result,
)
