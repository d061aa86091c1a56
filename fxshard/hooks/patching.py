"""Replaces attributes of other libraries until the job is closed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fxshard.errors import ShardingError
from fxshard.job import on_close

_INHERITED = object()


def replace(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute of a module or a class. Raises if there is none, which means that its library has changed."""
    path = f"{owner.__module__}.{owner.__qualname__}.{name}" if isinstance(owner, type) else f"{owner.__name__}.{name}"
    if not hasattr(owner, name):
        raise ShardingError(f"fxshard needs {path}, which this release of that library lacks. Install an earlier one.")
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    on_close(lambda: delattr(owner, name) if before is _INHERITED else setattr(owner, name, before), path)


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes a function or a method call `wrapper`, with the original as the first argument."""
    original: Any = getattr(owner, name, None)
    replace(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))
