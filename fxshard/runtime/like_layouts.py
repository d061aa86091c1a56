"""The short way for elementwise eager ops on tensors that are laid out alike, such as an optimizer's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxshard.rules.pointwise import pointwise
from fxshard.rules.registry import rule_for
from fxshard.runtime.norms import foreach_norm
from fxshard.runtime.store import Shard, Store, Wrapper, is_root
from fxshard.torch_internals import OpOverload, is_composite, schema

aten = torch.ops.aten
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
Way = Callable[[type[Wrapper], OpOverload, tuple[Any, ...], dict[str, Any]], Any]


def run(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Applies `op` to the local tensors, or returns `NotImplemented`."""
    way = _way(op)
    return NotImplemented if way is None else way(cls, op, args, kwargs)


@functools.cache
def _way(op: OpOverload) -> Way | None:
    name = op.overloadpacket.__name__
    has_out = any(arg.is_out for arg in schema(op).arguments)
    if has_out or torch.Tag.nondeterministic_seeded in op.tags or is_composite(op):
        return None
    if name == "_foreach_norm":
        return lambda cls, op, args, kwargs: foreach_norm(*args, **kwargs)
    if name.endswith("_") and (name.startswith("_foreach_") or name in _FUSED_OPTIMIZERS):
        return _lists
    if name.startswith("_foreach_"):  # Only the elementwise ones have a form that works in place.
        return _lists if hasattr(aten, f"{name}_") else None
    if schema(op).is_mutable:
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.copy_, aten.zero_, aten.fill_)
        return _in_place if is_elementwise else None
    rule = rule_for(op)
    return _fresh if rule is not None and rule.factors is pointwise else None


def common_store(args: Iterable[Any]) -> Store | None:
    """A store like that of each tensor, if they are alike. Plain scalars go with anything."""
    first = None
    for arg in args:
        if isinstance(arg, Wrapper):
            store = arg._store
            if not is_root(arg):
                return None
            if first is None:
                first = store
            elif not store.is_like(first):
                return None
        elif isinstance(arg, torch.Tensor) and arg.ndim:
            return None
    return None if first is None or first.layout.is_partial else first


def _locals(args: Iterable[Any]) -> list[Any]:
    return [arg._store.local if isinstance(arg, Wrapper) else arg for arg in args]


def _keeps_place(kwargs: dict[str, Any], store: Store) -> bool:
    return (
        kwargs.get("memory_format") in (None, torch.preserve_format)
        and kwargs.get("device") in (None, store.local.device)
        and not kwargs.get("pin_memory")
        and not any(isinstance(arg, torch.Tensor) for arg in kwargs.values())
    )


def _wrap(cls: type[Wrapper], local: torch.Tensor, like: Store) -> Wrapper:
    if local.dtype is like.geometry.dtype and local.stride() == like.local.stride():
        return cls._over(Store(local, like.layout, like.geometry, like.world))
    return cls._holding(Shard(local, like.layout), like.geometry.strides, like.world)


def _in_place(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    store = common_store(args)
    if store is None or not isinstance(args[0], Wrapper) or (kwargs and not _keeps_place(kwargs, store)):
        return NotImplemented
    op(*_locals(args), **kwargs)
    return args[0]


def _fresh(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    store = common_store(args)
    if store is None or (kwargs and not _keeps_place(kwargs, store)):
        return NotImplemented
    result = op(*_locals(args), **kwargs)
    if isinstance(result, torch.Tensor):
        return _wrap(cls, result, store)
    return tuple(_wrap(cls, local, store) for local in result)


def _lists(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    lists = {at: arg for at, arg in enumerate(args) if isinstance(arg, list | tuple) and arg}
    if any(isinstance(arg, Wrapper) for arg in (*args, *kwargs.values())) or len(set(map(len, lists.values()))) != 1:
        return NotImplemented
    stores: list[Store | None] = []
    for row in zip(*lists.values(), strict=True):
        stores.append(common_store(row) if isinstance(row[0], Wrapper) else None)
        if stores[-1] is None and any(isinstance(item, Wrapper) for item in row):
            return NotImplemented
    results = op(*(_locals(arg) if at in lists else arg for at, arg in enumerate(args)), **kwargs)
    if results is None:
        torch.autograd.graph.increment_version(args[0])
        return None
    return [local if store is None else _wrap(cls, local, store) for local, store in zip(results, stores, strict=True)]
