"""The time and the memory that a step takes."""

from __future__ import annotations

import ctypes
import platform
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from fxshard.distributed.world import World

_ROUNDS, _ROUND_SECONDS = 3, 0.1
_MOST_CALLS = 20  # In a round.


def seconds_of(step: Callable[[], Any], world: World) -> float:
    """Returns a step's median time over rounds. Within one, the host can run ahead of a GPU as it does in a job."""
    synchronize, calls, rounds = torch.get_device_module(world.device_type).synchronize, 1, []
    for _ in range(1 + _ROUNDS):
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            step()
        synchronize()
        rounds.append(max(world.gather((time.perf_counter() - started) / calls, "times a check")))
        calls = max(1, min(_MOST_CALLS, round(_ROUND_SECONDS / rounds[-1])))
    return statistics.median(rounds[1:])


class _MallocInfo(ctypes.Structure):
    _fields_: ClassVar = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


def peak_bytes_of(step: Callable[[], Any], world: World, held_bytes: int) -> int | None:
    """Returns a step's peak, or None. A CPU's is `held_bytes` plus the most that the step adds to glibc's heap."""
    if world.device_type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        step()
        return torch.cuda.max_memory_allocated()
    if platform.libc_ver()[0] != "glibc" or (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        step()  # Other ranks may be able to.
        return None
    mallinfo.restype = _MallocInfo

    def in_use() -> int:
        heap = mallinfo()
        return heap.uordblks + heap.hblkhd

    samples, is_done = [in_use()], threading.Event()

    def sample() -> None:
        while not is_done.wait(1e-3):
            samples.append(in_use())

    (sampler := threading.Thread(target=sample)).start()
    try:
        step()
    finally:
        is_done.set()
        sampler.join()
    return held_bytes + max(samples) - samples[0]
