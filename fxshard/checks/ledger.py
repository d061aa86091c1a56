"""Notices ranks that feed different values into one program, without a collective and without waiting for a GPU.

Each rank writes down what it passes to compiled graphs and to eager ops on sharded tensors. Every few steps it closes
a window of these entries, and posts the window's checksum. A window later it reads the others'. Only if those differ
do the ranks compare their entries, up to rounding.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import logging
import os
import pickle
import sys
from collections.abc import Callable, Collection, Hashable, Sequence

import torch.distributed as dist

from fxshard.checks.digests import checksum
from fxshard.checks.entries import Entry, Window, summed
from fxshard.distributed.board import polls
from fxshard.distributed.storage import Wrapper
from fxshard.distributed.tallies import KEPT_WINDOWS, Tallies
from fxshard.distributed.watchdog import Watchdog
from fxshard.distributed.world import World
from fxshard.errors import ShardingError
from fxshard.hooks.saving import before_distributed_checkpoints, drop_index_before_overwriting, refuse_mixed_loads
from fxshard.job import at_end, on_close, per_job

_log = logging.getLogger("fxshard")
_STEPS_IN_WINDOW = 3
_FEWEST_ENTRIES, _MOST_ENTRIES, _MOST_LOCAL_KEYS = 4, 1024, 4096
_EXIT_SECONDS = 5.0


class Ledger:
    """All ranks must `record` the same entries in the same order. They then raise at the same one."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._store = watchdog, dist.PrefixStore("ledger", watchdog.store)
        self._ranks, self._me = watchdog.ranks, watchdog.me
        self._open, self._kinds, self._length = Window(0), set[Hashable](), _FEWEST_ENTRIES
        self._closed, self._posted = collections.deque[Window](), collections.deque[Window]()
        self._keys: collections.deque[list[str]] = collections.deque()  # In the store, for each window that was read.
        self._identity, self._is_settled, self._local_count = (0, 0), False, 0
        self._has_gpu, self._tallies = False, Tallies(watchdog, self._store)
        self.last_looks: list[Callable[[], None]] = []  # They note what calls look at only now and then.
        self.doubts = 0  # It rises on all ranks together, and calls then make all their digests again.
        self._read_last = collections.deque[Window](maxlen=2)  # Another rank may not have read them yet.
        self._requests, self._compared_alone = 0, (0, 0)
        watchdog.on_ticks.append(self._answer)
        at_end(self._end)
        on_close(self._settle_at_close)

    def new_identity(self) -> int:
        """Returns an identity for a tensor that all ranks make. A rank that fails midway catches up by itself."""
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
            self._open.local, self._local_count = summed(self._open.local), 1

    def settle(self, entry: Entry | None = None) -> None:
        """Compares all that has been recorded, and waits for that. Every rank must call it."""
        if entry is not None:
            self._open.entries.append(entry)
        for look in () if self._is_settled else self.last_looks:
            look()
        self._exchange(unposted=0, unread=0)
        self._is_settled = True

    def compare_alone(self) -> None:
        """Compares as `settle` does, for a rank that saves while the others go on. Their watchdog threads answer."""
        if self._is_settled or self._place() == self._compared_alone or self._watchdog.is_forked:
            return
        place, windows = self._publish()
        others = self._ranks[1:] if self._me == self._ranks[0] else self._ranks[:1]
        with self._watchdog.using_store():
            posts = self._posts_from(others, place)
        for rank, theirs in posts.items():
            if fault := _first_fault(windows, theirs, (self._me, rank)):
                raise ShardingError(f"{fault} The results of the last few steps are not to be trusted or saved.")
        self._compared_alone = place

    def _place(self) -> tuple[int, int]:
        return self._open.number, len(self._open.entries)

    def _publish(self) -> tuple[tuple[int, int], list[Window]]:
        """Posts a copy of the latest entries in the store. It may run beside the thread that records."""
        current = self._open
        local = {key: list(entries) for key, entries in dict(current.local).items()}
        current = dataclasses.replace(current, entries=list(current.entries), local=local)
        windows = [*self._read_last.copy(), *self._posted.copy(), *self._closed.copy(), current]
        post = (current.number, len(current.entries)), windows
        self._store.set(f"open {self._me}", pickle.dumps(post))  # type: ignore[arg-type]
        return post

    def _answer(self) -> None:
        if (requests := self._store.add("requests", 0)) != self._requests:
            self._requests = requests
            self._publish()

    def _posts_from(self, ranks: Sequence[int], place: tuple[int, int]) -> dict[int, list[Window]]:
        """Returns the others' latest entries. It waits only briefly for a rank that is behind."""
        posts, waiting = dict[int, list[Window]](), list(ranks)
        for waited in polls(len(self._ranks)):
            self._store.add("requests", 1)
            for rank in list(waiting):
                if self._store.check([f"end {rank}"]):
                    its_place, posts[rank] = place, pickle.loads(self._store.get(f"end {rank}"))
                elif self._store.check([f"open {rank}"]):
                    its_place, posts[rank] = pickle.loads(self._store.get(f"open {rank}"))
                else:
                    continue
                if its_place >= place:
                    waiting.remove(rank)
            if not waiting or waited > _EXIT_SECONDS:
                break
        return posts

    def _close(self) -> None:
        self._open.kinds = len(self._kinds)
        self._closed.append(self._open)
        self._open, self._kinds, self._local_count = Window(self._open.number + 1), set(), 0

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
                self._read_last.append(self._posted[0])
                if fault := self._read(self._posted.popleft()):
                    self._closed.clear()
                    self._posted.clear()
                    self._read_last.clear()
                    raise ShardingError(f"{fault} The results of the last few steps are not to be trusted.")

    def _read(self, window: Window) -> str | None:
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

    def _compare_entries(self, window: Window, first_key: str, fault_key: str, sum_key: str) -> tuple[str | None, int]:
        """Compares this rank's entries with the first rank's. Returns any rank's fault, and the first one's `kinds`."""
        first, fault = window, None
        if self._me == self._ranks[0]:
            self._store.set(first_key, pickle.dumps(window))  # type: ignore[arg-type]
        else:
            self._watchdog.wait_until(lambda: self._store.check([first_key]))
            first = pickle.loads(self._store.get(first_key))
            ranks = self._ranks[0], self._me
            if fault := next(first.differences(window, ranks), None) or first.surplus(window, ranks):
                self._store.compare_set(fault_key, "", fault)
        (counters := self._tallies.in_store).add(sum_key, bool(fault) or first.has_doubts(window))
        if not counters.sum_of_all(sum_key):
            return None, first.kinds
        self.doubts += 1
        return self._store.get(fault_key).decode() if self._store.check([fault_key]) else None, first.kinds

    def _settle_at_close(self) -> None:
        if self._watchdog.is_live and not (self._watchdog.has_failed or self._watchdog.is_forked):
            self.settle()

    def _end(self) -> None:
        """Compares the last entries at exit. Each rank leaves its own in the store, so the last one sees all."""
        if getattr(sys, "last_value", None) is not None or self._watchdog.has_failed or self._watchdog.is_forked:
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
            if fault := _first_fault(windows, theirs, (self._me, rank)):
                return fault
        return None

    def _left_by(self, ranks: Sequence[int], seconds: float) -> dict[int, list[Window]]:
        keys = {rank: f"end {rank}" for rank in ranks}
        for waited in polls(len(self._ranks)) if keys else ():
            if self._store.check(list(keys.values())):
                break
            if waited > seconds:
                keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
                break
        posts = self._store.multi_get(list(keys.values())) if keys else ()
        return dict(zip(keys, map(pickle.loads, posts), strict=True))


def _first_fault(ours: Sequence[Window], theirs: Sequence[Window], ranks: tuple[int, int]) -> str | None:
    pairs = ((window, other) for window, other in itertools.product(ours, theirs) if window.number == other.number)
    return next((fault for window, other in pairs for fault in window.differences(other, ranks)), None)


@per_job
def _ledgers() -> dict[Watchdog, Ledger]:
    return {}


@per_job
def _guard_checkpoints() -> None:
    before_distributed_checkpoints(settle_among)
    drop_index_before_overwriting()
    refusal = ShardingError("the ranks load different checkpoints. Choose one on rank 0, and broadcast its path.")
    refuse_mixed_loads(lambda value: isinstance(value, Wrapper), refusal)


def ledger_of(world: World) -> Ledger | None:
    """Returns the ledger of a mesh's ranks, or None if there are no other ranks to compare with."""
    if not isinstance(watchdog := world.watchdog, Watchdog) or watchdog.is_closed:
        return None
    if watchdog not in (ledgers := _ledgers()):
        _guard_checkpoints()
        ledgers[watchdog] = Ledger(watchdog)
    return ledgers[watchdog]


def new_identity(world: World) -> int:
    """Returns the history of a sharded tensor that all ranks are making together."""
    return 0 if (ledger := ledger_of(world)) is None else ledger.new_identity()


def settle(world: World) -> None:
    """Compares all that the ranks of a mesh have recorded, and waits for the result."""
    if (ledger := ledger_of(world)) is not None:
        ledger.settle()


def live_ledgers() -> dict[tuple[int, ...], Ledger]:
    """Returns the ledgers of the current process group by their ranks, in an order that all ranks share."""
    return dict(sorted((watchdog.ranks, ledger) for watchdog, ledger in _ledgers().items() if watchdog.is_live))


def settle_among(ranks: Collection[int]) -> None:
    """Settles every ledger within `ranks`, all of which must call it. Replicated weights do not know their mesh."""
    for its_ranks, ledger in live_ledgers().items():
        if set(its_ranks) <= set(ranks):
            ledger.settle()
