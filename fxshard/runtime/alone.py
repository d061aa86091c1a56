"""Runs a call that no graph can hold, eagerly and on sharded tensors, between the planned pieces of its graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from fxshard._torch.dynamo import source_of
from fxshard._torch.tensors import tree_map_only
from fxshard.capture.convert import source_line
from fxshard.capture.names import argument_names
from fxshard.capture.untraceable import RUNS_ALONE
from fxshard.compiler.context import CompileContext
from fxshard.ir.graph import PLAIN_BYTES, leaves
from fxshard.plan import Fallback
from fxshard.plan.contents import Entry
from fxshard.plan.report import Report
from fxshard.planner.planning import refuse_if_strict
from fxshard.runtime.opening import open_weights, world_of
from fxshard.tensor.sharded import ShardedTensor


class RunningAlone:
    def __init__(self, context: CompileContext) -> None:
        self._context, self._listed = context, set[Node]()
        self._opened = WeakIdKeyDictionary()

    def __call__(self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = leaves(torch.Tensor, (getattr(function, "__self__", None), args, kwargs))
        if weights := [t for t in tensors if isinstance(t, torch.nn.Parameter) and t not in self._opened]:
            self._open(node, weights)
        if node.meta[RUNS_ALONE] and node not in self._listed:
            self._list(node, tensors)
        stores = {tensor._store for tensor in tensors if isinstance(tensor, ShardedTensor)}

        def as_promised(result: ShardedTensor) -> torch.Tensor:
            return result.full_tensor() if result.nbytes <= PLAIN_BYTES and result._store not in stores else result

        result = function(*args, **kwargs)
        return tree_map_only(ShardedTensor, as_promised, result) if stores else result

    def _open(self, node: Node, weights: list[torch.nn.Parameter]) -> None:
        names = argument_names([source_of(node)] * len(weights), weights)
        open_weights(list(zip(names, weights, strict=True)), self._context.options)
        self._opened.update(dict.fromkeys(weights))
        for weight in weights:
            if isinstance(weight, ShardedTensor):
                weight._store.is_provisional = False

    def _list(self, node: Node, tensors: list[torch.Tensor]) -> None:
        """Adds the call to the plan's fallbacks."""
        mesh, name = world_of(tensors, self._context.options).mesh, getattr(node.target, "__name__", str(node.target))
        reason, nbytes = f"it runs eagerly, because {node.meta[RUNS_ALONE]}", max(tensor.nbytes for tensor in tensors)
        entry = Entry(Report(fallbacks=(Fallback(name, reason, 0, nbytes, source_line(node)),)))
        refuse_if_strict(entry.report.fallbacks, self._context.options, mesh)
        self._context.use_plan(mesh).record(node, entry, {})
        self._listed.add(node)
