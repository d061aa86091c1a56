"""Sharded tensors that share the memory of a plain one, so that each sees the other's writes. They are whole."""

from __future__ import annotations

import math

import torch

from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import ShardedStorage, Wrapper, store_of, whole
from fxshard.distributed.world import World
from fxshard.ir.geometry import Geometry, copy_in_order
from fxshard.ir.graph import SMALL_BYTES
from fxshard.job import warn_once


def borrowing(cls: type[Wrapper], plain: torch.Tensor, world: World) -> Wrapper:
    if not world.number and plain.nbytes > SMALL_BYTES:
        warn_once(
            f"{user_line()}: a sharded tensor is whole on every rank again, because it now shares the memory of a "
            "plain one. To keep it split, use .data.copy_(values)."
        )
    local, view = plain.detach(), Geometry.of(plain)
    if view.is_dense:
        view = view._replace(offset=0)
    else:
        local = local.as_strided((local.untyped_storage().nbytes() // local.itemsize,), (1,), 0)
    geometry, layout = Geometry.of(local)._replace(offset=0), world.replicated(tuple(local.shape))
    return cls._over(ShardedStorage(local, layout, geometry, world, is_borrowed=True))._alias(view)


def lent(tensor: Wrapper) -> torch.Tensor | None:
    """Returns a plain tensor over the same memory, or None if a layout was chosen or more would have to be gathered."""
    store, view = store_of(tensor), Geometry.of(tensor)
    if view.dtype != store.geometry.dtype:
        return None
    if not store.is_borrowed:
        if (
            not store.is_result
            or store.is_state
            or store.layout.is_partial
            or tensor.numel() < math.prod(store.geometry.shape)
        ):
            return None
        with torch.inference_mode(store.local.is_inference()), torch.no_grad():
            store.local = copy_in_order(whole(tensor._over(store)), store.geometry.strides)
        store.layout, store.is_borrowed = store.world.replicated(store.geometry.shape), True
    return store.local.detach().as_strided(view.shape, view.strides, store.local.storage_offset() + view.offset)
