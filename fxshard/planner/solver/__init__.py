"""Chooses a layout for every stored tensor and a strategy for every call."""

from fxshard.planner.solver.memory_search import MemoryConstrainedSearch
from fxshard.planner.solver.space import Boundary

__all__ = ["Boundary", "MemoryConstrainedSearch"]
