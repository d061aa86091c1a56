"""Notices ranks that feed different values into one program, without a collective and without waiting for a GPU.

Each rank writes down what it passes to compiled graphs and to eager ops on sharded tensors. Every few steps it closes
a window of these entries, and posts the window's checksum. A window later it reads the others'. Only if those differ
do the ranks compare their entries, up to rounding.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import itertools
import logging
import os
import pickle
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

from fxshard._torch.training import before_distributed_checkpoints
from fxshard.distributed.board import polls
from fxshard.distributed.digests import Digest, checksum, finite
from fxshard.distributed.tallies import KEPT_WINDOWS, Tallies
from fxshard.distributed.watchdog import Watchdog
from fxshard.errors import ShardingError

_log = logging.getLogger("fxshard")
_STEPS_IN_WINDOW = 3
_FEWEST_ENTRIES, _MOST_ENTRIES, _MOST_LOCAL_KEYS = 4, 1024, 4096
_EXIT_SECONDS = 5.0
SAME_EVERYWHERE = (
    "A plain tensor must be the same on every rank: seed them alike, or wrap each rank's own data with "
    "fxshard.from_local."
)

# The digest of plain values, the history of a sharded tensor, or None for what is not looked at this time.
Item = Digest | int | None


class Entry(NamedTuple):
    what: str  # It completes "rank 0 ...".
    line: str
    names: Sequence[str]  # Of the items. The last one serves for any further.
    items: Sequence[Item]

    @property
    def checksum(self) -> int:
        return checksum((self.what, [item.checksum if type(item) is Digest else item for item in self.items]))

    def difference(self, other: Entry, ranks: tuple[int, int]) -> str | None:
        if self.what != other.what or len(self.items) != len(other.items):
            doing = (
                f"rank {rank}: {entry.what} at {entry.line}" for rank, entry in zip(ranks, (self, other), strict=True)
            )
            return "\n  ".join(["ranks disagree:", *doing]) + "\nEvery rank must make the same calls."
        for index, (ours, theirs) in enumerate(zip(self.items, other.items, strict=True)):
            if ours is None or theirs is None or ours == theirs:
                continue
            name = self.names[min(index, len(self.names) - 1)]
            place = f"between ranks {ranks[0]} and {ranks[1]}, where each {self.what} at {self.line}"
            if not (isinstance(ours, Digest) and isinstance(theirs, Digest)):
                return (
                    f"{name} differs {place}. The ranks use different tensors or numbers there, or have written to "
                    "them in different ways. Every rank must run the same ops on the same tensors."
                )
            if ours.checksum != theirs.checksum and not ours.is_close_to(theirs):
                return f"{name} differs {place}. {SAME_EVERYWHERE}"
        return None


@dataclass
class _Window:
    number: int
    entries: list[Entry] = field(default_factory=list)
    # Of ops that send nothing. A rank may run those by itself, so they count only where ranks have as many for a key.
    local: dict[int, list[Entry]] = field(default_factory=dict)
    kinds: int = 0  # The number of entries that one step seems to have.

    @functools.cached_property
    def checksum(self) -> int:
        local = [(key, [entry.checksum for entry in entries]) for key, entries in self.local.items()]
        return checksum(([entry.checksum for entry in self.entries], local, self.kinds)) >> 2

    def differences(self, other: _Window, ranks: tuple[int, int]) -> Iterator[str]:
        """Causes come before their effects, as far as that is known."""
        alike = [(ours, other.local.get(key, ())) for key, ours in self.local.items()]
        lists = [*(pair for pair in alike if len(pair[0]) == len(pair[1])), (self.entries, other.entries)]
        for ours, theirs in itertools.chain.from_iterable(itertools.starmap(zip, lists)):
            if difference := ours.difference(theirs, ranks):
                yield difference

    def surplus(self, other: _Window, ranks: tuple[int, int]) -> str | None:
        """The first entry that only one of them has."""
        for longer, shorter, (ahead, behind) in ((self, other, ranks), (other, self, ranks[::-1])):
            for entry in longer.entries[len(shorter.entries) :]:
                return (
                    f"ranks disagree:\n  rank {ahead}: {entry.what} at {entry.line}\n  rank {behind}: does not\n"
                    "Every rank must make the same calls."
                )
        return None


class Ledger:
    """All ranks must `record` the same entries in the same order. They then raise at the same one."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._store = watchdog, dist.PrefixStore("ledger", watchdog.store)
        self._ranks, self._me = watchdog.ranks, watchdog.me
        self._open, self._kinds, self._length = _Window(0), set[Hashable](), _FEWEST_ENTRIES
        self._closed, self._posted = collections.deque[_Window](), collections.deque[_Window]()
        self._keys: collections.deque[list[str]] = collections.deque()  # In the store, for each window that was read.
        self._identity, self._is_settled, self._local_count = (0, 0), False, 0
        self._has_gpu, self._tallies = False, Tallies(watchdog, self._store)
        self.last_looks: list[Callable[[], None]] = []  # They note what calls look at only now and then.
        atexit.register(self._end)

    def new_identity(self) -> int:
        """For a tensor that all ranks make together. A rank that fails in between gets in step again by itself."""
        steps, count = self._identity
        self._identity = self._watchdog.count, (count + 1) * (steps == self._watchdog.count)
        return checksum(self._identity)

    def record(self, entry: Entry, kind: Hashable, is_on_gpu: bool) -> None:
        """Entries of one `kind` recur once a step."""
        self._open.entries.append(entry)
        self._kinds.add(kind)
        self._is_settled, self._has_gpu = False, self._has_gpu or is_on_gpu
        if len(self._open.entries) >= self._length:
            # A GPU may still be at work on the last window's digests.
            self._exchange(unposted=int(self._has_gpu), unread=1)

    def record_local(self, key: int, entry: Entry) -> None:
        self._open.local.setdefault(key, []).append(entry)
        self._local_count += 1
        if self._local_count > _MOST_LOCAL_KEYS:
            self._open.local, self._local_count = _summed(self._open.local), 1

    def settle(self, entry: Entry | None = None) -> None:
        """Compares all that has been recorded, and waits for that. Every rank must call it."""
        if entry is not None:
            self._open.entries.append(entry)
        for look in () if self._is_settled else self.last_looks:
            look()
        self._exchange(unposted=0, unread=0)
        self._is_settled = True

    def _close(self) -> None:
        self._open.kinds = len(self._kinds)
        self._closed.append(self._open)
        self._open, self._kinds, self._local_count = _Window(self._open.number + 1), set(), 0

    def _exchange(self, unposted: int, unread: int) -> None:
        self._close()
        # A rank that has made more calls may close a window where another settles. The watchdog must tell them apart.
        what = "compares its last calls with the others'" if unread else "waits until all calls have been compared"
        with self._watchdog.step(what, sends=False):
            pass
        with self._watchdog.using_store():
            while len(self._closed) > unposted:
                self._posted.append(window := self._closed.popleft())
                self._tallies.of(window.number).post(window.number, window.checksum)
            while len(self._posted) > unread:
                if fault := self._read(self._posted.popleft()):
                    self._closed.clear()
                    self._posted.clear()
                    raise ShardingError(f"{fault} The results of the last few steps are not to be trusted.")

    def _read(self, window: _Window) -> str | None:
        keys, fault, kinds = [], None, window.kinds
        if not self._tallies.of(window.number).is_alike(window.number, window.checksum):
            keys = [f"{window.number} {name}" for name in ("first", "fault", "faults")]
            fault, kinds = self._compare_entries(window, *keys)
        if kinds:
            self._length = min(max(_STEPS_IN_WINDOW * kinds, _FEWEST_ENTRIES), _MOST_ENTRIES)
        self._keys.append(keys)
        for key in self._keys.popleft() if len(self._keys) > KEPT_WINDOWS else ():
            if self._me == self._ranks[0]:
                self._store.delete_key(key)
        return fault

    def _compare_entries(self, window: _Window, first_key: str, fault_key: str, sum_key: str) -> tuple[str | None, int]:
        """Each rank compares its own with the first rank's. Also gives that one's `kinds`."""
        first, fault = window, None
        if self._me == self._ranks[0]:
            self._store.set(first_key, pickle.dumps(window))  # type: ignore[arg-type]
        else:
            self._watchdog.wait_until(lambda: self._store.check([first_key]))
            first = pickle.loads(self._store.get(first_key))
            ranks = self._ranks[0], self._me
            if fault := next(first.differences(window, ranks), None) or first.surplus(window, ranks):
                self._store.compare_set(fault_key, "", fault)
        (counters := self._tallies.in_store).add(sum_key, bool(fault))
        return self._store.get(fault_key).decode() if counters.sum_of_all(sum_key) else None, first.kinds

    def _end(self) -> None:
        """Ranks may end at any time, so each leaves its entries behind, and the last one is sure to see them all."""
        if getattr(sys, "last_value", None) is not None or self._watchdog.has_failed:
            return
        with contextlib.suppress(dist.DistError):
            if fault := self._fault_at_exit():
                _log.critical("fxshard: %s The results of the last few steps are not to be trusted.", fault)
                sys.stdout.flush()
                os._exit(1)  # An exception here would not change the status.

    def _fault_at_exit(self) -> str | None:
        for look in () if self._is_settled else self.last_looks:
            look()
        self._close()
        windows = [window for window in (*self._posted, *self._closed) if window.entries or window.local]
        if not windows:
            return None
        # The first rank may host the store, so the others read before they give it a reason to leave.
        is_first, patience = self._me == self._ranks[0], _EXIT_SECONDS * any(window.entries for window in windows)
        others = self._ranks[1:] if is_first else self._ranks[:1]
        left = {} if is_first else self._left_by(others, patience)
        self._store.set(f"end {self._me}", pickle.dumps(windows))  # type: ignore[arg-type]
        for rank, theirs in (left or self._left_by(others, patience * is_first)).items():
            for window, other in itertools.product(windows, theirs):
                differences = window.differences(other, (self._me, rank)) if window.number == other.number else ()
                for fault in differences:
                    return fault
        return None

    def _left_by(self, ranks: Sequence[int], seconds: float) -> dict[int, list[_Window]]:
        keys = {rank: f"end {rank}" for rank in ranks}
        for waited in polls(len(self._ranks)) if keys else ():
            if self._store.check(list(keys.values())):
                break
            if waited > seconds:
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
                break
        posts = self._store.multi_get(list(keys.values())) if keys else ()
        return dict(zip(keys, map(pickle.loads, posts), strict=True))


def _summed(local: dict[int, list[Entry]]) -> dict[int, list[Entry]]:
    """One entry for many, so that a long stretch of ops that send nothing takes bounded memory."""
    entries = list(itertools.chain(*local.values()))
    digests = [item for entry in entries for item in entry.items if isinstance(item, Digest)]
    columns = itertools.zip_longest(*(digest.numbers for digest in digests), fillvalue=0.0)
    tolerance = max((digest.tolerance for digest in digests), default=0.0)
    total = Digest([sum(map(finite, column)) for column in columns], tolerance)
    key = checksum([(key, len(alike)) for key, alike in local.items()])
    return {key: [Entry("runs many ops on sharded tensors", entries[-1].line, ["a plain operand"], [total])]}


_LEDGERS: dict[Watchdog, Ledger] = {}


def ledger_of(watchdog: Watchdog) -> Ledger:
    if not _LEDGERS:
        before_distributed_checkpoints(settle_among)
    if watchdog not in _LEDGERS:
        _LEDGERS[watchdog] = Ledger(watchdog)
    return _LEDGERS[watchdog]


def live_ledgers() -> dict[tuple[int, ...], Ledger]:
    """By their ranks, in an order that all ranks share."""
    return dict(sorted((watchdog.ranks, ledger) for watchdog, ledger in _LEDGERS.items() if watchdog.is_live))


def settle_among(ranks: Collection[int]) -> None:
    """All of `ranks` must call it. It serves for weights that are whole, and so do not know their mesh."""
    for its_ranks, ledger in live_ledgers().items():
        if set(its_ranks) <= set(ranks):
            ledger.settle()
