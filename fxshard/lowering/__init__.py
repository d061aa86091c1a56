"""From a plan to one rank's compiled code."""

from fxshard.lowering.resizing import lift_splits
from fxshard.lowering.trace import LocalGraph, lower

__all__ = ["LocalGraph", "lift_splits", "lower"]
