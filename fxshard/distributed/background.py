"""Runs compiled code on a GPU's second stream, so that the first one computes while its collectives are under way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard.distributed.stopwatch import Sent, Stopwatch, timed_wait

_GATHERS = Sent("gathers of a stage's weights", "", 0)


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_in_background(
    code: Callable[[list[Any]], Sequence[torch.Tensor]], *inputs: Any
) -> Callable[[], Sequence[torch.Tensor]]:
    """Queues `code` after all work so far. Returns a function that makes later work wait for it, and gives its results.

    The memory of those is the second stream's again once they are freed. That is safe, since it only ever works here,
    after their readers.
    """
    stream, watch = _stream(torch.cuda.current_device()), Stopwatch.current
    stream.wait_stream(torch.cuda.current_stream())
    Stopwatch.current = None  # Only the wait holds anything up.
    try:
        with torch.cuda.stream(stream):
            results = code(list(inputs))
    finally:
        Stopwatch.current = watch
    return timed_wait(functools.partial(_await, stream.record_event(), results, inputs), _GATHERS)


def _await(done: torch.cuda.Event, results: Sequence[torch.Tensor], inputs: object) -> Sequence[torch.Tensor]:
    """`inputs` must live until here, or else the allocator could hand their memory out while they are read."""
    torch.cuda.current_stream().wait_event(done)
    return results
