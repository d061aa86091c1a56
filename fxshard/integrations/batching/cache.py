"""The paged cache. The library keeps its accounts of blocks on the meta device, and the sharded tensors are here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from fxshard.compiler.target import Target
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.errors import UsageError
from fxshard.integrations.batching.step import Step
from fxshard.options import Options

_SPARE_SECTORS = 2  # The library's first ones, which it gives to no request.
_ROUNDING_BYTES = 2 << 20  # The most that CUDA's allocator adds to a large tensor.


class ShardedCache(PagedAttentionCache):
    def __init__(self, model: Any, step: Step, settings: Any, options: Options, most_tokens: int | None) -> None:
        """Takes the size that `settings` give, or else a share of memory, with room for at most `most_tokens`."""
        self._step, meta, config = step, torch.device("meta"), model.config.get_text_config()
        kept = {
            index: [(torch.Size((1, heads, 1, width)), layer.dtype, meta) for heads, width in layer.shapes]
            for index, layer in step.layers.items()
        }
        if settings.num_sectors is None and settings.num_blocks is None:
            blocks = math.ceil((most_tokens or 1) / settings.page_size)
            super().__init__(config, dataclasses.replace(settings, num_blocks=blocks), meta, kept, model.dtype)
            fitting = self._sectors_in(_free_bytes(model, step, options, settings.max_memory_percent))
            sectors = min(fitting, self.num_sectors) if most_tokens else fitting
            settings = dataclasses.replace(settings, num_sectors=min(step.world.gather(sectors, "sizes its cache")))
            if settings.num_sectors < 1:
                raise UsageError(
                    "continuous batching: the weights leave no room for a cache. Start more ranks, or raise "
                    "max_memory_percent or the option 'memory_limit'."
                )
        super().__init__(config, settings, meta, kept, model.dtype)
        self.tensors = step.new_caches((_SPARE_SECTORS + self.num_sectors) * self.tokens_per_sector)

    def _sectors_in(self, nbytes: float) -> int:
        return int(nbytes // (self._step.bytes_per_slot() * self.tokens_per_sector)) - _SPARE_SECTORS

    def perform_cache_copy(self, copies: Mapping[str, tuple[Sequence[int], Sequence[int]]]) -> None:
        """Copies blocks for a request that forks. Each rank has all slots of its heads."""
        for kind, blocks in copies.items():
            allocator, device = self.cache_allocators[kind], self._step.world.device
            source, target = (torch.tensor(each, dtype=torch.int64, device=device) for each in blocks)
            for tensor in (tensor for index in allocator.layer_indices for tensor in self.tensors[index]):
                pages = _local(tensor).unflatten(0, (-1, allocator.tokens_per_page))
                pages[target] = pages[source]

    def release_memory(self) -> int:
        raise UsageError("pause: a sharded cache cannot be released. Pass release_memory=False, or stop the manager.")


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return store_of(tensor).local if isinstance(tensor, Wrapper) else tensor


def _free_bytes(model: torch.nn.Module, step: Step, options: Options, share: float) -> float:
    """Returns what is left of `share` of this rank's memory. The rest of that is for activations."""
    world = step.world
    limit = options.memory_limit or Target.of_ranks(world, options).memory_bytes
    if limit is None:
        raise UsageError("continuous batching: this device's memory is unknown. Set num_blocks.")
    if world.device_type == "cuda":
        return share * limit - torch.cuda.memory_allocated(world.device) - 2 * len(step.layers) * _ROUNDING_BYTES
    return share * limit - sum(_local(tensor).nbytes for tensor in (*model.parameters(), *model.buffers()))
