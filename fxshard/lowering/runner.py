"""Runs one stage of a pipeline: its segments and its messages, in the planned order.

To the caller it is a forward and a backward like those of any other plan.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.ambient import Neutral
from fxshard._torch.autograd import is_graph_retained
from fxshard._torch.tensors import storage_id
from fxshard._torch.tracing import make_fx
from fxshard.distributed.collectives import redistribute
from fxshard.distributed.messages import Post, TracedPost, Wait
from fxshard.distributed.pieces import Rank
from fxshard.ir.geometry import Geometry, copy_in_order, in_order
from fxshard.ir.graph import Graph, Input, Output, Value
from fxshard.ir.sizes import Instance, Sizes, Symbols, Template
from fxshard.layout import Layout
from fxshard.layout.stages import holders_of, within_stage
from fxshard.lowering.chain import Compiled
from fxshard.lowering.codegen import with_reshapes
from fxshard.lowering.pipeline import group_between_stages, stage_of
from fxshard.lowering.trace import LocalGraph, local_geometry
from fxshard.plan import GraphPlan
from fxshard.plan.pipeline import Fold, Message, Run, Slot, last_uses, touched

_RUNS_BESIDE_A_SEND = 2  # It is awaited after these, which frees its memory.


class _Sized:
    """Layouts and local shapes at the sizes of one call."""

    def __init__(self, template: Template, sizes: Sequence[int], layouts: Mapping[Value, Layout], rank: Rank) -> None:
        self.sizes, self.layout = list(sizes), Instance(template, Sizes(sizes)).layout
        self.shape = functools.cache(lambda value: self.layout(value, layouts[value]).local_shape(rank.coordinate))


class Runner:
    def __init__(
        self,
        graph: Graph,
        plan: GraphPlan,
        rank: Rank,
        code: Sequence[Compiled],
        template: Template,
        post: Post,
    ) -> None:
        """`code` has a callable for each of the stage's segments."""
        assert plan.pipeline is not None
        self._graph, self._pipeline, self._rank, self._post = graph, plan.pipeline, rank, post
        self._stage, self._layouts = stage_of(plan.pipeline, rank), plan.assignment.result_layouts(graph)
        self._code = dict(zip(plan.pipeline.segments_of(self._stage), code, strict=True))
        self._gradient_layouts = plan.assignment.gradient_layouts(graph, self._layouts)
        self._holders = {
            edge: holders_of(layout, self._pipeline.axis, self._pipeline.stages)
            for edge, layout in self._layouts.items()
        }
        self._symbols = len(template.hints)
        self._sized = functools.lru_cache(64)(lambda *sizes: _Sized(template, sizes, self._pipeline.layouts, rank))

        pipeline, is_early = self._pipeline, self._pipeline.is_backward_early
        forward, backward = (pipeline.events_of(self._stage, late) for late in (False, True))
        if post.is_collective:
            forward = [e for e in pipeline.events[False] if isinstance(e, Message) or e.segment.stage == self._stage]
        outputs, gradients = (pipeline.delivered(self._stage, late) for late in (False, True))
        at_hand: set[Slot] = {(value, None) for value in (*graph.constants, *self._own(False))}
        at_hand.update(slot for event in forward for slot in touched(event))
        needed = dict.fromkeys([*(slot for event in backward for slot in touched(event)), *gradients])
        self._saved = [] if is_early else [slot for slot in needed if slot in at_hand]
        kept = ([*outputs, *(gradients if is_early else self._saved)], gradients)
        self._steps = [
            list(zip(events, last_uses(events, slots), strict=True))
            for events, slots in zip((forward, backward), kept, strict=True)
        ]

    def _own(self, is_backward: bool) -> list[Value]:
        """Returns the arguments of a pass that are on this stage."""
        pairs: list[tuple[Value | None, Input | Output]] = [(edge.value, edge) for edge in self._graph.inputs]
        pairs = [(edge.tangent, edge) for edge in self._graph.outputs] if is_backward else pairs
        return [value for value, edge in pairs if value and self._stage in (self._holders[edge] or [self._stage])]

    def _split_sizes(self, inputs: list[Any]) -> _Sized:
        sizes = inputs[len(inputs) - self._symbols :]
        del inputs[len(inputs) - self._symbols :]
        return self._sized(*sizes)

    def forward(self, inputs: list[Any]) -> list[torch.Tensor]:
        sized, graph = self._split_sizes(inputs), self._graph
        given, roots = list(inputs), dict(zip(graph.inputs, inputs[len(graph.constants) :], strict=True))
        slots = _Slots({(value, None): tensor for value, tensor in zip(graph.constants, inputs, strict=False)})
        inputs.clear()
        for edge, tensor in roots.items():
            self._take(slots, edge.value, edge, self._layouts[edge], tensor, sized)
        if self._pipeline.is_backward_early:
            for tangent in self._own(is_backward=True):
                slots[tangent, None] = torch.ones((), dtype=tangent.dtype, device=tangent.device)
        self._play(slots, False, sized)

        taken = set(map(storage_id, given))
        outputs, writes = self._results(slots, False, roots, taken, sized)
        if self._pipeline.is_backward_early:
            saved = self._results(slots, True, roots, taken, sized)[0]
        else:
            edges = zip(list[Input | Output]([*roots, *graph.outputs]), [*roots.values(), *outputs], strict=True)
            exposed = {storage_id(tensor) for edge, tensor in edges if not edge.is_watched and not edge.is_shared}
            saved = [slots[slot] for slot in self._saved]
            saved = [_apart(tensor) if storage_id(tensor) in exposed and tensor.numel() else tensor for tensor in saved]
        _write(writes)
        return outputs + saved

    def backward(self, inputs: list[Any]) -> list[torch.Tensor]:
        sized, graph = self._split_sizes(inputs), self._graph
        if self._pipeline.is_backward_early:
            *gradients, tangent = inputs
            inputs.clear()
            return _scaled(gradients, tangent)
        taken, slots = set(map(storage_id, inputs)), _Slots(zip(self._saved, inputs, strict=False))
        rest = iter(inputs[len(self._saved) :])
        inputs.clear()
        for edge in graph.outputs:
            if edge.tangent is not None:
                self._take(slots, edge.tangent, edge, self._layouts[edge].reduced(), next(rest), sized)
        targets = dict(zip((edge for edge in graph.inputs if edge.written_in_backward), rest, strict=True))
        given = {slot for slot in self._pipeline.delivered(self._stage, True) if slot in slots}
        self._play(slots, True, sized)
        # Memory that has been freed may now hold a result, so only what is still alive counts.
        taken = {storage_id(tensor) for tensor in (*map(slots.__getitem__, given), *targets.values())} | slots.aliased(
            taken
        )
        gradients, writes = self._results(slots, True, targets, taken, sized)
        _write(writes)
        return gradients

    def _take(
        self, slots: _Slots, value: Value, edge: Input | Output, layout: Layout, tensor: torch.Tensor, sized: _Sized
    ) -> None:
        if (holders := self._holders[edge]) is None:  # It is really split among the stages.
            stored, inner = (
                sized.layout(edge.value, each) for each in (layout, within_stage(layout, self._pipeline.axis))
            )
            tensor = in_order(redistribute(tensor, stored, inner, self._rank), edge.strides)
        if holders is None or self._stage in holders:
            slots[value, None] = tensor

    def _play(self, slots: _Slots, is_backward: bool, sized: _Sized) -> None:
        sends, runs = collections.deque[tuple[int, Wait]](), 0
        for event, dying in self._steps[is_backward]:
            if isinstance(event, Run):
                self._run(event, slots, dying, sized)
                runs += 1
                while sends and sends[0][0] + _RUNS_BESIDE_A_SEND <= runs:
                    sends.popleft()[1]()
            elif event.sender == self._stage:
                sends.append((runs, self._post.send([slots[slot] for slot in event.slots], event.receiver)))
            elif event.receiver == self._stage:
                likes = [(sized.shape(value), value.dtype) for value, _ in event.slots]
                slots.expect(event.slots, self._post.receive(likes, event.sender))
            else:
                self._post.stand_by()
            slots.drop(dying)
        slots.await_all()
        for _, wait in sends:
            wait()

    def _run(self, run: Run, slots: _Slots, dying: Sequence[Slot], sized: _Sized) -> None:
        segment, index = run
        for port in segment.results:
            if (port.fold or port.dim is not None) and (port.value, None) not in slots:
                slots[port.value, None] = _blank(port.value, sized.shape(port.value), port.fold)
        arguments: list[Any] = [
            slots[port.slot(index)] if port.dim is None else slots[port.value, None].select(port.dim, index or 0)
            for port in segment.reads
        ]
        stacks = {port: slots[port.value, None] for port in segment.makes if port.dim is not None}
        slots.drop(dying)
        arguments += sized.sizes
        for port, tensor in zip(segment.makes, self._code[segment](arguments), strict=True):
            if port.dim is None:
                slots[port.slot(index)] = tensor
            else:
                stacks[port].select(port.dim, index or 0).copy_(tensor)

    def _results(
        self, slots: _Slots, is_backward: bool, targets: Mapping[Input, torch.Tensor], taken: set[int], sized: _Sized
    ) -> tuple[list[torch.Tensor], list[tuple[torch.Tensor, torch.Tensor]]]:
        """Returns fresh tensors in the layouts that the caller expects, and the writes that are left to do."""
        fresh, writes = [], []
        for (kind, _, edge), delivery in zip(
            self._graph.results(is_backward), self._pipeline.deliveries[is_backward], strict=True
        ):
            layout = sized.layout(edge.value, (self._gradient_layouts if kind == "gradient" else self._layouts)[edge])
            if (value := delivery.get(self._stage)) is None:
                if kind != "write":
                    shape = layout.local_shape(self._rank.coordinate)
                    fresh.append(Geometry.dense(shape, edge.value.dtype, like=edge.strides).empty(edge.value.device))
                continue
            tensor = slots[value, None]
            if self._holders[edge] is None:
                tensor = redistribute(tensor, within_stage(layout, self._pipeline.axis), layout, self._rank)
            if kind == "write":
                writes.append((targets[edge], tensor))  # type: ignore[index]
                continue
            is_part = tensor.untyped_storage().nbytes() != tensor.nbytes
            fresh.append((copy_in_order if is_part or storage_id(tensor) in taken else in_order)(tensor, edge.strides))
            taken.add(storage_id(fresh[-1]))
        return fresh, writes


class _Slots(dict[Slot, torch.Tensor]):
    """A tensor that is on its way is awaited when it is first read."""

    def __init__(self, tensors: Any) -> None:
        super().__init__(tensors)
        self._expected: dict[Slot, tuple[Sequence[Slot], Callable[[], list[torch.Tensor]]]] = {}

    def expect(self, slots: Sequence[Slot], wait: Callable[[], list[torch.Tensor]]) -> None:
        self._expected.update(dict.fromkeys(slots, (slots, wait)))

    def __missing__(self, slot: Slot) -> torch.Tensor:
        slots, wait = self._expected[slot]
        for arrived, tensor in zip(slots, wait(), strict=True):
            self[arrived] = tensor.to(arrived[0].device)
            del self._expected[arrived]
        return self[slot]

    def drop(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            self.pop(slot, None)

    def await_all(self) -> None:
        while self._expected:
            self.__missing__(next(iter(self._expected)))

    def aliased(self, storages: set[int]) -> set[int]:
        return storages.intersection(map(storage_id, self.values()))


def _blank(value: Value, shape: Sequence[int], fold: Fold | None) -> torch.Tensor:
    if fold in (None, "last"):
        return torch.empty(shape, dtype=value.dtype, device=value.device)
    neutral: Any = 0 if fold == "sum" else fold == "min"
    if fold != "sum" and value.dtype.is_floating_point:
        neutral = math.inf if fold == "min" else -math.inf
    elif fold != "sum" and value.dtype != torch.bool:
        neutral = getattr(torch.iinfo(value.dtype), "max" if fold == "min" else "min")
    return torch.full(shape, neutral, dtype=value.dtype, device=value.device)


def _apart(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the same strides, whatever those are."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _write(writes: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    overwritten = {storage_id(target) for target, _ in writes}
    sources = [new.clone() if new is not target and storage_id(new) in overwritten else new for target, new in writes]
    for (target, _), source in zip(writes, sources, strict=True):
        if source is not target and target.numel():
            target.copy_(source)


def _scaled(gradients: list[torch.Tensor], tangent: torch.Tensor) -> list[torch.Tensor]:
    if is_graph_retained():
        return [gradient * tangent.to(gradient.device) for gradient in gradients]
    if not tangent.is_cpu or tangent.item() != 1:
        for gradient in gradients:
            gradient.mul_(tangent.to(gradient.device)) if gradient.numel() else None
    return gradients


def unrolled(
    graph: Graph,
    plan: GraphPlan,
    rank: Rank,
    root_geometries: Sequence[Geometry],
    segments: Sequence[LocalGraph],
) -> LocalGraph:
    """Traces a stage's whole forward as one graph."""
    pipeline, layouts, symbols = plan.pipeline, plan.assignment.result_layouts(graph), Symbols(())
    values = [*graph.constants, *graph.arguments(backward=False)]
    device = next((value.device for value in values if value.device.type != "cpu"), torch.device("cpu"))
    assert pipeline is not None
    code = [functools.partial(_call, with_reshapes(local.module)) for local in segments]
    post = TracedPost(group_between_stages(plan, rank), device, stage_of(pipeline, rank), pipeline.stages)
    runner = Runner(graph, plan, rank, code, Template(), post)
    geometries = list(map(Geometry.of, graph.constants.values()))
    for edge, whole in zip(graph.inputs, root_geometries, strict=True):
        geometries.append(whole if layouts[edge].is_replicated else local_geometry(edge, layouts[edge], rank))
    with Neutral(default_dtype=graph.default_dtype), torch.no_grad(), symbols.mode:
        inputs = [geometry.empty(value.device) for geometry, value in zip(geometries, values, strict=True)]
        module = make_fx(lambda *tensors: runner.forward(list(tensors)), _allow_non_fake_inputs=True)(*inputs)
    return LocalGraph(module, inputs, any(call.is_random for call in graph.calls), len(graph.outputs), symbols, {})


def _call(module: torch.fx.GraphModule, inputs: list[Any]) -> Sequence[torch.Tensor]:
    return module(*inputs)
