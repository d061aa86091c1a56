"""Passes over one rank's graph, and its compilation."""

from fxshard.passes.codegen import compile_local

__all__ = ["compile_local"]
