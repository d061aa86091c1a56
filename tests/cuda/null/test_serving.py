"""Continuous batching for Llama-3-8B, as one rank of 8 sees it."""

from unittest import mock

import pytest
import torch
import transformers

import fxshard
from fxshard.checks import digests
from tests.cuda.null.test_large_models import GIB, llama_8b
from tests.cuda.support import on_gpu, one_rank_of, steady
from tests.support import collectives_of, last_graph_plan, local


@pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.slow)])
def test_a_decoding_step_is_one_cuda_graph_with_two_collectives_a_layer(layers):
    with one_rank_of(8), mock.patch("fxshard.integrations.batching.followers._host_group", lambda _: None):
        model = on_gpu(lambda: llama_8b(layers)).eval()
        model.compile(backend="fxshard", options={"hardware": "h100", "memory_limit": 8 * GIB})
        config = transformers.GenerationConfig(max_new_tokens=999, eos_token_id=-1, do_sample=True, top_k=50, top_p=0.9)
        manager = model.init_continuous_batching(config, transformers.ContinuousBatchingConfig(max_batch_tokens=512))
        manager.warmup()
        processor, plan = manager.batch_processor, last_graph_plan()
        assert collectives_of(plan)[1:] == ["all_reduce"] * 2 * layers  # The first is the embedding's.
        assert not fxshard.last_plan().fallbacks and plan.rank_flops == plan.flops / 8
        assert local(processor.cache.tensors[0][0]).shape[1:] == (1, 128)
        assert 0.85 * 8 * GIB < torch.cuda.memory_allocated() <= 0.9 * 8 * GIB

        def step():
            assert processor.prepare_next_batch()
            manager._generation_step()
            processor.update_batch()

        for length in (5, 40, 300):
            manager.add_request([7] * length, do_sample=False)
        counts, calls = steady(step, warm_ups=5)
        assert (counts.graph_launches, counts.captures, counts.syncs, counts.mallocs) == (1, 0, 1, 0)
        # Beside the graph there is only the digest by which the ranks compare a step's inputs.
        with mock.patch.object(digests, "_projection", lambda tensor: tensor.new_zeros(digests.WIDTH).double()):
            counts, calls = steady(step, warm_ups=0)
        assert (counts.triton_launches, counts.products, calls) == (0, 0, [])

        manager.add_request([8] * 9)
        counts, calls = steady(step, warm_ups=5)
        assert (counts.graph_launches, counts.captures, counts.syncs) == (1, 0, 1)
        assert calls and max(call.count for call in calls) <= 4 * 50 * 2  # Candidates travel, and no logits.
