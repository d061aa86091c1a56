"""Raises where Python state that a custom function's backward reads has changed since forward, when it was traced."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from fxshard._torch.dynamo import BackwardRead, traced_globals, without_dynamo
from fxshard.errors import ShardingError
from fxshard.ir.graph import leaves


def watching_state(run: Callable[..., Any], reads: Collection[BackwardRead]) -> Callable[..., Any]:
    """Returns `run` with that check on its results. Call it while the frame is being compiled."""
    if not reads:
        return run
    frame_globals, codes = traced_globals(), {read: compile(read.expression, "<state>", "eval") for read in reads}

    def watched(*args: Any) -> Any:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_globals is not frame_globals:
            frame = frame.f_back
        scope = {"G": frame_globals, "L": {} if frame is None else frame.f_locals}
        checks, results = list(_checks(codes, scope)), run(*args)
        nodes = {tensor.grad_fn for tensor in leaves(torch.Tensor, results) if all(tensor is not a for a in args)}
        for node in nodes - {None} if checks else ():
            node.register_prehook(functools.partial(_compare, checks))
        return results

    return watched


_Check = tuple[str, Callable[[], Any], list[Any]]  # A name, how to find its object, and what that held in forward.


def _checks(codes: dict[BackwardRead, Any], scope: dict[str, Any]) -> Iterator[_Check]:
    for read, code in codes.items():
        own = {**scope, "L": {name: scope["L"][name] for name in code.co_consts if name in scope["L"]}}
        with contextlib.suppress(NameError, LookupError):  # It is reached through one of Dynamo's own helpers.
            value = eval(code, own)
            if isinstance(value, float | int | str | list | dict | torch.Tensor | None):
                find = (lambda kept=value: kept) if read.is_kept else functools.partial(eval, code, own)
                yield read.expression, find, _contents(value)


def _contents(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else [*value] if isinstance(value, list) else [value]


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(now, float | int | str) and type(now) is type(before) and now == before)


@without_dynamo
def _compare(checks: list[_Check], _: Any) -> None:
    for name, find, before in checks:
        if len(now := _contents(find())) != len(before) or not all(map(_is_same, now, before)):
            raise ShardingError(
                f"{name} has changed since forward, and the backward of a custom autograd.Function reads it. Compiled "
                "code took it as it was then. Set it before forward, or put torch.compiler.disable on that call."
            )
