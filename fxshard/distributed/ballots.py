"""Makes all ranks run a call that has collectives in the same way: eagerly, by recording a CUDA graph, or by replay.

NCCL requires that, and that a replay is of the graphs which the ranks recorded together. Inductor decides on each rank
alone, from addresses and from which results are still alive. So before each such call the hosts compare their
decisions, which waits for no GPU. If they differ, all run the call eagerly, and record it anew at a later one.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from fxshard.distributed.tallies import Tallies
from fxshard.distributed.watchdog import Alone, Watchdog
from fxshard.hooks.cuda_graphs import EAGER, call_with_ballot
from fxshard.job import per_job

_log = logging.getLogger("fxshard")
_MOST_DISPUTES = 8  # Each leaves a recorded graph behind.


class _Box:
    """The votes of one set of ranks, on all of their graphs."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self.calls = watchdog, 0
        self._tallies = Tallies(watchdog, dist.PrefixStore("ballots", watchdog.store))

    def is_shared(self, way: int) -> bool:
        number, self.calls = self.calls, self.calls + 1
        with self._watchdog.using_store():
            tally = self._tallies.of(number)
            tally.post(number, vote := _scrambled(way))
            return tally.is_alike(number, vote)


def _scrambled(way: int) -> int:
    """Hashes a vote. The store adds the votes up, and the mean of different ones must not equal one of them."""
    return int.from_bytes(hashlib.blake2b(str(way).encode(), digest_size=4).digest(), "little")


_box_of = per_job(_Box)


@dataclass
class _Ballot:
    graph: _VotedGraph
    number: int

    def is_shared(self, way: int) -> bool:
        return self.graph.is_shared(way)


class _VotedGraph:
    def __init__(self, compiled: Callable[[Any], Any], watchdog: Watchdog) -> None:
        self._compiled, self._box, self._disputes = compiled, _box_of(watchdog), 0
        self._is_first = watchdog.me == watchdog.ranks[0]

    def __call__(self, inputs: Any) -> Any:
        return call_with_ballot(self._compiled, inputs, _Ballot(self, self._box.calls))

    def is_shared(self, way: int) -> bool:
        if self._disputes >= _MOST_DISPUTES:
            return way == EAGER
        if self._box.is_shared(way):
            return True
        self._disputes += 1
        if self._disputes == _MOST_DISPUTES and self._is_first:
            _log.warning(
                "A graph runs without CUDA graphs from now on, since ranks keep differing in whether they can replay "
                "it. That happens if only some keep a result of the last call, or move a weight. Keep a clone instead."
            )
        return False


def deciding_together(compiled: Callable[[Any], Any], watchdog: Watchdog | Alone) -> Callable[[Any], Any]:
    """Wraps a CUDA graph with collectives, so that the watchdog's ranks all record or replay it together."""
    return _VotedGraph(compiled, watchdog) if isinstance(watchdog, Watchdog) else compiled
