"""What `torch.compile` does to a module, and Dynamo's settings and counters."""

from __future__ import annotations

import contextlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.fx.experimental._config
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters

from fxshard._torch.dynamo import IN_OWN_CALL

MODULE_CALL = torch.nn.Module._call_impl.__code__
_SETTINGS = torch._dynamo.config._make_closure_patcher(
    skip_fwd_side_effects_in_bwd_under_checkpoint=True, skip_nnmodule_hook_guards=False, allow_rnn=True
)


def module_of(compiled: Any) -> torch.nn.Module | None:
    """Returns the module behind what `torch.compile` was given, if that is a module or a method of one."""
    owner = getattr(compiled, "__self__", compiled)
    return getattr(owner, "_orig_mod", owner) if isinstance(owner, torch.nn.Module) else None


def has_been_traced(code: types.CodeType) -> bool:
    """Returns whether Dynamo has seen a function since it was last reset."""
    return code in torch._dynamo.convert_frame.input_codes


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return model._orig_mod if isinstance(model, OptimizedModule) else model


def is_compiled_in_place(model: torch.nn.Module) -> bool:
    return model._compiled_call_impl is not None or hasattr(vars(model).get("forward"), "_torchdynamo_orig_callable")


def forward_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    return module._forward_hooks


def replace_call(model: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Makes calling `model` run `call`, as `Module.compile` does. A copy or a pickle of the model leaves it out."""
    model._compiled_call_impl = call


def call_module(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a module with its hooks, bypassing whatever has replaced its call."""
    return model._call_impl(*args, **kwargs)


def own_copy(function: Any) -> types.FunctionType:
    """Copies a function with a new code object, since Dynamo keeps and counts graphs on that."""
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@contextlib.contextmanager
def dynamo_settings() -> Iterator[None]:
    """Makes Dynamo guard on module hooks, and compile RNNs and checkpointed layers that have side effects."""
    undo, token = _SETTINGS(), IN_OWN_CALL.set(True)
    try:
        yield
    finally:
        IN_OWN_CALL.reset(token)
        undo()


def symbolic_sizes() -> AbstractContextManager[Any]:
    """Makes sizes symbolic from the first graph on, even equal ones apart. Sizes of 1 still get their own graphs."""
    stack, config = contextlib.ExitStack(), torch._dynamo.config
    stack.enter_context(config.patch(assume_static_by_default=False, recompile_limit=max(config.recompile_limit, 32)))
    stack.enter_context(torch.fx.experimental._config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    return stack


@contextlib.contextmanager
def hooks_removed(model: torch.nn.Module, package: str) -> Iterator[None]:
    """Removes, within the context, the forward hooks that were defined in `package`."""
    tables = [hooks for module in model.modules() for hooks in (module._forward_pre_hooks, module._forward_hooks)]
    saved = [(hooks, dict(hooks)) for hooks in tables if hooks]
    for hooks, before in saved:
        for key in (key for key, hook in before.items() if getattr(hook, "__module__", "").startswith(package)):
            del hooks[key]
    try:
        yield
    finally:
        for hooks, before in saved:
            hooks.clear()
            hooks.update(before)


@contextlib.contextmanager
def parameters_replaced(model: torch.nn.Module, cls: type, convert: Callable[[Any], torch.Tensor]) -> Iterator[None]:
    """Converts, within the context, the parameters and buffers that are instances of `cls`. Tied ones stay tied."""
    tables: list[Any] = [table for module in model.modules() for table in (module._parameters, module._buffers)]
    slots = [(table, name, tensor) for table in tables for name, tensor in table.items() if isinstance(tensor, cls)]
    converted = {key: convert(tensor) for key, tensor in {id(tensor): tensor for *_, tensor in slots}.items()}
    for table, name, tensor in slots:
        table[name] = converted[id(tensor)]
    try:
        yield
    finally:
        for table, name, tensor in slots:
            table[name] = tensor


def traced_frames() -> int:
    """Returns how often Dynamo has set out to trace."""
    return counters["frames"]["total"]


def refusals() -> dict[str, int]:
    """Returns what Dynamo has not traced, and how often."""
    return {**counters["unimplemented"], **counters["graph_break"]}


def is_recompile_limit(refusal: str) -> bool:
    return "recompile limit" in refusal.lower() or "recompile_limit" in refusal


def reads_memory(refusal: str) -> bool:
    """Returns whether Dynamo has stopped at a C++ extension or at a tensor's address."""
    builtin = re.search(r"how to trace the builtin `(\w+)", refusal)
    return "data_ptr" in refusal or (builtin is not None and builtin[1] not in sys.stdlib_module_names)


def active_ddp_module() -> torch.nn.Module | None:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def mark_dynamic(tensor: torch.Tensor, dim: int, has_static_address: bool = False) -> None:
    """Makes Dynamo trace one size of an argument as a symbol, unless the code needs its value."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
    if has_static_address:
        torch._dynamo.mark_static_address(tensor, guard=False)
