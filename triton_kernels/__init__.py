"""Kernels at shard boundaries, which a per-rank graph cannot derive from the user's program.

This folder ships as `fxshard.kernels`.
"""
