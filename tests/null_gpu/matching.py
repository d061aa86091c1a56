"""Matches each NCCL call with its peers' calls, through a file that the ranks of a communicator map.

Calls that differ would hang NCCL or corrupt what it sends. Here the rank that makes the later one is refused.
"""

import os
import zlib

import numpy as np

_KEPT = 4096  # How far one rank may run ahead of another and still be checked.


class Mismatch(RuntimeError):
    pass


class Logs:
    """Each rank logs its collectives, and its sends and receives for each peer. A log starts with its length."""

    def __init__(self, path, rank, size):
        self._rank, self._size, shape = rank, size, (size, 1 + 2 * size, 1 + _KEPT)
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            file.truncate(8 * np.prod(shape))
            self._logs = np.asarray(np.memmap(file, np.int64, "r+", shape=shape))

    def _pair(self, name, peer):
        """This rank's log, and those that must match it."""
        me, logs = self._rank, self._logs
        if name not in ("send", "recv"):
            return logs[me, 0], {rank: logs[rank, 0] for rank in range(self._size) if rank != me}
        own, other = (1, 2) if name == "send" else (2, 1)
        return logs[me, 2 * peer + own], {peer: logs[peer, 2 * me + other]}

    def add(self, call):
        own, others = self._pair(call.name, call.argument)
        is_transfer, number = call.name in ("send", "recv"), int(own[0])
        facts = (call.count, call.dtype) if is_transfer else (call.name, call.count, call.dtype, call.argument)
        own[1 + number % _KEPT] = signature = zlib.crc32(repr(facts).encode())
        own[0] = number + 1
        for rank, log in others.items():
            if number < log[0] < number + _KEPT and log[1 + number % _KEPT] != signature:
                raise Mismatch(f"null GPU: NCCL's call {number} is {call} here, and another on rank {rank}.")

    def has_unmatched(self):
        pairs = [self._pair(name, peer) for name in ("collective", "send", "recv") for peer in range(self._size)]
        return any(log[0] < own[0] for own, others in pairs for log in others.values())
