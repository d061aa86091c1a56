"""Remembers a rank's past steps, so that only new or unusual ones make the ranks meet."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Hashable
from typing import Any

_MOST_KNOWN, _LONG_PAST = 1 << 16, 256


def note(known: set[Any], key: Any) -> bool:
    """Adds `key` to a set of bounded size, and returns whether it was new."""
    if key in known:
        return False
    if len(known) > _MOST_KNOWN:
        known.clear()
    known.add(key)
    return True


class Habits:
    """Which step has followed which. Ranks share their past, so at most one next step can be the usual one."""

    def __init__(self) -> None:
        self._past: collections.deque[int] = collections.deque([0], _LONG_PAST)
        self._next: dict[Hashable, int | None] = {}  # None if there have been several.

    def take(self, what: str) -> bool:
        """Notes a step, and returns whether no other has ever followed the last step, or the recent ones."""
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
