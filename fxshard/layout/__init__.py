"""Which part of a tensor each rank holds, and how one such layout turns into another."""

from fxshard.layout.layout import REPLICATE, SOFTMAX, SUM, Layout, Partial, Placement, Replicate, Split
from fxshard.layout.mesh import Coordinate, Mesh
from fxshard.layout.route import Collective, Step, route

__all__ = [
    "REPLICATE",
    "SOFTMAX",
    "SUM",
    "Collective",
    "Coordinate",
    "Layout",
    "Mesh",
    "Partial",
    "Placement",
    "Replicate",
    "Split",
    "Step",
    "route",
]
