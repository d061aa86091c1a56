"""The ways in which a dim can depend on a factor other than by being it.

`push` gives the indices of the dim that belong to some indices of the factor. `pull` goes the other way, and gives the
indices of the factor that suit a rank which holds some of the dim. Either gives None where it has no answer.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field

import numpy as np

from fxshard.layout import ranges
from fxshard.layout.ranges import Parts, Runs

MOST_RUNS = 1 << 14  # A split more finely interleaved than this costs more to describe than it saves.
FEW_RUNS = 16  # For ops that work on each run by itself.


@dataclass(frozen=True)
class Digit:
    """The dim is `outer x factor x inner` flattened, as heads are in a projection's columns."""

    outer: int
    size: int
    inner: int

    def push(self, runs: Runs) -> Runs | None:
        if self.outer * len(runs) > MOST_RUNS:
            return None
        blocks = [block * self.size for block in range(self.outer)]
        return ranges.normalize(
            ((index + a) * self.inner, (index + b) * self.inner) for index in blocks for a, b in runs
        )

    def pull(self, runs: Runs) -> Runs | None:
        first = ranges.intersect(runs, ranges.span(0, self.size * self.inner))
        guess = ranges.normalize((start // self.inner, stop // self.inner) for start, stop in first)
        return guess if self.push(guess) == runs else None

    def rounded(self, runs: Runs) -> Runs:
        """Returns what `pull` does, with each border moved to the nearest one between two indices of the factor."""
        first, half = ranges.intersect(runs, ranges.span(0, self.size * self.inner)), self.inner // 2
        return ranges.normalize(((start + half) // self.inner, (stop + half) // self.inner) for start, stop in first)


@dataclass(frozen=True)
class Window:
    """The dim holds `length` indices of the factor, from `start` on, as a slice does."""

    start: int
    step: int
    length: int

    def push(self, runs: Runs) -> Runs:
        def rank(index: int) -> int:
            return min(self.length, max(0, -((self.start - index) // self.step)))

        return ranges.normalize((rank(start), rank(stop)) for start, stop in runs)

    def pull(self, runs: Runs) -> None:
        return None

    def behind(self, runs: Runs) -> Runs:
        """Returns the stretches of the factor in which these indices of the dim lie."""
        return ranges.normalize((self.start + a * self.step, self.start + (b - 1) * self.step + 1) for a, b in runs)

    def positions(self, held: Runs) -> Runs | range:
        """Returns where the window's elements lie in a tensor that stores the indices `held` of the factor."""
        if self.step == 1:
            return ranges.positions(ranges.intersect(held, ranges.span(self.start, self.start + self.length)), held)
        pushed = self.push(held)
        if len(held) == 1 and pushed:
            return range(*ranges.positions(self.behind(pushed), held)[0], self.step)
        chosen = (self.start + self.step * i for i in ranges.indices(pushed))
        return ranges.positions(tuple((index, index + 1) for index in chosen), held)


@dataclass(frozen=True)
class Mirror:
    """The dim is the factor in reverse."""

    size: int

    def push(self, runs: Runs) -> Runs:
        return tuple((self.size - stop, self.size - start) for start, stop in reversed(runs))

    pull = push


class Need:
    """What a rank has to read of an input. Neighbours' needs may overlap, and some indices may be needed by none."""


@dataclass(frozen=True)
class Reach(Need):
    """Index i of the factor reads from `(i * scale + low) // divisor` to the same with `high`, as a kernel does."""

    factor_size: int
    dim_size: int
    low: int
    high: int
    scale: int = 1
    divisor: int = 1

    def bounds(self, start: int, stop: int) -> tuple[int, int]:
        first = (start * self.scale + self.low) // self.divisor
        last = ((stop - 1) * self.scale + self.high) // self.divisor
        return min(max(first, 0), self.dim_size), min(max(last + 1, 0), self.dim_size)

    def push(self, runs: Runs) -> Runs:
        return ranges.normalize(self.bounds(*run) for run in runs)

    def pull(self, runs: Runs) -> Runs:
        """Maps indices back to the factor. Each goes to the rank that holds the middle of what it reads."""

        def middle(index: int) -> int:
            return min(max((index * self.scale + (self.low + self.high) // 2) // self.divisor, 0), self.dim_size - 1)

        def rank(border: int) -> int:
            return bisect.bisect_left(range(self.factor_size), border, key=middle)

        return ranges.normalize((rank(start), rank(stop)) for start, stop in runs)


@dataclass(frozen=True)
class Dealt(Need):
    """The dim is chunked among the ranks that split the factor, however they do, as experts are beside their tokens.

    Each of its `blocks` is chunked by itself, for when other axes divide those.
    """

    size: int
    blocks: int = 1

    def deal(self, ranks: int) -> Parts | None:
        if self.blocks > 1 and self.size % (self.blocks * ranks):
            return None
        return ranges.nested_chunks(self.size, [self.blocks, ranks])[-1]

    def pull(self, runs: Runs) -> None:
        return None


@dataclass(frozen=True)
class _Table(Need):
    """An index tensor whose values are known before the graph runs, as rows along one of its dims."""

    values: bytes = field(repr=False)
    shape: tuple[int, ...]
    dim: int

    def _rows(self) -> np.ndarray:
        table = np.frombuffer(self.values, dtype=np.int64).reshape(self.shape)
        return np.moveaxis(table, self.dim, 0).reshape(self.shape[self.dim], -1)

    def _rows_within(self, runs: Runs) -> np.ndarray:
        return np.searchsorted(np.array(runs).reshape(-1), self._rows(), side="right") % 2 == 1


@dataclass(frozen=True)
class Lookup(_Table):
    """Index i of the factor reads the indices in row i."""

    def push(self, runs: Runs) -> Runs:
        rows = self._rows()
        return _few_runs(np.unique(np.concatenate([rows[:0], *(rows[start:stop] for start, stop in runs)])))

    def pull(self, runs: Runs) -> Runs | None:
        within = self._rows_within(runs)
        centres = np.flatnonzero(within[:, within.shape[1] // 2])
        return few if ranges.count(few := _few_runs(centres)) == len(centres) else None


@dataclass(frozen=True)
class Landing(_Table):
    """Index i of the factor is written by the rows that hold it."""

    def push(self, runs: Runs) -> Runs:
        return _few_runs(np.flatnonzero(self._rows_within(runs).any(1)))

    def pull(self, runs: Runs) -> None:
        return None


def _few_runs(indices: np.ndarray) -> Runs:
    """Runs that cover increasing `indices`. The smallest gaps are closed where there would be too many."""
    if not len(indices):
        return ()
    gaps = np.diff(indices)
    cuts = np.flatnonzero(gaps > (np.sort(gaps)[-FEW_RUNS] if len(gaps) >= FEW_RUNS else 1))
    starts, lasts = indices[np.append(0, cuts + 1)], indices[np.append(cuts, -1)]
    return tuple(zip(starts.tolist(), (lasts + 1).tolist(), strict=True))


IndexMap = Digit | Window | Mirror | Reach | Dealt | Lookup | Landing
