"""Quantities as people write and read them."""

from __future__ import annotations

import contextlib
import datetime
import numbers
import re
from collections.abc import Sequence
from typing import Any

_PREFIXES = {"": 1} | {p + i: (1024 if i else 1000) ** n for n, p in enumerate("kmgtp", start=1) for i in ("", "i")}
_UNITS: dict[str, dict[str, float]] = {
    "bytes": {prefix + end: scale for prefix, scale in _PREFIXES.items() for end in ("b", "", "byte", "bytes")},
    "bytes_per_second": {f"{p}b/s": n for p, n in _PREFIXES.items()}
    | {f"{p}bit/s": n / 8 for p, n in _PREFIXES.items()},
    "flops_per_second": {f"{p}flop{end}": n for p, n in _PREFIXES.items() for end in ("s", "/s", "s/s")},
    "seconds": {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9}
    | dict.fromkeys(("sec", "secs", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_EXAMPLES = {"bytes": "60GiB", "bytes_per_second": "450 GB/s", "flops_per_second": "67 TFLOPS", "seconds": "20 us"}


def quantity(value: Any, kind: str = "", may_be_zero: bool = False) -> float:
    """Parses a positive number, or text with a unit of that `kind`. The message of its ValueError goes after a name."""
    number = value.total_seconds() if kind == "seconds" and isinstance(value, datetime.timedelta) else value
    if kind and isinstance(value, str) and (match := re.fullmatch(r"\s*([\d._]+(?:[eE][-+]?\d+)?)\s*(\S*)\s*", value)):
        if re.fullmatch(r"[KMGTP]b/s", match[2]):
            raise ValueError(f"is {value!r}, which may mean bits. Write {match[2][0]}B/s or {match[2][0]}bit/s.")
        with contextlib.suppress(KeyError, ValueError):
            number = float(match[1]) * (_UNITS[kind][match[2].casefold()] if match[2] else 1)
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)  # NumPy's are `Real` too.
    if (
        not is_number
        or not 0 <= (number if isinstance(number, int) else float(number)) < 1e300
        or not (number or may_be_zero)
    ):
        example = f", or text such as {_EXAMPLES[kind]!r}" if kind else ""
        raise ValueError(f"is {brief(value)}. Use a positive number{example}.")
    return float(number)


def brief(value: Any) -> str:
    return type(value).__name__ if isinstance(value, list | dict) else repr(value)[:60]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def format_seconds(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("s", 1), ("ms", 1e-3)) if seconds >= size), ("us", 1e-6))
    return f"{seconds / size:.{1 if seconds >= 10 * size else 2}f} {unit}"


def format_bytes(nbytes: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{round(nbytes)} B"
