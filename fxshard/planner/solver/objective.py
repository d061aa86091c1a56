"""What the solver minimises: seconds, and under a memory limit a price on each byte that a rank holds."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxshard.layout import Layout
from fxshard.planner.solver.space import Decision, Edge, Space
from fxshard.planner.solver.strategy_sets import PricedStrategy


@dataclass(frozen=True)
class Objective:
    space: Space
    price: float = 0.0  # In seconds for a byte.
    hiding: float = 1.0  # The share of prefetching and of summing gradients that is taken to find computing beside it.
    penalty: Callable[[Decision, PricedStrategy], float] | None = None  # It steers the search to a given scheme.

    def of_option(self, decision: Decision, option: PricedStrategy) -> float:
        seconds = decision.repeats * option.seconds + decision.copies * self.price * option.held_bytes
        return seconds + self.penalty(decision, option) if self.penalty else seconds

    def of_move(self, edge: Edge, source: Layout, target: Layout) -> float:
        """Returns the cost of a reshard, which is paid once however many calls read the value in that layout."""
        costs = self.space.costs
        agreeing = costs.agreeing_seconds(source, target, edge.transfer_info) if edge.must_agree else 0.0
        return costs.move_seconds(source, target, edge.transfer_info, self.hiding) + agreeing

    def of_keeping(self, edge: Edge, source: Layout, target: Layout) -> float:
        """Returns the cost of a read in backward of a forward value, which is kept or resharded again."""
        price = self.price * edge.kept_share
        price = price if edge.origin != "activation" else min(price, self.space.recomputing_price)
        kept, made = (price * layout.largest_numel * edge.transfer_info.dtype.itemsize for layout in (target, source))
        if edge.origin != "activation" and self.space.graph.microbatches > 1:
            return kept / len(edge.keepers)
        return min(kept, self.of_move(edge, source, target) + made * (edge.origin != "input")) / len(edge.keepers)

    def of_edge(self, edge: Edge, chosen: Sequence[PricedStrategy]) -> float:
        source = chosen[edge.maker[0]].makes[edge.maker[1]]
        read = dict.fromkeys(chosen[group].reads[position] for group, position in edge.readers)
        kept = (chosen[group].reads[position] for group, position in edge.keepers if self.price)
        return sum(self.of_move(edge, source, t) for t in read) + sum(self.of_keeping(edge, source, t) for t in kept)

    def total(self, chosen: Sequence[PricedStrategy]) -> float:
        total = sum(map(self.of_option, self.space.decisions, chosen))
        return total + sum(repeats * self.of_edge(edge, chosen) for edge, repeats in self.space.edges.items())

    def alternatives(self, chosen: Sequence[PricedStrategy]) -> dict[int, tuple[Layout, float]]:
        """Returns each input's next-best layout on one axis, and the seconds that it adds while all else stays."""
        groups, touching = self.space.input_groups(), collections.defaultdict(list)
        for edge, repeats in self.space.edges.items():
            for group in {port[0] for port in (edge.maker, *edge.readers)}:
                touching[group].append((edge, repeats))

        def seconds(group: int, option: PricedStrategy) -> float:
            changed, decision = [*chosen[:group], option, *chosen[group + 1 :]], self.space.decisions[group]
            reshards = sum(repeats * self.of_edge(edge, changed) for edge, repeats in touching[group])
            return (self.of_option(decision, option) + reshards) / decision.repeats

        alternatives = {}
        for group in dict.fromkeys(groups):
            pick, strategies = chosen[group].pick, self.space.decisions[group].strategies
            near = (strategies.options((*pick[:axis], None, *pick[axis + 1 :])) for axis in range(len(pick)))
            if others := [option for options in near for option in options if option.pick != pick]:
                best = min(others, key=lambda option: seconds(group, option))
                alternatives[group] = best.makes[0], seconds(group, best) - seconds(group, chosen[group])
        return {index: alternatives[group] for index, group in enumerate(groups) if group in alternatives}
