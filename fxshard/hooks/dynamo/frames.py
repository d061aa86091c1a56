"""Decides where Dynamo starts a graph and what goes into one, and learns where it has had to stop."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch._dynamo import trace_rules
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    TorchInGraphFunctionVariable,
)
from torch._dynamo.variables.builder import wrap_fx_proxy

from fxshard._torch.compiling import refusals
from fxshard.hooks.dynamo.scope import wrap_own

_COMPILED_FILES = set(map(inspect.getfile, (nn.Sequential, nn.Transformer, nn.Embedding, nn.RNN)))
_MOST_GRAPHS = 256  # For one such `forward`, which the modules of all models share.


def compile_containers() -> None:
    """Lets Dynamo start a graph in those of torch's modules that hold a table or several layers, as in a user's own.

    A single layer is left to eager ops, whose results stay split however small they are.
    """

    def convert(original: Callable[..., Any], self: Any, frame: Any, *args: Any) -> Any:
        if not _is_containers(frame.f_code):
            return original(self, frame, *args)
        with torch._dynamo.config.patch(recompile_limit=max(_MOST_GRAPHS, torch._dynamo.config.recompile_limit)):
            return original(self, frame, *args)

    wrap_own(trace_rules, "check", lambda check, code, *a, **k: not _is_containers(code) and check(code, *a, **k))
    wrap_own(CatchErrorsWrapper, "__call__", convert)


def _is_containers(code: object) -> bool:
    if code is nn.MultiheadAttention.forward.__code__:  # Its file has the activations too.
        return True
    return inspect.iscode(code) and code.co_filename in _COMPILED_FILES and "forward" in code.co_name


def on_graph_breaks(notify: Callable[[CodeType, list[Any], list[str]], None]) -> None:
    """Calls `notify` before a frame runs that is not one graph, with the objects that it names and the causes."""

    def convert(original: Callable[..., Any], self: Any, frame: Any, *args: Any) -> Any:
        before, result = refusals(), original(self, frame, *args)
        if causes := [cause for cause, count in refusals().items() if count != before.get(cause)]:
            notify(frame.f_code, [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)], causes)
        return result

    wrap_own(CatchErrorsWrapper, "__call__", convert)


def call_instead(replacements: Mapping[Any, Callable[..., Any]]) -> None:
    """Makes Dynamo's graphs call each replacement, untraced, in place of one of torch's functions."""

    def call(trace: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (replacement := replacements.get(self.value)) is None:
            return trace(self, tx, args, kwargs)
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", replacement, *proxy_args_kwargs(args, kwargs)))

    wrap_own(TorchInGraphFunctionVariable, "call_function", call)
