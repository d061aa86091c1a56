"""Planning ahead of a job, in one process with no ranks, weights or GPU."""

from fxshard.compiler.ahead.planning import make_plan

__all__ = ["make_plan"]
