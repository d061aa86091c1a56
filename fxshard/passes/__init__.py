"""Passes over one rank's graph, and its compilation."""

from fxshard.passes.codegen import Compiled, compile_halves, fused

__all__ = ["Compiled", "compile_halves", "fused"]
