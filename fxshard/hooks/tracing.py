"""Hooks in Dynamo, where it would differ from eager or leave a model out. They act in fxshard's calls only."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo import trace_rules
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch._dynamo.exc import unimplemented
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    VariableTracker,
    base,
    functions,
    higher_order_ops,
    misc,
)
from torch._dynamo.variables.builder import wrap_fx_proxy

from fxshard._torch.dynamo import (
    IN_OWN_CALL,
    BackwardRead,
    backward_reads,
    expression_of,
    never_compiled,
    without_dynamo,
)
from fxshard.hooks.patching import wrap

# What an open checkpoint has changed in older objects, each with a test of whether doing it twice would be the same.
_Changes = dict[Hashable, Callable[[Any], bool]]
_CHANGES = contextvars.ContextVar[Sequence[_Changes]]("_CHANGES", default=())
_DRAWN: dict[torch.Generator, torch.Tensor] = {}
_COMPILED_FILES = {inspect.getfile(kind) for kind in (torch.nn.Sequential, torch.nn.Transformer, torch.nn.Embedding)}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


def keep_traces_exact() -> None:
    _wrap_own(higher_order_ops.CheckpointHigherOrderVariable, "_call_function", _trace_checkpoint)
    _wrap_own(SideEffects, "store_attr", _store_attribute)
    _wrap_own(SideEffects, "mutation", _change_container)
    _wrap_own(functions.WrapperUserFunctionVariable, "call_function", _trace_wrapper)
    _wrap_own(misc.LoggingLoggerVariable, "call_method", _trace_logger)
    _wrap_own(CatchErrorsWrapper, "__call__", _keep_draws)
    _wrap_own(trace_rules, "check", _is_skipped)
    _wrap_own(higher_order_ops.AutogradFunctionApplyVariable, "trace_backward_graph", _trace_backward)


def _wrap_own(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if IN_OWN_CALL.get() else original(*args, **kwargs)

    wrap(owner, name, choose)


def _break_graph(what: str, why: str) -> None:
    unimplemented(gb_type=what, context="", explanation=why, hints=[])


def _is_skipped(check: Callable[..., bool], code: Any, *args: Any, **kwargs: Any) -> bool:
    """Lets Dynamo start a graph in those of torch's modules that hold others or a table, as in a user's own.

    A single layer is left to eager ops, whose results stay split however small they are.
    """
    is_compiled = inspect.iscode(code) and code.co_filename in _COMPILED_FILES and "forward" in code.co_name
    return not is_compiled and check(code, *args, **kwargs)


def _without_gradients(function: Callable[..., Any], *args: Any) -> Any:
    with torch.no_grad():
        return function(*args)


def _trace_checkpoint(trace: Callable[..., Any], self: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Gives a reentrant checkpoint no gradients unless an argument needs one. A trace would count the weights too."""
    is_reentrant = "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False
    tensors = [arg.as_proxy().node.meta["example_value"] for arg in args[1:] if arg.is_tensor()]
    if is_reentrant and not any(tensor.requires_grad for tensor in tensors):
        torch.utils.checkpoint.check_backward_validity(tensors)  # Eager's warning.
        return VariableTracker.build(tx, _without_gradients).call_function(tx, args, {})
    if not torch.is_grad_enabled():
        return trace(self, tx, args, kwargs)
    token = _CHANGES.set([*_CHANGES.get(), changes := _Changes()])
    try:
        result = trace(self, tx, args, kwargs)
    finally:
        _CHANGES.reset(token)
    if not all(is_harmless(tx.output.side_effects) for is_harmless in changes.values()):
        _break_graph(
            "A checkpoint changes a Python object",
            "Eager changes it again when it recomputes, which a graph cannot. Move that line out of the checkpoint.",
        )
    return result


def _note_change(key: Hashable, make_test: Callable[[], Callable[[Any], bool]]) -> None:
    for changes in _CHANGES.get():
        if key not in changes:
            changes[key] = make_test()


def _is_same(first: Any, second: Any) -> bool:
    first, second = first.realize(), second.realize()
    if first is second or not (first.is_python_constant() and second.is_python_constant()):
        return first is second
    return first.as_python_constant() == second.as_python_constant()


def _store_attribute(store: Callable[..., None], effects: Any, item: Any, name: str, *args: Any, **kwargs: Any) -> None:
    """Lets a checkpoint set an attribute that nothing has read, or one that it puts back."""

    def make_test() -> Callable[[Any], bool]:
        output, endings = effects.output_graph_weakref(), (f".{name}", f"[{name!r}]")
        if effects.has_pending_mutation_of_attr(item, name):
            before = effects.store_attr_mutations[item][name]
        elif name != "cell_contents" and not any(guard.name.endswith(endings) for guard in output.guards):
            return lambda _: True
        elif hasattr(owner := getattr(item, "value", None), name) and item.source:
            before = VariableTracker.build(output.current_tx, getattr(owner, name), AttrSource(item.source, name))
        else:
            return lambda _: False
        return lambda later: _is_same(before, later.store_attr_mutations[item][name])

    if isinstance(item.mutation_type, base.AttributeMutationExisting):
        _note_change((id(item), name), make_test)
    store(effects, item, name, *args, **kwargs)


def _change_container(change: Callable[..., None], effects: Any, container: Any) -> None:
    if isinstance(container.mutation_type, base.ValueMutationExisting):
        _note_change(id(container), lambda: lambda _: False)
    change(effects, container)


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
    """Asks a `functools.lru_cache` itself, where Dynamo would compute the result anew. Torch's own expect that."""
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
        _break_graph("A cached function takes a value that changes", f"{cached.__qualname__} has to ask its cache.")

    values, named = map(constant, args), {key: constant(arg) for key, arg in kwargs.items()}
    call = _CachedCall(functools.partial(cached, *values, **named))
    source = AttrSource(GlobalSource(tx.output.install_global("__cached_call", call)), "result")
    generators = [torch.default_generator, *torch.cuda.default_generators]
    before, result = [each.get_state() for each in generators], call.result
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


def _trace_backward(trace: Callable[..., Any], self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Lists the Python state that a custom function's backward reads, which the trace takes as it is in forward."""
    with _loads_noted(backward_reads()):
        return trace(self, tx, *args, **kwargs)


@contextlib.contextmanager
def _loads_noted(reads: set[BackwardRead]) -> Iterator[None]:
    original = InstructionTranslatorBase.step

    def step(tx: Any) -> bool:
        name = "" if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer].opname
        owner = tx.stack[-1] if name in _LOADS[2:] else None
        goes_on = original(tx)
        if name in _LOADS and (source := tx.stack[-1].source) and not (owner is not None and owner.is_tensor()):
            reads.add(BackwardRead(expression_of(source), isinstance(owner, misc.AutogradFunctionContextVariable)))
        return goes_on

    InstructionTranslatorBase.step = step  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        InstructionTranslatorBase.step = original  # type: ignore[method-assign]


def call_instead(replacements: Mapping[Any, Callable[..., Any]]) -> None:
    """Makes Dynamo's graphs call each replacement, untraced, in place of one of torch's functions."""

    def call(trace: Callable[..., Any], self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if (replacement := replacements.get(self.value)) is None:
            return trace(self, tx, args, kwargs)
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", replacement, *proxy_args_kwargs(args, kwargs)))

    _wrap_own(TorchInGraphFunctionVariable, "call_function", call)
