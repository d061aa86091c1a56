"""Chooses a layout for every stored tensor and a strategy for every call."""

from __future__ import annotations

from fxshard.cost import CostModel
from fxshard.graph import Graph
from fxshard.plan import Assignment
from fxshard.solver.search import best_choices, random_choices
from fxshard.solver.space import Boundary, Space

__all__ = ["Boundary", "solve"]


def solve(graph: Graph, boundary: Boundary, costs: CostModel, solver: str = "ilp", seed: int = 0) -> Assignment:
    space = Space(graph, boundary, costs)
    return space.assignment(random_choices(space, seed) if solver == "random" else best_choices(space))
