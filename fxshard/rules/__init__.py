"""The algebra of each op, free of any mesh: which dims can be split together, and what a rank then computes."""

from fxshard.rules.decompositions import decomposition_table
from fxshard.rules.factors import Along, Factor
from fxshard.rules.index_maps import Window
from fxshard.rules.ops import (
    attention,
    batched,
    control_flow,
    convolution,
    experts,
    factories,
    flex_attention,
    grouped,
    indexing,
    losses,
    matmul,
    microbatches,
    paged_attention,
    pointwise,
    pooling,
    recurrent,
    reductions,
    slices,
    summaries,
    tiled_attention,
    views,
)
from fxshard.rules.registry import RULES, Analysis, LocalCall, analyse
from fxshard.rules.strategies import AxisChoice, Strategy

# Importing these registers their rules.
FAMILIES = (
    attention, batched, control_flow, convolution, experts, factories, flex_attention, grouped, indexing, losses,
    matmul, microbatches, paged_attention, pointwise, pooling, recurrent, reductions, slices, summaries,
    tiled_attention, views,
)  # fmt: skip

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
