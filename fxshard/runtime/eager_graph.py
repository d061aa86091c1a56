"""Runs a Dynamo graph op by op on the sharded tensors, which is exact but has no plan or fusion."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fxshard._torch.ambient import Ambient
from fxshard._torch.operators import is_inside_functorch
from fxshard.capture.names import Names
from fxshard.checks.calls import CallCheck
from fxshard.checks.consistency import require_same
from fxshard.checks.ledger import settle
from fxshard.compiler.context import CompileContext
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.distributed.generators import first_ranks_generators
from fxshard.distributed.storage import Wrapper
from fxshard.distributed.world import World
from fxshard.ir.geometry import Geometry
from fxshard.planner.planning import eager_entry, refuse_if_strict, warn_of_eager
from fxshard.runtime.opening import open_weights

CHECKED_CALLS = 2  # Of each specialization, with check_inputs="first".
TRANSFORMED = "it is called with dual tensors, or under a transform such as vmap"
REORDERED = (
    "the ranks use its arguments in different orders, as they do in a loop over a set of names. Sort that set, or set "
    "PYTHONHASHSEED"
)


def require_same_inputs(
    args: Sequence[Any], names: Names, world: World, positions: Iterable[int], shapes_only: Collection[int] = ()
) -> None:
    def compared(position: int) -> Any:
        return Geometry.of(args[position]).empty("meta") if position in shapes_only else args[position]

    plain = (position for position in positions if not isinstance(args[position], Wrapper))
    require_same([(f"input {names()[position]}", compared(position)) for position in plain], world)


class EagerGraph:
    def __init__(self, graph: DynamoGraph, context: CompileContext, state: set[int], weights: set[int]) -> None:
        """`state` has the positions of the parameters and buffers, and `weights` of those that it may shard."""
        self._graph, self._context, self._state, self._weights = graph, context, state, sorted(weights)
        self._calls, self._checks, self._opened = dict[str, int](), dict[World, CallCheck](), WeakIdKeyDictionary()

    def __call__(self, args: Sequence[Any], reason: str, names: Names, world: World) -> Any:
        plan, options = self._context.use_plan(world.mesh), self._context.options
        if reason not in self._calls:
            tensors: list[torch.Tensor] = [args[position] for position in self._graph.tensors]
            entry = eager_entry(reason, max((each.numel() * each.element_size() for each in tensors), default=0))
            refuse_if_strict(entry.report.fallbacks, options, world.mesh)
            if not world.number:
                warn_of_eager(entry, world.mesh)
            plan.record((self, reason), entry, {})
        if reason not in (TRANSFORMED, REORDERED):
            new = [position for position in self._weights if args[position] not in self._opened]
            self._opened.update(dict.fromkeys(map(args.__getitem__, new)))
            open_weights([(names()[position], args[position]) for position in new], options)
        self._check(args, reason, names, world)
        ambient = Ambient.now()
        try:
            with first_ranks_generators(world):
                return self._graph.module(*args)
        except BaseException:
            ambient.install()  # In a graph, a `with` is two calls, of which the second has not run.
            raise

    def _check(self, args: Sequence[Any], reason: str, names: Names, world: World) -> None:
        order = sorted(range(len(args)), key=names().__getitem__) if reason == REORDERED else range(len(args))
        calls, setting = self._calls.get(reason, 0), self._context.options.check_inputs
        if not is_inside_functorch() and (calls < CHECKED_CALLS or setting == "always"):
            require_same_inputs(args, names, world, (position for position in order if position not in self._state))
        self._calls[reason] = calls + 1
        if setting == "first":
            return
        ordered = [args[position] for position in order]
        if world not in self._checks:
            state = [place for place, position in enumerate(order) if position in self._state]
            its_names = [names()[position] for position in order]
            self._checks[world] = CallCheck("a graph op by op", ordered, its_names, world, state=state)
        self._checks[world].before(ordered)
        if setting == "always":
            settle(world)
