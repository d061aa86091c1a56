"""Makes compiled code ask a `functools.lru_cache`. Dynamo would trace the function behind it, and compute it anew."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.variables import (
    SymNodeVariable,
    VariableTracker,
    functions,
    misc,
)

from fxshard._torch.dynamo import (
    never_compiled,
    without_dynamo,
)
from fxshard.hooks.dynamo.scope import break_graph, wrap_own

_DRAWN: dict[torch.Generator, torch.Tensor] = {}


def ask_caches() -> None:
    wrap_own(functions.WrapperUserFunctionVariable, "call_function", _trace_wrapper)
    wrap_own(misc.LoggingLoggerVariable, "call_method", _trace_logger)
    wrap_own(CatchErrorsWrapper, "__call__", _keep_draws)


class _CachedCall:
    """Stands for a call of a cached function. Dynamo reads `result` in every call, for its guards and its inputs."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = without_dynamo(call)

    @never_compiled
    def __getattr__(self, name: str) -> Any:
        if name != "result":
            raise AttributeError(name)
        return self._call()


def _trace_wrapper(trace: Callable[..., Any], self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Leaves torch's own cached functions alone, which are written to be traced through."""
    wrapped = getattr(self.wrapper_obj, self.attr_to_trace)
    is_torchs = inspect.isfunction(wrapped) and wrapped.__module__.startswith("torch.")
    if is_torchs or not hasattr(self.wrapper_obj, "cache_info"):
        return trace(self, tx, args, kwargs)
    return _call_cached(self.wrapper_obj, tx, [*self.self_args(), *args], kwargs)


def _trace_logger(trace: Callable[..., Any], self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Lets a cached method of a logger, which says a thing once, pass without a graph break."""
    if hasattr(getattr(self.value, name, None), "cache_info"):
        return _call_cached(getattr(self.value, name), tx, args, kwargs)
    return trace(self, tx, name, args, kwargs)


def _call_cached(cached: Callable[..., Any], tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def constant(argument: Any) -> Any:
        if tx.one_graph or not isinstance(argument.realize(), SymNodeVariable):
            with contextlib.suppress(NotImplementedError, torch._dynamo.exc.Unsupported):
                return argument.guard_as_python_constant()
        break_graph("A cached function takes a value that changes", f"{cached.__qualname__} has to ask its cache.")

    values, named = map(constant, args), {key: constant(arg) for key, arg in kwargs.items()}
    call = _CachedCall(functools.partial(cached, *values, **named))
    source = AttrSource(GlobalSource(tx.output.install_global("__cached_call", call)), "result")
    generators = [torch.default_generator, *torch.cuda.default_generators]
    before = [each.get_state() for each in generators]
    try:
        result = call.result
    except Exception as error:  # The program may catch it.
        break_graph("A cached function raises", repr(error))
    pairs = zip(generators, before, strict=True)
    _DRAWN.update((each, state) for each, old in pairs if not (state := each.get_state()).equal(old))
    return VariableTracker.build(tx, result, source)


def _keep_draws(convert: Callable[..., Any], *args: Any) -> Any:
    """Dynamo rewinds the generators after tracing, but what a cached function has drawn meanwhile stays in use."""
    try:
        return convert(*args)
    finally:
        while _DRAWN:
            torch.Generator.set_state(*_DRAWN.popitem())
