"""Says how long work is going, and keeps its deadline."""

from __future__ import annotations

import logging
import math
import time

_log = logging.getLogger("fxshard.progress")
_PATIENCE_SECONDS = 30.0


class Progress:
    def __init__(self, limit_seconds: float = math.inf) -> None:
        self._started, self._limit_seconds = time.monotonic(), limit_seconds
        self.is_cut_short = False  # By something other than the deadline.

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._started + self._limit_seconds - time.monotonic())

    def report(self, news: str) -> None:
        """Logs progress, quietly at first, and by default once a user may wonder what is happening."""
        seconds = time.monotonic() - self._started
        _log.log(
            logging.WARNING if seconds > _PATIENCE_SECONDS else logging.INFO, "fxshard: %s (%.0f s)", news, seconds
        )
