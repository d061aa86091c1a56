"""From a solver's decisions to a plan: the changes of layout that they need, their order, and the predicted time."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Sequence

from fxshard.cost.flow import Flow
from fxshard.cost.model import CallCost, CostModel
from fxshard.cost.timeline import Timeline
from fxshard.ir.graph import SMALL_BYTES, Call, Graph, Value
from fxshard.layout import Layout, Partial, Step, route
from fxshard.plan.actions import Bucket, Finish, HostCopies, Numbered, Rerun, Start, Transfer
from fxshard.plan.graph_plan import (
    NEARLY_MATCHES,
    Assignment,
    Fallback,
    GraphPlan,
    Held,
    Reshard,
    WithinCall,
    gradient_layout,
    result_layouts,
)
from fxshard.plan.report import HOST_LANES
from fxshard.planner.drift import Drift, agreed_results, decisive_values
from fxshard.planner.halos import find_halos
from fxshard.planner.memory import held_bytes
from fxshard.planner.offloading import add_host_copies, update_seconds
from fxshard.planner.schedule import Task, schedule
from fxshard.planner.twins import match_twins
from fxshard.rules import Strategy
from fxshard.rules.kinds import is_heavy


def assemble(
    graph: Graph,
    assignment: Assignment,
    costs: CostModel,
    trained: Collection[int] = (),
    flow: Flow | None = None,
    is_segment: bool = False,
) -> GraphPlan:
    """Builds a plan. An optimizer updates the inputs `trained`. In a segment, pins make the replicas agree."""
    halos = find_halos(graph, match_twins(graph, assignment, costs.device_type), costs)
    assignment = halos.assignment
    assembly = _Assembly(
        graph,
        GraphPlan(assignment, timeline=Timeline(costs.hardware.overlap)),
        costs,
        flow or Flow(graph),
        halos.widened,
    )
    plan, layouts, blocks = assembly.plan, assignment.result_layouts(graph), assembly.flow.blocks
    lasts = {(block, call.is_backward): call for call, block in blocks.items()}
    if not is_segment:
        assembly.decisive, assembly.agreed = decisive_values(graph), agreed_results(graph, trained, assembly.flow)
        plan.timeline.compute(costs.hardware.call_seconds, "forward")
    for index, graph_input in enumerate(graph.inputs):
        assembly.make(graph_input.value, layouts[graph_input])
        plan.optimizer_seconds += costs.state_seconds(graph_input.value, layouts[graph_input], index in trained)
    for root in assignment.offloaded_state:
        weight = graph.inputs[root].value, assignment.inputs[root]
        plan.optimizer_seconds += update_seconds(weight, root in assignment.offloaded, costs.hardware)
    for value in graph.constants:
        assembly.make(value, Layout.replicated(value.shape, costs.mesh.ndim))
    for is_backward in (False, True):
        for output in graph.outputs:
            if is_backward and output.tangent is not None:
                assembly.make(output.tangent, gradient_layout(layouts[output]))
        # A block brings the results that it has made into their layouts, so that its copies stay alike.
        results = collections.defaultdict(list)
        makers = {v: block for call, block in blocks.items() if call.is_backward == is_backward for v in call.outputs}
        for value, layout in result_layouts(graph, assignment, is_backward):
            results[makers.get(value)].append((value, layout))
        calls = ((number, call) for number, call in enumerate(graph.calls) if call.is_backward == is_backward)
        for block, run in itertools.groupby(calls, key=lambda member: blocks.get(member[1])):
            members, assembly.block = list(run), None
            for number, call in members if block is not None else ():
                assembly.prepare(call, assignment.calls[number])
            assembly.block = block
            for number, call in members:
                assembly.run(number, call, assignment.calls[number])
                if number in halos.reruns:
                    assembly.run(Rerun(number, halos.reruns[number]), call, halos.reruns[number])
            if block is not None and members[-1][1] is lasts[block, is_backward]:
                assembly.deliver(results[block])
        assembly.block = None
        assembly.deliver(results[None])
        assembly.end_pass()
    if assignment.offloaded:
        add_host_copies(graph, plan, assembly.flow)
    for is_backward in (False, True):
        assembly.time(is_backward)
    return plan


def _takes_maximum(task: Task) -> bool:
    step = task.work.step if isinstance(task.work, Transfer) else None
    return step is not None and step.kind == "all_reduce" and step.source.placements[step.axis] == Partial("max")


class _Assembly:
    def __init__(
        self, graph: Graph, plan: GraphPlan, costs: CostModel, flow: Flow, halos: dict[tuple[Value, bool], Layout]
    ) -> None:
        self.halos = halos
        self.plan, self.costs, self.numbers, self.flow = plan, costs, graph.numbering(), flow
        self._calls, assignment = graph.calls, plan.assignment
        self._to_recompute = {value: index for index in assignment.recomputed for value in graph.calls[index].outputs}
        self._to_release = {value for value, number in self.numbers.items() if number in assignment.released}
        self._to_release.update(value for index in assignment.recomputed for value in graph.calls[index].inputs)
        self._inputs = {graph_input.value for graph_input in graph.inputs}
        self.is_backward = False
        self.block: int | None = None
        self._at_hand: dict[Value, dict[Layout, bool]] = {}  # For each layout, whether backward has it.
        self._tasks: list[Task] = []
        self._made: dict[Held, Task] = {}  # In this pass.
        self._scaled: set[Task] = set()  # Those that follow a collective.
        self._costs_of: dict[int | Rerun, CallCost] = {}
        self._values = list(self.numbers)
        self._offloaded = {self._values[number] for number in assignment.offloaded}
        self._drift, self._prepared_bytes = Drift(costs), collections.Counter[Call]()
        self.decisive, self.agreed = set[Value](), set[Value]()  # See `planner/drift.py`.

    def make(self, value: Value, layout: Layout) -> None:
        self._at_hand.setdefault(value, {})[layout] = self.is_backward

    def need(self, value: Value, layout: Layout) -> int:
        """Returns the bytes that this sends."""
        if self.is_backward and (value in self._to_recompute or value in self._to_release):
            self._restore(value)
        if (at_hand := self._at_hand[value]).get(layout) == self.is_backward:
            return 0
        transfer_info = self.flow.transfer_info(value)
        halo = self.halos.get((value, self.is_backward))
        if halo not in (None, layout) and halo.contains(layout):
            return self.need(value, halo) + self._move(value, halo, layout)

        def price(known: Layout) -> tuple[bool, float, bool]:
            sends = any(step.kind != "local" for step in route(known, layout, self.costs.mesh))
            return sends, self.costs.move_seconds(known, layout, transfer_info), known != layout

        sources = [known for known in at_hand if known.is_complete or known.contains(layout)]
        return self._move(value, min(sources, key=price) if len(sources) > 1 else sources[0], layout)

    def prepare(self, call: Call, strategy: Strategy) -> None:
        """Reshards, ahead of a block, what only the first of its copies would have to."""
        for value, layout in zip(call.inputs, strategy.inputs, strict=True):
            if self.flow.comes_from_outside(value):
                self._prepared_bytes[call] += self.need(value, layout)

    def deliver(self, results: Sequence[Held]) -> None:
        for value, layout in results:
            self.need(value, layout)
        for value, layout in results:
            if value in self.agreed:
                self._make_replicas_agree(value, layout)

    def _make_replicas_agree(self, value: Value, layout: Layout) -> None:
        if steps := self.costs.agreeing_steps(layout, self._drift.axes_of((value, layout))):
            self.plan.reshards.append(
                Reshard(self.numbers[value], value.dtype, layout, layout, self.is_backward, steps)
            )
        for step in steps:
            self._transfer(value, step)

    def _restore(self, value: Value) -> None:
        """Gives backward a value in the way that saves memory, if the assignment asks for one."""
        numbers, pending = set(), [value]
        while pending:
            if (number := self._to_recompute.get(pending.pop())) is not None and number not in numbers:
                numbers.add(number)
                pending += self._calls[number].inputs
        for number in sorted(numbers):
            for made in self._calls[number].outputs:
                del self._to_recompute[made], self._at_hand[made]
                self._to_release.discard(made)
            self.run(number, self._calls[number], self.plan.assignment.calls[number])
        if value in self._to_release:
            self._to_release.remove(value)
            known = [layout for layout in self._at_hand[value] if layout.is_complete]
            kept = known[0] if value in self._inputs else min(known, key=lambda layout: layout.largest_numel)
            self._at_hand[value] = {kept: False}

    def _move(self, value: Value, source: Layout, layout: Layout) -> int:
        at_hand = self._at_hand[value]
        steps = route(source, layout, self.costs.mesh)
        # Where a step leads to a layout that this pass has already, the route starts from there.
        for done, step in reversed(list(enumerate(steps, start=1))):
            if at_hand.get(step.target) == self.is_backward:
                source, steps = step.target, steps[done:]
                break
        if self.is_backward and not at_hand[source]:
            at_hand[source] = True
            self.plan.saved.append((self.numbers[value], source))
        if steps:
            self.plan.reshards.append(
                Reshard(self.numbers[value], value.dtype, source, layout, self.is_backward, steps)
            )
        for step in steps:
            self._transfer(value, step)
        return round(sum(step.sent_elements for step in steps) * value.dtype.itemsize)

    def _transfer(self, value: Value, step: Step) -> None:
        transfer_info = self.flow.transfer_info(value)
        dtype = self.costs.wire_dtype(step, transfer_info)
        task = Task(Transfer(self.numbers[value], dtype, step), ((value, step.source),), ((value, step.target),))
        task.is_ordered = value in self.flow.written
        task.is_early = not task.is_ordered and self._is_early(task)
        if step.kind == "local":
            task.may_wait = ()
        else:
            task.collective = collective = self.costs.cheapest_way(step, transfer_info)
            # Nothing urgent waits for a bucket of gradients to arrive.
            task.axis = step.axis
            task.bucket_key = (collective, step.axis, dtype, value in self.flow.late)
            full_bytes = max(1.0, self.costs.bucket_bytes(collective, step.axis))
            task.fill = step.sent_by(collective) * dtype.itemsize / full_bytes
        self._drift.step(value, step)
        self._add(task)

    def _is_early(self, task: Task) -> bool:
        """The scale of a float8 weight takes a maximum over ranks first. No other collective may come before."""
        makers = [self._made[held] for held in task.reads if held in self._made]
        if any(maker.collective or maker in self._scaled for maker in makers):
            self._scaled.add(task)
            if _takes_maximum(task):  # It could share a bucket with the one that it needs.
                return False
        return all(maker.is_early and (not maker.collective or _takes_maximum(maker)) for maker in makers)

    def _add(self, task: Task) -> None:
        task.block = self.block
        task.is_fetching = any(held[0] in self._offloaded for held in task.reads)  # type: ignore[index]
        self._tasks.append(task)
        for held in task.makes:
            self._made[held] = task  # type: ignore[index]
            self.make(*held)  # type: ignore[misc]

    def run(self, work: int | Rerun, call: Call, strategy: Strategy) -> None:
        reads = tuple(zip(call.inputs, strategy.inputs, strict=True))
        comm_bytes = self._prepared_bytes.pop(call, 0) + sum(self.need(*held) for held in reads)
        makes = tuple(zip(call.outputs, strategy.outputs, strict=True))
        self._drift.call(call, reads, makes)
        task = Task(work, reads, makes, is_heavy(call))
        task.is_ordered = call.is_random or not call.outputs or not self.flow.written.isdisjoint(call.inputs)
        task.is_early = not task.is_ordered and self.flow.early.issuperset(call.outputs) and self._is_early(task)
        if call in self.flow.tail:
            task.may_wait = tuple(held for held in reads if held[0].nbytes > SMALL_BYTES)
        self._add(task)
        for value, layout in makes:
            if value in self.decisive:
                self._make_replicas_agree(value, layout)

        cost = self._costs_of[work] = self.costs.of_call(call, strategy, self.flow.passes(call))
        analysis, flops, number = cost.analysis, cost.flops, work if isinstance(work, int) else work.number
        self.plan.within_calls += [WithinCall(number, sent.sending, self.is_backward) for sent in cost.sendings]
        if analysis.rule is None or (call.missed and call.is_backward == self.is_backward):
            reason = analysis.reason or NEARLY_MATCHES + call.missed
            largest = max((value.nbytes for value in call.inputs + call.outputs), default=0)
            self.plan.fallbacks.append(Fallback(call.name, reason, comm_bytes, largest, call.source))
            self.plan.fallback_arithmetic_seconds.append(self.costs.arithmetic_seconds(call))
        self.plan.flops += flops * (call.is_backward == self.is_backward)
        self.plan.rank_flops += flops * strategy.share

    def end_pass(self) -> None:
        actions, borders = schedule(self._tasks)
        self.plan.actions[self.is_backward].extend(actions)
        self.plan.borders[self.is_backward].extend(borders)
        self.is_backward, self._tasks, self._made = True, [], {}

    def time(self, is_backward: bool) -> None:
        """Adds a pass to the plan's timeline."""
        timeline, costs, phase = self.plan.timeline, self.costs, "backward" if is_backward else "forward"
        arrivals, copied = dict[Bucket, float](), 0.0

        def copy(transfers: Sequence[Transfer], share: float) -> None:
            infos = (self.flow.transfer_info(self._values[transfer.value]) for transfer in transfers)
            timeline.compute(share * sum(map(costs.copying_seconds, (t.step for t in transfers), infos)), phase)

        for action in self.plan.steps(is_backward):
            if isinstance(action, HostCopies):
                timeline.wait(copied)
                copied = max(map(self._copy, HOST_LANES, (action.fetches, action.evictions)))
            elif isinstance(action, Transfer):
                copy([action], 1.0)
            elif isinstance(action, Start):
                copy(action.bucket.transfers, 0.5)
                arrivals[action.bucket] = self._send(action.bucket)
            elif isinstance(action, Finish):
                timeline.wait(arrivals.pop(action.bucket))
                copy(action.bucket.transfers, 0.5)
            else:
                cost, arrival = self._costs_of[action], 0.0
                for sending, seconds, beside in cost.sendings:
                    link, what = costs.link_name(sending.axis), f"{sending.kind}({costs.mesh.names[sending.axis]})"
                    if seconds > beside:
                        timeline.wait(timeline.send(link, seconds - beside, what))
                    if beside:
                        arrival = timeline.send(link, beside, what)
                timeline.compute(cost.compute_seconds, phase)
                timeline.wait(arrival)

    def _copy(self, lane: str, tensors: Sequence[Numbered]) -> float:
        nbytes = sum(held_bytes(self._values[number], layout) for number, layout in tensors)
        return self.plan.timeline.copy(lane, self.costs.hardware.host_seconds(nbytes), "copy") if nbytes else 0.0

    def _send(self, bucket: Bucket) -> float:
        costs, first = self.costs, bucket.transfers[0]
        axis, transfer_info = first.step.axis, self.flow.transfer_info(self._values[first.value])
        timing, share = (
            costs.timing(bucket.collective, axis),
            costs.unfused_share(bucket.collective, axis, transfer_info),
        )
        seconds = timing.seconds + share * bucket.comm_bytes / timing.bytes_per_second
        return self.plan.timeline.send(costs.link_name(axis), seconds, f"{bucket.collective}({costs.mesh.names[axis]})")
