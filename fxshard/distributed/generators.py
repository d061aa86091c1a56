"""Makes random draws follow the first rank's generators."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch

from fxshard.distributed.world import World


@contextlib.contextmanager
def first_ranks_generators(world: World, device_types: Collection[str] | None = None) -> Iterator[None]:
    """Those of `device_types`, or else the CPU's and the world's. A rank that was seeded otherwise keeps its own."""
    if world.mesh.size == 1:
        yield
        return
    kinds = sorted({"cpu", world.device_type} if device_types is None else device_types)
    modules = [torch if kind == "cpu" else torch.get_device_module(kind) for kind in kinds]
    states = [module.get_rng_state() for module in modules]
    firsts = world.from_first_on_host(torch.cat(states)).split(list(map(len, states)))
    differing = [row for row in zip(modules, states, firsts, strict=True) if not row[1].equal(row[2])]
    for module, _, first in differing:
        module.set_rng_state(first.clone())
    try:
        yield
    finally:
        for module, state, _ in differing:
            module.set_rng_state(state)
