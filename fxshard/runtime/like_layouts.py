"""The short way for elementwise eager ops on tensors that are laid out alike, such as an optimizer's."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from fxshard.graph import leaves, map_leaves
from fxshard.rules.pointwise import pointwise
from fxshard.rules.registry import rule_for
from fxshard.runtime.store import Shard, Store, Wrapper, is_root, store_of
from fxshard.torch_internals import OpOverload, is_composite, schema

aten = torch.ops.aten
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")


@functools.cache
def _kind(op: OpOverload) -> str | None:
    name = op.overloadpacket.__name__
    if (
        any(arg.is_out for arg in schema(op).arguments)
        or torch.Tag.nondeterministic_seeded in op.tags
        or is_composite(op)
    ):
        return None
    if name.endswith("_") and (name.startswith("_foreach_") or name in _FUSED_OPTIMIZERS):
        return "lists"
    if schema(op).is_mutable:
        return (
            "in place"
            if torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.copy_, aten.zero_, aten.fill_)
            else None
        )
    rule = rule_for(op)
    return "fresh" if rule is not None and rule.factors is pointwise else None


def _common_store(tensors: Iterable[torch.Tensor]) -> Store | None:
    """A store like that of each tensor, if they are alike. Plain scalars go with anything."""
    first = None
    for tensor in tensors:
        if not isinstance(tensor, Wrapper):
            if tensor.ndim:
                return None
            continue
        store = store_of(tensor)
        first = first or store
        is_alike = store.layout == first.layout and store.geometry.strides == first.geometry.strides
        if not (is_alike and is_root(tensor) and store.world.matches(first.world)) or store.layout.is_partial:
            return None
    return first


def run(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Applies `op` to the local tensors, or returns `NotImplemented`."""
    kind = _kind(op)
    if kind is None:
        return NotImplemented
    if kind == "lists":
        lists = [arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], torch.Tensor)]
        rows = [row for row in zip(*lists, strict=False) if any(isinstance(tensor, Wrapper) for tensor in row)]
        has_others = any(isinstance(arg, Wrapper) for arg in (*args, *kwargs.values()))
        if has_others or not all(isinstance(row[0], Wrapper) and _common_store(row) for row in rows):
            return NotImplemented
        _on_locals(op, args, kwargs)
        torch.autograd.graph.increment_version(args[0])
        return None

    store = _common_store(leaves(torch.Tensor, (args, kwargs)))
    keeps_place = kwargs.get("memory_format") in (None, torch.preserve_format) and not kwargs.get("pin_memory")
    if store is None or not keeps_place or kwargs.get("device") not in (None, store.local.device):
        return NotImplemented
    if kind == "in place":
        if not isinstance(args[0], Wrapper):
            return NotImplemented
        _on_locals(op, args, kwargs)
        return args[0]
    result = _on_locals(op, args, kwargs)
    return map_leaves(
        torch.Tensor,
        lambda local: cls._holding(Shard(local, store.layout), store.geometry.strides, store.world),
        result,
    )


def _on_locals(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = map_leaves(Wrapper, lambda tensor: store_of(tensor).local, (args, kwargs))
    return op(*args, **kwargs)
