"""Plans the graphs of one step together, as after graph breaks or where each block is compiled by itself.

The first step runs on plans for each graph alone, and is recorded. Before the second, one search over all its graphs
fixes the weights' layouts and what the graphs hand to each other.
"""

from __future__ import annotations

import dataclasses
import logging
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from fxshard._torch.dynamo import outermost_module
from fxshard._torch.subclasses import is_weight
from fxshard.capture import View
from fxshard.compiler.ahead.joint import plan_jointly, plans_jointly
from fxshard.compiler.ahead.tracing import Origin, Traced
from fxshard.compiler.context import Agreement, CompileContext
from fxshard.compiler.posing import key_of_piece
from fxshard.compiler.target import Target
from fxshard.distributed.storage import Wrapper, is_root, store_of
from fxshard.distributed.world import World
from fxshard.job import on_close
from fxshard.layout import Layout
from fxshard.runtime.specialization import Specialization
from fxshard.tensor.state import settle
from fxshard.tensor.swap import obstacles, reshard_in_place, shard_in_place, unshard_in_place

_log = logging.getLogger("fxshard")
_MOST_CALLS = 100_000  # Of ops. What a long loop runs after that many is left out.
RECORDING: list[Step] = []  # At most one.


class GraphCall(NamedTuple):
    traced: Traced
    specialization: Specialization
    context: CompileContext
    follow: Callable[[bool], None]  # Makes the graph plan around the agreement, and says whether its code suits that.


class Step:
    def __init__(self, model: torch.nn.Module | None = None) -> None:
        """With a `model`, the step is one call of that. Otherwise the caller says when it is over."""
        self._model = None if model is None else weakref.ref(model, lambda _: self.stop())
        self._calls: list[GraphCall] = []
        self._world: World | None = None
        self._returned: dict[int, tuple[weakref.ref[torch.Tensor], Origin]] = {}
        self._names: dict[int, str] = {}
        self._movable: dict[str, torch.Tensor] = {}  # The weights whose layouts this step's graphs have chosen.
        self._chosen: dict[str, Layout] = {}  # Their layouts then. The user may have marked one since.
        self._size = 0
        RECORDING[:] = [self]

    def stop(self) -> Step | None:
        """Ends the recording. Returns the step if it leaves anything to do."""
        RECORDING[:] = [step for step in RECORDING if step is not self]
        return self if len(self._calls) > 1 or any(map(_is_whole_again, self._movable.values())) else None

    def note(
        self,
        call: GraphCall,
        roots: Sequence[torch.Tensor],
        free: Collection[int],
        results: Sequence[Any],
        world: World,
    ) -> None:
        """Adds a graph's call. `free` are the roots whose layouts it has chosen."""
        # A model with one compiled part has no hook yet that would tell its second call from its first.
        is_again = len(self._calls) == 1 and self._calls[0].traced.names == call.traced.names
        if self._model is not None and (outermost_module() is not self._model() or is_again):
            self.stop()
            return
        first, graph = (self._calls or [call])[0], call.traced.captured.graph
        is_alike = call.context.options.to_compare() == first.context.options.to_compare()
        if not is_alike or not world.matches(self._world or world) or self._size > _MOST_CALLS:
            return
        self._world, self._size, traced = world, self._size + len(graph.calls), call.traced
        for root, tensor in enumerate(roots):
            if root in traced.state | traced.updated:
                traced.names[root] = name = self._name(tensor, traced.names[root])
                if root in free and is_weight(tensor):
                    self._movable[name], self._chosen[name] = tensor, call.specialization.layouts[root]
            elif (known := self._returned.get(id(tensor))) and known[0]() is tensor:
                made = self._calls[known[1][0]].traced.captured.graph.outputs[known[1][1]].value
                traced.sources |= {root: (known[1],)} if made.shape == graph.inputs[root].value.shape else {}
        fresh = [number for number, output in enumerate(graph.outputs) if output.replaces is None]
        for described, result in zip(call.specialization.results, results, strict=True):
            if isinstance(described, View) and described.geometry is None and described.root >= len(roots):
                self._returned[id(result)] = weakref.ref(result), (len(self._calls), fresh[described.root - len(roots)])
        self._calls.append(call)
        if len(self._calls) == 2 and self._model is not None and (model := self._model()) is not None:
            _PENDING[model] = self, (handle := model.register_forward_pre_hook(_plan_pending))
            on_close(handle.remove)

    def _name(self, weight: torch.Tensor, name: str) -> str:
        """Outside a module, the weights of different layers are reached by the same expression."""
        if id(weight) not in self._names:
            self._names[id(weight)] = f"{name}#{len(self._names)}" if name in self._names.values() else name
        return self._names[id(weight)]

    def plan(self) -> None:
        """Plans the recorded graphs together, and moves their weights. Every rank must call this."""
        self.stop()
        world, calls = self._world, self._calls
        if world is None or world.mesh.size == 1 or not plans_jointly(calls[0].context.options):
            return
        with world.neutral():
            own = obstacles(dict(enumerate(self._movable.values())))
            held = set[int]().union(*world.gather(set(own), "plans a step"))
            blocked = {name for number, name in enumerate(self._movable) if number in held}
            untouched = (pair for pair in self._movable.items() if _is_as_chosen(pair[1], self._chosen[pair[0]], world))
            weights = {name: weight for name, weight in untouched if isinstance(weight, Wrapper) or name not in blocked}
            target = Target.of_ranks(world, calls[0].context.options)
            _, (agreement, *_) = world.together(
                "planning",
                lambda: None if world.number else self._agreement(weights, target),
                lambda found: found,
            )
            if agreement is not None:
                trained = {call.traced.names[root] for call in calls for root in call.specialization.trained}
                for name in (name for name in weights if name in agreement.weights):
                    _move(weights[name], agreement.weights[name], world, name in blocked, name in trained)
                self._follow(agreement, weights, world)

    def _agreement(self, weights: Mapping[str, torch.Tensor], target: Target) -> Agreement | None:
        if len(self._calls) == 1:
            whole = (name for name, weight in weights.items() if _is_whole_again(weight))
            return Agreement({name: target.world.replicated(weights[name].shape) for name in whole}, {})
        planned = {id(call.traced): call.specialization.program.assignment.inputs for call in self._calls}

        def stored(traced: Traced, root: int) -> Layout | None:
            return None if root in traced.state and traced.names[root] in weights else planned[id(traced)][root]

        pieces = {number: call.traced for number, call in enumerate(self._calls)}
        spread = [
            name for name, weight in weights.items() if isinstance(weight, Wrapper) and not store_of(weight).was_whole
        ]
        try:
            return plan_jointly(pieces, stored, self._calls[0].context, target, spread)
        except Exception as error:  # Each graph has a plan of its own, which serves.
            _log.info("The graphs of a step are planned one by one: %s", error, exc_info=True)
            return None

    def _follow(self, agreement: Agreement, moved: Collection[str], world: World) -> None:
        for context in dict.fromkeys(call.context for call in self._calls):
            context.agree(world.mesh, agreement)
            stored = context.contents_on(world.mesh).stored
            for name in stored.keys() & agreement.weights.keys() & set(moved):
                stored[name] = dataclasses.replace(stored[name], layout=agreement.weights[name], alternative=None)
        for traced, specialization, _, follow in self._calls:
            outputs = agreement.outputs.get(key_of_piece(traced.captured.graph, traced.names), {})
            made, read = specialization.program.assignment.outputs, specialization.program.assignment.inputs
            inputs = (agreement.weights.get(traced.names[root], read[root]) == read[root] for root in traced.state)
            follow(all(inputs) and all(made[number] == layout for number, layout in outputs.items()))


_PENDING: weakref.WeakKeyDictionary[torch.nn.Module, tuple[Step, RemovableHandle]] = weakref.WeakKeyDictionary()


def _plan_pending(model: torch.nn.Module, args: Any) -> None:
    """Runs before a model's second call. It is a plain function, so that the model can still be copied and pickled."""
    if not torch.compiler.is_compiling() and model in _PENDING:
        step, handle = _PENDING.pop(model)
        handle.remove()
        step.plan()


def _is_as_chosen(weight: torch.Tensor, layout: Layout, world: World) -> bool:
    if isinstance(weight, Wrapper):
        return is_root(weight) and store_of(weight).layout == layout
    return layout == world.replicated(tuple(weight.shape)) and weight.device.type == world.device_type


def _is_whole_again(weight: torch.Tensor) -> bool:
    return isinstance(weight, Wrapper) and store_of(weight).was_whole and store_of(weight).layout.is_replicated


def _move(weight: torch.Tensor, layout: Layout, world: World, is_held: bool, is_trained: bool) -> None:
    if not isinstance(weight, Wrapper):
        if not layout.is_replicated:
            shard_in_place(weight, layout, world, is_state=True)
    elif layout.is_replicated and not is_held and store_of(weight).was_whole:
        unshard_in_place(weight)
        settle(weight, is_trained)
    else:
        reshard_in_place(weight, layout, world, is_provisional=store_of(weight).is_provisional and layout.is_replicated)
