"""An offloaded model's real peak, beside its plan's."""

import pytest
import torch
import transformers

import fxshard
from tests.cuda.null.test_memory import held_bytes
from tests.cuda.support import one_rank_of, steady
from tests.support import compiled, last_graph_plan

GIB = 1 << 30


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("ranks", "limit", "fuse"), [(2, 2.5, False), (2, 2.25, True), (1, 4.5, False)])
def test_an_offloaded_llama_trains_within_its_plan_with_no_sync_and_no_race(ranks, limit, fuse):
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_attention_heads=16, num_hidden_layers=10, vocab_size=8192
    )
    with one_rank_of(ranks):
        before = held_bytes()
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        model.to_empty(device="cuda")
        optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.zeros(ranks, 2048, dtype=torch.int64).cuda()
        run = compiled(model, {"rank": ranks}, fuse=fuse, hardware="a100", memory_limit=limit * GIB, offload="auto")

        def step():
            with torch.autocast("cuda", torch.bfloat16):
                loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        counts, _ = steady(step)
        plan, peak = fxshard.last_plan(), torch.cuda.max_memory_allocated() - before
        print(f"planned {plan.peak_bytes / GIB:.2f} GiB, allocated {peak / GIB:.2f}, {plan._reports[0].memory.on_host}")
        assert 0.7 * plan.peak_bytes <= peak <= plan.peak_bytes <= limit * GIB
        assert all(last_graph_plan().host_copies) and plan.host_bytes > plan.peak_bytes
        assert counts.syncs == 0 and counts.copies_to_host and counts.copies_to_device
