"""One Dynamo graph at run time. Each call goes to the `SizedGraph` for its sizes and its Python numbers."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.ambient import Ambient
from fxshard._torch.dynamo import traced_checkpoint
from fxshard._torch.inductor import inductor_config
from fxshard._torch.operators import is_inside_functorch
from fxshard.capture.aot import copy_of
from fxshard.capture.names import Names, argument_names
from fxshard.capture.untraceable import RUNS_ALONE, mark_sizes_from_data, mark_untraceable
from fxshard.checks.consistency import are_reordered
from fxshard.compiler.branching import BranchingGraph, Compiler, Ops, has_cuts
from fxshard.compiler.context import CompileContext
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.compiler.recomputing import mark_repeated_writes, run_checkpoint
from fxshard.distributed.stopwatch import Stopwatch
from fxshard.distributed.world import World
from fxshard.errors import Uncapturable
from fxshard.ir.graph import leaves
from fxshard.runtime.alone import RunningAlone
from fxshard.runtime.coverage import Coverage
from fxshard.runtime.dynamic import Dimensions
from fxshard.runtime.enclosing import ENCLOSING, EnclosingCall, Planned
from fxshard.runtime.result_hooks import feeding_results
from fxshard.runtime.sized import SizedGraph
from fxshard.tensor.accumulation import is_accumulating
from fxshard.tensor.control_flow import CONTROL_FLOW
from fxshard.tensor.state import is_undecided

_KEPT_SIZES, _MOST_SECOND_ORDERS = 256, 8
_MOST_FLOAT_VALUES, _KEPT_FLOAT_VALUES = 4, 32
_log = logging.getLogger("fxshard")


def compiled_graph(module: torch.fx.GraphModule, context: CompileContext) -> Callable[..., Any]:
    """Returns the callable for a Dynamo graph, which is cut into pieces at control flow and at sizes from data."""
    mark_repeated_writes(module)
    mark_sizes_from_data(module)
    if not has_cuts(module, _ops(context)):
        return CompiledGraph(module, context).__call__
    pieces, planned = in_pieces(module, context), Planned()
    if any(RUNS_ALONE in node.meta for node in module.graph.nodes):  # No trace gets past those, so the step plans them.
        return pieces

    def run(*args: Any) -> Any:
        token = ENCLOSING.set(EnclosingCall(module, args, planned))
        try:
            return pieces(*args)
        finally:
            ENCLOSING.reset(token)

    return run


def _ops(context: CompileContext) -> Ops:
    flow = {op: functools.partial(_run_control_flow, run, context) for op, run in CONTROL_FLOW.items()}
    return {**flow, traced_checkpoint: run_checkpoint, RUNS_ALONE: RunningAlone(context)}


def in_pieces(module: torch.fx.GraphModule, context: CompileContext) -> Callable[..., Any]:
    pieces = BranchingGraph(module, functools.partial(CompiledGraph, context=context), _ops(context))

    def run(*args: Any) -> Any:
        ambient = Ambient.now()
        try:
            return pieces(*args)
        except BaseException:
            ambient.install()  # In a graph, a `with` is two calls, of which the second has not run.
            raise

    return run


def _run_control_flow(run: Callable[..., Any], context: CompileContext, *args: Any) -> Any:
    if (enclosing := ENCLOSING.get()) is not None and any(map(is_undecided, leaves(torch.nn.Parameter, args))):
        enclosing.prepare_ahead(context)
    return run(*args)


class CompiledGraph(DynamoGraph):
    def __init__(self, module: torch.fx.GraphModule, context: CompileContext) -> None:
        super().__init__(module, is_cached=context.options.fuse)
        self.context, examples = context, self.examples
        # Dynamo's guards vouch for the sizes of the other tensors.
        self.dynamic = [
            position
            for position in self.tensors
            if not all(type(n) is int for n in (*examples[position].shape, *examples[position].stride()))
        ]
        self.others = sorted(set(range(len(examples))) - set(self.tensors))
        self.dimensions = Dimensions(examples, context.options.cuts_batch)
        self.sized_graphs: dict[Hashable, SizedGraph] = {}
        self._families: dict[Hashable, SizedGraph] = {}  # The first of those that differ only in live symbols.
        self._resized: collections.deque[Hashable] = collections.deque()
        self.feeding = feeding_results(self.module)
        self._second_orders = 0
        self._reordered: dict[World, bool] = {}
        self._of_floats: collections.deque[tuple[Hashable, Hashable]] = collections.deque()  # Keys and families.
        self._floats = {position: set[float]() for position in self.numbers}  # The values that each has had.

    def __call__(self, *args: Any) -> Any:
        Coverage.graph_calls += 1
        args, trains = (*args, *self.held), torch.is_grad_enabled()
        self.context.accumulates |= trains and is_accumulating()
        key = (
            tuple((args[position].shape, args[position].stride()) for position in self.dynamic),
            tuple(
                repr(args[position].item() if position in self.numbers else args[position]) for position in self.others
            ),
            (inductor_config.fallback_random, is_inside_functorch(), trains and self.context.accumulates),
        )
        if key not in self.sized_graphs:
            self._add_sizes(key, args)
        if (watch := Stopwatch.current) is None:
            return self.sized_graphs[key](args)
        watch.subject, start = None, watch.mark()
        results = self.sized_graphs[key](args)
        watch.note("forward", watch.subject, start)
        watch.subject = None
        return results

    def around_untraceable(self, args: Sequence[Any]) -> Callable[..., Any] | None:
        """Returns the graph in pieces, or None if no single call is why it cannot be captured."""
        module = torch.fx.GraphModule(self.module, copy_of(self.module.graph))
        with contextlib.suppress(Uncapturable):
            if mark_untraceable(module, self.bind(args).signature(args, self.numbers)):
                return in_pieces(module, self.context)
        return None

    def second_order_compiler(self) -> Compiler:
        """Returns what compiles the graphs of a second derivative, which serve one size each."""
        self._second_orders += 1
        if self._second_orders > _MOST_SECOND_ORDERS:
            raise Uncapturable("its sizes keep changing")
        if self.context.options.pipeline or self.context.options.cuts_batch:
            raise Uncapturable("it has stages or microbatches")
        return functools.partial(in_pieces, context=self.context)

    def is_reordered(self, names: Names, state: Collection[int], world: World) -> bool:
        """Returns whether a position stands for different arguments on different ranks. All else goes by position."""
        if world not in self._reordered:
            weights = [names()[position] for position in sorted(state)]
            self._reordered[world] = are_reordered(names(), weights, world)
        return self._reordered[world]

    def _add_sizes(self, key: tuple[Any, tuple[str, ...], Hashable], args: Sequence[Any]) -> None:
        live = self.dimensions.live(args)
        varying = {*live, *self.dimensions.derived}
        family = (
            tuple(None if position in varying else text for position, text in zip(self.others, key[1], strict=True)),
            key[2],
        )
        if not live or family not in self._families:
            self._warn_of_changing_floats(args)
            self.sized_graphs[key] = self._families[family] = SizedGraph(self, args, live)
            self._of_floats += [(key, family)] * bool(self.numbers)
            if len(self._of_floats) > _KEPT_FLOAT_VALUES:
                self._forget(*self._of_floats.popleft())
            return
        self.sized_graphs[key] = self._families[family].resized()
        self._resized.append(key)
        if len(self._resized) > _KEPT_SIZES and not self.sized_graphs[oldest := self._resized.popleft()].has_compiled:
            del self.sized_graphs[oldest]

    def _forget(self, key: Hashable, family: Hashable) -> None:
        """Drops the code for one value of a float, which would pile up for a float that changes at every step."""
        oldest = self.sized_graphs.pop(key, None)
        self._families.pop(family, None)
        self._mutations.clear()
        self.context.forget(oldest)

    def _warn_of_changing_floats(self, args: Sequence[Any]) -> None:
        for position, values in self._floats.items():
            is_new = (value := args[position].item()) not in values and len(values) < _MOST_FLOAT_VALUES
            if not is_new:
                continue
            values.add(value)
            if len(values) == _MOST_FLOAT_VALUES and not (dist.is_initialized() and dist.get_rank()):
                _log.warning(
                    "A graph is compiled again for each value of %s, since an op needs it as a number. Pass a 0-d "
                    "tensor in its place, or keep that op out of compiled code.",
                    argument_names(self.sources, args)[position],
                )
