"""Shards the weights of a model that is not one graph, before anything reads them.

Uncompiled code then works on shards. And a plan of the whole step can move them later, whereas a plain tensor cannot be
swapped once an autograd graph holds it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxshard._torch.subclasses import is_weight
from fxshard._torch.tensors import has_storage
from fxshard.compiler.target import Target
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import World, world_for
from fxshard.ir.graph import SMALL_BYTES, Value
from fxshard.layout.spec import spread
from fxshard.options import Options
from fxshard.tensor.state import free_tensors, is_undecided
from fxshard.tensor.swap import shard_in_place


def world_of(tensors: list[torch.Tensor], options: Options) -> World:
    """Returns the world of the `mesh` option, or else of the tensors that are sharded, or else of all ranks."""
    stores = sorted((store_of(t) for t in tensors if isinstance(t, Wrapper)), key=lambda store: store.is_provisional)
    device = max((tensor.device for tensor in tensors), key=lambda device: device.type != "cpu")
    return stores[0].world if stores and options.mesh is None else world_for(options.mesh, device)


def open_weights(weights: Sequence[tuple[str, torch.Tensor]], options: Options) -> None:
    """Splits those that no plan has decided, unless they are too small to gain. Every rank must call this."""
    tensors = [weight for _, weight in weights if not weight.is_meta]
    plain = [
        (name, weight)
        for name, weight in weights
        if type(weight) in (torch.nn.Parameter, torch.Tensor) and is_weight(weight)
        if weight.ndim and not weight.is_meta and is_undecided(weight)
    ]
    if not plain or options.outputs == "plain" or options.pipeline or options.cuts_batch:
        return
    world = world_of(tensors, options)
    if world.mesh.size == 1:
        return
    with world.neutral():
        costs = Target.of_ranks(world, options).costs(options)

        def gains(weight: torch.Tensor) -> bool:
            value, shape = Value.like(weight), tuple(weight.shape)
            layouts = spread(shape, world.mesh), world.replicated(shape)
            split, whole = (costs.state_seconds(value, layout, is_trained=True) for layout in layouts)
            return weight.device.type == world.device_type and (weight.nbytes > SMALL_BYTES or split < whole)

        candidates = {at: weight for at, (_, weight) in enumerate(plain) if has_storage(weight) and gains(weight)}
        for number in sorted(free_tensors(candidates, lambda _: True, lambda at: plain[at][0], world)):
            weight = candidates[number]
            # A vector stays whole, since gathering it would cost a collective in each use. Codes may lie in one.
            is_split = weight.ndim > 1 or not isinstance(weight, torch.nn.Parameter)
            layout = spread(weight.shape, world.mesh) if is_split else world.replicated(tuple(weight.shape))
            shard_in_place(weight, layout, world, is_state=True)
            assert isinstance(weight, Wrapper)
            store_of(weight).is_provisional = True
