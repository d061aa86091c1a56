"""Everything that can be decided about a graph. What repeats from block to block is decided once."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fxshard.cost.flow import Flow, TransferInfo
from fxshard.cost.model import CostModel
from fxshard.ir.graph import Call, Graph, Input, Output, Value
from fxshard.layout import SUM, Layout, Mesh
from fxshard.plan import Assignment
from fxshard.planner.drift import drifting_values
from fxshard.planner.solver.candidates import Candidates, DimClasses
from fxshard.planner.solver.pinned_experts import with_experts_in_place
from fxshard.planner.solver.repeats import group_copies, group_repeats, numbered
from fxshard.planner.solver.strategy_sets import (
    AxisStrategy,
    CallStrategies,
    EdgeStrategies,
    PricedStrategy,
    StrategySet,
)
from fxshard.rules import Analysis, Strategy, analyse
from fxshard.rules.kinds import is_heavy

LARGEST_UNTIED_GRAPH = 300
_ENOUGH_DECISIONS = 1000  # On one axis. More axes make each decision dearer.
_WEIGHTS_SHARE = 0.04  # Of the time of its arithmetic, for holding none of the weights. Half of them is worth 2%.
_TEMPORARIES_AT_PEAK = 4  # About this many of the larger ones.
Origin = Literal["input", "early", "activation"]  # Early values are views and casts of inputs.
Port = tuple[int, int]  # A decision, and a position among its reads or its makes.


@dataclass(frozen=True)
class Boundary:
    """What the caller fixes. None leaves a layout to the solver."""

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    trained: frozenset[int] = frozenset()  # Inputs that an optimizer will update.
    split: frozenset[int] = frozenset()  # Open inputs that the innermost axis must split.
    unsplit: frozenset[tuple[Value, int]] = frozenset()  # Dims that it leaves whole, unless they arrive split.
    weights: frozenset[int] = frozenset()  # The inputs that are parameters.
    kept: frozenset[int] = frozenset()  # Those that outlive a call.
    pinned: frozenset[int] = frozenset()  # Those whose layout the user has chosen.
    unstaged: frozenset[int] = frozenset()  # Fixed ones that a pipeline may still leave on some stages only.
    homes: Mapping[int, int] = field(default_factory=dict)  # The stage that is meant to hold an open input.
    in_flight: int = 1  # How many microbatches await their backward at once.
    movable: frozenset[int] = frozenset()  # Kept inputs that may move to host memory.
    on_host: frozenset[int] = frozenset()  # Those that are there already.
    state_on_host: frozenset[int] = frozenset()  # Those whose optimizer state is.


class Decision(NamedTuple):
    strategies: StrategySet
    repeats: int  # How often it is carried out in a step.
    copies: int  # How many nodes it decides.
    node: Call | Value  # One of those: a call, or the value of an input or an output.


class Edge(NamedTuple):
    """One value, and all its like in other blocks."""

    maker: Port
    readers: tuple[Port, ...]
    keepers: tuple[Port, ...]  # The readers in backward, if forward makes it.
    transfer_info: TransferInfo
    origin: Origin
    must_agree: bool  # It ends up in a weight's gradient, and its replicas may differ in their last bits.
    kept_share: float = 1.0  # Of the times that it is made in a step, those whose results are in memory at once.


class _End(NamedTuple):
    """An input, an output or a constant."""

    value: Value
    fixed: Layout | None
    reads: tuple[tuple[Value, bool], ...]  # The values tied to its layout, and whether each is a gradient.
    makes: tuple[tuple[Value, bool], ...]
    is_trained: bool = False
    is_split: bool = False

    @property
    def is_output(self) -> bool:
        return (self.value, False) not in self.makes

    @property
    def kind(self) -> Hashable:
        roles = [tuple(is_gradient for _, is_gradient in tied) for tied in (self.reads, self.makes)]
        return self.value.shape, self.value.dtype, self.value.device.type, self.fixed, *self[4:], *roles


def _ends(graph: Graph, boundary: Boundary, axes: int) -> list[_End]:
    def tied(*pairs: tuple[Value | None, bool]) -> tuple[tuple[Value, bool], ...]:
        return tuple((value, is_gradient) for value, is_gradient in pairs if value is not None)

    def of_input(index: int, graph_input: Input) -> _End:
        reads = tied(
            (graph_input.gradient, True), (graph_input.written, False), (graph_input.written_in_backward, False)
        )
        makes = ((graph_input.value, False),)
        return _End(
            graph_input.value, boundary.inputs[index], reads, makes, index in boundary.trained, index in boundary.split
        )

    def of_output(index: int, output: Output) -> _End:
        return _End(output.value, boundary.outputs[index], ((output.value, False),), tied((output.tangent, True)))

    return [
        *(of_input(*pair) for pair in enumerate(graph.inputs)),
        *(of_output(*pair) for pair in enumerate(graph.outputs)),
        *(_End(value, Layout.replicated(value.shape, axes), (), ((value, False),)) for value in graph.constants),
    ]


def _values(node: Call | _End) -> tuple[Sequence[Value], Sequence[Value]]:
    """Returns the values that a node reads, and those that it makes."""
    if isinstance(node, Call):
        return node.inputs, node.outputs
    return [value for value, _ in node.reads], [value for value, _ in node.makes]


def _weight_price(graph: Graph, boundary: Boundary, costs: CostModel) -> float:
    """Returns the seconds that a graph without gradients gives for each byte of weights that a rank does not hold.

    No optimizer makes those worth splitting, and a teacher or a reference model would take the trained one's memory.
    """
    nbytes = sum(graph.inputs[index].value.nbytes for index in boundary.weights)
    if graph.has_backward or not nbytes:
        return 0.0
    calls = collections.Counter(call.signature for call in graph.calls)
    distinct = {call.signature: call for call in graph.calls}
    seconds = sum(count * costs.arithmetic_seconds(distinct[signature]) for signature, count in calls.items())
    return _WEIGHTS_SHARE * seconds / costs.mesh.size / nbytes


class Space:
    """Nodes are the inputs, the calls, the outputs and the constants, in that order."""

    def __init__(
        self, graph: Graph, boundary: Boundary, costs: CostModel, optimizer_bytes: float = 8.0, may_tie: bool = True
    ) -> None:
        self.graph, self.costs, self.flow, self._optimizer_bytes = graph, costs, Flow(graph), optimizer_bytes
        ends = _ends(graph, boundary, costs.mesh.ndim)
        nodes: list[Call | _End] = [*ends[: len(graph.inputs)], *graph.calls, *ends[len(graph.inputs) :]]
        self._unsplit, self._in_flight = boundary.unsplit, boundary.in_flight
        self._pins = {graph.inputs[root].value: boundary.inputs[root] for root in boundary.pinned}
        self._drifting = drifting_values(graph, boundary.trained, costs, self.flow)
        self._innermost = max(costs.axes, default=None)
        self._connect(nodes, may_tie)
        heavy = filter(is_heavy, graph.calls)
        self._heavy_bytes = sum(value.nbytes for call in heavy for value in call.inputs + call.outputs)
        self._weight_price = _weight_price(graph, boundary, costs)
        firsts = dict(zip(reversed(self._groups), reversed(nodes), strict=True))
        self._build_strategy_sets([firsts[group] for group in range(len(firsts))])

    def _connect(self, nodes: Sequence[Call | _End], may_tie: bool) -> None:
        values = list(map(_values, nodes))
        makers = {
            value: (node_number, slot)
            for node_number, (_, made) in enumerate(values)
            for slot, value in enumerate(made)
        }
        reads = [
            (*makers[v], node_number, position)
            for node_number, (read, _) in enumerate(values)
            for position, v in enumerate(read)
        ]
        self._groups = groups = list(range(len(nodes)))
        kinds = numbered((n.signature, n.is_backward, n.is_looped) if isinstance(n, Call) else n.kind for n in nodes)
        if may_tie and len(nodes) > LARGEST_UNTIED_GRAPH:
            self._groups = groups = group_repeats(kinds, reads, _ENOUGH_DECISIONS // max(1, len(self.costs.axes)))
        if may_tie and self.flow.blocks:
            blocks = [self.flow.blocks.get(node) if isinstance(node, Call) else None for node in nodes]
            ends = {position for position, node in enumerate(nodes) if isinstance(node, _End)}
            self._groups = groups = group_copies(groups, kinds, reads, blocks, ends)
        readers = collections.defaultdict(list)
        for maker, slot, reader, position in reads:
            readers[maker, slot].append((reader, position))

        self.edges: collections.Counter[Edge] = collections.Counter()
        self._saved_bytes, in_backward = 0, [isinstance(node, Call) and node.is_backward for node in nodes]
        for (maker, slot), ports_read in readers.items():
            value, is_input = values[maker][1][slot], maker < len(self.graph.inputs)
            is_forward = is_input or (isinstance(nodes[maker], Call) and not in_backward[maker])
            # What all microbatches read stays in each layout until the last is done.
            is_lasting = self._runs(nodes[maker]) == 1
            keepers = tuple(
                {
                    (groups[reader], p): None
                    for reader, p in ports_read
                    if is_forward and (in_backward[reader] or (is_lasting and self._runs(nodes[reader]) > 1))
                }
            )
            ports, is_early = (
                tuple({(groups[node_number], p): None for node_number, p in ports_read}),
                value in self.flow.early,
            )
            origin: Origin = "input" if is_input else "early" if is_early else "activation"
            transfer_info, must_agree = self.flow.transfer_info(value), value in self._drifting
            runs = 1 if value in self.graph.totals else self._runs(nodes[maker])
            kept_share = min(1.0, self._in_flight / runs)
            self.edges[Edge((groups[maker], slot), ports, keepers, transfer_info, origin, must_agree, kept_share)] += (
                runs
            )
            self._saved_bytes += runs * value.nbytes if keepers and origin == "activation" else 0

    def _runs(self, node: Call | _End) -> int:
        return self.graph.microbatches if isinstance(node, Call) and node.is_looped else 1

    def _build_strategy_sets(self, models: Sequence[Call | _End]) -> None:
        """Builds the strategies of each decision. `models` has one node of each group."""
        calls, mesh = [node for node in models if isinstance(node, Call)], self.costs.mesh
        analyses = {signature: analyse(call) for signature, call in {c.signature: c for c in calls}.items()}
        same = [
            (_values(models[edge.maker[0]])[1][edge.maker[1]], _values(models[reader])[0][position])
            for edge in self.edges
            for reader, position in edge.readers
        ]
        self._classes = DimClasses(calls, [analyses[call.signature].factors for call in calls], same)
        fixed_layouts = [pair for c in calls for pair in zip(c.inputs + c.outputs, c.fixed_layouts, strict=False)]
        for end in (node for node in models if isinstance(node, _End)):
            fixed_layouts += [(value, end.fixed) for value, _ in end.makes + end.reads if end.fixed is not None]
            for dim in range(end.value.ndim):
                self._classes.of_dim(end.value, dim)
        self._given = frozenset(layout for _, layout in fixed_layouts)
        ends = (node for node in models if isinstance(node, _End) and node.fixed is None and not node.is_output)
        weights = [end.value for end in ends if end.value.ndim == 2 and self.costs.wants_alignment]
        closed = {self._classes.of_dim(*dim) for dim in self._unsplit if dim in self._classes.sizes}
        splitting = Mesh(
            tuple(1 if axis == self.costs.stage_axis else size for axis, size in enumerate(mesh.shape)), mesh.names
        )
        self._candidates = [
            Candidates(
                self._classes, splitting, axis, fixed_layouts, weights, closed if axis == self._innermost else ()
            )
            if axis != self.costs.stage_axis
            else None
            for axis in range(mesh.ndim)
        ]

        self._strategy_sets: dict[Hashable, StrategySet] = {}
        self.decisions: list[Decision] = []
        sources, repeats = collections.defaultdict(list), collections.Counter(self._groups)
        for edge in self.edges:
            for reader, _ in edge.readers:
                sources[reader].append(edge.maker)
        for number, node in enumerate(models):
            if isinstance(node, Call):
                # Passing a partial sum on is only worth offering where one can arrive.
                is_partial = any(self._may_be_partial(models, port) for port in sources[number])
                strategies = self._call_strategies(node, analyses[node.signature], is_partial)
            else:
                strategies = self._end_strategies(node)
            self.decisions.append(
                Decision(
                    strategies,
                    repeats[number] * self._runs(node),
                    repeats[number],
                    node if isinstance(node, Call) else node.value,
                )
            )

        work = [0.0, 0.0]  # Of forward and of backward, on one device.
        for node, decision in zip(models, self.decisions, strict=True):
            if isinstance(node, Call):
                whole = Strategy.whole(node, mesh.ndim)
                seconds = self.costs.work_seconds(node, analyses[node.signature], whole, self.flow.passes(node))
                work[node.is_backward] += decision.repeats * seconds
        self.ideal_seconds = sum(work) / splitting.size  # With all work divided evenly, and nothing sent.
        self.recomputing_price = work[0] / max(1, self._saved_bytes)  # Seconds for a byte that is not saved.

    def _may_be_partial(self, models: Sequence[Call | _End], port: Port) -> bool:
        if isinstance(node := models[port[0]], _End):
            return node.fixed is not None and node.fixed.is_partial
        strategies = self.decisions[port[0]].strategies if port[0] < len(self.decisions) else None
        if not isinstance(strategies, CallStrategies):
            return False
        targets = {choice.target for choices in strategies.per_axis for choice in choices}
        return any(f.outputs[port[1]] == SUM for index, f in enumerate(strategies.analysis.factors) if index in targets)

    def _end_strategies(self, end: _End) -> StrategySet:
        value = end.value
        dims = range(value.ndim if end.fixed is None and value.device.type == self.costs.device_type else 0)

        def on_axis(axis: int, candidates: Candidates | None) -> tuple[AxisStrategy, ...]:
            splits = [
                AxisStrategy(d, value.shape[d], nested)
                for d in dims
                for nested in (candidates.of(self._classes.of_dim(value, d)) if candidates else ())
            ]
            return tuple(splits) if splits and end.is_split and axis == self._innermost else (AxisStrategy(), *splits)

        per_axis = tuple(itertools.starmap(on_axis, enumerate(self._candidates)))
        if (key := (end.kind, per_axis)) not in self._strategy_sets:
            reads, makes = (tuple(is_gradient for _, is_gradient in tied) for tied in (end.reads, end.makes))
            nbytes = value.dtype.itemsize * (1 + any(reads + makes)) + self._optimizer_bytes * end.is_trained
            price = self._weight_price * nbytes * (not end.is_output)
            self._strategy_sets[key] = EdgeStrategies(
                per_axis, value, end.fixed, reads, makes, self.costs, end.is_trained, nbytes, price
            )
        return self._strategy_sets[key]

    def _call_strategies(self, call: Call, analysis: Analysis, may_get_partial: bool) -> StrategySet:
        def on_axis(candidates: Candidates | None) -> Iterator[AxisStrategy]:
            yield AxisStrategy()
            if candidates is None:
                return
            for index, factor in enumerate(analysis.factors if call.pinned is None else ()):
                if not factor.passes_partial:
                    yield from (
                        AxisStrategy(index, factor.size, nested, factor.first_dim)
                        for nested in candidates.of(self._classes.of_factor(call, index))
                    )
                elif may_get_partial:
                    yield AxisStrategy(index)

        per_axis, passes = tuple(tuple(on_axis(each)) for each in self._candidates), self.flow.passes(call)
        per_axis = with_experts_in_place(per_axis, call, analysis, self._pins, self.flow)
        if (key := (call.signature, per_axis, passes)) not in self._strategy_sets:
            presence = tuple(
                min(1.0, _TEMPORARIES_AT_PEAK * value.nbytes / max(1, self._heavy_bytes)) * (count >= 1)
                for value, count in zip(call.inputs + call.outputs, passes, strict=True)
            )
            self._strategy_sets[key] = CallStrategies(
                per_axis, call, analysis, self.costs, self._given, passes, presence
            )
        return self._strategy_sets[key]

    def joint_size(self) -> int:
        """Returns about how many variables the problem has with all axes free."""
        sizes = [math.prod(decision.strategies.counts) for decision in self.decisions]
        return sum(sizes[edge.maker[0]] * sizes[reader] for edge in self.edges for reader, _ in edge.readers)

    def assignment(self, chosen: Sequence[PricedStrategy]) -> Assignment:
        strategies = [Strategy(option.reads, option.makes, option.share) for option in chosen]
        nodes, first_call = [strategies[group] for group in self._groups], len(self.graph.inputs)
        first_output = first_call + len(self.graph.calls)
        return Assignment(
            tuple(node.outputs[0] for node in nodes[:first_call]),
            tuple(nodes[first_call:first_output]),
            tuple(node.inputs[0] for node in nodes[first_output : first_output + len(self.graph.outputs)]),
        )

    def input_groups(self) -> list[int]:
        return self._groups[: len(self.graph.inputs)]
