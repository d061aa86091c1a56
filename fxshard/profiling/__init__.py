"""Measures steps beside their plan, and corrects the hardware profile by the difference."""

from fxshard.profiling.context import Profile, profile

__all__ = ["Profile", "profile"]
