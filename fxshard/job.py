"""The one owner of what fxshard keeps between calls, and of its hooks in other libraries."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])
CLOSED = (
    "this was sharded or compiled in a job that has been closed. Take a full_state_dict before Job.close(), and load "
    "it into a new model."
)


class Job:
    """This process's use of fxshard: its meshes, its checks of the other ranks, and its hooks in other libraries.

    A job starts when fxshard is first used, and ends with the process unless it is closed.
    """

    _current: ClassVar[Job | None] = None
    _resets: ClassVar[list[Callable[[], None]]] = []

    def __init__(self) -> None:
        self._closing = contextlib.ExitStack()
        self.hooks: list[str] = []
        """The names of all that fxshard has changed in torch and other libraries so far."""

    @staticmethod
    def current() -> Job:
        """Returns the open job, and starts one if there is none."""
        Job._current = Job._current or Job()
        return Job._current

    @staticmethod
    def close() -> None:
        """Compares the ranks once more, undoes every hook, and destroys the process group if fxshard made it.

        Every rank must call it. The job's sharded tensors and compiled callables stop working, so take a
        `full_state_dict` first. The next use of fxshard starts a new job.
        """
        try:
            Job.current()._closing.close()
        finally:
            Job._current = None
            for reset in Job._resets:
                reset()


def per_job(function: _Function) -> _Function:
    """Runs `function` once for given arguments, and keeps the result until the job is closed."""
    Job._resets.append((cached := functools.cache(function)).cache_clear)
    return cast(_Function, cached)


@per_job
def warn_once(message: str) -> None:
    logging.getLogger("fxshard").warning("%s", message)


def on_close(undo: Callable[[], Any], hook: str = "") -> None:
    """Calls `undo` when the job is closed, in reverse order. `hook` names the change that it undoes."""
    Job.current()._closing.callback(undo)
    Job.current().hooks += [hook] * bool(hook)


def at_end(end: Callable[[], None]) -> None:
    """Calls `end` when the job is closed, or else when the process exits."""
    on_close(atexit.register(end))
    on_close(functools.partial(atexit.unregister, end))
