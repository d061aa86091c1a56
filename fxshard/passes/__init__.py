"""Passes over one rank's graph, and its compilation."""

from fxshard.passes.codegen import Compiled, Halves, compile_halves, fused, load_halves, runnable, uses_cuda_graphs
from fxshard.passes.fusing import fusing_decompositions

__all__ = [
    "Compiled",
    "Halves",
    "compile_halves",
    "fused",
    "fusing_decompositions",
    "load_halves",
    "runnable",
    "uses_cuda_graphs",
]
