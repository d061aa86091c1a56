"""The life of a server: listening, loading, compiling, serving, and ending on all ranks together."""

from __future__ import annotations

import contextlib
import gc
import logging
import signal
import threading
import time
from collections.abc import Iterator

import torch

from fxshard.distributed.launch import own_device
from fxshard.distributed.world import world_for
from fxshard.errors import ShardingError
from fxshard.serving.api import application
from fxshard.serving.engine import Engine, load
from fxshard.serving.listening import Listener

_LOOK_SECONDS, _PROGRESS_SECONDS = 0.5, 10.0
_log, _progress = logging.getLogger("fxshard.serving"), logging.getLogger("fxshard.progress")


def serve(
    name: str,
    dtype: torch.dtype | None,
    *,
    host: str,
    port: int,
    max_length: int | None,
    max_requests: int,
    cache_tokens: int | None,
) -> None:
    """Serves until any rank gets SIGTERM or SIGINT. Every rank must call it."""
    world = world_for(None, own_device(None))
    logging.getLogger("fxshard").setLevel(logging.WARNING)
    for log in (_log, _progress):
        log.setLevel(logging.WARNING if world.number else logging.INFO)
    listener, _ = world.together("serve", lambda: None if world.number else Listener(host, port, max_requests))
    with _stage(f"loading {name}", listener):
        model = load(name, dtype, max_length, world)
    with _stage(f"compiling for {world.mesh.size} ranks", listener):
        engine = Engine(model, max_length, max_requests, cache_tokens)
    manager, is_signalled = engine.manager, threading.Event()
    status, followers = manager.background_thread_status, manager.distributed_helper
    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: is_signalled.set())
        gc.freeze()  # A collection would otherwise walk all that compiling has left, in the middle of a step.
        if listener is not None:
            listener.open(application(name, engine), engine.max_length)
            room = f"requests of up to {engine.max_length} tokens and a cache of {engine.cache_tokens}"
            _log.info("Ready at http://%s:%d/v1, with %s.", f"[{host}]" if ":" in host else host, port, room)
        while manager.is_running() and not (is_signalled.is_set() or followers.asked_to_finish.is_set()):  # type: ignore[attr-defined]
            time.sleep(_LOOK_SECONDS)
        if listener is not None:
            listener.close()
        else:  # The first rank ends the loop, once its requests are done.
            status.request_stop(status.FLUSH_AND_STOP, followers.global_rank)
            manager.join(time.perf_counter())
    finally:
        if manager.is_running():
            manager.stop(hard_stop=True)
    if status.fatal_error is not None:
        raise ShardingError(f"the server has stopped on rank {followers.global_rank}: {status.fatal_error}")
    _log.info("Stopped.")


@contextlib.contextmanager
def _stage(what: str, listener: Listener | None) -> Iterator[None]:
    """Tells the log and `/health` what takes the time."""
    if listener is not None:
        listener.stage = what
    started, is_done = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_done.wait(_PROGRESS_SECONDS):
            _progress.info("Still %s, after %.0f s.", what, time.monotonic() - started)

    _progress.info("%s%s.", what[0].upper(), what[1:])
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
