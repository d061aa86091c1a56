"""Sets of indices along one dim, stored as sorted, disjoint, non-adjacent half-open runs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence

Runs = tuple[tuple[int, int], ...]
Parts = tuple[Runs, ...]  # One set for each coordinate of a mesh axis.
Region = tuple[Runs, ...]  # One set for each dim of a tensor.


def normalize(runs: Iterable[tuple[int, int]]) -> Runs:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(runs):
        if start >= stop:
            continue
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def span(start: int, stop: int) -> Runs:
    return ((start, stop),) if start < stop else ()


def count(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def count_below(runs: Runs, limit: int) -> int:
    return count(intersect(runs, span(0, limit)))


def indices(runs: Iterable[tuple[int, int]]) -> list[int]:
    return [index for start, stop in runs for index in range(start, stop)]


def intersect(first: Runs, second: Runs) -> Runs:
    common, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        start, stop = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if start < stop:
            common.append((start, stop))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    return tuple(common)


def subtract(first: Runs, second: Runs) -> Runs:
    if not first:
        return ()
    edges = [0, *itertools.chain.from_iterable(second), first[-1][1]]
    return intersect(first, normalize(zip(edges[::2], edges[1::2], strict=True)))


def positions(subset: Runs, held: Runs) -> Runs:
    """Where the indices of `subset` lie in a tensor that stores just `held`, in order."""
    starts = [start for start, _ in held]
    before = [0, *itertools.accumulate(stop - start for start, stop in held)]
    runs = []
    for start, stop in subset:
        run = bisect.bisect_right(starts, start) - 1
        runs.append((before[run] + start - starts[run], before[run] + stop - starts[run]))
    return normalize(runs)


def chunk(size: int, pieces: int) -> Parts:
    """Splits `range(size)` as `torch.chunk` does, with empty parts at the end where it gives too few."""
    length = (size + pieces - 1) // pieces
    return tuple(span(piece * length, min(size, (piece + 1) * length)) for piece in range(pieces))


def nested_chunks(size: int, pieces: Sequence[int]) -> list[Parts]:
    """Chunks `range(size)`, then each chunk again, and so on. Part j of a level is the j-th chunk of all its blocks."""
    blocks, levels = [(0, size)], []
    for number in pieces:
        cut = [
            [(start + a, start + b) for part in [chunk(stop - start, number)[j]] for a, b in part]
            for start, stop in blocks
            for j in range(number)
        ]
        levels.append(tuple(normalize(itertools.chain.from_iterable(cut[j::number])) for j in range(number)))
        blocks = list(itertools.chain.from_iterable(cut))
    return levels


def is_partition(parts: Parts, size: int) -> bool:
    """Whether each index is in exactly one of `parts`, which are known to cover them all."""
    return sum(map(count, parts)) == size
