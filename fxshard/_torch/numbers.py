"""Arithmetic on sizes that may be symbolic, which adds no needless guards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch

from fxshard._torch.symbols import evaluate_formula, expression_of, hint_of, size_named

_Function = TypeVar("_Function", bound=Callable[..., Any])


def hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else hint_of(size)


def guess(size: int | torch.SymInt) -> int:
    """Returns a size for weighing costs. One that depends on data counts as 1."""
    return size if isinstance(size, int) else size.node.hint or 1


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Returns whether two sizes are known to be equal. Use it only for shortcuts, since it may miss an equality."""
    pairs = list(zip(first, second, strict=False))
    return len(first) == len(second) and all(hint(a) == hint(b) for a, b in pairs) and all(a == b for a, b in pairs)


def gcd(first: Any, second: Any) -> Any:
    """Returns the greatest common divisor, or for symbolic sizes a divisor that they always have in common."""
    if isinstance(first, int) and isinstance(second, int):
        return math.gcd(first, second)
    sizes = (first, second)
    common = sympy.gcd(*(size if isinstance(size, int) else expression_of(size) for size in sizes))
    like = next(size for size in sizes if not isinstance(size, int))
    return evaluate_formula({symbol: size_named(like, symbol) for symbol in common.free_symbols}, common)


def lcm(first: Any, second: Any) -> Any:
    return quotient(first, gcd(first, second)) * second


def quotient(multiple: Any, divisor: Any) -> Any:
    """Returns the exact quotient, as a plain int wherever it does not depend on any symbol."""
    quotient = multiple // divisor
    return quotient if isinstance(quotient, int) or expression_of(quotient).free_symbols else hint(quotient)


def window_of(size: Any, start: Any, stop: Any, step: Any) -> tuple[int, int]:
    """Returns where `range(size)[start:stop:step]` starts, and its length. `step` is positive."""

    def within(index: Any) -> Any:
        if index < 0:
            return max(index + size, 0)
        # At the size itself both answers are right, so each takes the guard that allows it.
        return size if hint(index) >= hint(size) and index >= size else index if index <= size else size

    start, stop = 0 if start is None else within(start), size if stop is None else within(stop)
    return start, (stop - start + step - 1) // step if stop > start else 0


def cached(entries: int) -> Callable[[_Function], _Function]:
    """Caches results as `lru_cache` does, but skips calls with symbolic sizes, which have no hash."""

    def decorate(function: Any) -> Any:
        remembering = functools.lru_cache(entries)(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return remembering(*args, **kwargs)
            except TypeError:
                return function(*args, **kwargs)

        return call

    return decorate
