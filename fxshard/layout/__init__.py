"""Which part of a tensor each rank holds, and how one such layout turns into another."""

from fxshard.layout.layout import REPLICATE, SUM, Layout, Partial, Placement, Replicate, Split
from fxshard.layout.mesh import Coordinate, Mesh
from fxshard.layout.route import Step, route

__all__ = [
    "REPLICATE",
    "SUM",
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
