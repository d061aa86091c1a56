"""Traces one rank's forward and backward graphs."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.ambient import Neutral
from fxshard._torch.numbers import hint
from fxshard._torch.operators import enable_python_dispatcher, torch_functions_skipped
from fxshard._torch.tensors import storage_id, tree_leaves
from fxshard._torch.tracing import make_fx, nodes_added, source_deferred
from fxshard.distributed.collectives import gathering, start
from fxshard.distributed.pieces import Pieces, Rank
from fxshard.errors import Uncapturable
from fxshard.ir import ops
from fxshard.ir.garbage import collecting_seldom
from fxshard.ir.geometry import Geometry, copy_in_order, in_order
from fxshard.ir.graph import Call, Graph, Input, Output, Value, map_leaves
from fxshard.ir.sizes import Instance, Sizes, Symbols, Template
from fxshard.layout import Layout, Split
from fxshard.lowering import host_copies
from fxshard.lowering.replay import Replayer
from fxshard.plan import GraphPlan
from fxshard.plan.actions import Action, Bucket, HostCopies, Rerun, Start, Transfer
from fxshard.plan.graph_plan import Held, result_layouts, starting_layouts
from fxshard.rules import Strategy, analyse
from fxshard.rules.execute import execute


@dataclass(frozen=True)
class LocalGraph:
    """Functional, but for a `copy_` into each written input at the end.

    Forward takes the constants and the inputs, and returns the outputs and then what is saved. Backward takes what is
    saved, the tangents and the inputs that it writes to, and returns the gradients.
    """

    module: torch.fx.GraphModule
    inputs: list[Any]  # Fake.
    is_random: bool
    results: int  # How many of the returned tensors are outputs or gradients.
    symbols: Symbols  # Both halves take these last.
    segments: dict[torch.fx.Node, int]  # If it has repeated blocks: how many of their borders precede a node.

    @property
    def returned(self) -> list[Geometry]:
        nodes = tree_leaves(self.module.graph.output_node().args)
        return [Geometry.of(node.meta["val"])._replace(offset=0) for node in nodes]


def local_geometry(edge: Input | Output, layout: Layout, rank: Rank) -> Geometry:
    """Returns how a rank stores its part of an input, an output, or the gradient or tangent of one."""
    return Geometry.dense(layout.local_shape(rank.coordinate), edge.value.dtype, like=edge.strides)


@collecting_seldom()
def lower(
    graph: Graph,
    plan: GraphPlan,
    rank: Rank,
    root_geometries: Sequence[Geometry],
    decompositions: dict[Any, Callable[..., Any]] | None = None,
    template: Template | None = None,
    shares: bool = True,
) -> tuple[LocalGraph, LocalGraph | None]:
    """Traces a rank's forward and backward. With a `template` they have symbolic sizes, and so may `root_geometries`.

    With `shares`, what is saved may be an input or output that `is_shared`, and the caller has to protect it.
    """
    template = template or Template()
    symbols, layouts = Symbols(template.hints), plan.assignment.result_layouts(graph)
    tracer = Tracer(graph, plan, rank, decompositions, template, symbols, shares)

    def stored_as(edge: Input | Output) -> Geometry:
        return local_geometry(edge, Instance(template, symbols).layout(edge.value, layouts[edge]), rank)

    roots = {
        graph_input: symbols.of(geometry) if layouts[graph_input].is_replicated else stored_as(graph_input)
        for graph_input, geometry in zip(graph.inputs, root_geometries, strict=True)
    }
    # Tracing would compute with a constant that it can see, and so run real collectives on some ranks.
    forward = tracer.forward([*map(Geometry.of, graph.constants.values()), *roots.values()])
    if not graph.has_backward:
        return forward, None
    geometries = forward.returned[len(graph.outputs) :]
    geometries += [stored_as(output) for output in graph.outputs if output.tangent is not None]
    written = {graph_input: geometry for graph_input, geometry in roots.items() if graph_input.written_in_backward}
    return forward, tracer.half(True, geometries + list(written.values()), list(written))


@dataclass
class Tracer:
    graph: Graph
    plan: GraphPlan
    rank: Rank
    decompositions: dict[Any, Callable[..., Any]] | None
    template: Template
    symbols: Symbols
    shares: bool

    def forward(self, geometries: list[Geometry]) -> LocalGraph:
        return self.half(False, geometries, self.graph.inputs)

    def half(self, is_backward: bool, geometries: list[Geometry], targets: list[Input]) -> LocalGraph:
        """Traces one pass. `targets` are the inputs that come last among the tensors, and that it may write to."""
        graph, plan, mode, values = self.graph, self.plan, self.symbols.mode, list(self.graph.numbering())
        held = starting_layouts(graph, plan, self.rank.mesh.ndim, is_backward)
        saved = [] if is_backward else [(values[number], layout) for number, layout in plan.saved]
        segments: dict[torch.fx.Node, int] = {}

        def run(*inputs: Any) -> list[torch.Tensor]:
            tensors, instance = inputs[: len(geometries)], Instance(self.template, Sizes(inputs[len(geometries) :]))
            half = _Half(graph, plan, self.rank, is_backward, dict(zip(held, tensors, strict=False)), instance)
            written = dict(zip(targets, tensors[len(tensors) - len(targets) :], strict=True))
            with torch_functions_skipped():  # Tracing would note each call of a method, even of `stride`.
                return half.run(written, tensors, saved, self.shares, segments)

        evicted = {(values[number], layout) for number, layout in plan.evicted} if is_backward else set()
        devices = [torch.device("cpu") if each in evicted else each[0].device for each in held]
        devices += [edge.value.device for edge in targets if is_backward]
        with mode:
            inputs = [*map(Geometry.empty, geometries, devices), *self.symbols.numbers]
        neutral = Neutral(default_dtype=graph.default_dtype)
        with neutral, torch.no_grad(), enable_python_dispatcher(), source_deferred(True), mode:
            module = make_fx(run, decomposition_table=self.decompositions, _allow_non_fake_inputs=True)(*inputs)
        module.graph.eliminate_dead_code()
        module.recompile()
        is_random = any(call.is_random for call in graph.calls if call.is_backward == is_backward)
        results = sum(kind != "write" for kind, *_ in graph.results(is_backward))
        return LocalGraph(module, inputs, is_random, results, self.symbols, segments)


def _compact(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns `tensor` in the order of `strides`, and keeping no more memory alive than its own."""
    is_part = hint(tensor.untyped_storage().nbytes()) != hint(tensor.numel()) * tensor.element_size()
    return (copy_in_order if is_part else in_order)(tensor, strides)


class _Half:
    def __init__(
        self,
        graph: Graph,
        plan: GraphPlan,
        rank: Rank,
        is_backward: bool,
        tensors: dict[Held, torch.Tensor],
        instance: Instance,
    ) -> None:
        self.instance = instance
        self.graph, self.plan, self.rank, self.is_backward, self.tensors = graph, plan, rank, is_backward, tensors
        self.values = list(graph.numbering())
        self.in_flight: dict[Bucket, Callable[[], Sequence[torch.Tensor]]] = {}
        self.on_host, self.fetching, self.evicting = (dict[Held, torch.Tensor]() for _ in range(3))
        self.replayer, self.gather = Replayer(is_symbolic=bool(instance.sizes.numbers)), gathering(rank)

    def run(
        self,
        targets: dict[Input, torch.Tensor],
        arguments: Sequence[torch.Tensor],
        saved: list[Held],
        shares: bool,
        segments: dict[torch.fx.Node, int],
    ) -> list[torch.Tensor]:
        """Fills in `segments`."""
        results = result_layouts(self.graph, self.plan.assignment, self.is_backward)
        kinds = zip(results, self.graph.results(self.is_backward), strict=True)
        strides = {held: edge.strides for held, (kind, _, edge) in kinds if kind == "gradient"}
        steps, borders = self.plan.steps(self.is_backward), collections.Counter(self.plan.borders[self.is_backward])
        position, segment, is_cut = 0, 0, bool(borders or self.plan.host_copies[self.is_backward])
        for step in steps:
            is_copy = isinstance(step, HostCopies)
            segment += borders.pop(position, 0) + is_copy
            with nodes_added() as nodes:
                for held, tensor in self._copy(step) if isinstance(step, HostCopies) else self._perform(step):
                    # A gradient that is copied out at once lets go of its bucket.
                    self.tensors[held] = _compact(tensor, strides[held]) if held in strides else tensor
            segments.update(dict.fromkeys(nodes if is_cut else (), segment))
            position, segment = position + (not is_copy), segment + is_copy
        made, kept = [self.tensors[held] for held in results], [self.on_host.get(h, self.tensors[h]) for h in saved]
        return self._finish(made, targets, arguments, kept, shares)

    def _copy(self, copies: HostCopies) -> list[tuple[Held, torch.Tensor]]:
        """Awaits the copies in flight and starts new ones. Returns what has arrived on the device."""
        arrived = [(held, host_copies.await_copy(copy)) for held, copy in self.fetching.items()]
        self.on_host.update({held: host_copies.await_copy(copy) for held, copy in self.evicting.items()})
        fetched, evicted = ([(self.values[number], layout) for number, layout in each] for each in copies[1:])
        self.fetching = {
            held: host_copies.fetch(self.on_host.setdefault(held, self.tensors[held]), held[0].device)
            for held in fetched
        }
        self.evicting = {held: host_copies.evict(self.tensors[held]) for held in evicted}
        return arrived

    def _perform(self, action: Action) -> Iterable[tuple[Held, torch.Tensor]]:
        if isinstance(action, int | Rerun):
            call, strategy = self.plan.call_of(self.graph, action)
            inputs = [self.tensors[held] for held in zip(call.inputs, strategy.inputs, strict=True)]

            def work() -> list[torch.Tensor]:
                sized = self.instance.call(call), analyse(call), self._sized(call, strategy)
                return execute(*sized, inputs, self.rank.coordinate, self.gather, group_names=self.rank.group_names)

            key = (call.signature, call.slots, call.input_strides, strategy)
            outputs = self.replayer.begin(key, self._formulas(call), inputs, lambda: work)()
            return zip(zip(call.outputs, strategy.outputs, strict=True), outputs, strict=True)
        if isinstance(action, Transfer):
            pieces = self._pieces(action)
            (kept,) = self.replayer.begin(action.step, pieces.step, [pieces.local], lambda: lambda: [pieces.kept()])()
            return [self._arrived(action, kept)]
        bucket = action.bucket
        if isinstance(action, Start):
            members = list(map(self._pieces, bucket.transfers))
            # The named collectives need even shards.
            collective = "all_to_all" if any(map(self._is_resized, bucket.transfers)) else bucket.collective
            self.in_flight[bucket] = self.replayer.begin(
                (collective, *(transfer.step for transfer in bucket.transfers)),
                [member.step for member in members],
                [member.local for member in members],
                lambda: start(collective, members, self.rank),
            )
            return []
        return itertools.starmap(self._arrived, zip(bucket.transfers, self.in_flight.pop(bucket)(), strict=True))

    def _formulas(self, call: Call) -> Any:
        template = self.instance.template
        arguments = map_leaves(Value, lambda _: None, template.arguments.get(call))
        return arguments, [template.shapes.get(value) for value in (*call.inputs, *call.outputs)]

    def _sized(self, call: Call, strategy: Strategy) -> Strategy:
        sides = ((call.inputs, strategy.inputs), (call.outputs, strategy.outputs))
        reads, makes = (tuple(map(self.instance.layout, *side)) for side in sides)
        return Strategy(reads, makes, strategy.share)

    def _is_resized(self, transfer: Transfer) -> bool:
        step, value = transfer.step, self.values[transfer.value]
        placements = (step.source.placements[step.axis], step.target.placements[step.axis])
        return any(
            isinstance(placement, Split) and self.instance.template.is_dynamic(value, placement)
            for placement in placements
        )

    def _pieces(self, transfer: Transfer) -> Pieces:
        value, step = self.values[transfer.value], transfer.step
        return Pieces(self.tensors[value, step.source].to(transfer.dtype), self.instance.step(value, step), self.rank)

    def _arrived(self, transfer: Transfer, tensor: torch.Tensor) -> tuple[Held, torch.Tensor]:
        value, target = self.values[transfer.value], transfer.step.target
        # At other sizes the source could lack some of it. This comparison is the guard against that.
        if self._is_resized(transfer) and tensor.shape != self.instance.layout(value, target).local_shape(
            self.rank.coordinate
        ):
            raise Uncapturable("its plan has a move that suits only these sizes")
        return (value, target), tensor.to(value.dtype)

    def _finish(
        self,
        results: list[torch.Tensor],
        targets: dict[Input, torch.Tensor],
        arguments: Sequence[torch.Tensor],
        saved: list[torch.Tensor],
        shares: bool,
    ) -> list[torch.Tensor]:
        """Copies whatever would otherwise share memory that eager keeps apart, and then writes to the inputs."""

        watched = set(self.plan.watched(self.graph))

        def needs_copy(edge: Input | Output) -> bool:
            return edge not in watched and not (shares and edge.is_shared)

        described = list(zip(self.graph.results(self.is_backward), results, strict=True))
        writes = [(targets[edge], tensor) for (kind, _, edge), tensor in described if kind == "write"]  # type: ignore[index]
        overwritten = {storage_id(target) for target, _ in writes}
        # The new values count as well, since a later pass may compute them in place.
        taken = {storage_id(tensor) for tensor in (*arguments, *(source for _, source in writes))}
        unwatched = overwritten | {storage_id(source) for _, source in writes}
        unwatched |= {storage_id(tensor) for graph_input, tensor in targets.items() if needs_copy(graph_input)}

        returned = []
        for (kind, _, edge), tensor in described:
            if kind != "write":
                if storage_id(tensor) in taken:
                    fresh = in_order(ops.fresh(tensor), edge.strides)
                else:
                    fresh = _compact(tensor, edge.strides)
                taken.add(storage_id(fresh))
                returned.append(fresh)
                if needs_copy(edge):
                    unwatched.add(storage_id(fresh))
        returned += [ops.fresh(tensor) if storage_id(tensor) in unwatched else tensor for tensor in saved]
        writes = [
            (to, ops.fresh(new) if storage_id(new) in overwritten else new) for to, new in writes if new is not to
        ]
        for target, source in writes:
            if target.numel():
                target.copy_(source)
        return returned
