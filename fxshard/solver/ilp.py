"""The integer program, solved by HiGHS.

    x[d, o]      decision d takes option o
    z[r, p, q]   the value behind read r is made in layout p and read in layout q
    y[v, p, q]   value v is moved from layout p to layout q

Only x has to be integral. The relaxation usually is already, and is solved first.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence

import highspy
import numpy as np

from fxshard.errors import ShardingError
from fxshard.flow import Cargo
from fxshard.layout import Layout
from fxshard.solver.repeats import group_repeats
from fxshard.solver.space import Option, Space

_LARGEST_UNTIED_GRAPH = 300  # Larger graphs decide alike in all their repeated blocks.
_TYPICAL_COST = 1e3  # Seconds are scaled to this, well clear of the solver's absolute tolerances.
_INTEGER_SECONDS = 60.0

Side = dict[Layout, list[int]]  # For each layout of a value, the x variables that give it.
Port = tuple[int, int]  # A group of decisions, and a position among its reads or its makes.


class _Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.starts, self.columns, self.weights = [0], list[int](), list[float]()
        self.lower, self.upper = list[float](), list[float]()

    def variables(self, costs: Iterable[float]) -> range:
        first = len(self.costs)
        self.costs += costs
        return range(first, len(self.costs))

    def constrain(self, plus: Sequence[int], minus: Sequence[int], lower: float = 0.0, upper: float = 0.0) -> None:
        """lower <= sum(plus) - sum(minus) <= upper"""
        self.columns += [*plus, *minus]
        self.weights += [1.0] * len(plus) + [-1.0] * len(minus)
        self.starts.append(len(self.columns))
        self.lower.append(lower)
        self.upper.append(upper)

    def solve(self, integers: int) -> np.ndarray:
        """Values of the first `integers` variables, which must be 0 or 1."""
        costs = np.array(self.costs)
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = len(costs), len(self.lower)
        model.col_cost_ = costs * (_TYPICAL_COST / costs.mean() if costs.any() else 1.0)
        model.col_lower_, model.col_upper_ = np.zeros(len(costs)), np.ones(len(costs))
        model.row_lower_, model.row_upper_ = np.array(self.lower), np.array(self.upper)
        matrix = model.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_, matrix.index_, matrix.value_ = self.starts, self.columns, self.weights
        highs = highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.passModel(model)
        highs.run()
        values = np.array(highs.getSolution().col_value[:integers])
        if np.abs(values - values.round()).max() > 1e-6:
            highs.changeColsIntegrality(integers, np.arange(integers), np.full(integers, highspy.HighsVarType.kInteger))
            highs.setOptionValue("mip_rel_gap", 1e-6)
            highs.setOptionValue("time_limit", highs.getRunTime() + _INTEGER_SECONDS)
            highs.run()
            # Every pick of options is a valid plan, so rounding serves if time ran out before any was found.
            if highs.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible:
                values = np.array(highs.getSolution().col_value[:integers])
        elif highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            raise ShardingError(f"the solver failed: {highs.modelStatusToString(highs.getModelStatus())}")
        return values


def _one_option_each(program: _Program, options: Sequence[Option], repeats: int) -> range:
    """sum over o of x[d, o] = 1"""
    taken = program.variables(option.seconds * repeats for option in options)
    program.constrain(taken, (), 1.0, 1.0)
    return taken


def _match_layouts(program: _Program, made: Side, read: Side) -> range:
    """sum over q of z[r, p, q] = x of the options that make p;  sum over p of z[r, p, q] = x of those that read q"""
    pairs = program.variables([0.0] * (len(made) * len(read)))
    for row, options in enumerate(made.values()):
        program.constrain(pairs[row * len(read) : (row + 1) * len(read)], options)
    for column, options in enumerate(read.values()):
        program.constrain(pairs[column :: len(read)], options)
    return pairs


def _share_move(program: _Program, uses: Sequence[int], seconds: float) -> None:
    """y[v, p, q] >= z[r, p, q] for each read r of v. With one such read, z stands in for y."""
    if len(uses) == 1:
        program.costs[uses[0]] += seconds
    elif seconds:
        move = program.variables([seconds])
        for use in uses:
            program.constrain(move, [use], 0.0, np.inf)


def minimise(space: Space, offered: Sequence[tuple[Option, ...]]) -> list[Option]:
    """One of the `offered` options for each decision, so that `total_seconds` is least."""
    decisions = space.decisions
    if all(len(options) == 1 for options in offered):
        return [options[0] for options in offered]
    groups = group_repeats(decisions, offered) if len(decisions) > _LARGEST_UNTIED_GRAPH else range(len(decisions))
    options_of = dict(zip(groups, offered, strict=True))
    program = _Program()
    taken = {g: _one_option_each(program, options_of[g], n) for g, n in collections.Counter(groups).items()}
    integers = len(program.costs)

    def side(port: Port, is_read: bool) -> Side:
        found: Side = {}
        for option, variable in zip(options_of[port[0]], taken[port[0]], strict=True):
            found.setdefault((option.reads if is_read else option.makes)[port[1]], []).append(variable)
        return found

    readers: dict[Hashable, dict[Port, None]] = collections.defaultdict(dict)
    for decision, group in zip(decisions, groups, strict=True):
        for position, value in enumerate(decision.reads):
            readers[value][group, position] = None
    edges: collections.Counter[tuple[Port, tuple[Port, ...], Cargo]] = collections.Counter(
        ((group, slot), tuple(readers[value]), space.flow.cargo(value))
        for decision, group in zip(decisions, groups, strict=True)
        for slot, value in enumerate(decision.makes)
    )
    for (maker, ports, cargo), repeats in edges.items():
        made = side(maker, is_read=False)
        uses: dict[tuple[Layout, Layout], list[int]] = collections.defaultdict(list)
        for port in ports:
            read = side(port, is_read=True)
            moves = [(source, target) for source in made for target in read]
            for move, variable in zip(moves, _match_layouts(program, made, read), strict=True):
                uses[move].append(variable)
        for (source, target), variables in uses.items():
            _share_move(program, variables, repeats * space.costs.move_seconds(source, target, cargo))

    values = program.solve(integers)
    return [options_of[group][int(values[taken[group].start : taken[group].stop].argmax())] for group in groups]
