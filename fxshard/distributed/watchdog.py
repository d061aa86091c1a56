"""Notices when ranks stop doing the same things, and says which ranks and what, where they would otherwise hang.

Each rank counts the steps in which it communicates, and posts its last few in the process group's store. Before a step
that is new or unusual, or that follows long work, the ranks meet there. Other steps cost nothing, and a thread watches
them.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import re
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.training import default_store
from fxshard.distributed.board import DEFAULT_SECONDS, Board, Status, Step, neighbours_of, polls, timeout_seconds
from fxshard.distributed.habits import Habits, note
from fxshard.distributed.launch import Hosts, backend_names, host_name, uses_nccl
from fxshard.distributed.naming import list_ranks, user_line
from fxshard.distributed.roll_call import roll_call
from fxshard.distributed.stopwatch import ON_HOST, timed_wait
from fxshard.errors import ShardingError
from fxshard.job import CLOSED, at_end, on_close, per_job

_log = logging.getLogger("fxshard")
_LOOK_SECONDS, _TICK_SECONDS, _PROBE_SECONDS = 0.05, 0.5, 2.0
_UNUSED_TAG = 0x66787368
_POSTED_STEPS, _KEPT_STEPS = 8, 4096
_COLLECTIVES_FILE = dist.distributed_c10d.__file__
_BLOCKED_TICKS, _WARNING_SECONDS = 4, 10.0
_SAME_ERROR_SECONDS, _DEADLOCK_SECONDS = 3.0, 10.0
_BLOCKED = "waits in a collective of the program's own"
_GRACE_TICKS = 1  # In which a collective in shared memory notices a fault, and raises.
_OF_BACKEND = re.compile("gloo|nccl|connection|timed out", re.IGNORECASE)
_CLOSED_CONNECTION = re.compile("connection (was )?(closed|reset)|broken pipe|remote process exit", re.IGNORECASE)
_REMEDY = "Every rank must make the same compiled calls, and run the same ops on sharded tensors."
_FORKED = (
    "a forked process, such as a DataLoader's worker, cannot use the other ranks' parts of a sharded tensor. Give it "
    "the tensor's full_tensor(), taken on every rank beforehand, or use num_workers=0."
)
_SLOW = " If a rank is only slow, raise FXSHARD_TIMEOUT."


def _is_in_collective() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_code.co_filename == _COLLECTIVES_FILE


def _closed_connections(ranks: Iterable[int]) -> dict[int, RuntimeError]:
    """Returns the ranks whose gloo connection has closed, as after a kill. Beside NCCL it does not look."""
    errors = {}
    for rank in ranks if backend_names().get("cpu") == "gloo" and not uses_nccl() else ():
        try:
            dist.irecv(torch.empty(1, device="cpu"), rank, tag=_UNUSED_TAG)
        except RuntimeError as error:
            errors[rank] = error
    return errors


class Watchdog:
    def __init__(self, ranks: tuple[int, ...], store: dist.Store, me: int) -> None:
        """All of `ranks` must make their watchdogs together."""
        self.ranks, self.me, self.timeout_seconds = ranks, me, timeout_seconds()
        self._steps: collections.deque[Step] = collections.deque([(0, 0, "starts")], _KEPT_STEPS)
        self._status, self._last, self._is_working = Status(me), "", False
        self._known, self._known_lines = set[tuple[str, str]](), set[tuple[str, str, str]]()
        self._inside_since: float | None = None
        self._habits, self._last_meeting, self._last_saving = Habits(), "", ""
        self.on_ticks: list[Callable[[], None]] = []  # The watching thread calls them.
        self.is_forked = False  # This is a child of the rank, such as a data loader's worker.
        self.is_closed = False
        self._queued = 0  # The last step whose communication has started.
        # NCCL only queues a collective. The rank then blocks anywhere later, when it needs a result from the GPU.
        self.is_asynchronous = uses_nccl()
        token, hosts = roll_call(store, ranks.index(me), len(ranks), host_name(), Hosts.of, self._await_roll)
        self.hosts, self.store = Hosts(*hosts), dist.PrefixStore(token, store)
        self._board = Board(self.store, me, ranks)
        self._lock, self._stopped, self._group = threading.Lock(), threading.Event(), weakref.ref(dist.group.WORLD)
        self._thread = threading.Thread(target=self._watch, name="fxshard-watchdog", daemon=True)
        self._thread.start()
        at_end(self._end)
        on_close(lambda: setattr(self, "is_closed", True))

    def _await_roll(self, is_done: Callable[[], bool]) -> None:
        """Waits for the roll call, before any rank has posted a status."""
        probed, doing = 0.0, f"\n  rank {self.me}: first uses fxshard at {user_line()}\n"
        for waited in polls(len(self.ranks)):
            lost = {}
            if waited - probed > _PROBE_SECONDS:
                lost, probed = _closed_connections(neighbours_of(self.me, self.ranks)), waited
            if is_done():
                return
            for rank in lost:
                raise ShardingError(f"another rank is gone:{doing}  rank {rank}: has ended, or has been killed")
            if waited > self.timeout_seconds:
                raise ShardingError(
                    f"ranks wait in vain:{doing}  others: did not follow within {self.timeout_seconds:g} s\n"
                    f"{_REMEDY}{_SLOW}"
                )

    @property
    def count(self) -> int:
        """The steps so far."""
        return self._steps[-1][0]

    @property
    def is_live(self) -> bool:
        """Whether its job is open, and its process group is still the default one."""
        return not self.is_closed and self._group() is dist.group.WORLD is not None

    @property
    def has_failed(self) -> bool:
        return self._status.fault is not None

    @contextlib.contextmanager
    def step(
        self,
        what: str,
        line: str = "",
        detail: Callable[[], str] = str,
        sends: bool = True,
        meets: bool = False,
        computes: bool = False,
    ) -> Iterator[None]:
        """Surrounds communication. `what`, `sends` and `meets` must be the same on all ranks. The rest is for messages.

        With `meets`, the ranks wait for each other on the host first, where a slow one runs into no backend's timeout.
        A step that `computes` may raise for values that only some ranks hold.
        """
        if self._status.fault or self.is_forked or self.is_closed:
            raise ShardingError(self._status.fault or f"{user_line()}: {_FORKED if self.is_forked else CLOSED}")
        count, checksum, _ = self._steps[-1]
        is_new, is_new_line = note(self._known, (self._last, what)), note(self._known_lines, (self._last, what, line))
        text = f"{what}{detail()} at {line or user_line()}" if is_new_line or line else what
        with self._lock:
            self._steps.append((count + 1, zlib.crc32(what.encode(), checksum), text))
        self._last = what
        # Gloo aborts the process if ranks send different things. NCCL's hang is left to the watching thread.
        is_in_doubt = sends and not self.is_asynchronous and not self._habits.take(what)
        if meets or is_new or is_in_doubt:
            self._meet()
        elif is_new_line:  # Other ranks may come from a line that they know, and would not be counted.
            self._await(self._have_neighbours_arrived, looks_at_once=True)
        self._inside_since, self._queued = time.monotonic(), count + 1
        try:
            yield
        except Exception as error:
            self._inside_since = None
            if isinstance(error, ShardingError):
                raise
            if not isinstance(error, RuntimeError) or not _OF_BACKEND.search(str(error)):
                if computes:
                    self._require_same_error(what, error)
                raise
            if not (_CLOSED_CONNECTION.search(str(error)) or self._known_fault()):
                raise
            raise ShardingError(self._fail(self._explain_loss(error))) from error
        finally:
            self._inside_since = None

    def _require_same_error(self, what: str, error: Exception) -> None:
        """Ends the job unless all ranks have the error, as their collectives would no longer match."""
        line, patience = user_line(), min(self.timeout_seconds, _SAME_ERROR_SECONDS)
        count, checksum, _ = self._steps[-1]
        with self._lock:
            self._steps.append((count + 1, zlib.crc32(b"has failed", checksum), f"has failed where it {what}"))
        key = f"meeting {self._steps[-1][:2]}"
        with self.using_store():
            self.store.add(key, 1)
            for waited in polls(len(self.ranks)):
                if self.store.add(key, 0) >= len(self.ranks):
                    return
                if waited > patience:
                    break
        raise ShardingError(
            self._fail(
                f"ranks disagree:\n  rank {self.me}: raised {type(error).__name__}: {str(error).strip()[:200]}, where "
                f"it {what} at {line}\n  others: did not\nThe cause lies in that rank's part of the data, and the job "
                "cannot go on. Check such values before the call."
            )
        ) from error

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Marks long local work, for which the other ranks wait without a timeout."""
        before, self._is_working = self._is_working, True
        try:
            yield
        finally:
            self._is_working = before

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Explains an error of the store, whose host may be gone."""
        try:
            yield
        except dist.DistError as error:
            raise ShardingError(self._fail(self._explain_loss(error))) from error

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Waits for something that the others put in the store, and raises if they never will."""
        if not is_done():
            self._await(is_done)

    def summarised(self, what: str, mine: Any, summarise: Callable[[list[Any]], Any]) -> Any:
        """Summarises all ranks' reports through the store, which works before any backend has started."""
        with self.step(what, user_line(), sends=False), self.using_store():
            store, place = dist.PrefixStore("roll call", self.store), self.ranks.index(self.me)
            return roll_call(store, place, len(self.ranks), mine, summarise, self.wait_until)[1]

    def absent_from_saving(self) -> str:
        """Waits until all ranks come to save, and otherwise says who will not. It is no step, so one may try alone.

        A rank that is only slow, perhaps with writing its last file, is waited for.
        """
        if self.is_forked:
            return "is a forked process"
        key, beats, is_late = f"saves after step {self.count}", dict[int, int](), False
        with self.using_store():
            self.store.add(key, 1)
            for waited in polls(len(self.ranks)):
                if (present := self.store.add(key, 0)) >= len(self.ranks):
                    break
                if waited < _TICK_SECONDS:
                    continue
                absent = self._not_coming(self._board.look()[0], beats)
                if waited > self.timeout_seconds:
                    absent = absent or f"not every rank followed within {self.timeout_seconds:g} s (FXSHARD_TIMEOUT)"
                # Once all are there, nobody leaves. If the number has changed meanwhile, this rank looks again.
                fewer = "0" * self.me + f"0{present - 1}"  # The zeros tell this rank's write from another's.
                if absent and self.store.compare_set(key, str(present), fewer) == fewer.encode():
                    return absent
                if waited > _WARNING_SECONDS and not is_late:
                    is_late = True
                    _log.warning("%s: waiting for every rank to save. On one, save a full_state_dict.", user_line())
            if self.me == self.ranks[0] and self._last_saving not in ("", key):
                self.store.delete_key(self._last_saving)
        self._last_saving = key
        return ""

    def _not_coming(self, statuses: dict[int, Status], beats: dict[int, int]) -> str:
        """Says which rank will not come to save. `beats` keeps since when each is blocked, as one post may be stale."""
        for rank, status in statuses.items():
            if status.fault or status.ending or status.count > self.count:
                return f"rank {rank} {status.ending or 'has gone on without saving'}"
            if not status.is_blocked:
                beats.pop(rank, None)
            elif status.beat >= beats.setdefault(rank, status.beat) + _BLOCKED_TICKS:
                return f"rank {rank} waits in a collective and does not save"
        return ""

    @functools.cached_property
    def _mailbox(self) -> Any:
        """A connection of its own, since waiting on the shared one would stop the watching thread."""
        return self.store.clone()  # type: ignore[attr-defined]

    def from_first(self, data: bytes) -> bytes:
        """Returns the lowest rank's `data`, by way of the store. For use once within a step."""
        keys = {rank: f"step {self._steps[-1][0]} for {rank}" for rank in self.ranks[1:]}
        if self.me not in keys:
            self._mailbox.multi_set(list(keys.values()), [data] * len(keys))
            return data
        data = self._mailbox.get(keys[self.me])
        self._mailbox.delete_key(keys[self.me])
        return data

    def _post(self) -> None:
        with self._lock:
            self._status.beat += 1
            self._status.steps = [self._steps[-back] for back in range(min(_POSTED_STEPS, len(self._steps)), 0, -1)]
            self._board.post(self._status)

    def _meet(self) -> None:
        """Waits until all ranks have come to this step by the same ones."""
        key = f"meeting {self._steps[-1][:2]}"
        with self.using_store():
            if self.store.add(key, 1) < len(self.ranks):
                self._await(lambda: self.store.add(key, 0) >= len(self.ranks))
            elif self._last_meeting:  # Nobody reads that any more.
                self.store.delete_key(self._last_meeting)
        self._last_meeting = key

    def _have_neighbours_arrived(self) -> bool:
        statuses = self._board.look()[0]
        return all(statuses[rank].count >= self.count for rank in self._board.neighbours) and not self._is_wrong(
            statuses
        )

    def _await(self, is_done: Callable[[], bool], looks_at_once: bool = False) -> None:
        timed_wait(lambda: self._poll(is_done, looks_at_once), ON_HOST)()

    def _poll(self, is_done: Callable[[], bool], looks_at_once: bool) -> None:
        """Raises if the ranks disagree, if one is gone, or if nobody has been at work for `timeout_seconds`."""
        looked, probed, since, work, moved = 0.0, 0.0, 0.0, None, 0.0
        with self.using_store():
            if looks_at_once:
                self._post()
            for waited in polls(len(self.ranks)):
                if waited - looked < _LOOK_SECONDS:
                    if is_done():
                        return
                    continue
                if not looked:
                    self._post()
                lost, looked = {}, waited
                if waited - probed > _PROBE_SECONDS:
                    lost, probed = _closed_connections(self._board.neighbours), waited
                (statuses, latest), before = self._board.look(), work
                if is_done():  # After the reading, since a rank may also arrive, finish and leave.
                    return
                since, work = since if before in (None, latest) else waited, latest
                if self._is_wrong(statuses) or waited - since > self.timeout_seconds:
                    raise ShardingError(self._fail(self._verdict()))
                moved = moved if self._are_blocked(statuses) else waited
                if waited - moved > _DEADLOCK_SECONDS:
                    if self._are_blocked(self._board.read(self.ranks)):
                        raise ShardingError(self._fail(self._verdict()))
                    moved = waited
                for rank, error in lost.items():
                    if not statuses[rank].ending:
                        raise ShardingError(self._fail(self._explain_loss(error)))

    def _are_blocked(self, statuses: dict[int, Status]) -> bool:
        """Returns whether all ranks that are behind wait for this one in a collective of the program's own."""
        behind = [
            status.is_blocked for rank, status in statuses.items() if status.count < self.count and rank != self.me
        ]
        return bool(behind) and all(behind)

    def _first_difference(self, status: Status) -> tuple[Step, Step] | None:
        """Returns this rank's step and the other's where they first differ, if they do."""
        with self._lock:
            first, last = self._steps[0][0], self._steps[-1][0]
            pairs = [(self._steps[step[0] - last - 1], step) for step in status.steps if first <= step[0] <= last]
        return next((pair for pair in pairs if pair[0][1] != pair[1][1]), None)

    def _is_wrong(self, statuses: dict[int, Status]) -> bool:
        count = self._steps[-1][0]
        return any(s.fault or self._first_difference(s) or (s.ending and s.count < count) for s in statuses.values())

    def _verdict(self) -> str:
        """Describes what has gone wrong, if the store shows anything."""
        if fault := next((status.fault for status in self._board.look()[0].values() if status.fault), None):
            return fault
        statuses, (count, _, text) = self._board.read(self.ranks), self._steps[-1]
        doing: dict[str, list[int]] = collections.defaultdict(list)
        if differences := list(filter(None, map(self._first_difference, statuses.values()))):
            ours, _ = min(differences)
            for rank, status in statuses.items():
                steps = [ours] if rank == self.me else [step for step in status.steps if step[0] == ours[0]]
                doing[steps[0][2] if steps else "has not come so far"].append(rank)
            return (
                "\n  ".join(["ranks disagree:", *(f"{list_ranks(r)}: {what}" for what, r in doing.items())])
                + f"\n{_REMEDY}"
            )
        for rank, status in statuses.items():
            if status.count < count and rank != self.me:
                late = f"did not follow within {self.timeout_seconds:g} s"
                doing[status.ending or (_BLOCKED if status.is_blocked else late)].append(rank)
        if not doing:
            return ""
        arrived = [rank for rank in self.ranks if not any(rank in ranks for ranks in doing.values())]
        lines = [f"{list_ranks(arrived)}: {text}", *(f"{list_ranks(ranks)}: {what}" for what, ranks in doing.items())]
        patience = "" if any(s.ending or s.is_blocked for s in statuses.values()) else _SLOW
        return "\n  ".join(["ranks wait in vain:", *lines]) + f"\n{_REMEDY}{patience}"

    def _known_fault(self) -> str:
        with contextlib.suppress(dist.DistError):
            if self._is_wrong(self._board.read(self.ranks)):
                return self._verdict()
        return ""

    def _explain_loss(self, error: Exception) -> str:
        if fault := self._known_fault():
            return fault
        reason, doing = str(error).splitlines()[0][:300], self._steps[-1][2]
        return f"another rank is gone, and may have been killed:\n  rank {self.me}: {doing}\n{reason}"

    def _fail(self, message: str) -> str:
        """Records and returns a fault. From here on the ranks are out of step, so every step raises."""
        self._status.fault = self._status.fault or message or "ranks are out of step."
        with contextlib.suppress(dist.DistError):
            self._post()
        return self._status.fault

    def _watch(self) -> None:
        posted, waited_from, work, grace = 0, 0.0, 0, _GRACE_TICKS
        beats: dict[int, tuple[int, float]] = {}  # Each neighbour's, and when it was first seen.
        slowest, queued_since = 0, None  # A neighbour's count, and since when a queued step has waited for it.
        with contextlib.suppress(dist.DistError):
            while not self._stopped.wait(_TICK_SECONDS) and self.is_live:
                count, since = self._steps[-1][0], self._inside_since or queued_since
                was_blocked, self._status.is_blocked = self._status.is_blocked, _is_in_collective()
                if self._status.fault and since is not None and (grace := grace - 1) < 0:
                    # Nothing can interrupt gloo or NCCL, so the process has to end, as it does under NCCL's watchdog.
                    _log.critical("fxshard: %s", self._status.fault)
                    os._exit(1)
                if self._is_working:
                    self._board.note_work()
                for tick in self.on_ticks:
                    tick()
                if count != posted or since is not None or self._status.is_blocked or was_blocked:
                    self._post()
                elif since is None and not self.is_asynchronous:
                    continue
                posted, before, (statuses, work) = count, work, self._board.look()
                for rank in self._board.neighbours:
                    if rank not in beats or beats[rank][0] != statuses[rank].beat:
                        beats[rank] = statuses[rank].beat, time.monotonic()
                if self.is_asynchronous:
                    counts = (statuses[rank].count for rank in self._board.neighbours)
                    earlier, slowest = slowest, min(counts, default=count)
                    is_queued = self._queued > slowest or (self._queued == count and self._is_wrong(statuses))
                    queued_since = ((earlier == slowest and queued_since) or time.monotonic()) if is_queued else None
                waited_from = waited_from if work == before else time.monotonic()
                is_late = since is not None and time.monotonic() - max(since, waited_from) > self.timeout_seconds
                is_amiss = (is_late or self._is_wrong(statuses)) and not self._status.fault
                if is_amiss and (verdict := self._verdict() or self._frozen(beats) * is_late):
                    self._fail(verdict)

    def _frozen(self, beats: dict[int, tuple[int, float]]) -> str:
        """Names the neighbours that have stopped posting in this step. A slow one goes on posting."""
        if not (
            silent := [rank for rank, (_, since) in beats.items() if time.monotonic() - since > self.timeout_seconds]
        ):
            return ""
        return (
            f"ranks wait in vain:\n  rank {self.me}: {self._steps[-1][2]}\n  {list_ranks(silent)}: has shown no sign "
            f"of life for {self.timeout_seconds:g} s, and may be frozen\n{_SLOW.strip()}"
        )

    def _end(self) -> None:
        if self.is_forked:
            return
        self._stopped.set()
        self._thread.join(4 * _TICK_SECONDS)
        error = getattr(sys, "last_value", None)
        self._status.ending = f"ended with {type(error).__name__}: {str(error).strip()[:300]}" if error else "has ended"
        # Where a rank hosts the store, that may be gone by now, and torch would complain aloud.
        if error or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or self.me == 0:
            with contextlib.suppress(dist.DistError):
                self._post()


class Alone:
    """For a rank that has no others."""

    timeout_seconds, count, hosts = DEFAULT_SECONDS, 0, Hosts()

    def step(self, *args: Any, **kwargs: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def working(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def from_first(self, data: bytes) -> bytes:
        return data

    def absent_from_saving(self) -> str:
        return ""


@per_job
def _watchdogs() -> weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Watchdog]]:
    return weakref.WeakKeyDictionary()


def _note_fork() -> None:
    for known in _watchdogs().values():
        for watchdog in known.values():
            watchdog.is_forked = True


os.register_at_fork(after_in_child=_note_fork)


def watchdog_of(ranks: tuple[int, ...]) -> Watchdog | Alone:
    """Returns the watchdog of `ranks`, all of which must call this together the first time."""
    if len(ranks) == 1 or not dist.is_initialized() or dist.get_backend() == "fake":
        return Alone()
    known, ranks = _watchdogs().setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
    if ranks not in known:
        store = dist.PrefixStore(f"fxshard {zlib.crc32(repr(ranks).encode())}", default_store())
        known[ranks] = Watchdog(ranks, store, dist.get_rank())
    return known[ranks]


def known_fault() -> str:
    """Describes how ranks of the current process group are out of step, if that is known."""
    watchdogs = _watchdogs().get(dist.group.WORLD, {}).values() if dist.is_initialized() else ()
    return next(filter(None, (each._status.fault for each in watchdogs)), "")
