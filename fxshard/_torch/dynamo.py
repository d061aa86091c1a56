"""Dynamo's graphs and frames."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch._dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])
IN_OWN_CALL = contextvars.ContextVar("IN_OWN_CALL", default=False)  # Of a callable compiled for fxshard.
TracingErrors = (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError)
invoke_subgraph = torch.ops.higher_order.invoke_subgraph  # What `nested_compile_region` leaves in a graph.
traced_checkpoint = torch.ops.higher_order.tag_activation_checkpoint
# Calls without tensors that change nothing for good, or only the grad mode.
SCOPED_SWITCHES = (torch._C._set_grad_enabled, torch.amp.autocast_mode._enter_autocast, torch._C._log_api_usage_once)


def checkpoint_policy(body: torch.fx.GraphModule) -> Callable[..., Any] | None:
    """Returns what a selective checkpoint around this body keeps."""
    return body.meta.get("_checkpoint_context_fn")


def source_of(placeholder: torch.fx.Node) -> str:
    """Returns the Python expression through which Dynamo reached a graph input."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    return placeholder.meta.get("fxshard_source") or expression_of(source, placeholder.name)


def name_source(placeholder: torch.fx.Node, source: str) -> None:
    """Names the Python expression behind an input of a graph that was cut out of Dynamo's."""
    placeholder.meta["fxshard_source"] = source


def is_buffer(source: str) -> bool:
    return "._buffers[" in source


def expression_of(source: Any, default: str = "") -> str:
    name = getattr(source, "name", default)
    return name() if callable(name) else name


def is_wrapped_number(placeholder: torch.fx.Node) -> bool:
    """Returns whether a graph input is a Python float that Dynamo passes as a 0-d tensor."""
    argument = placeholder.meta.get("grapharg")
    is_float = argument and argument.pass_arg_as_tensor and not argument.is_tensor  # A NumPy array counts as a tensor.
    return bool(is_float or placeholder.meta.get("is_number")) and not placeholder.meta.get("is_taken_as_tensor")


def wrap_number(placeholder: torch.fx.Node) -> None:
    """Marks an input of a graph that was cut out of Dynamo's as such a float."""
    placeholder.meta["is_number"] = True


def take_as_tensor(placeholder: torch.fx.Node) -> None:
    """Marks a float that Dynamo has wrapped in a tensor as an ordinary tensor input."""
    placeholder.meta["is_taken_as_tensor"] = True


class KnownToDynamo(torch._C._TensorMeta):
    """The metaclass of a tensor subclass that Dynamo traces as a plain tensor, except for `isinstance`."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "check_type" and caller.f_globals["__name__"].startswith("torch._dynamo"):
            argument = caller.f_locals["arg"].as_proxy().node.meta.get("grapharg")
            return isinstance(getattr(argument, "example", None), cls)
        return super().__subclasscheck__(subclass)


def has_static_address(tensor: torch.Tensor) -> bool:
    """Returns whether `mark_static_address` has been called on it."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def compile_call_site() -> Any | None:
    """Returns an object that lives as long as the `torch.compile` callable whose graph is being compiled."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), torch._TorchCompileWrapper):
            return frame.f_locals["self"]
    return None


class BackwardRead(NamedTuple):
    """Python state that the backward of a custom function reads."""

    expression: str  # In the frame's locals `L` and globals `G`.
    is_kept: bool  # Forward has put the object on `ctx`, so only what is inside it may change.


def backward_reads() -> set[BackwardRead]:
    """Returns the set of such reads for the frame that is being compiled."""
    context = torch._guards.TracingContext.try_get()
    return set() if context is None else vars(context).setdefault("fxshard_backward_reads", set())


def traced_globals() -> dict[str, Any]:
    """Returns the globals of the frame that is being compiled."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_globals


def never_compiled(function: _Function) -> _Function:
    """Keeps Dynamo from compiling the frames of `function`, at no cost for each call. It may still inline it."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def outermost_module() -> torch.nn.Module | None:
    """Returns the first module on the call stack, as it was before `torch.compile` wrapped it."""
    frame, module = sys._getframe(), None
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            module = frame.f_locals["self"]
    return getattr(module, "_orig_mod", module)


def without_dynamo(function: _Function) -> _Function:
    """Wraps `function` so that Dynamo neither traces it nor compiles the frames under it."""
    return torch._dynamo.disable(function)


@contextlib.contextmanager
def compiled_once(
    model: Callable[..., Any], backend: Callable[[torch.fx.GraphModule], Any], is_pure: bool = False
) -> Iterator[Callable[..., Any]]:
    """Yields `model` compiled for `backend`. Dynamo then forgets its graphs, so they count towards no limit.

    If it `is_pure`, it must be one graph, and what it does to Python objects is left undone.
    """
    codes, limits = [], {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}

    def compile_graph(module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        codes.append(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code)
        return backend(module)

    try:
        with torch._dynamo.config.patch({**limits, "replay_side_effects": not is_pure}):
            yield torch.compile(model, backend=compile_graph, dynamic=False, fullgraph=is_pure)
    finally:
        for code in codes:
            torch._dynamo.reset_code(code)


def changed_objects() -> list[str]:
    """Expressions for the Python objects that the frame being compiled changes and did not make.

    The globals of other modules are left out. Libraries set those during a call, and put them back.
    """
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    effects, keywords = frame.output.side_effects, f"L[{inspect.getargs(frame.f_code).varkw!r}]"  # Each call's own.
    base = torch._dynamo.variables.base
    older = (base.AttributeMutationExisting, base.ValueMutationExisting)
    names = (
        expression_of(variable.source)
        for variable in effects._get_modified_vars()
        if isinstance(variable.mutation_type, older)
    )
    return [name for name in names if name != keywords and not name.startswith("G['__import_")]
