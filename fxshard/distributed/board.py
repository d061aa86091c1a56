"""What ranks post in the store for each other's watchdogs, and how they wait on the host.

A rank follows only its two neighbours and two keys that all share, so its requests do not grow with the job.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from fxshard.errors import UsageError
from fxshard.formats.units import quantity

DEFAULT_SECONDS = 600.0
_ALARM, _WORK = "alarm", "work"
_POLLS_PER_SECOND = 2000  # From all ranks together, in a long wait.

Step = tuple[int, int, str]  # Its number, a checksum of it and all before it, and what it does.


def timeout_seconds() -> float:
    try:
        return quantity(os.environ.get("FXSHARD_TIMEOUT", DEFAULT_SECONDS), "seconds")
    except ValueError as fault:
        raise UsageError(f"FXSHARD_TIMEOUT {fault}") from None


def polls(ranks: int) -> Iterator[float]:
    """Yields the seconds waited so far, with pauses in between that make a wait at most an eighth longer."""
    started, longest = time.monotonic(), min(max(0.02, ranks / _POLLS_PER_SECOND), 0.5)
    while True:
        yield (waited := time.monotonic() - started)
        time.sleep(min(5e-5 + waited / 8, longest))


@dataclass
class Status:
    rank: int
    steps: Sequence[Step] = field(default_factory=list)
    beat: int = 0  # Rises with each post.
    is_blocked: bool = False  # In a collective of the user's own.
    ending: str | None = None
    fault: str | None = None

    @property
    def count(self) -> int:
        return self.steps[-1][0] if self.steps else 0


def neighbours_of(me: int, ranks: Sequence[int]) -> list[int]:
    """Returns a rank's neighbours in a ring. If any two ranks are in different steps, then some two neighbours are."""
    place = ranks.index(me)
    return sorted({ranks[place - 1], ranks[(place + 1) % len(ranks)]} - {me})


class Board:
    def __init__(self, store: dist.Store, me: int, ranks: Sequence[int]) -> None:
        self._store, self.neighbours = store, neighbours_of(me, ranks)
        # Asking for a key that is not there would block.
        for rank in (me, *self.neighbours):
            store.compare_set(str(rank), "", _text(Status(rank)))
        store.compare_set(_ALARM, "", "null")
        store.add(_WORK, 0)

    def post(self, status: Status) -> None:
        """Publishes this rank's status. A fault, or else the first ending, reaches every rank."""
        self._store.set(str(status.rank), text := _text(status))
        if status.fault:
            self._store.set(_ALARM, text)
        elif status.ending:
            self._store.compare_set(_ALARM, "null", text)

    def note_work(self) -> None:
        """Tells the others that this rank is alive, and busy with something that they should wait for."""
        self._store.add(_WORK, 1)

    def look(self) -> tuple[dict[int, Status], int]:
        """Returns the statuses of the neighbours and of a rank that has failed or ended, and the count of work."""
        work, *posts = map(json.loads, self._store.multi_get([_WORK, _ALARM, *map(str, self.neighbours)]))
        return {post["rank"]: Status(**post) for post in posts if post}, work

    def read(self, ranks: Iterable[int]) -> dict[int, Status]:
        """Returns the statuses of any ranks, to explain a fault."""
        keys = list(map(str, ranks))
        posted = keys if self._store.check(keys) else [key for key in keys if self._store.check([key])]
        posts = dict(zip(posted, self._store.multi_get(posted) if posted else (), strict=True))
        return {int(key): Status(**json.loads(posts[key])) if key in posts else Status(int(key)) for key in keys}


def _text(status: Status) -> str:
    return json.dumps(vars(status))
