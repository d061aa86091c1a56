"""Reading and writing sets of positions in one rank's own tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from fxshard._torch.numbers import same
from fxshard.layout import ranges
from fxshard.layout.ranges import Runs

aten = torch.ops.aten
_MOST_SLICES = 8  # Beyond this, one indexed read is cheaper to compile and to run than a slice for each run.


def _as_slice(runs: Sequence[tuple[int, int]]) -> tuple[int, int, int] | None:
    """Returns the start, stop and step that select `runs`, if there are any such."""
    if len(runs) <= 1:
        return (*runs[0], 1) if runs else (0, 0, 1)
    step = runs[1][0] - runs[0][0]
    if step > 0 and all(run == (runs[0][0] + i * step, runs[0][0] + i * step + 1) for i, run in enumerate(runs)):
        return runs[0][0], runs[-1][1], step
    return None


def index_tensor(runs: Sequence[tuple[int, int]], device: torch.device) -> torch.Tensor:
    """Returns the indices in `runs`. Regular ones are computed, so that they fuse and put no table in the graph."""
    if not runs:
        return torch.zeros(0, dtype=torch.int64, device=device)
    first, stop = runs[0]
    period = runs[1][0] - first if len(runs) > 1 else 0
    if all(run == (first + i * period, stop + i * period) for i, run in enumerate(runs)):
        within = torch.arange(first, stop, device=device)
        return (
            within if len(runs) == 1 else (torch.arange(len(runs), device=device)[:, None] * period + within).flatten()
        )
    return torch.tensor(ranges.indices(runs), device=device)


def take(tensor: torch.Tensor, dim: int, runs: Sequence[tuple[int, int]] | range) -> torch.Tensor:
    """Returns the positions `runs` of `dim`, in the order given: a view where a slice can select them."""
    if isinstance(runs, range):
        return aten.slice(tensor, dim, runs.start, runs.stop, runs.step)
    if (window := _as_slice(runs)) is not None:
        return tensor if same(window, (0, tensor.shape[dim], 1)) else aten.slice(tensor, dim, *window)
    if len(runs) <= _MOST_SLICES:
        return torch.cat([aten.slice(tensor, dim, start, stop) for start, stop in runs], dim)
    return tensor.index_select(dim, index_tensor(runs, tensor.device))


def put(tensor: torch.Tensor, dim: int, runs: Runs | range, source: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` with `source` at the positions `runs` of `dim`."""
    if not runs:
        return tensor
    if isinstance(runs, range):
        return aten.slice_scatter(tensor, source, dim, runs.start, runs.stop, runs.step)
    if (window := _as_slice(runs)) is not None:
        return aten.slice_scatter(tensor, source, dim, *window)
    return aten.index_put(tensor, [*[None] * dim, index_tensor(runs, tensor.device)], source)


def merge(pieces: Sequence[torch.Tensor], contents: Sequence[Runs], dim: int) -> torch.Tensor:
    """Joins pieces that hold the disjoint index sets `contents` of `dim`, in increasing order of index."""
    kept = [piece for piece, runs in zip(pieces, contents, strict=True) if runs] or [pieces[0]]
    joined = kept[0] if len(kept) == 1 else torch.cat(kept, dim)
    runs = list(itertools.chain.from_iterable(contents))
    if runs == sorted(runs):
        return joined
    offsets = itertools.accumulate((stop - start for start, stop in runs), initial=0)
    order = sorted(zip(runs, offsets, strict=False))
    return take(joined, dim, [(offset, offset + stop - start) for (start, stop), offset in order])


def locate(index: torch.Tensor, held: Runs) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the local position of each global index, or 0 where it is not held, and whether it is held."""
    if len(held) <= _MOST_SLICES:
        position, owned = torch.zeros_like(index), torch.zeros_like(index, dtype=torch.bool)
        for start, stop in held:
            within = (index >= start) & (index < stop)
            position, owned = (
                torch.where(within, index - (start - ranges.count_below(held, start)), position),
                owned | within,
            )
        return position, owned
    table = index_tensor(held, index.device)
    position = torch.searchsorted(table, index.contiguous()).clamp(max=len(table) - 1)
    owned = aten.index(table, [position]) == index
    return torch.where(owned, position, 0), owned
