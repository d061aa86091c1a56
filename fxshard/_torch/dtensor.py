"""DTensor's tables of sharding strategies, which `register_sharding` adds to."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema, OpSpec, OpStrategy, TupleStrategy
from torch.distributed.tensor._ops.single_dim_strategy import _ShardingPlaceholder
from torch.utils._pytree import tree_leaves, tree_map_only

from fxshard._torch.operators import OpOverload

Placements = tuple[Placement, ...]  # On one mesh axis: for each tensor that an op takes, and then each that it returns.


def strategy_name(op: OpOverload) -> str | None:
    """Returns the name of the function that lists an op's strategies, or None if DTensor has none."""
    tables = DTensor._op_dispatcher.sharding_propagator
    function: Any = tables.op_single_dim_strategy_funcs.get(op) or tables.op_strategy_funcs.get(op)
    while isinstance(function, functools.partial) and function.args and callable(function.args[0]):
        function = function.args[0]
    return function and getattr(getattr(function, "func", function), "__qualname__", repr(function))


def listed_strategies(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Placements]:
    """Returns DTensor's strategies for a call on meta tensors. Those that it fails to list are left out."""
    tables, tensors = DTensor._op_dispatcher.sharding_propagator, _tensors((args, kwargs))
    found: list[Placements] = []
    if (function := tables.op_single_dim_strategy_funcs.get(op)) is not None:
        with contextlib.suppress(Exception):
            for row in function(op, *tree_map_only(torch.Tensor, _described, (tuple(args), kwargs))):
                named = [Shard(each.dim) if isinstance(each, _ShardingPlaceholder) else each for each in row if each]
                found.append((*named[-len(tensors) :], *named[: -len(tensors)]))
        return list(dict.fromkeys(found))
    # Such a function may only follow the placements that it is given, so each dim is offered in turn.
    for split in [None, *((at, dim) for at, tensor in enumerate(tensors) for dim in range(tensor.ndim))]:
        with contextlib.suppress(Exception):
            found += _following(op, args, kwargs, split)
    return list(dict.fromkeys(found))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _described(tensor: torch.Tensor) -> TensorMeta:
    return TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)


def _following(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], split: tuple[int, int] | None
) -> Iterator[Placements]:
    mesh, tensors = DeviceMesh("cpu", [0, 1], _init_backend=False, _rank=0), _tensors((args, kwargs))

    def given(arg: Any) -> Any:
        if isinstance(arg, list | tuple) and _tensors(arg):
            return TupleStrategy(list(map(given, arg)))
        if not isinstance(arg, torch.Tensor):
            return arg
        placement = Shard(split[1]) if split is not None and arg is tensors[split[0]] else Replicate()
        return OpStrategy([OpSpec(DTensorSpec(mesh, (placement,), _described(arg)))])

    schema = OpSchema(op, tuple(map(given, args)), {name: given(arg) for name, arg in kwargs.items()})
    listed: Any = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs[op](schema)
    for spec in listed.strategies:
        outputs = spec.output_specs if isinstance(spec.output_specs, list | tuple) else [spec.output_specs]
        inputs = spec.input_specs or outputs * len(tensors)
        yield tuple(each.placements[0] for each in (*inputs, *outputs) if each is not None)
