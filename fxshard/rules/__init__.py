"""The algebra of each op, free of any mesh: which dims can be split together, and what a rank then computes."""

from fxshard.rules import (
    attention,
    convolution,
    factories,
    indexing,
    losses,
    matmul,
    pointwise,
    reductions,
    slices,
    views,
)
from fxshard.rules.decompositions import decomposition_table
from fxshard.rules.factors import Along, Factor, Window
from fxshard.rules.registry import RULES, Analysis, LocalCall, analyse
from fxshard.rules.strategies import AxisChoice, Strategy

# Importing these registers their rules.
FAMILIES = (attention, convolution, factories, indexing, losses, matmul, pointwise, reductions, slices, views)

__all__ = [
    "RULES",
    "Along",
    "Analysis",
    "AxisChoice",
    "Factor",
    "LocalCall",
    "Strategy",
    "Window",
    "analyse",
    "decomposition_table",
]
