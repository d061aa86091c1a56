"""The short way for elementwise eager ops on tensors that are laid out alike, such as an optimizer's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fxshard._torch.operators import OpOverload, is_composite, schema
from fxshard.distributed.storage import LocalShard, ShardedStorage, Wrapper, is_root
from fxshard.layout import REPLICATE, SUM, Layout
from fxshard.rules.ops.pointwise import pointwise
from fxshard.rules.registry import rule_for
from fxshard.tensor.norms import foreach_max, foreach_norm

aten = torch.ops.aten
_FUSED_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "_foreach_norm": foreach_norm,
    "_foreach_powsum": functools.partial(foreach_norm, root=False),
    "_foreach_max": foreach_max,
}
Handler = Callable[[type[Wrapper], OpOverload, tuple[Any, ...], dict[str, Any]], Any]


def run(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Applies `op` to the local tensors, or returns `NotImplemented`."""
    handler = _handler(op)
    return NotImplemented if handler is None else handler(cls, op, args, kwargs)


@functools.cache
def _handler(op: OpOverload) -> Handler | None:
    name = op.overloadpacket.__name__
    has_out = any(arg.is_out for arg in schema(op).arguments)
    if has_out or torch.Tag.nondeterministic_seeded in op.tags or is_composite(op):
        return None
    if name in _REDUCTIONS:
        return lambda cls, op, args, kwargs: _REDUCTIONS[name](*args, **kwargs)
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    if name.endswith("_") and (name.startswith("_foreach_") or name in _FUSED_OPTIMIZERS):
        return _lists
    if name.startswith("_foreach_"):  # The elementwise ones have a form that works in place.
        return _lists if hasattr(aten, f"{name}_") or name == "_foreach_clone" else None
    if schema(op).is_mutable:
        is_elementwise = torch.Tag.pointwise in op.tags or op.overloadpacket in (aten.copy_, aten.zero_, aten.fill_)
        return _in_place if is_elementwise else None
    rule = rule_for(op)
    return _fresh if rule is not None and rule.factors is pointwise else None


def common_store(args: Iterable[Any]) -> ShardedStorage | None:
    """Returns a store like that of each tensor, if they are alike. Plain scalars go with anything."""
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


def _keeps_place(kwargs: dict[str, Any], store: ShardedStorage) -> bool:
    return (
        kwargs.get("memory_format") in (None, torch.preserve_format)
        and kwargs.get("device") in (None, store.local.device)
        and not kwargs.get("pin_memory")
        and not any(isinstance(arg, torch.Tensor) for arg in kwargs.values())
    )


def _wrap(cls: type[Wrapper], local: torch.Tensor, like: ShardedStorage) -> Wrapper:
    if local.dtype is like.geometry.dtype and local.stride() == like.local.stride():
        return cls._over(ShardedStorage(local, like.layout, like.geometry, like.world, is_result=True))
    return cls._holding(LocalShard(local, like.layout), like.geometry.strides, like.world)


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
    """Rows that are alike share a local call. Any other goes by itself, so that at most one is ever gathered."""
    lists = {position: arg for position, arg in enumerate(args) if _has_rows(op, position, arg)}
    if len(set(map(len, lists.values()))) != 1:
        return NotImplemented
    rows = list(zip(*(arg for arg in lists.values() if isinstance(arg, list | tuple)), strict=True))
    stores = [common_store(row) if isinstance(row[0], Wrapper) else None for row in rows]
    has_sharded_scalar = any(isinstance(arg, Wrapper) for arg in (*args, *kwargs.values()))
    is_local = [
        not has_sharded_scalar and (store is not None or not any(isinstance(item, Wrapper) for item in row))
        for row, store in zip(rows, stores, strict=True)
    ]
    if is_local == [False]:
        return NotImplemented

    results: list[Any] = []
    for (is_alike, _), run in itertools.groupby(range(len(rows)), lambda row: (is_local[row], is_local[row] or row)):
        members = list(run)
        window = slice(members[0], members[-1] + 1)
        part = [arg[window] if position in lists else arg for position, arg in enumerate(args)]
        if not is_alike:
            results += op(*part, **kwargs) or ()
        elif (made := op(*(_locals(arg) if isinstance(arg, list | tuple) else arg for arg in part), **kwargs)) is None:
            torch.autograd.graph.increment_version(part[0])
        else:
            pairs = zip(made, stores[window], strict=True)
            results += [local if store is None else _wrap(cls, local, store) for local, store in pairs]
    return results or None


def _has_rows(op: OpOverload, position: int, arg: Any) -> bool:
    if isinstance(arg, torch.Tensor):
        return schema(op).arguments[position].name == "scalars"
    return isinstance(arg, list | tuple) and len(arg) > 0


def _unscale(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Unscales for `GradScaler`. Each rank checks its own parts, and one sum tells all if any has found an infinity."""
    gradients, found_inf = args[:2]
    if isinstance(found_inf, Wrapper) or _lists(cls, op, args, kwargs) is NotImplemented:
        return NotImplemented
    stores = [gradient._store for gradient in gradients if isinstance(gradient, Wrapper)]
    for world in dict.fromkeys(store.world for store in stores):
        placements = zip(*(store.layout.placements for store in stores if store.world is world), strict=True)
        terms = tuple(REPLICATE if set(along) == {REPLICATE} else SUM for along in placements)
        layout = Layout(tuple(found_inf.shape), terms)
        found_inf.copy_(LocalShard(found_inf, layout).to(layout.reduced(), world) > 0)
    return None
