"""Notices when ranks stop doing the same things, and says which ranks and what, where they would otherwise hang.

Each rank counts the steps in which it communicates, and posts its last few in the process group's store. Before a step
that is new or unusual, a rank waits until all have reached it. Other steps cost nothing, and a thread watches them.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import json
import logging
import os
import re
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.training import default_store
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.units import quantity

_log = logging.getLogger("fxshard")
DEFAULT_SECONDS = 600.0
_TICK_SECONDS, _PROBE_SECONDS = 0.5, 2.0
_UNUSED_TAG = 0x66787368
_POSTED_STEPS, _KEPT_STEPS, _MOST_KNOWN, _LONG_PAST = 8, 4096, 1 << 16, 256
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
_TORCH_DISTRIBUTED = os.path.dirname(dist.__file__) + os.sep
_BLOCKED_TICKS, _WARNING_SECONDS = 4, 10.0
_OF_BACKEND = re.compile("gloo|nccl|connection|timed out", re.IGNORECASE)
_CLOSED_CONNECTION = re.compile("connection (was )?(closed|reset)|broken pipe|remote process exit", re.IGNORECASE)
_REMEDY = "Every rank must make the same compiled calls, and run the same ops on sharded tensors."

Step = tuple[int, int, str]  # Its number, a checksum of it and all before it, and what it does.


@dataclass
class _Status:
    steps: Sequence[Step] = field(default_factory=list)
    beat: int = 0  # Rises while the rank waits or works for all.
    is_working: bool = False
    is_blocked: bool = False  # In a collective of the user's own.
    ending: str | None = None
    fault: str | None = None

    @property
    def count(self) -> int:
        return self.steps[-1][0] if self.steps else 0


def user_line() -> str:
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_LIBRARIES) or frame.f_code.co_filename == contextlib.__file__
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_in_torch_distributed() -> bool:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return frame is not None and frame.f_code.co_filename.startswith(_TORCH_DISTRIBUTED)


def list_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + f" and {len(ranks) - 8} more" * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {shown}"


def backend_names() -> dict[str, str]:
    """For each device type that the default group serves. `get_backend` says "undefined" unless one was named."""
    return dict(entry.split(":") for entry in dist.get_backend_config().split(","))


def _closed_connections(ranks: Iterable[int]) -> dict[int, RuntimeError]:
    """A killed rank posts nothing, but gloo refuses at once to receive from it."""
    errors = {}
    for rank in ranks if backend_names().get("cpu") == "gloo" else ():
        try:
            dist.irecv(torch.empty(1, device="cpu"), rank, tag=_UNUSED_TAG)
        except RuntimeError as error:
            errors[rank] = error
    return errors


class _Habits:
    """Which step has followed which. Ranks share their past, so at most one next step can be the usual one."""

    def __init__(self) -> None:
        self._past: collections.deque[int] = collections.deque([0], _LONG_PAST)
        self._next: dict[Hashable, int | None] = {}  # None if there have been several.

    def take(self, what: str) -> bool:
        """Whether nothing else has ever come next: after the last step, or failing that, after all recent ones."""
        step, is_usual = zlib.crc32(what.encode()), False
        if len(self._next) > _MOST_KNOWN:
            self._next.clear()
        for is_long in (False, True):
            context = (hash(tuple(self._past)),) if is_long else self._past[-1]
            is_decisive, is_usual = self._next.get(context, step) is not None, self._next.get(context) == step
            self._next[context] = step if self._next.get(context, step) == step else None
            if is_decisive:
                break
        self._past.append(step)
        return is_usual


class Watchdog:
    def __init__(self, ranks: tuple[int, ...], store: dist.Store) -> None:
        try:
            self.timeout_seconds = quantity(os.environ.get("FXSHARD_TIMEOUT", DEFAULT_SECONDS), "seconds")
        except ValueError as fault:
            raise UsageError(f"FXSHARD_TIMEOUT {fault}") from None
        self.ranks, self.store, self._me = ranks, store, dist.get_rank()
        self._steps: collections.deque[Step] = collections.deque([(0, 0, "starts")], _KEPT_STEPS)
        self._status, self._known, self._last = _Status(), set[tuple[str, str, str]](), ""
        self._inside_since: float | None = None
        self._habits, self._last_meeting = _Habits(), ""
        self._queued = 0  # The last step whose communication has started.
        # NCCL only queues a collective. The rank then blocks anywhere later, when it needs a result from the GPU.
        self.is_asynchronous = any("nccl" in name for name in backend_names().values())
        self._lock, self._stopped, self._group = threading.Lock(), threading.Event(), weakref.ref(dist.group.WORLD)
        self._thread = threading.Thread(target=self._watch, name="fxshard-watchdog", daemon=True)
        self._thread.start()
        atexit.register(self._end)

    @property
    def count(self) -> int:
        """The steps so far."""
        return self._steps[-1][0]

    @property
    def is_live(self) -> bool:
        """Whether its process group is still the default one."""
        return self._group() is dist.group.WORLD is not None

    @property
    def has_failed(self) -> bool:
        return self._status.fault is not None

    @contextlib.contextmanager
    def step(self, what: str, line: str = "", detail: Callable[[], str] = str, sends: bool = True) -> Iterator[None]:
        """Around communication. `what` must be the same on all ranks, and the rest is for messages."""
        if self._status.fault:
            raise ShardingError(self._status.fault)
        count, checksum, _ = self._steps[-1]
        is_new = (key := (self._last, what, line)) not in self._known
        text = f"{what}{detail()} at {line or user_line()}" if is_new or line else what
        with self._lock:
            self._steps.append((count + 1, zlib.crc32(what.encode(), checksum), text))
        self._last = what
        # Gloo aborts the process if ranks send different things. NCCL's hang is left to the watching thread.
        is_in_doubt = sends and not self.is_asynchronous and not self._habits.take(what)
        if is_new or is_in_doubt:
            self._await_others()
            self._known = {key} if len(self._known) > _MOST_KNOWN else self._known
            self._known.add(key)
        self._inside_since, self._queued = time.monotonic(), count + 1
        try:
            yield
        except RuntimeError as error:
            self._inside_since = None
            if isinstance(error, ShardingError) or not _OF_BACKEND.search(str(error)):
                raise
            if not (_CLOSED_CONNECTION.search(str(error)) or self._known_fault()):
                raise
            raise ShardingError(self._fail(self._explain_loss(error))) from error
        finally:
            self._inside_since = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The others wait for as long as this takes."""
        before, self._status.is_working = self._status.is_working, True
        try:
            yield
        finally:
            self._status.is_working = before

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """The rank that hosts the store may be gone."""
        try:
            yield
        except dist.DistError as error:
            raise ShardingError(self._fail(self._explain_loss(error))) from error

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """For something that the others put in the store. It raises if they never will."""
        started, pause = time.monotonic(), 5e-5
        while not is_done():
            if time.monotonic() - started > _TICK_SECONDS:
                return self._await_others(is_done)
            time.sleep(pause := min(1.5 * pause, 0.01))
        return None

    def absent_from_saving(self) -> str:
        """Waits until all ranks come to save, and otherwise says who will not. It is no step, so one may try alone.

        A rank that is only slow, perhaps with writing its last file, is waited for.
        """
        key, others = f"saves after step {self.count}", [rank for rank in self.ranks if rank != self._me]
        started, pause, beats, is_late = time.monotonic(), 5e-5, dict[int, int](), False
        with self.using_store():
            self.store.add(key, 1)
            while (present := self.store.add(key, 0)) < len(self.ranks):
                time.sleep(pause := min(1.5 * pause, 0.05))
                if (waited := time.monotonic() - started) < _TICK_SECONDS:
                    continue
                absent = self._not_coming(self._read(others), beats)
                if waited > self.timeout_seconds:
                    absent = absent or f"not every rank followed within {self.timeout_seconds:g} s (FXSHARD_TIMEOUT)"
                # Once all are there, nobody leaves. If the number has changed meanwhile, this rank looks again.
                fewer = "0" * self._me + f"0{present - 1}"  # The zeros tell this rank's write from another's.
                if absent and self.store.compare_set(key, str(present), fewer) == fewer.encode():
                    return absent
                if waited > _WARNING_SECONDS and not is_late:
                    is_late = True
                    _log.warning("%s: waiting for every rank to save. On one, save a full_state_dict.", user_line())
            if self._me == self.ranks[0] and self._last_meeting:
                self.store.delete_key(self._last_meeting)
        self._last_meeting = key
        return ""

    def _not_coming(self, statuses: dict[int, _Status], beats: dict[int, int]) -> str:
        """`beats` keeps since when each rank has been blocked. A single post may be out of date."""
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
        """The lowest rank's `data`, by way of the store. For use once within a step."""
        keys = {rank: f"step {self._steps[-1][0]} for {rank}" for rank in self.ranks[1:]}
        if self._me not in keys:
            self._mailbox.multi_set(list(keys.values()), [data] * len(keys))
            return data
        data = self._mailbox.get(keys[self._me])
        self._mailbox.delete_key(keys[self._me])
        return data

    def _post(self) -> None:
        with self._lock:
            self._status.beat += 1
            self._status.steps = [self._steps[-back] for back in range(min(_POSTED_STEPS, len(self._steps)), 0, -1)]
            self.store.set(str(self._me), json.dumps(vars(self._status)))

    def _read(self, ranks: Iterable[int]) -> dict[int, _Status]:
        """Asking for a key that is not there would block."""
        keys = list(map(str, ranks))
        posted = keys if self.store.check(keys) else [key for key in keys if self.store.check([key])]
        posts = dict(zip(posted, self.store.multi_get(posted) if posted else (), strict=True))
        return {int(key): _Status(**json.loads(posts[key])) if key in posts else _Status() for key in keys}

    def _await_others(self, is_done: Callable[[], bool] | None = None) -> None:
        """Until `is_done`, or else until all have reached this rank's step."""
        self._post()
        pending, pause = [rank for rank in self.ranks if rank != self._me], 1e-4
        since, beats = time.monotonic(), dict[int, int]()
        probed = since
        while pending:
            lost = {}
            if time.monotonic() - probed > _PROBE_SECONDS:
                # Before the reading, since a rank may also arrive, finish and leave.
                lost, probed = _closed_connections(pending), time.monotonic()
            with self.using_store():
                statuses = self._read(pending)
            if is_done and is_done():
                return
            if self._is_wrong(statuses):
                raise ShardingError(self._fail(self._verdict()))
            for rank, error in lost.items():
                if is_done or statuses[rank].count < self.count:
                    raise ShardingError(self._fail(self._explain_loss(error)))
            since = time.monotonic() if self._is_anyone_working(statuses, beats) else since
            if pending := [rank for rank, status in statuses.items() if is_done or status.count < self.count]:
                if time.monotonic() - since > self.timeout_seconds:
                    raise ShardingError(self._fail(self._verdict()))
                time.sleep(pause := min(1.3 * pause, 0.05))

    def _is_anyone_working(self, statuses: dict[int, _Status], beats: dict[int, int]) -> bool:
        is_working = any(status.is_working and status.beat != beats.get(rank) for rank, status in statuses.items())
        beats.update({rank: status.beat for rank, status in statuses.items()})
        return is_working

    def _first_difference(self, status: _Status) -> tuple[Step, Step] | None:
        """This rank's step and the other's."""
        with self._lock:
            first, last = self._steps[0][0], self._steps[-1][0]
            pairs = [(self._steps[step[0] - last - 1], step) for step in status.steps if first <= step[0] <= last]
        return next((pair for pair in pairs if pair[0][1] != pair[1][1]), None)

    def _is_wrong(self, statuses: dict[int, _Status]) -> bool:
        count = self._steps[-1][0]
        return any(s.fault or self._first_difference(s) or (s.ending and s.count < count) for s in statuses.values())

    def _verdict(self) -> str:
        """What has gone wrong, if the store shows anything."""
        statuses, (count, _, text) = self._read(self.ranks), self._steps[-1]
        if fault := next((status.fault for status in statuses.values() if status.fault), None):
            return fault
        doing: dict[str, list[int]] = collections.defaultdict(list)
        if differences := list(filter(None, map(self._first_difference, statuses.values()))):
            ours, _ = min(differences)
            for rank, status in statuses.items():
                steps = [ours] if rank == self._me else [step for step in status.steps if step[0] == ours[0]]
                doing[steps[0][2] if steps else "has not come so far"].append(rank)
            return (
                "\n  ".join(["ranks disagree:", *(f"{list_ranks(r)}: {what}" for what, r in doing.items())])
                + f"\n{_REMEDY}"
            )
        for rank, status in statuses.items():
            if status.count < count and rank != self._me:
                doing[status.ending or f"did not follow within {self.timeout_seconds:g} s"].append(rank)
        if not doing:
            return ""
        arrived = [rank for rank in self.ranks if not any(rank in ranks for ranks in doing.values())]
        lines = [f"{list_ranks(arrived)}: {text}", *(f"{list_ranks(ranks)}: {what}" for what, ranks in doing.items())]
        patience = "" if any(s.ending for s in statuses.values()) else " If a rank is only slow, raise FXSHARD_TIMEOUT."
        return "\n  ".join(["ranks wait in vain:", *lines]) + f"\n{_REMEDY}{patience}"

    def _known_fault(self) -> str:
        with contextlib.suppress(dist.DistError):
            if self._is_wrong(self._read(self.ranks)):
                return self._verdict()
        return ""

    def _explain_loss(self, error: Exception) -> str:
        if fault := self._known_fault():
            return fault
        reason, doing = str(error).splitlines()[0][:300], self._steps[-1][2]
        return f"another rank is gone, and may have been killed:\n  rank {self._me}: {doing}\n{reason}"

    def _fail(self, message: str) -> str:
        """From here on the ranks are out of step, so every step raises."""
        self._status.fault = self._status.fault or message or "ranks are out of step."
        with contextlib.suppress(dist.DistError):
            self._post()
        return self._status.fault

    def _watch(self) -> None:
        me, posted, waited_from, beats = self.ranks.index(self._me), 0, 0.0, dict[int, int]()
        neighbours = {self.ranks[me - 1], self.ranks[(me + 1) % len(self.ranks)]}
        slowest, queued_since = 0, None  # A neighbour's count, and since when a queued step has waited for it.
        with contextlib.suppress(dist.DistError):
            while not self._stopped.wait(_TICK_SECONDS) and self.is_live:
                count, since = self._steps[-1][0], self._inside_since or queued_since
                was_blocked, self._status.is_blocked = self._status.is_blocked, _is_in_torch_distributed()
                is_of_note = self._status.is_working or self._status.is_blocked or was_blocked
                if count == posted and since is None and not is_of_note:
                    continue
                if self._status.fault and since is not None:
                    # Nothing can interrupt a collective, so the process has to end, as it does under NCCL's watchdog.
                    _log.critical("fxshard: %s", self._status.fault)
                    os._exit(1)
                self._post()
                posted = count
                is_late = since is not None and time.monotonic() - max(since, waited_from) > self.timeout_seconds
                statuses = self._read(self.ranks if is_late else neighbours)
                if self.is_asynchronous:
                    before, slowest = slowest, min(statuses[rank].count for rank in neighbours)
                    is_queued = self._queued > slowest or (self._queued == count and self._is_wrong(statuses))
                    queued_since = ((before == slowest and queued_since) or time.monotonic()) if is_queued else None
                if is_late and self._is_anyone_working(statuses, beats):
                    waited_from = time.monotonic()
                elif (is_late or self._is_wrong(statuses)) and (verdict := self._verdict()):
                    self._fail(verdict)

    def _end(self) -> None:
        self._stopped.set()
        self._thread.join(4 * _TICK_SECONDS)
        error = getattr(sys, "last_value", None)
        self._status.ending = f"ended with {type(error).__name__}: {str(error).strip()[:300]}" if error else "has ended"
        # Where a rank hosts the store, that may be gone by now, and torch would complain aloud.
        if error or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or self._me == 0:
            with contextlib.suppress(dist.DistError):
                self._post()


class Alone:
    """For a rank that has no others."""

    timeout_seconds, count = DEFAULT_SECONDS, 0

    def step(self, what: str, line: str = "", detail: Callable[[], str] = str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def working(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def from_first(self, data: bytes) -> bytes:
        return data

    def absent_from_saving(self) -> str:
        return ""


_WATCHDOGS: weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Watchdog]] = weakref.WeakKeyDictionary()
_generations: collections.Counter[tuple[int, ...]] = collections.Counter()


def watchdog_of(ranks: tuple[int, ...]) -> Watchdog | Alone:
    if len(ranks) == 1 or not dist.is_initialized() or dist.get_backend() == "fake":
        return Alone()
    known, ranks = _WATCHDOGS.setdefault(dist.group.WORLD, {}), tuple(sorted(ranks))
    if ranks not in known:
        # A store may outlive a process group, and `torchrun`'s outlives a restart.
        _generations[ranks] += 1
        name = (os.environ.get("TORCHELASTIC_RESTART_COUNT"), _generations[ranks], zlib.crc32(repr(ranks).encode()))
        known[ranks] = Watchdog(ranks, dist.PrefixStore(f"fxshard{name}", default_store()))
    return known[ranks]
