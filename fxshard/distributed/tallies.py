"""Tells whether all ranks have the same checksum in each of a series of windows. Posting one waits for nobody."""

from __future__ import annotations

import collections
import contextlib
import pickle

import torch.distributed as dist

from fxshard.distributed.transport import segments
from fxshard.distributed.watchdog import Watchdog

RANK_BITS = 16  # A counter's lowest bits count the ranks that have added to it.
KEPT_WINDOWS = 4  # A rank that has posted a window has read all but the three before it.
_RING = 2 * KEPT_WINDOWS
_CHECKSUM_BITS = 32
_WINDOWS_IN_STORE = 4  # After so many, a job is long enough for a faster tally to pay.


class StoreTally:
    """Adds up the checksums in the process group's store."""

    def __init__(self, watchdog: Watchdog, store: dist.Store) -> None:
        self._watchdog, self._store, self._read = watchdog, store, collections.deque[str]()

    def add(self, key: str, number: int) -> None:
        self._store.add(key, (number << RANK_BITS) + 1)

    def sum_of_all(self, key: str) -> int:
        total = 0

        def is_complete() -> bool:
            nonlocal total
            total = self._store.add(key, 0)
            return total % (1 << RANK_BITS) == len(self._watchdog.ranks)

        self._watchdog.wait_until(is_complete)
        return total >> RANK_BITS

    def post(self, window: int, checksum: int) -> None:
        self.add(f"{window} sum", checksum)

    def is_alike(self, window: int, checksum: int) -> bool:
        self._read.append(key := f"{window} sum")
        if len(self._read) > KEPT_WINDOWS:
            oldest = self._read.popleft()
            if self._watchdog.me == self._watchdog.ranks[0]:
                self._store.delete_key(oldest)
        return self.sum_of_all(key) == checksum * len(self._watchdog.ranks)


class SharedTally:
    """For ranks on one host. Each round trip to the store would take a noticeable share of a decoding step."""

    def __init__(self, watchdog: Watchdog, segment: segments.Segment) -> None:
        self._watchdog, self._segment, self._me = watchdog, segment, watchdog.ranks.index(watchdog.me)
        words, ranks = memoryview(segment.memory).cast("Q"), len(watchdog.ranks)  # A word is written all at once.
        self._rows = [words[row * ranks :][:ranks] for row in range(_RING)]

    def post(self, window: int, checksum: int) -> None:
        self._rows[window % _RING][self._me] = _stamp(window) << _CHECKSUM_BITS | checksum

    def is_alike(self, window: int, checksum: int) -> bool:
        row = self._rows[window % _RING]
        self._watchdog.wait_until(lambda: all(word >> _CHECKSUM_BITS == _stamp(window) for word in row))
        return len(set(row)) == 1


def _stamp(window: int) -> int:
    return window % (1 << 31) + 1


class Tallies:
    """Chooses the tally for each window."""

    def __init__(self, watchdog: Watchdog, store: dist.Store) -> None:
        self._watchdog, self._store, self.in_store = watchdog, store, StoreTally(watchdog, store)
        self._fastest: StoreTally | SharedTally | None = None

    def of(self, window: int) -> StoreTally | SharedTally:
        if window < _WINDOWS_IN_STORE:
            return self.in_store
        self._fastest = self._fastest or _fastest_tally(self._watchdog, self._store, self.in_store)
        return self._fastest


def _fastest_tally(watchdog: Watchdog, store: dist.Store, plain: StoreTally) -> StoreTally | SharedTally:
    """Returns a tally in shared memory if there is any, or else `plain`. All ranks must call it, only once."""
    me, segment = watchdog.ranks.index(watchdog.me), None
    if not me:
        with contextlib.suppress(OSError):
            segment = segments.Segment.create(8 * _RING * len(watchdog.ranks)) if segments.is_wanted() else None
        store.set("segment", pickle.dumps(segment and segment.address))  # type: ignore[arg-type]
    else:
        watchdog.wait_until(lambda: store.check(["segment"]))
        address = pickle.loads(store.get("segment"))
        with contextlib.suppress(OSError):
            segment = segments.Segment.open(address, me) if address and segments.is_wanted() else None
    plain.add("mapped", segment is not None)
    if plain.sum_of_all("mapped") == len(watchdog.ranks) and segment is not None:
        return SharedTally(watchdog, segment)
    if segment is not None:
        segment.close()
    return plain
