"""Makes random draws follow the first rank's generators."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

import torch

from fxshard.distributed.world import World


@contextlib.contextmanager
def first_ranks_generators(world: World, device_types: Collection[str] | None = None) -> Iterator[None]:
    """Gives the generators the first rank's state for a while. A rank that was seeded otherwise keeps its own."""
    if world.mesh.size == 1:
        yield
        return
    kinds = sorted({"cpu", world.device_type} if device_types is None else device_types)
    generators = [default_generator(kind, world) for kind in kinds]
    states = [generator.get_state() for generator in generators]
    firsts = world.from_first_on_host(torch.cat(states)).split(list(map(len, states)))
    differing = [row for row in zip(generators, states, firsts, strict=True) if not row[1].equal(row[2])]
    for generator, _, first in differing:
        generator.set_state(first.clone())
    try:
        yield
    finally:
        for generator, state, _ in differing:
            generator.set_state(state)


def default_generator(device_type: str, world: World) -> torch.Generator:
    """Returns the default generator of the CPU or of the world's own GPU, whichever GPU is current in this thread."""
    if device_type == "cpu":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if world.gpu is None else world.gpu]
