"""Finds which of a call's tensors are in host memory, and moves them to where its plan has them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from fxshard.compiler.posing import Residence
from fxshard.distributed.storage import Wrapper, is_root, store_of
from fxshard.distributed.world import World
from fxshard.plan import Assignment
from fxshard.tensor.offloaded_updates import offload_state
from fxshard.tensor.offloading import move
from fxshard.tensor.swap import shard_in_place


def residence_of(roots: Sequence[torch.Tensor], state: Collection[int], free: Collection[int]) -> Residence:
    """Returns the residence of a graph's `roots`. The plan decides anew where those that are `free` lie."""
    tensors = ((root, roots[root]) for root in state)
    stores = {root: store_of(tensor) for root, tensor in tensors if isinstance(tensor, Wrapper) and is_root(tensor)}
    owned = {root for root, store in stores.items() if not store.is_borrowed}
    return Residence(
        frozenset(root for root in state if roots[root].is_cuda and (root in free or root in owned)),
        frozenset(root for root, store in stores.items() if store.is_offloaded and root not in free),
        frozenset(root for root, store in stores.items() if store.is_state_offloaded),
    )


def suits(planned: Residence, residence: Residence) -> bool:
    """Returns whether code that leaves its inputs as `planned` can take them as they are now."""
    moved = planned.on_host | planned.state_on_host
    return residence.on_host <= planned.on_host and moved <= residence.movable | residence.on_host


def residence_after(given: Residence, assignment: Assignment) -> Residence:
    on_host = given.on_host | assignment.offloaded.intersection(range(len(assignment.inputs)))
    return Residence(given.movable, on_host, assignment.offloaded_state)


def settle(tensor: torch.Tensor, root: int, planned: Residence, world: World) -> None:
    """Puts one input where a plan has it. An offloaded one becomes a `ShardedTensor` even if it is replicated."""
    if not isinstance(tensor, Wrapper) and (root in planned.on_host or root in planned.state_on_host):
        shard_in_place(tensor, world.replicated(tuple(tensor.shape)), world, is_state=True)
    if isinstance(tensor, Wrapper) and root in planned.movable:
        move(tensor, to_host=root in planned.on_host)
        if root in planned.state_on_host:
            offload_state(tensor)
