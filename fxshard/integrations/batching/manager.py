"""The library's manager and batch processor, with a compiled step in the place of their model runner."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching.continuous_api import (
    ContinuousBatchingManager,
    ContinuousBatchProcessor,
)
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager
from transformers.generation.continuous_batching.requests import TMP_TOKEN_ID
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING, FIFOScheduler
from transformers.utils.generic import is_flash_attention_requested

from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.integrations.batching.cache import ShardedCache
from fxshard.integrations.batching.followers import Followers, Wakeup
from fxshard.integrations.batching.inputs import Chunk, inputs_of
from fxshard.integrations.batching.sampling import Sampler
from fxshard.integrations.batching.step import Step
from fxshard.options import Options

_LONGEST_ON_CPU, _LEAST_TOKENS_ON_CPU = 4, 1 << 14  # By default its cache holds this many of the longest requests.


class _Runner:
    """Takes the place of the library's inputs and outputs and of its model runner, whose names these are."""

    compute_stream, pad_inputs = None, False

    def __init__(self, step: Step, cache: ShardedCache, sampler: Sampler) -> None:
        self._step, self._cache, self._sampler = step, cache, sampler
        self.reset()

    def reset(self) -> None:
        self._requests: Sequence[Any] = []
        self._chunks: list[Chunk] = []
        self._results: tuple[list[int], list[float] | None] = [], None

    def maybe_pad_inputs(self, tokens: int, entries: int, *_: Any) -> tuple[int, int]:
        return tokens, entries

    def prepare_batch_tensors(self, requests_in_batch: Sequence[Any], **_: Any) -> None:
        self.reset()
        self._requests = requests_in_batch
        for request in requests_in_batch:
            state = request.state
            if request.query_length:  # One that only waits to be forked has none.
                chunk = Chunk(state.request_id, state.tokens_to_process, state.position_offset, request.has_new_token)
                self._chunks.append(chunk)
            state.position_offset += request.query_length
            if request.has_new_token:
                state.tokens_to_process = [TMP_TOKEN_ID]

    def run(self) -> None:
        if self._chunks:
            allocators = list(self._cache.cache_allocators.values())
            inputs = inputs_of(self._chunks, allocators, self._step.padding)
            last_tokens = [chunk.tokens[-1] for chunk in self._chunks if chunk.predicts]
            self._results = self._sampler(*self._step(inputs, self._cache.tensors), self._requests, last_tokens)

    def prepare_batch_update(self) -> tuple[Sequence[Any], list[int], list[float] | None]:
        return self._requests, *self._results

    def clear_graphs(self) -> None:
        """The cache never moves."""


class _Processor(ContinuousBatchProcessor):
    inputs_and_outputs: Any
    model_runner: Any

    def __init__(self, manager: Manager, step: Step, cache: ShardedCache) -> None:
        """The library's own would allocate a mask with a column for each slot of the cache."""
        self.cache, self.max_batch_tokens, self.use_async_batching = cache, cache.max_batch_tokens, False
        settings: Any = manager.continuous_batching_config
        self.cb_config = settings
        self.logit_processor, self.output_router = manager.logit_processor, manager.output_router
        self.background_thread_status = manager.background_thread_status
        self.distributed_helper = followers = manager.distributed_helper
        self.input_queue = manager.input_queue if followers.is_tp_driver else None
        self.cancel_queue = manager.cancel_queue if followers.is_tp_driver else None
        scheduler: Any = SCHEDULER_MAPPING.get(settings.scheduler_type, FIFOScheduler)
        self.scheduler = scheduler(cache, settings.safety_margin, settings.max_requests_per_batch)
        self.offloading_manager = OffloadingManager(cache, self.scheduler, 0.0, 1.0, None, followers)
        followers.set_tp_seed(settings.seed, step.world.device)
        do_sample = bool(getattr(manager.generation_config, "do_sample", True))
        sampler = Sampler(self.logit_processor, do_sample, settings.return_logprobs, step.world)
        self.inputs_and_outputs = self.model_runner = _Runner(step, cache, sampler)

    def __del__(self) -> None:
        """The library's frees CUDA graphs of its own, of which there are none."""

    def __repr__(self) -> str:
        return f"ContinuousBatchProcessor({len(self.scheduler.active_requests)} active requests, sharded)"

    @torch.no_grad()
    def _generation_step(self, model: torch.nn.Module) -> None:
        self.model_runner.run()

    def warmup(self, model: torch.nn.Module) -> None:
        """The step has been compiled by now."""


class Manager(ContinuousBatchingManager):
    """Every rank makes one. The first rank's requests and cancellations count, and all ranks get the results."""

    distributed_helper: Any

    def __init__(
        self,
        model: Any,
        generation_config: Any,
        continuous_batching_config: Any,
        workload_hints: Any,
        *,
        options: Mapping[str, Any],
        world: World,
    ) -> None:
        if is_flash_attention_requested(model.config):
            raise UsageError(
                "continuous batching: fxshard has its own paged kernel, and cannot split those of flash-attn. "
                "Load the model with attn_implementation='sdpa' or 'eager'."
            )
        if continuous_batching_config.cpu_offload_space != 0:
            raise UsageError("continuous batching: a sharded cache is not offloaded. Set cpu_offload_space to 0.")
        has_cuda_graphs = world.device_type == "cuda" and continuous_batching_config.use_cuda_graph is not False
        self._options, self._world = {**({"mode": "reduce-overhead"} if has_cuda_graphs else {}), **options}, world
        self._hints = workload_hints
        unused = {"auto_switch_to_flash": False, "disable_nccl_graph_mixing": False, "max_blocks_per_request": 0}
        settings = dataclasses.replace(continuous_batching_config, **unused)
        super().__init__(model, generation_config, settings, workload_hints)
        self.distributed_helper = Followers(world)
        self.is_tp_driver = self.distributed_helper.is_tp_driver
        self._wake_up_loop = Wakeup(self.is_tp_driver)

    def add_request(self, input_ids: list[int], request_id: str | None = None, *args: Any, **kwargs: Any) -> str | None:
        """Refuses at once what would end the loop for all requests. Returns the same id on every rank."""
        classes = self.model.config.get_text_config().vocab_size
        if not len(input_ids) or not all(0 <= token < classes for token in input_ids):
            raise UsageError(f"a prompt must have at least one token, and each must be from 0 to {classes - 1}.")
        if self.is_tp_driver:
            return super().add_request(input_ids, request_id, *args, **kwargs)
        with self._request_lock:
            self._request_counter += request_id is None
            return f"req_{self._request_counter - 1}" if request_id is None else request_id

    def join(self, stop_trigger_time: float, timeout: float | None = None) -> None:
        self._wake_up_loop.set()
        super().join(stop_trigger_time, timeout)

    def _get_batch_processor(self) -> ContinuousBatchProcessor:
        if self.batch_processor is not None:
            return super()._get_batch_processor()
        step, settings = Step.of(self.model, self._options, self._world), self.continuous_batching_config
        cache = ShardedCache(self.model, step, settings, Options.parse(self._options), self._most_tokens())
        self._use_prefix_sharing = cache.use_prefix_sharing
        return _Processor(self, step, cache)

    def _most_tokens(self) -> int | None:
        """Returns how many tokens the cache can make use of, if that is known. A CPU's memory has other users too."""
        hints, page = self._hints, self.continuous_batching_config.page_size
        if hints is not None and hints.max_generated_length and hints.num_requests:
            pages = math.ceil((hints.max_prompt_length + hints.max_generated_length) / page)
            return 2 * hints.num_requests * pages * page  # The scheduler keeps a margin free.
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", 0)
        longest = (hints.max_prompt_length if hints is not None else 0) or context
        return max(_LONGEST_ON_CPU * longest, _LEAST_TOKENS_ON_CPU) if self._world.device_type == "cpu" else None
