"""Groups a stage's calls into segments that never wait for another stage midway, and plans each as a graph."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard.cost.flow import Flow
from fxshard.cost.model import CostModel
from fxshard.ir import ops
from fxshard.ir.geometry import dense_strides
from fxshard.ir.graph import Call, Graph, Input, Output, Value
from fxshard.ir.rewriting import copy_call, copy_value, new_call
from fxshard.plan import Assignment, GraphPlan
from fxshard.plan.pipeline import Port, Segment
from fxshard.planner.assembly import assemble
from fxshard.planner.memory import Budget, Footprint, held_bytes
from fxshard.planner.pipeline.cuts import is_remade, is_shared_draw
from fxshard.planner.pipeline.placing import Placed, Placer
from fxshard.rules import Strategy

aten = torch.ops.aten
_FOLDS = {"sum": aten.add.Tensor, "max": aten.maximum.default, "min": aten.minimum.default}


@dataclass(eq=False)
class _Group:
    chunk: int
    is_looped: bool
    is_backward: bool
    is_returning: bool
    barriers: int  # How often all microbatches have had to finish before it.
    is_deferred: bool
    draws: int = 0
    members: list[Placed] = field(default_factory=list)
    followers: dict[_Group, None] = field(default_factory=dict)

    def leads_to(self, others: Collection[_Group]) -> bool:
        reached, pending = set(), list(self.followers)
        while pending:
            if (group := pending.pop()) in others:
                return True
            if group not in reached:
                reached.add(group)
                pending += group.followers
        return False


class Segmenter:
    def __init__(
        self,
        placer: Placer,
        stages: int,
        costs: CostModel,
        flow: Flow,
        budget: Budget,
        deferred: Collection[Placed],
    ) -> None:
        self._placer, self._stages, self._costs, self._flow = placer, stages, costs, flow
        self._budget = Budget(optimizer_state_bytes=0, is_fused=budget.is_fused)
        self._groups: list[_Group] = []
        self._homes: dict[Value, _Group] = {}
        self._readers: dict[Value, set[_Group]] = collections.defaultdict(set)
        self._planned: dict[Hashable, tuple[GraphPlan, int]] = {}
        self._group(deferred)

    def _group(self, deferred: Collection[Placed]) -> None:
        """Puts each call into a group of its kind, unless that would make two groups wait for each other."""
        by_kind: dict[Hashable, list[_Group]] = collections.defaultdict(list)
        last_draws: dict[int, _Group] = {}
        for number, placed in enumerate(self._placer.placed, start=1):
            if is_remade(call := placed.call):
                continue
            roots, stage = list(map(self._placer.root, call.inputs)), placed.chunk % self._stages
            needs = {self._homes[root] for root in roots if root in self._homes}
            finished = {self._homes[root] for root in roots if root in self._homes and root not in self._placer.looped}
            needs.update([last_draws[stage]] if is_shared_draw(call) and stage in last_draws else ())
            barriers = max((need.barriers + (need.is_looped and need in finished) for need in needs), default=0)
            kind = (placed.chunk, call.is_looped, call.is_backward, placed.is_returning, barriers, placed in deferred)
            for group in by_kind[kind][-1:] if call.is_looped else by_kind[kind]:
                news = {need for need in needs if need is not group and group not in need.followers}
                if not (news and group.leads_to(news)):
                    break
            else:
                self._groups.append(group := _Group(*kind))
                by_kind[kind].append(group)
            group.members.append(placed)
            for need in needs - {group}:
                need.followers[group] = None
            for root in roots:
                self._readers[root].add(group)
            self._homes.update(dict.fromkeys(call.outputs, group))
            if is_shared_draw(call):
                last_draws[stage], group.draws = group, number

    def writes_in_place(self, target: Value, new: Value) -> bool:
        """Returns whether the segment that makes an input's new value is the only one that reads the old."""
        home = self._homes.get(new)
        return home is not None and not home.is_looped and self._readers[target] == {home}

    def segments(self, delivered: Iterable[tuple[int, Value]], writes: dict[Value, Value]) -> list[Segment]:
        """Builds the segments. `delivered` pairs stages with results, and `writes` inputs with new values."""
        stages = collections.defaultdict[Value, set[int]](set)
        for stage, value in delivered:
            stages[value].add(stage)
        for value, readers in self._readers.items():
            for group in readers - {self._homes.get(value)}:
                stages[value].add(group.chunk % self._stages)
        return [self._segment(group, stages, writes) for group in self._groups]

    def _segment(self, group: _Group, wanted: dict[Value, set[int]], writes: dict[Value, Value]) -> Segment:
        placer, stage = self._placer, group.chunk % self._stages
        body = _Body(placer)
        for placed in group.members:
            body.add(placed)
        made = [value for placed in group.members for value in placed.call.outputs if value in body.made]
        drawn = {value for placed in group.members if placed.call.is_random for value in placed.call.outputs}
        sent = [value for value in made if wanted.get(value, set()) - {stage}]
        kept = [value for value in made if wanted.get(value) == {stage} or (value in drawn and value not in wanted)]
        for edge in body.inputs.values():
            if (new := writes.get(edge.value)) in body.made:
                edge.written = new
        # What crosses to another stage is dense. The rest keeps whatever order in memory suits its kernel.
        outputs = [Output(value, dense_strides(value.shape), value.nbytes, is_watched=True) for value in sent]
        saved = [*kept, *(value for value, _ in body.stacked)]
        ports = [Port(value, value in placer.looped) for value in (*sent, *kept)] + [port for _, port in body.stacked]
        calls = body.in_order()
        graph = Graph(list(body.inputs.values()), {}, [call for call, _ in calls], outputs)
        plan, transient = self._plan(graph, [strategy for _, strategy in calls], saved, group.is_looped)
        kind = (group.chunk, group.is_looped, group.is_backward, group.is_returning)
        segment = Segment(stage, *kind, graph, plan, body.reads, ports, transient, group.draws, group.is_deferred)
        is_ahead = not (group.is_looped or group.is_returning or group.barriers or sent or body.stacked)
        segment.is_background = is_ahead and self._only_gathers(segment)
        return segment

    def _only_gathers(self, segment: Segment) -> bool:
        """Returns whether a segment gathers on a GPU, and touches nothing that other segments may use meanwhile.

        That rules out writes, torch's generator, and the one buffer of small all-reduces.
        """
        plan, graph = segment.plan, segment.graph
        steps = [transfer.step for bucket in plan.buckets(False) for transfer in bucket.transfers]
        gathers = bool(steps) and all(step.kind == "all_gather" for step in steps) and not plan.within_calls
        has_effects = any(edge.written for edge in graph.inputs) or any(call.is_random for call in graph.calls)
        return self._costs.target_type == "cuda" and gathers and not has_effects

    def _plan(
        self, graph: Graph, strategies: Sequence[Strategy], saved: Sequence[Value], is_looped: bool
    ) -> tuple[GraphPlan, int]:
        """Plans name values by number, so segments that are alike share one."""
        numbers, layouts, origins = graph.numbering(), self._placer.layouts, self._placer.origins
        assignment = Assignment(
            tuple(layouts[edge.value] for edge in graph.inputs),
            tuple(strategies),
            tuple(layouts[edge.value] for edge in graph.outputs),
        )
        late = {value for value in numbers if not is_looped and origins.get(value) in self._flow.late}
        early = {value for value in numbers if origins.get(value, value) in self._flow.early}
        blocks = {
            block: place for place, block in enumerate(dict.fromkeys([None, *(call.block for call in graph.calls)]))
        }
        key = (
            assignment,
            tuple(
                (call.signature, call.slots, blocks.get(call.block), *map(numbers.get, call.inputs))
                for call in graph.calls
            ),
            tuple((edge.value.dtype, numbers.get(edge.written)) for edge in graph.inputs),  # type: ignore[arg-type]
            tuple(frozenset(map(numbers.get, values)) for values in (late, early)),
            tuple(map(numbers.get, [*saved, *(edge.value for edge in graph.outputs)])),
        )
        if key not in self._planned:
            flow = Flow(graph, kept=saved)
            flow.late, flow.early = late, flow.early & early
            plan = assemble(graph, assignment, self._costs, (), flow, is_segment=True)
            plan.saved = [(numbers[value], layouts[value]) for value in saved]
            given = sum(held_bytes(edge.value, layouts[edge.value]) for edge in graph.inputs)
            self._planned[key] = plan, Footprint(graph, plan, flow, (), self._budget).peak_bytes - given
        return self._planned[key]


class _Body:
    """The graph of one segment, as its calls are added."""

    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self.inputs: dict[Value, Input] = {}
        self.reads: list[Port] = []
        self.made: set[Value] = set()
        self.stacked: list[tuple[Value, Port]] = []
        self._calls: list[tuple[Call, Strategy]] = []

    def add(self, placed: Placed) -> None:
        call, strategy = placed.call, placed.strategy
        for value in call.inputs:
            self._need(value, call.block)
        if call.op == ops.stacked:
            self.stacked.append((call.inputs[0], Port(call.outputs[0], dim=call.arg("dim"))))
        elif call.op == ops.total:
            self._accumulate(call, strategy)
        else:
            self._append(call, strategy, call.block)

    def _append(self, call: Call, strategy: Strategy, block: int | None) -> None:
        self._calls.append(
            (
                copy_call(call, call.inputs, call.outputs, is_backward=False, is_looped=False, block=block),
                strategy,
            )
        )
        self.made.update(call.outputs)

    def _take(self, value: Value, port: Port) -> Input:
        self.inputs[value] = Input(value, dense_strides(value.shape), is_watched=True)
        self.reads.append(port)
        return self.inputs[value]

    def _need(self, value: Value, block: int | None) -> None:
        if value in self.made or value in self.inputs:
            return
        if (maker := self._placer.makers.get(value)) is None or not is_remade(maker.call):
            self._take(value, Port(value, value in self._placer.looped))
        elif maker.call.op == ops.microbatch:
            self._take(value, Port(maker.call.inputs[0], dim=maker.call.arg("dim")))
        else:
            self._need(maker.call.inputs[0], block)
            self._append(maker.call, maker.strategy, None if maker.call.block is None else block)

    def _accumulate(self, call: Call, strategy: Strategy) -> None:
        (term,), (total,), fold = call.inputs, call.outputs, call.arg("fold")
        edge, layout = self._take(total, Port(total, fold=fold)), strategy.outputs[0]
        if fold == "last":
            edge.written = term
            return
        edge.written = copy_value(total)
        folding = new_call(_FOLDS[fold], (total, term), edge.written, block=call.block)
        self._calls.append((folding, Strategy((layout, layout), (layout,))))

    def in_order(self) -> list[tuple[Call, Strategy]]:
        """Returns the calls with what blocks share ahead of the first block, which leaves the blocks alike."""
        at_hand, ahead, rest = set(self.inputs), list[Any](), list[Any]()
        for call, strategy in self._calls:
            is_ahead = call.block is None and at_hand.issuperset(call.inputs) and not call.is_random
            at_hand.update(call.outputs if is_ahead else ())
            (ahead if is_ahead else rest).append((call, strategy))
        return list(itertools.chain(ahead, rest))
