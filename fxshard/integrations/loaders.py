"""Gives every rank the global batch: the rows that all ranks together would get under data parallelism.

A batch is then padded, weighted and counted exactly as in one process, and the plan decides who computes which rows.
"""

from __future__ import annotations

import copy
import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.integrations.own_rows import sharing_rows


def global_batches(loader: DataLoader[Any], ranks: int, world: World) -> DataLoader[Any]:
    """Returns a copy of `loader` each of whose batches is `ranks` of the original's. All of `world` must iterate it."""
    changes: dict[str, Any] = {"_iterator": None, "collate_fn": sharing_rows(loader, world)}
    if loader.batch_sampler is not None:
        batches = changes["batch_sampler"] = _joined(loader.batch_sampler, ranks)
        if loader.batch_size is not None:
            changes |= {"batch_size": batches.batch_size, "sampler": batches.sampler}
    else:  # The dataset makes batches, from a list of indices or by itself.
        is_batched = isinstance(loader.sampler, BatchSampler)
        changes["sampler"] = _joined(loader.sampler, ranks) if is_batched else _of_all_rows(loader.sampler)
    if isinstance(seeding := loader.worker_init_fn, functools.partial) and "rank" in seeding.keywords:
        changes["worker_init_fn"] = functools.partial(seeding, rank=0)
    twin = copy.copy(loader)
    vars(twin).update(changes)  # Its constructor may be a subclass's, and it refuses assignments.
    return twin


def _of_all_rows(sampler: Any) -> Any:
    if not isinstance(sampler, DistributedSampler):
        return sampler
    twin = copy.copy(sampler)
    twin.rank, twin.num_replicas = 0, 1
    twin.num_samples = twin.total_size = len(twin.dataset)  # type: ignore[arg-type]
    return twin


def _joined(batches: Any, ranks: int) -> Any:
    if type(batches) is BatchSampler:
        return BatchSampler(_of_all_rows(batches.sampler), batches.batch_size * ranks, batches.drop_last)
    if (ranks > 1 and hasattr(batches, "rank")) or isinstance(getattr(batches, "sampler", None), DistributedSampler):
        raise UsageError(
            f"{type(batches).__name__} gives each rank rows of its own, but under fxshard every rank loads the global "
            "batch. Use a batch sampler as you would in one process."
        )
    return _JoinedBatches(batches, ranks)


class _JoinedBatches(Sampler[list[int]]):
    def __init__(self, batches: Any, count: int) -> None:
        self.batches, self.count, self.sampler = batches, count, getattr(batches, "sampler", None)
        self.batch_size = (getattr(batches, "batch_size", None) or 0) * count or None
        self.drop_last = getattr(batches, "drop_last", False)

    def __iter__(self) -> Iterator[list[int]]:
        batches = (batch for batch in self.batches)  # Some are their own iterator, and restart when asked for one.
        while (group := list(itertools.islice(batches, self.count))) and (
            len(group) == self.count or not self.drop_last
        ):
            yield list(itertools.chain(*group))

    def __len__(self) -> int:
        return len(self.batches) // self.count if self.drop_last else -(-len(self.batches) // self.count)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)


def share_generators(device: torch.device) -> None:
    """Gives every rank the first one's random state, so that all shuffle, augment and mask alike."""
    if not dist.is_initialized():
        return
    modules = [torch, *([torch.cuda] * (device.type == "cuda"))]
    states: list[Any] = [random.getstate(), np.random.get_state(), *(module.get_rng_state() for module in modules)]
    dist.broadcast_object_list(states, src=0)
    random.setstate(states[0])
    np.random.set_state(states[1])
    for module, state in zip(modules, states[2:], strict=True):
        module.set_rng_state(state)
