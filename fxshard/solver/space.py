"""Everything that can be decided about a graph, and what each option costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fxshard.cost import CostModel
from fxshard.flow import Flow
from fxshard.graph import Call, Graph, Input, Output, Value
from fxshard.layout import REPLICATE, SUM, Layout, Placement, Split, ranges
from fxshard.plan import Assignment
from fxshard.plan.graph_plan import gradient_layout
from fxshard.rules import Analysis, AxisChoice, Strategy, analyse
from fxshard.rules.strategies import choose, combine
from fxshard.solver.candidates import Candidates, DimClasses

Pick = tuple[int, ...]  # For each mesh axis, the number of a choice.


@dataclass(frozen=True)
class Boundary:
    """What the caller fixes. None leaves a layout to the solver."""

    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    trained: frozenset[int] = frozenset()  # Inputs that an optimizer will update.


@dataclass(frozen=True)
class Option:
    pick: Pick
    reads: tuple[Layout, ...]
    makes: tuple[Layout, ...]
    seconds: float
    share: float = 1.0


@dataclass(eq=False)
class Menu:
    """The options of a decision, built on demand. Calls that are alike share one."""

    counts: tuple[int, ...]  # Of choices on each axis. Choice 0 is always valid.
    _options: dict[Pick, Option | None] = field(default_factory=dict, init=False)
    _lists: dict[Hashable, tuple[Option, ...]] = field(default_factory=dict, init=False)

    def _build(self, pick: Pick) -> Option | None:
        raise NotImplementedError

    def options(self, fixed: Sequence[int | None]) -> tuple[Option, ...]:
        """The valid options that make the given choices. Axes with None are free."""
        key = tuple(fixed)
        if key not in self._lists:
            per_axis = [range(count) if at is None else [at] for count, at in zip(self.counts, fixed, strict=True)]
            picks = list(itertools.product(*per_axis))
            self._options.update({pick: self._build(pick) for pick in picks if pick not in self._options})
            self._lists[key] = tuple(option for pick in picks if (option := self._options[pick]) is not None)
        return self._lists[key]


def _wastes_ranks(layout: Layout) -> bool:
    """Whether axes that split one dim overlap so much that together they divide it no better than one does."""
    for dim, size in enumerate(layout.shape):
        alone = [max(map(ranges.count, parts)) for parts in layout.splits(dim).values()]
        dividing = [largest for largest in alone if largest < size]
        if len(dividing) > 1 and layout.largest_shape[dim] >= min(dividing):
            return True
    return False


@dataclass(eq=False)
class _CallMenu(Menu):
    call: Call
    analysis: Analysis
    choices: list[list[AxisChoice]]
    costs: CostModel
    given: frozenset[Layout]
    passes: tuple[float, ...]

    def _build(self, pick: Pick) -> Option | None:
        strategy = combine(self.call, [choices[at] for choices, at in zip(self.choices, pick, strict=True)])
        if strategy is None:
            return None
        layouts = strategy.inputs + strategy.outputs
        if sum(map(bool, pick)) > 1 and self.given.isdisjoint(layouts) and any(map(_wastes_ranks, layouts)):
            return None
        seconds = self.costs.compute_seconds(self.call, self.analysis, strategy, self.passes)
        return Option(pick, strategy.inputs, strategy.outputs, seconds, strategy.share)


@dataclass(eq=False)
class _EdgeMenu(Menu):
    """For an input or an output. Its gradient or tangent and its new values are tied to its layout."""

    value: Value
    placements: list[list[Placement]]
    reads: tuple[bool, ...]  # For each tied value, whether it is a gradient.
    makes: tuple[bool, ...]
    costs: CostModel
    is_trained: bool

    def layout(self, pick: Pick) -> Layout:
        return Layout(self.value.shape, tuple(own[at] for own, at in zip(self.placements, pick, strict=True)))

    def _build(self, pick: Pick) -> Option | None:
        layout = self.layout(pick)
        if any(pick) and _wastes_ranks(layout):
            return None
        reads, makes = (
            tuple(gradient_layout(layout) if g else layout for g in tied) for tied in (self.reads, self.makes)
        )
        seconds = self.costs.state_seconds(self.value, layout, self.is_trained)
        return Option(pick, reads, makes, seconds + self.costs.holding_seconds(self.value, layout))


@dataclass(eq=False)
class Decision:
    reads: tuple[Value, ...]
    makes: tuple[Value, ...]
    menu: Menu


class Space:
    """Decisions for the inputs, the calls, the outputs and the constants, in that order."""

    def __init__(self, graph: Graph, boundary: Boundary, costs: CostModel) -> None:
        self.graph, self.costs, self.flow = graph, costs, Flow(graph)
        analyses: dict[Hashable, Analysis] = {}
        for call in graph.calls:
            if call.signature not in analyses:
                analyses[call.signature] = analyse(call)
        self._classes = DimClasses(graph.calls, [analyses[call.signature].factors for call in graph.calls])
        edges: list[Input | Output] = [*graph.inputs, *graph.outputs]
        fixed = dict(zip(edges, boundary.inputs + boundary.outputs, strict=True))
        given = [(value, layout) for edge, layout in fixed.items() if layout is not None for value in _tied(edge)]
        given += [(call.outputs[0], call.pinned) for call in graph.calls if call.pinned is not None]
        for edge in edges:
            for dim in range(edge.value.ndim):
                self._classes.of_dim(edge.value, dim)
        self._given = frozenset(layout for _, layout in given)
        self._candidates = [Candidates(self._classes, costs.mesh, axis, given) for axis in range(costs.mesh.ndim)]
        self._menus: dict[Hashable, Menu] = {}
        self._maybe_partial = {value for value, layout in given if layout.is_partial}

        self.decisions = [
            *(self._input(given, fixed[given], at in boundary.trained) for at, given in enumerate(graph.inputs)),
            *(self._call(call, analyses[call.signature]) for call in graph.calls),
            *(self._output(output, fixed[output]) for output in graph.outputs),
            *(
                self._edge(value, Layout.replicated(value.shape, costs.mesh.ndim), [], [(value, False)])
                for value in graph.constants
            ),
        ]

    def _input(self, given: Input, fixed: Layout | None, is_trained: bool) -> Decision:
        reads = [(given.gradient, True), (given.written, False), (given.written_in_backward, False)]
        return self._edge(given.value, fixed, reads, [(given.value, False)], is_trained)

    def _output(self, output: Output, fixed: Layout | None) -> Decision:
        return self._edge(output.value, fixed, [(output.value, False)], [(output.tangent, True)])

    def _edge(
        self,
        value: Value,
        fixed: Layout | None,
        reads: Sequence[tuple[Value | None, bool]],
        makes: Sequence[tuple[Value | None, bool]],
        is_trained: bool = False,
    ) -> Decision:
        placements: list[list[Placement]] = []
        for axis, candidates in enumerate(self._candidates):
            if fixed is not None:
                placements.append([fixed.placements[axis]])
                continue
            dims = range(value.ndim if value.device.type == self.costs.device_type else 0)
            splits = [Split(dim, parts) for dim in dims for parts in candidates.of(self._classes.of_dim(value, dim))]
            placements.append([REPLICATE, *splits])
        read_kinds, made_kinds = (tuple(kind for v, kind in tied if v is not None) for tied in (reads, makes))
        key = (value.shape, value.dtype, tuple(map(tuple, placements)), read_kinds, made_kinds, is_trained)
        if key not in self._menus:
            counts = tuple(map(len, placements))
            self._menus[key] = _EdgeMenu(counts, value, placements, read_kinds, made_kinds, self.costs, is_trained)
        read, made = (tuple(v for v, _ in tied if v is not None) for tied in (reads, makes))
        return Decision(read, made, self._menus[key])

    def _call(self, call: Call, analysis: Analysis) -> Decision:
        # Passing a partial sum on is only worth offering where one can arrive.
        linear_parts = ((),) if self._maybe_partial.intersection(call.inputs) else ()
        offered = tuple(
            tuple(
                linear_parts if factor.passes_partial else candidates.of(self._classes.of_factor(call, position))
                for position, factor in enumerate(analysis.factors)
            )
            for candidates in self._candidates
        )
        passes = self.flow.passes(call)
        key = (call.signature, offered, passes)
        if key not in self._menus:
            choices = [self._choices(call, analysis, axis, per_factor) for axis, per_factor in enumerate(offered)]
            counts = tuple(map(len, choices))
            self._menus[key] = _CallMenu(counts, call, analysis, choices, self.costs, self._given, passes)
        menu = self._menus[key]
        assert isinstance(menu, _CallMenu)
        for position, value in enumerate(call.outputs):
            if any(choice.outputs[position] == SUM for choices in menu.choices for choice in choices):
                self._maybe_partial.add(value)
        return Decision(call.inputs, call.outputs, menu)

    def _choices(
        self, call: Call, analysis: Analysis, axis: int, offered: Sequence[Sequence[ranges.Parts]]
    ) -> list[AxisChoice]:
        if call.pinned is not None:
            return [AxisChoice((call.pinned.placements[axis],), (call.pinned.placements[axis],))]
        found = [
            choose(call, factor, parts, self.costs.device_type)
            for factor, splits in zip(analysis.factors, offered, strict=True)
            for parts in splits
        ]
        return list(dict.fromkeys([AxisChoice.replicated(call), *filter(None, found)]))

    def joint_size(self) -> int:
        """About how many variables the problem has with all axes free."""
        sizes = {value: math.prod(d.menu.counts) for d in self.decisions for value in d.makes}
        return sum(math.prod(d.menu.counts) * sizes[value] for d in self.decisions for value in d.reads)

    def assignment(self, chosen: Sequence[Option]) -> Assignment:
        first_call = len(self.graph.inputs)
        first_output = first_call + len(self.graph.calls)
        return Assignment(
            tuple(option.makes[0] for option in chosen[:first_call]),
            tuple(Strategy(option.reads, option.makes, option.share) for option in chosen[first_call:first_output]),
            tuple(option.reads[0] for option in chosen[first_output : first_output + len(self.graph.outputs)]),
        )


def _tied(edge: Input | Output) -> list[Value]:
    others = (edge.written, edge.gradient) if isinstance(edge, Input) else (edge.tangent,)
    return [edge.value, *(value for value in others if value is not None)]
