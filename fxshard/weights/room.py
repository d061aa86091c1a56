"""Decides which shards `materialize` puts into host memory, for a model that its GPUs cannot hold."""

from __future__ import annotations

import torch

from fxshard._torch.host_memory import empty_on_host
from fxshard.compiler.calibration import device_bytes
from fxshard.distributed.storage import ShardedStorage
from fxshard.distributed.world import World
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import SMALL_BYTES
from fxshard.layout import Layout
from fxshard.plan.contents import Contents

_USABLE_SHARE = 0.7  # Of a GPU. The rest is for reading the checkpoint, and for moving shards to their planned layouts.


class Room:
    """Every rank must make one together, and all then decide alike."""

    def __init__(self, world: World, saved: Contents | None) -> None:
        self._world, self._stored = world, saved.stored if saved else {}
        self._free_bytes = _USABLE_SHARE * (device_bytes(world) or 0) if world.device_type == "cuda" else None

    def offloaded(self, name: str, like: torch.Tensor, layout: Layout) -> ShardedStorage | None:
        """Returns an empty store on the host if the plan has the tensor there, or if there is no plan and no room."""
        world, nbytes = self._world, layout.largest_numel * like.itemsize
        if self._free_bytes is None or like.nbytes <= SMALL_BYTES:
            return None
        if not (self._stored[name].is_offloaded if name in self._stored else nbytes > self._free_bytes):
            self._free_bytes -= nbytes
            return None
        shape, strides, *_ = Geometry.dense(layout.local_shape(world.rank.coordinate), like.dtype, like.stride())
        geometry = Geometry.dense(layout.shape, like.dtype, like.stride())
        return ShardedStorage(
            empty_on_host(shape, strides, like.dtype, world.device), layout, geometry, world, is_offloaded=True
        )
