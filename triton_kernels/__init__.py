"""Kernels at shard boundaries, which a per-rank graph cannot derive from the user's program.

This folder ships as `fxshard.kernels`. `name.py` holds a PyTorch reference, which is also the CPU path. Where Inductor
cannot make one kernel of that, `name_triton.py` holds a hand-written one for CUDA.
"""
