"""Keeps a traced `checkpoint` equal to eager's, which runs its Python a second time in backward."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    VariableTracker,
    base,
    higher_order_ops,
)

from fxshard.hooks.dynamo.scope import break_graph, wrap_own

# What an open checkpoint has changed in older objects, each with a test of whether doing it twice would be the same.
_Changes = dict[Hashable, Callable[[Any], bool]]
_CHANGES = contextvars.ContextVar[Sequence[_Changes]]("_CHANGES", default=())


def trace_checkpoints_exactly() -> None:
    wrap_own(higher_order_ops.CheckpointHigherOrderVariable, "_call_function", _trace_checkpoint)
    wrap_own(SideEffects, "store_attr", _store_attribute)
    wrap_own(SideEffects, "mutation", _change_container)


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
        break_graph(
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
