"""Sets of indices along one dim, stored as sorted, disjoint, non-adjacent half-open runs."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fxshard._torch.numbers import cached, hint

Runs = tuple[tuple[int, int], ...]
Parts = tuple[Runs, ...]  # One set for each coordinate of a mesh axis.
Region = tuple[Runs, ...]  # One set for each dim of a tensor.

MANY_PARTS = 16


class _SharedParts(tuple[Runs, ...]):
    """A tuple works out its hash on every use, which takes as long as the axis is."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


@functools.lru_cache(maxsize=1 << 12)
def _first_like(parts: Parts) -> Parts:
    return parts


def shared(parts: Parts) -> Parts:
    """Returns a value equal to `parts` that is cheap to hash and to compare, even if the parts are many."""
    if len(parts) <= MANY_PARTS or isinstance(parts, _SharedParts):
        return parts
    try:
        return _first_like(_SharedParts(parts))
    except TypeError:  # Symbolic sizes have no hash.
        return parts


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


@cached(1 << 12)
def counts(parts: Parts) -> tuple[int, ...]:
    return tuple(map(count, parts))


class Extent(NamedTuple):
    total: int
    largest: int
    smallest: int
    most_runs: int


@cached(1 << 14)
def extent(parts: Parts) -> Extent:
    """Sums up the sizes of the parts. With symbolic sizes, only the total is symbolic."""
    sizes = list(map(hint, counts(parts)))
    return Extent(sum(counts(parts)), max(sizes, default=0), min(sizes, default=0), max(map(len, parts), default=0))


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
    """Returns where the indices of `subset` lie in a tensor that stores just `held`, in order."""
    starts = [start for start, _ in held]
    before = [0, *itertools.accumulate(stop - start for start, stop in held)]
    runs = []
    for start, stop in subset:
        run = bisect.bisect_right(starts, start) - 1
        runs.append((before[run] + start - starts[run], before[run] + stop - starts[run]))
    return normalize(runs)


@cached(1 << 12)
def chunk(size: int, pieces: int) -> Parts:
    """Splits `range(size)` as `torch.chunk` does, with empty parts at the end where it gives too few."""
    length = (size + pieces - 1) // pieces
    return shared(tuple(span(piece * length, min(size, (piece + 1) * length)) for piece in range(pieces)))


def nested_chunks(size: int, pieces: Sequence[int]) -> list[Parts]:
    """Chunks `range(size)`, then each chunk again, and so on. Part j of a level is the j-th chunk of all its blocks."""
    return list(_nested_chunks(size, tuple(pieces)))


@cached(1 << 12)
def _nested_chunks(size: int, pieces: tuple[int, ...]) -> tuple[Parts, ...]:
    blocks, levels = [(0, size)], []
    for number in pieces:
        cut = [
            [(start + a, start + b) for a, b in part] for start, stop in blocks for part in chunk(stop - start, number)
        ]
        levels.append(shared(tuple(normalize(itertools.chain.from_iterable(cut[j::number])) for j in range(number))))
        blocks = list(itertools.chain.from_iterable(cut))
    return tuple(levels)


@cached(1 << 12)
def covered(parts: Parts) -> Runs:
    return normalize(itertools.chain(*parts))


@cached(1 << 12)
def disjoint(parts: Parts) -> Parts:
    """Returns the parts with each index left to the first part that has it."""
    if extent(parts).total == count(covered(parts)):
        return parts
    earlier = itertools.accumulate(parts, lambda a, b: normalize(a + b), initial=span(0, 0))
    return shared(tuple(map(subtract, parts, earlier)))


def is_partition(parts: Parts, size: int) -> bool:
    """Returns whether each index is in exactly one of `parts`, which are known to cover them all."""
    return extent(parts).total == size
