"""The call of a graph with control flow, as its pieces see it. The first to run has them all planned."""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Sequence
from typing import Any

import torch

from fxshard._torch.ambient import Ambient
from fxshard._torch.dynamo import source_of
from fxshard.capture.names import argument_names
from fxshard.compiler.ahead.joint import plan_jointly, plans_jointly
from fxshard.compiler.ahead.tracing import Traced, trace_pieces
from fxshard.compiler.context import Agreement, CompileContext
from fxshard.compiler.target import Target
from fxshard.distributed.storage import Wrapper, is_root, layout_of, store_of
from fxshard.distributed.world import World
from fxshard.layout import Layout
from fxshard.layout.spec import marked_layout
from fxshard.runtime.opening import world_of
from fxshard.tensor.shardings import spec_for
from fxshard.tensor.state import adopt_open, is_undecided, provisional_among

_log = logging.getLogger("fxshard")
Planned = dict[World, dict[int, Layout]]  # For each world with a joint plan, the weights' layouts by position.
ENCLOSING = contextvars.ContextVar["EnclosingCall | None"]("ENCLOSING", default=None)


class EnclosingCall:
    def __init__(self, module: torch.fx.GraphModule, args: Sequence[Any], planned: Planned) -> None:
        """All calls of the graph share `planned`."""
        self._module, self._args, self._planned, self._is_prepared = module, args, planned, False
        self._ambient, self._trains = Ambient.now(), torch.is_grad_enabled()  # The graph may switch these.

    def _names(self) -> list[str]:
        return argument_names(list(map(source_of, self._module.graph.find_nodes(op="placeholder"))), self._args)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns the tensors among the arguments, by name."""
        return {name: arg for name, arg in zip(self._names(), self._args, strict=True) if isinstance(arg, torch.Tensor)}

    def prepare(self, context: CompileContext, world: World) -> None:
        """Agrees on the pieces' layouts and shards their weights, unless that is done. Every rank must call this.

        The weights of a branch that is not taken get gradients too, and autograd would then keep them from sharding.
        """
        if self._is_prepared or world.mesh.size == 1 or not plans_jointly(context.options):
            return
        self._is_prepared = True
        if world not in self._planned:
            self._planned[world] = self._plan(context, world)
        with torch.set_grad_enabled(self._trains):
            # One graph may serve several layers, each with weights of its own.
            if layouts := {at: layout for at, layout in self._planned[world].items() if is_undecided(self._args[at])}:
                names = self._names()
                order = sorted(layouts, key=names.__getitem__)
                adopt_open({names[at]: (self._args[at], layouts[at]) for at in order}, world)

    def prepare_ahead(self, context: CompileContext) -> None:
        """Prepares before any piece has run. A `scan` would by then hold views of a stack of weights."""
        self.prepare(context, world_of([arg for arg in self._args if isinstance(arg, torch.Tensor)], context.options))

    def _plan(self, context: CompileContext, world: World) -> dict[int, Layout]:
        with world.neutral():
            target = Target.of_ranks(world, context.options)
        _, (agreement, *_) = world.together(
            "planning", lambda: None if world.number else self._agreement(context, target), share=lambda found: found
        )
        if agreement is None:
            return {}
        context.agree(world.mesh, agreement)
        return {
            at: layout
            for at, (name, arg) in enumerate(zip(self._names(), self._args, strict=True))
            if isinstance(arg, torch.nn.Parameter)
            and (layout := agreement.weights.get(name))
            and layout.shape == arg.shape
        }

    def _agreement(self, context: CompileContext, target: Target) -> Agreement | None:
        tensors, world, options = self.tensors(), target.world, context.options

        def stored(traced: Traced, root: int) -> Layout | None:
            name, shape = traced.names[root], traced.signature.roots[root].geometry.shape
            tensor = tensors.get(name)
            if root in traced.state | traced.updated and tensor is not None and is_undecided(tensor):
                spec = spec_for(name, options.shardings) if root in traced.state else None
                return None if spec is None else marked_layout(spec, shape, world.mesh, name)
            if isinstance(tensor, Wrapper) and is_root(tensor) and store_of(tensor).world.matches(world):
                return layout_of(tensor) if tensor.shape == shape else world.replicated(shape)
            return world.replicated(shape)

        try:
            with self._ambient.installed(), torch.set_grad_enabled(self._trains):
                trace = trace_pieces(self._module, self._args, is_cached=options.fuse)
        except Exception as error:  # The branch that fails may never run. If it does, it raises then.
            _log.info("The pieces of a graph with control flow are planned one by one: %s", error, exc_info=True)
            return None
        names = list(tensors)
        spread = {names[index] for index in provisional_among(list(tensors.values()))}
        with world.neutral():
            return plan_jointly(dict(enumerate(trace.graphs)), stored, context, target, spread)
