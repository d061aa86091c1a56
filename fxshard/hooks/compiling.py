"""Hooks in `torch.compile`, which tells a backend nothing until Dynamo has a graph for it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import EntryPoint
from typing import Any

import torch
from torch._dynamo.backends import registry
from torch._dynamo.eval_frame import OptimizedModule

from fxshard.hooks.patching import replace
from fxshard.job import on_close

AroundCalls = Callable[[], AbstractContextManager[Any]]


def on_torch_compile(backend: Callable[..., Any], notify: Callable[[Any, dict[str, Any]], AroundCalls]) -> None:
    """Calls `notify` with each model or function that is compiled for `backend`, and its options.

    Its result makes a context for each call. This also catches the `torch.compile` that is loading the backend.
    """

    def set_attribute(wrapper: Any, name: str, value: Any) -> None:
        object.__setattr__(wrapper, name, value)
        if name == "compiler_fn" and value is backend:
            frame = sys._getframe(1)
            while frame.f_back is not None and frame.f_code is not inspect.unwrap(torch.compile).__code__:
                frame = frame.f_back
            wrapper.backend_ctx_ctor = notify(frame.f_locals.get("model"), frame.f_locals.get("options") or {})

    replace(torch._TorchCompileWrapper, "__setattr__", set_attribute)
    on_close(functools.partial(_forget, "fxshard"))


def around_forwarded_methods(around: Callable[[torch.nn.Module, str], AbstractContextManager[Any] | None]) -> None:
    """Surrounds the methods that a compiled module passes on to the original one. `around` may decline with None."""
    original = OptimizedModule.__getattr__

    def get_attribute(compiled: Any, name: str) -> Any:
        value = original(compiled, name)
        if (
            name.startswith("_")
            or not inspect.ismethod(value)
            or sys._getframe(1).f_globals["__name__"][:6] == "torch."
        ):
            return value
        if (context := around(compiled._orig_mod, name)) is None:
            return value
        return functools.wraps(value)(context(value))  # type: ignore[operator]

    replace(OptimizedModule, "__getattr__", get_attribute)


def _forget(name: str) -> None:
    """Drops Dynamo's graphs, and makes the next `torch.compile` load the backend's entry point again."""
    torch.compiler.reset()
    registry._COMPILER_FNS.pop(name, None)
    registry._BACKENDS[name] = EntryPoint(name, f"{name}.backend:compile_graph", "torch_dynamo_backends")
