"""Lists what one stage of a pipeline does as steps for the executor: its segments and messages, in the planned order.

To the caller it is a forward and a backward like those of any other plan.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.ambient import Neutral
from fxshard._torch.autograd import is_graph_retained
from fxshard._torch.tensors import storage_id
from fxshard._torch.tracing import make_fx
from fxshard.distributed.background import start_in_background
from fxshard.distributed.collectives import redistribute
from fxshard.distributed.messages import Post, TracedPost, Wait
from fxshard.distributed.pieces import Rank
from fxshard.ir.geometry import Geometry, copy_in_order, in_order
from fxshard.ir.graph import Graph, Input, Output, Value
from fxshard.ir.sizes import Instance, Sizes, Symbols, Template
from fxshard.layout import Layout
from fxshard.layout.stages import holders_of, within_stage
from fxshard.lowering.codegen import with_reshapes
from fxshard.lowering.executor import Compiled, Wirer, executor
from fxshard.lowering.pipeline import group_between_stages, stage_of
from fxshard.lowering.replay import is_part_of_storage
from fxshard.lowering.trace import LocalGraph, local_geometry
from fxshard.plan import GraphPlan
from fxshard.plan.pipeline import Fold, Message, Run, Slot, touched

_RUNS_BESIDE_A_SEND = 2  # It is awaited after these, which frees its memory.
_Writes = list[tuple[torch.Tensor, torch.Tensor]]


class _Sized:
    """Layouts and local shapes at the sizes of one call."""

    def __init__(self, template: Template, sizes: Sequence[int], layouts: Mapping[Value, Layout], rank: Rank) -> None:
        self.layout = Instance(template, Sizes(sizes)).layout
        self.shape = functools.cache(lambda value: self.layout(value, layouts[value]).local_shape(rank.coordinate))


class _Steps:
    """One pass as it is listed. Its last inputs are the sizes."""

    def __init__(self, tensors: int, symbols: int, sized: Callable[..., _Sized]) -> None:
        self._wirer, self._parts = Wirer(tensors + symbols), list[Compiled]()
        self.sizes, self.slots = range(tensors, tensors + symbols), dict[Slot, int]()
        self.sized = self.one(sized, *self.sizes)
        self._expected: dict[Slot, tuple[Sequence[Slot], int]] = {}

    def part(self, part: Compiled, reads: Iterable[int], results: int) -> range:
        self._parts.append(part)
        return self._wirer.call(len(self._parts) - 1, reads, results)

    def many(self, function: Callable[..., Sequence[Any]], reads: Iterable[int], results: int) -> range:
        return self.part(lambda arguments: function(*arguments), reads, results)

    def one(self, function: Callable[..., Any], *reads: int) -> int:
        return self.part(lambda arguments: (function(*arguments),), reads, 1)[0]

    def expect(self, slots: Sequence[Slot], wait: int) -> None:
        self._expected.update(dict.fromkeys(slots, (slots, wait)))

    def read(self, slot: Slot) -> int:
        """Returns where a tensor is. One that is on its way is awaited when it is first read."""
        if slot in self._expected:
            slots, wait = self._expected[slot]
            arrive = functools.partial(_arrived, [value.device for value, _ in slots])
            for arrived, place in zip(slots, self.many(arrive, [wait], len(slots)), strict=True):
                self.slots[arrived] = place
                del self._expected[arrived]
        return self.slots[slot]

    def await_all(self) -> None:
        while self._expected:
            self.read(next(iter(self._expected)))

    def linked(self, results: Iterable[int]) -> Compiled:
        return executor(self._parts, self._wirer.wiring(results), is_timed=False)


class Stage:
    def __init__(
        self, graph: Graph, plan: GraphPlan, rank: Rank, code: Sequence[Compiled], template: Template, post: Post
    ) -> None:
        """`code` has a callable for each of the stage's segments."""
        pipeline = plan.pipeline
        assert pipeline is not None
        self._graph, self._pipeline, self._rank, self._post = graph, pipeline, rank, post
        self._stage, self._layouts = stage_of(pipeline, rank), plan.assignment.result_layouts(graph)
        self._code = dict(zip(pipeline.segments_of(self._stage), code, strict=True))
        self._gradient_layouts = plan.assignment.gradient_layouts(graph, self._layouts)
        self._holders = {edge: holders_of(at, pipeline.axis, pipeline.stages) for edge, at in self._layouts.items()}
        self._symbols = len(template.hints)
        self._sized = functools.lru_cache(64)(lambda *sizes: _Sized(template, sizes, pipeline.layouts, rank))

        forward, backward = (pipeline.events_of(self._stage, late) for late in (False, True))
        if post.is_collective:
            forward = [e for e in pipeline.events[False] if isinstance(e, Message) or e.segment.stage == self._stage]
        self._events = forward, backward
        at_hand: set[Slot] = {(value, None) for value in (*graph.constants, *self._own(False))}
        at_hand.update(slot for event in forward for slot in touched(event))
        needed = [*(slot for event in backward for slot in touched(event)), *pipeline.delivered(self._stage, True)]
        self._saved = [] if pipeline.is_backward_early else [slot for slot in dict.fromkeys(needed) if slot in at_hand]
        self._gradients = sum(edge.gradient is not None for edge in graph.inputs)

    def _own(self, is_backward: bool) -> list[Value]:
        """Returns the arguments of a pass that are on this stage."""
        pairs: list[tuple[Value | None, Input | Output]] = [(edge.value, edge) for edge in self._graph.inputs]
        pairs = [(edge.tangent, edge) for edge in self._graph.outputs] if is_backward else pairs
        return [value for value, edge in pairs if value and self._stage in (self._holders[edge] or [self._stage])]

    def forward(self) -> Compiled:
        graph, is_early = self._graph, self._pipeline.is_backward_early
        constants, given = len(graph.constants), len(graph.constants) + len(graph.inputs)
        steps = _Steps(given, self._symbols, self._sized)
        steps.slots.update({(value, None): place for place, value in enumerate(graph.constants)})
        for place, edge in enumerate(graph.inputs, start=constants):
            self._take(steps, edge.value, edge, self._layouts[edge], place)
        for tangent in self._own(is_backward=True) if is_early else ():
            ones = functools.partial(torch.ones, (), dtype=tangent.dtype, device=tangent.device)
            steps.slots[tangent, None] = steps.one(ones)
        self._play(steps, is_backward=False)
        handed_on = self._pipeline.delivered(self._stage, True) if is_early else self._saved
        names = [*self._pipeline.delivered(self._stage, False), *handed_on]

        def finish(sized: _Sized, *tensors: torch.Tensor) -> list[torch.Tensor]:
            roots = dict(zip(graph.inputs, tensors[constants:given], strict=True))
            slots, taken = dict(zip(names, tensors[given:], strict=True)), set(map(storage_id, tensors[:given]))
            outputs, writes = self._results(slots, False, roots, taken, sized)
            if is_early:
                saved = self._results(slots, True, roots, taken, sized)[0]
            else:
                edges = zip(list[Input | Output]([*roots, *graph.outputs]), [*roots.values(), *outputs], strict=True)
                exposed = {storage_id(tensor) for edge, tensor in edges if not edge.is_watched and not edge.is_shared}
                saved = [
                    _apart(t) if storage_id(t) in exposed and t.numel() else t
                    for t in map(slots.__getitem__, handed_on)
                ]
            _write(writes)
            return outputs + saved

        results = len(graph.outputs) + (self._gradients if is_early else len(self._saved))
        return steps.linked(steps.many(finish, [steps.sized, *range(given), *map(steps.read, names)], results))

    def backward(self) -> Compiled:
        graph, saved = self._graph, len(self._saved)
        if self._pipeline.is_backward_early:
            steps = _Steps(self._gradients + 1, self._symbols, self._sized)
            return steps.linked(steps.many(_scaled, [self._gradients, *range(self._gradients)], self._gradients))
        tangents = [(edge.tangent, edge) for edge in graph.outputs if edge.tangent is not None]
        written = [edge for edge in graph.inputs if edge.written_in_backward]
        given = range(saved + len(tangents) + len(written))
        steps = _Steps(len(given), self._symbols, self._sized)
        taken = steps.one(lambda *tensors: set(map(storage_id, tensors)), *given)
        steps.slots.update(zip(self._saved, given, strict=False))
        for place, (tangent, edge) in enumerate(tangents, start=saved):
            self._take(steps, tangent, edge, self._layouts[edge].reduced(), place)
        self._play(steps, is_backward=True)
        names = self._pipeline.delivered(self._stage, True)

        def finish(sized: _Sized, taken: set[int], *tensors: torch.Tensor) -> list[torch.Tensor]:
            slots, targets = (
                dict(zip(names, tensors, strict=False)),
                dict(zip(written, tensors[len(names) :], strict=True)),
            )
            gradients, writes = self._results(slots, True, targets, taken, sized)
            _write(writes)
            return gradients

        reads = [steps.sized, taken, *map(steps.read, names), *given[saved + len(tangents) :]]
        return steps.linked(steps.many(finish, reads, self._gradients))

    def _take(self, steps: _Steps, value: Value, edge: Input | Output, layout: Layout, place: int) -> None:
        def gather(sized: _Sized, tensor: torch.Tensor) -> torch.Tensor:
            stored, inner = (sized.layout(edge.value, at) for at in (layout, within_stage(layout, self._pipeline.axis)))
            return in_order(redistribute(tensor, stored, inner, self._rank), edge.strides)

        if (holders := self._holders[edge]) is None:  # It is really split among the stages.
            steps.slots[value, None] = steps.one(gather, steps.sized, place)
        elif self._stage in holders:
            steps.slots[value, None] = place

    def _play(self, steps: _Steps, is_backward: bool) -> None:
        sends, runs = collections.deque[tuple[int, int]](), 0
        for event in self._events[is_backward]:
            if isinstance(event, Run):
                self._run(steps, event)
                runs += 1
                while sends and sends[0][0] + _RUNS_BESIDE_A_SEND <= runs:
                    steps.many(_await_send, [sends.popleft()[1]], 0)
            elif event.sender == self._stage:
                send = functools.partial(self._send, event.receiver)
                sends.append((runs, steps.one(send, *map(steps.read, event.slots))))
            elif event.receiver == self._stage:
                steps.expect(event.slots, steps.one(functools.partial(self._receive, event), steps.sized))
            else:
                steps.one(self._post.stand_by)
        steps.await_all()
        for _, wait in sends:
            steps.many(_await_send, [wait], 0)

    def _send(self, receiver: int, *tensors: torch.Tensor) -> Wait:
        return self._post.send(tensors, receiver)

    def _receive(self, message: Message, sized: _Sized) -> Callable[[], list[torch.Tensor]]:
        return self._post.receive([(sized.shape(value), value.dtype) for value, _ in message.slots], message.sender)

    def _run(self, steps: _Steps, run: Run) -> None:
        segment, index = run

        def row(value: Value, dim: int) -> int:
            return steps.one(lambda stack: stack.select(dim, index or 0), steps.read((value, None)))

        for port in segment.results:
            if (port.fold or port.dim is not None) and (port.value, None) not in steps.slots:
                steps.slots[port.value, None] = steps.one(functools.partial(_blank, port.value, port.fold), steps.sized)
        reads = [steps.read(p.slot(index)) if p.dim is None else row(p.value, p.dim) for p in segment.reads]
        if segment.is_background and not self._post.is_collective:  # An exported graph has one stream.
            start = functools.partial(start_in_background, self._code[segment])
            steps.expect([port.slot(index) for port in segment.makes], steps.one(start, *reads, *steps.sizes))
            return
        made = steps.part(self._code[segment], [*reads, *steps.sizes], len(segment.makes))
        for port, place in zip(segment.makes, made, strict=True):
            if port.dim is None:
                steps.slots[port.slot(index)] = place
            else:
                steps.one(lambda target, source: target.copy_(source), row(port.value, port.dim), place)

    def _results(
        self,
        slots: Mapping[Slot, torch.Tensor],
        is_backward: bool,
        targets: Mapping[Input, torch.Tensor],
        taken: set[int],
        sized: _Sized,
    ) -> tuple[list[torch.Tensor], _Writes]:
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
            is_part = is_part_of_storage(tensor)
            fresh.append((copy_in_order if is_part or storage_id(tensor) in taken else in_order)(tensor, edge.strides))
            taken.add(storage_id(fresh[-1]))
        return fresh, writes


def _arrived(devices: Sequence[torch.device], wait: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    return [tensor.to(device) for tensor, device in zip(wait(), devices, strict=True)]


def _await_send(wait: Wait) -> tuple[()]:
    wait()
    return ()


def _blank(value: Value, fold: Fold | None, sized: _Sized) -> torch.Tensor:
    shape = sized.shape(value)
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


def _write(writes: _Writes) -> None:
    overwritten = {storage_id(target) for target, _ in writes}
    sources = [new.clone() if new is not target and storage_id(new) in overwritten else new for target, new in writes]
    for (target, _), source in zip(writes, sources, strict=True):
        if source is not target and target.numel():
            target.copy_(source)


def _scaled(tangent: torch.Tensor, *gradients: torch.Tensor) -> Sequence[torch.Tensor]:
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
    code = [functools.partial(_call, with_reshapes(local.in_one_part())) for local in segments]
    post = TracedPost(group_between_stages(plan, rank), device, stage_of(pipeline, rank), pipeline.stages)
    forward = Stage(graph, plan, rank, code, Template(), post).forward()
    geometries = list(map(Geometry.of, graph.constants.values()))
    for edge, whole in zip(graph.inputs, root_geometries, strict=True):
        geometries.append(whole if layouts[edge].is_replicated else local_geometry(edge, layouts[edge], rank))
    with Neutral(default_dtype=graph.default_dtype), torch.no_grad(), symbols.mode:
        inputs = [geometry.empty(value.device) for geometry, value in zip(geometries, values, strict=True)]
        module = make_fx(lambda *tensors: forward(list(tensors)), _allow_non_fake_inputs=True)(*inputs)
    return LocalGraph(module, inputs, any(call.is_random for call in graph.calls), len(graph.outputs), symbols, {})


def _call(module: torch.fx.GraphModule, inputs: list[Any]) -> Sequence[torch.Tensor]:
    return module(*inputs)
