"""Attention of some queries to some keys of a long sequence, tile by tile, on torch's own fused kernels.

Tiles outside the band are skipped, a mask is made for one tile at a time, and results merge by their log-sum-exp.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fxshard._torch import attention as kernels
from fxshard.ir.recipes import recipe_function
from fxshard.kernels.softmax_merge import finite_peak
from fxshard.layout import ranges
from fxshard.layout.ranges import Runs
from fxshard.rules.bands import Band

ADDITIVE = "+"  # It precedes a recipe whose result is added to the scores.
TILE_QUERIES = {"cpu": 512, "cuda": 4096}  # A GPU needs many queries to be busy. Fewer follow the diagonal closer.
TILE_KEYS = 8192
_LARGEST_MERGED = 1024.0  # A larger log-sum-exp is too coarse to weigh tiles by. Only a CPU can look without waiting.
Stretch = tuple[int, int]


class Tile(NamedTuple):
    queries: Stretch  # Positions in the whole sequence.
    keys: Stretch
    is_causal: bool = False  # It is square, and the band's upper border is its diagonal.


class _Tiling:
    def __init__(
        self,
        query: torch.Tensor,
        operands: Sequence[torch.Tensor],
        mask: str,
        band: Sequence[int | None],
        queries: Sequence[int],
        keys: Sequence[int],
        has_whole_rows: bool = False,
    ) -> None:
        self._query, self._operands, self._recipe = query, operands, mask.removeprefix(ADDITIVE)
        self._is_additive = mask.startswith(ADDITIVE)
        # A huge finite mask swallows the log-sum-exp, so such tiles cannot be merged.
        self.has_whole_rows = has_whole_rows or self._is_additive
        self._queries, self._keys = (tuple(zip(flat[::2], flat[1::2], strict=True)) for flat in (queries, keys))
        self._band = Band(queries[-1], keys[-1], *band)

    def tiles(self) -> Iterator[tuple[Tile, slice, slice]]:
        """Yields each tile with its place among the local queries and keys."""
        is_plain = not self._recipe and self._band.lowest is None and not self.has_whole_rows
        for queries, keys in itertools.product(self._queries, self._keys):
            for tile in (self._causal_tiles if is_plain else self._masked_tiles)(queries, keys):
                if tile.queries[0] < tile.queries[1] and tile.keys[0] < tile.keys[1]:
                    yield tile, _local(tile.queries, self._queries), _local(tile.keys, self._keys)

    def _causal_tiles(self, queries: Stretch, keys: Stretch) -> Iterator[Tile]:
        if (offset := self._band.highest) is None:
            yield Tile(queries, keys)
            return
        start, stop = max(keys[0], queries[0] + offset), min(keys[1], queries[1] + offset)
        yield Tile(queries, (keys[0], min(keys[1], start)))
        if start < stop:
            yield Tile((start - offset, stop - offset), (start, stop), is_causal=True)
            yield Tile((stop - offset, queries[1]), (start, stop))

    def _masked_tiles(self, queries: Stretch, keys: Stretch) -> Iterator[Tile]:
        rows, columns = TILE_QUERIES.get(self._query.device.type, 512), TILE_KEYS
        if self.has_whole_rows:
            columns = max(columns, keys[1] - keys[0])
            rows = max(1, rows * TILE_KEYS // columns)
        for start in range(*queries, rows):
            stop = min(start + rows, queries[1])
            for first, last in ranges.intersect((keys,), ranges.span(*self._band.seen(start, stop))):
                yield from (Tile((start, stop), (key, min(key + columns, last))) for key in range(first, last, columns))

    def mask(self, tile: Tile) -> tuple[torch.Tensor | None, torch.Tensor | None] | None:
        """Returns a tile's additive mask and the queries that see no key, or None if a CPU finds it empty."""
        values = [self._part(operand, tile) for operand in self._operands]
        values = recipe_function(self._recipe)(values) if self._recipe else []
        added, visible = (values[0].to(self._query.dtype), []) if self._is_additive else (None, values)
        is_inside = self._band.hides_none(tile.queries, tile.keys)
        if not tile.is_causal and not all(is_inside):
            keys, queries = (torch.arange(*span, device=self._query.device) for span in (tile.keys, tile.queries))
            borders = zip((torch.ge, torch.le), (self._band.lowest, self._band.highest), is_inside, strict=True)
            visible += [compare(keys, queries[:, None] + (at or 0)) for compare, at, clear in borders if not clear]
        if not visible:
            return added, None
        shown = visible[0] if len(visible) == 1 else torch.stack(torch.broadcast_tensors(*visible)).all(0)
        shown = shown[(None,) * (4 - shown.ndim)]
        if shown.is_cpu and added is None:  # There, looking costs no wait.
            count = int(shown.count_nonzero())
            if count in (0, shown.numel()):
                return (None, None) if count else None
        added = self._query.new_zeros(()) if added is None else added
        return torch.where(shown, added, -math.inf), ~shown.any(-1)

    @staticmethod
    def _part(operand: torch.Tensor, tile: Tile) -> torch.Tensor:
        for dim, (start, stop) in ((2, tile.queries), (3, tile.keys)) if operand.ndim else ():
            operand = operand if operand.shape[dim] == 1 else operand.narrow(dim, start, stop - start)
        return operand


def mask_of_rows(
    operands: Sequence[torch.Tensor], mask: str, band: Sequence[int | None], queries: Stretch, shape: Sequence[int]
) -> torch.Tensor:
    """Returns what the tiles add to the scores of some queries, where the scores of all have `shape`."""
    rows = torch.full((*shape[:2], queries[1] - queries[0], shape[3]), -math.inf, dtype=torch.float64, device="cpu")
    tiling = _Tiling(rows, operands, mask, band, queries, (0, shape[3]))
    for tile, local_rows, columns in tiling.tiles():
        if (made := tiling.mask(tile)) is not None:
            part = rows[:, :, local_rows, columns]
            part[...] = 0 if made[0] is None else made[0]
            if tile.is_causal:
                part += torch.full_like(part, -math.inf).triu(1)
    return rows


def _local(stretch: Stretch, held: Runs) -> slice:
    return slice(*ranges.positions((stretch,), held)[0])


def merged(*halves: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result and the log-sum-exp of the keys of two such pairs together, in float32."""
    (first, first_log), (second, second_log) = halves
    # The weights add up to 1 even where the scores are so large that the total's rounding would spoil that.
    lead = (first_log - second_log).nan_to_num(0.0)[..., None]
    return first * lead.sigmoid() + second * (-lead).sigmoid(), torch.logaddexp(first_log, second_log)


def _blank(like: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Returns a blank result with positions outside the heads in memory, as the kernels have them."""
    batch, heads, positions, _ = like.shape
    return like.new_empty((batch, positions, heads, width), dtype=dtype).transpose(1, 2)


def _as_declared(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    is_ready = tensor.dtype == dtype and tensor.transpose(1, 2).is_contiguous()
    return tensor if is_ready else _blank(tensor, tensor.shape[3], dtype).copy_(tensor)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, *tiling: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result and the log-sum-exp. A query that sees none of these keys gets zeros and minus infinity."""
    tiles = list((plan := _Tiling(query, *tiling)).tiles())
    is_alone = len(tiles) == 1 and tiles[0][1] == slice(0, query.shape[2])
    result = logsumexp = None
    for tile, rows, columns in tiles:
        if (mask := plan.mask(tile)) is None:
            continue
        tensors = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        part, statistics = kernels.forward(*tensors, mask[0], tile.is_causal, scale)
        if (is_blind := mask[1]) is not None:
            part, statistics = part.masked_fill(is_blind[..., None], 0), statistics.masked_fill(is_blind, -math.inf)
        if is_alone:
            return _as_declared(part, query.dtype), statistics.contiguous()
        if result is None or logsumexp is None:
            result, logsumexp = _unattended(query, value)
        result[:, :, rows], logsumexp[:, :, rows] = merged(
            (result[:, :, rows], logsumexp[:, :, rows]), (part, statistics)
        )
    if result is None or logsumexp is None:
        result, logsumexp = _unattended(query, value)
    if query.is_cpu and not plan.has_whole_rows and (finite_peak(logsumexp).abs() > _LARGEST_MERGED).any():
        return _attend(query, key, value, scale, *tiling, True)
    return _as_declared(result, query.dtype), logsumexp


def _unattended(query: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    result = _blank(query, value.shape[3], torch.float32).zero_()
    return result, result.new_full(query.shape[:3], -math.inf)


def _attend_backward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    gradient: torch.Tensor,
    result: torch.Tensor,
    logsumexp: torch.Tensor,
    scale: float | None,
    *tiling: Any,
) -> tuple[torch.Tensor, ...]:
    """Returns the gradients. `result` and `logsumexp` are those of all keys, so the tiles' gradients add up."""
    tiles, inputs = list((plan := _Tiling(query, *tiling)).tiles()), (query, key, value)
    is_alone = len(tiles) == 1 and tiles[0][1:] == (slice(0, query.shape[2]), slice(0, key.shape[2]))
    logsumexp = finite_peak(logsumexp)
    totals = [] if is_alone else [_blank(tensor, tensor.shape[3], torch.float32).zero_() for tensor in inputs]
    for tile, rows, columns in tiles:
        if (mask := plan.mask(tile)) is None:
            continue
        tensors = query[:, :, rows], key[:, :, columns], value[:, :, columns]
        of_rows = (tensor[:, :, rows] for tensor in (gradient, result, logsumexp))
        terms = kernels.backward(*tensors, mask[0], tile.is_causal, scale, *of_rows)
        if is_alone:
            return tuple(_as_declared(term, query.dtype) for term in terms)
        for total, term, place in zip(totals, terms, (rows, columns, columns), strict=True):
            total[:, :, place] += term
    return tuple(_as_declared(total, query.dtype) for total in totals or map(torch.zeros_like, inputs))


_library = torch.library.Library("fxshard", "FRAGMENT")
# `queries` and `keys` are the starts and stops of the runs that the tensors hold. `operands` have all positions.
_TILING = "float? scale, Tensor[] operands, str mask, SymInt?[] band, SymInt[] queries, SymInt[] keys"
_library.define(f"attend(Tensor query, Tensor key, Tensor value, {_TILING}) -> (Tensor, Tensor)")
_library.define(
    "attend_backward(Tensor query, Tensor key, Tensor value, Tensor gradient, Tensor result, Tensor logsumexp, "
    f"{_TILING}) -> (Tensor, Tensor, Tensor)"
)
_library.impl("attend", _attend, "CompositeExplicitAutograd")
_library.impl("attend_backward", _attend_backward, "CompositeExplicitAutograd")


@torch.library.register_fake("fxshard::attend", lib=_library)
def _fake_attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    return _blank(query, value.shape[3], query.dtype), query.new_empty(query.shape[:3], dtype=torch.float32)


@torch.library.register_fake("fxshard::attend_backward", lib=_library)
def _fake_attend_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    return tuple(_blank(tensor, tensor.shape[3], tensor.dtype) for tensor in arguments[:3])


attend, attend_backward = torch.ops.fxshard.attend.default, torch.ops.fxshard.attend_backward.default
