"""Dynamo's guards."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, match_on_id_for_tensor
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._guards import TracingContext

from fxshard._torch.dynamo import is_buffer, source_of
from fxshard._torch.operators import graph_modules
from fxshard._torch.subclasses import is_weight
from fxshard._torch.tensors import make_wrapper_subclass

_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


def accept_as_subclass(module: torch.fx.GraphModule, example_inputs: Sequence[Any], subclass: type) -> None:
    """Lets the frame that is being compiled still match once its plain weights have become instances of `subclass`.

    Dynamo would trace it all again, and get the same graph.
    """
    if (context := TracingContext.try_get()) is None:
        return
    weights = set()
    for node, tensor in zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        if type(tensor) is torch.nn.Parameter or (type(tensor) is torch.Tensor and is_buffer(source_of(node))):
            example = node.meta["example_value"]
            if example.layout == torch.strided and all(
                type(size) is int for size in (*example.shape, *example.stride())
            ):
                weights.add(node.meta["grapharg"].source)
    for guard in context.guards_context.dynamo_guards:
        is_tensor_match = guard.inner_create_fn() is GuardBuilder.TENSOR_MATCH and not match_on_id_for_tensor(guard)
        if is_tensor_match and guard.originating_source in weights:
            guard.create_fn = functools.partial(_plain_or_subclass_match, subclass=subclass)
        elif is_tensor_match and isinstance(guard.originating_source, AttrSource):
            guard.create_fn = functools.partial(_match_if_part, otherwise=guard.create_fn, subclass=subclass)


def _match_if_part(builder: Any, guard: Any, otherwise: Callable[..., None], subclass: type) -> None:
    if type(tensor := builder.get(guard)) is torch.Tensor and is_weight(tensor):
        _plain_or_subclass_match(builder, guard, subclass)
    else:
        otherwise(builder, guard)


def _plain_or_subclass_match(builder: Any, guard: Any, subclass: type) -> None:
    plain = builder.get(guard)
    with torch.inference_mode(plain.is_inference()):
        twin = make_wrapper_subclass(subclass, plain.shape, plain.stride(), dtype=plain.dtype, device=plain.device)
        twin.requires_grad_(plain.requires_grad)
    sizes = {"dynamic_dims_sizes": [list(plain.shape)], "dynamic_dims_strides": [list(plain.stride())]}
    matches_plain, matches_twin = (_TensorGuards(tensor, **sizes).check for tensor in (plain, twin))
    description = f"{guard.name} is {plain.dtype}{list(plain.shape)}, requires_grad={plain.requires_grad}"
    manager = builder.get_guard_manager(guard)
    if type(plain) is not torch.nn.Parameter:  # As for any other tensor, it must not become another input.
        builder.no_tensor_aliasing_names.append(guard.name)
        builder.no_tensor_aliasing_guard_managers.append(manager)
    manager.add_lambda_guard(
        lambda tensor: matches_twin(tensor) or matches_plain(tensor), [description], guard.user_stack
    )


def guard_global_module_hooks() -> None:
    """Makes Dynamo trace the frame again once a hook for all modules is added or removed, which it would ignore."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    tables = [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]
    handles = list(itertools.chain(*tables))
    _add_guard(lambda: list(itertools.chain(*tables)) == handles, "the global module hooks are the same")


def guard_module_methods(module: torch.fx.GraphModule) -> None:
    """Makes Dynamo trace the frame again once a module's class has another method in place of one that it traced."""
    if (context := TracingContext.try_get()) is None:
        return
    nodes = (node for inner in graph_modules(module) for node in inner.graph.nodes)
    classes = {kind for node in nodes for _, kind in node.meta.get("nn_module_stack", {}).values()}
    traced = set(context.traced_code)
    # A module that adds no op is in no node's stack.
    classes |= {
        kind for kind in _subclasses(torch.nn.Module) if _code_of(kind, "forward") in traced and "forward" in vars(kind)
    }
    methods = [
        (kind, name, _code_of(kind, name))
        for kind in classes
        if isinstance(kind, type)
        for base in kind.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and method.__code__ in traced and base is not torch.nn.Module
    ]
    _add_guard(
        lambda: all(_code_of(kind, name) is code for kind, name, code in methods), "the modules' methods are the same"
    )


def _subclasses(kind: type) -> list[type]:
    return [kind, *itertools.chain.from_iterable(map(_subclasses, kind.__subclasses__()))]


def _code_of(kind: type, method: str) -> object:
    return getattr(getattr(kind, method, None), "__code__", None)


def _add_guard(holds: Callable[[], bool], description: str) -> None:
    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    if (context := TracingContext.try_get()) is not None:
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(add))
