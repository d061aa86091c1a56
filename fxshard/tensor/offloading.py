"""Moves this rank's part of a sharded tensor between a GPU and its host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.host_memory import empty_on_host, is_on_host
from fxshard.checks.history import history_of
from fxshard.distributed.storage import LocalShard, Wrapper, shard_of, store_of
from fxshard.hooks.patching import wrap
from fxshard.job import per_job
from fxshard.tensor.sharded import ON_USE


def move(tensor: Wrapper, to_host: bool) -> None:
    """Moves the memory of a store. Its views follow, because they refer to the store and not to its memory."""
    store = store_of(tensor)
    store.is_offloaded, local = to_host, store.local
    if is_on_host(local) != to_host:
        with torch.inference_mode(local.is_inference()), torch.no_grad():
            store.local = like_on_host(local, local.dtype).copy_(local) if to_host else local.clone()


def part_on(device: torch.device | str, tensor: Wrapper, non_blocking: bool = False) -> torch.Tensor:
    """Returns a sharded tensor with this rank's part on `device`. It sends nothing, where `to()` might."""
    world = store_of(tensor).world
    local, layout = shard_of(tensor, world)
    part = LocalShard(local.to(device, non_blocking=non_blocking), layout)
    return tensor._holding(part, tensor.stride(), world, history_of(tensor))


@per_job
def keep_parts_in_save_on_cpu() -> None:
    """Makes `torch.autograd.graph.save_on_cpu` keep this rank's part of a sharded tensor."""

    def start(original: Callable[..., None], context: Any, pin_memory: bool = False, *args: Any, **kwargs: Any) -> None:
        def pack(tensor: torch.Tensor) -> Any:
            if not isinstance(tensor, Wrapper):
                return pack_whole(tensor)
            return tensor.device, tensor if tensor.is_cpu else part_on("cpu", tensor, pin_memory)

        def unpack(packed: Any) -> torch.Tensor:
            device, tensor = packed
            is_part = isinstance(tensor, Wrapper) and tensor.device != device
            return part_on(device, tensor, pin_memory) if is_part else unpack_whole(packed)

        original(context, pin_memory, *args, **kwargs)
        pack_whole, context.pack_hook = context.pack_hook, pack
        unpack_whole, context.unpack_hook = context.unpack_hook, unpack

    wrap(torch.autograd.graph.save_on_cpu, "__init__", start)


ON_USE.append(keep_parts_in_save_on_cpu)


def like_on_host(local: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return empty_on_host(local.shape, local.stride(), dtype, local.device)
