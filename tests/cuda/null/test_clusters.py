"""Stages, split attention and experts in fused bfloat16 code, on real ranks whose NCCL calls are listed."""

import contextlib

import pytest
import torch
import transformers

import fxshard
from fxshard.cost.hardware import default_hardware
from tests.cuda.null.test_torchrun import launch, own_gpu
from tests.cuda.support import assert_all_ranks_match, assert_blocking_sends_end, steady
from tests.support import assuming, last_graph_plan, local, slow_arithmetic

SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 128, "use_cache": False}


def trained(config, shape, links=contextlib.nullcontext, **options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(own_gpu())
    ids, optimizer = torch.randint(128, shape).to(own_gpu()), torch.optim.AdamW(model.parameters())
    compiled = torch.compile(lambda: model(input_ids=ids, labels=ids).loss, backend="fxshard", options=options)

    def step():
        compiled().backward()
        optimizer.step()
        optimizer.zero_grad()

    with links():
        counts, calls = steady(step)
    assert_all_ranks_match(calls)
    assert not fxshard.last_plan().fallbacks
    return model, counts, calls


def on_h100s():
    return assuming(default_hardware)


def train_in_stages(fuse=False):
    config = transformers.LlamaConfig(num_hidden_layers=6, num_attention_heads=2, attention_dropout=0.1, **SIZES)
    model, counts, calls = trained(config, (6, 16), mesh={"pp": 3}, pipeline="pp", microbatches=6, fuse=fuse)
    assert_blocking_sends_end(calls)
    assert counts.syncs == 0 and {call.name for call in calls} == {"send", "recv"} and len(calls) >= 12
    assert sum(local(p).numel() for p in model.parameters()) < 1.1 / 3 * sum(p.numel() for p in model.parameters())


def train_in_fused_stages():
    train_in_stages(fuse=True)


def train_in_stages_that_replay():
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **SIZES)
    options = {"mesh": {"pp": 2}, "pipeline": "pp", "microbatches": 4, "mode": "reduce-overhead"}
    _, counts, _ = trained(config, (4, 16), **options)
    assert (counts.graph_launches, counts.triton_launches, counts.nccl_calls, counts.syncs) == (1, 0, 0, 0), counts


def train_stages_that_replay_their_gathers():
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **SIZES)
    options = {"mesh": {"pp": 2, "dp": 2}, "pipeline": "pp", "microbatches": 2, "mode": "reduce-overhead"}
    with torch.autocast("cuda", torch.float16):
        _, counts, _ = trained(config, (64, 256), on_h100s, shardings={"*_proj.weight": ("dp", None)}, **options)
    assert any(segment.is_background for segment in last_graph_plan().pipeline.segments)
    assert counts.graph_launches and not (counts.triton_launches or counts.nccl_calls or counts.syncs), counts


def train_in_stages_of_two_ranks():
    config = transformers.LlamaConfig(num_hidden_layers=4, num_attention_heads=2, **SIZES)
    _, counts, calls = trained(
        config, (8, 16), slow_arithmetic, mesh={"pp": 2, "tp": 2}, pipeline="pp", microbatches=4, fuse=False
    )
    assert counts.syncs == 0 and {"send", "recv"} < {call.name for call in calls}


def train_experts_on_a_long_sequence(fuse=False):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    sizes = SIZES | heads | {"hidden_size": 1024, "intermediate_size": 14336}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_experts_per_tok=1, **sizes)
    _, counts, _ = trained(config, (1, 65534), on_h100s, shardings={"*.experts.*": ("rank", None, None)}, fuse=fuse)
    assert counts.syncs == 1  # The counts of tokens, which backward has from forward.
    assert "CP + EP 2" in str(fxshard.last_plan()) and last_graph_plan().rank_flops < 0.52 * last_graph_plan().flops


def train_experts_with_tokens_that_stay():
    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 14336, "num_attention_heads": 8}
    config = transformers.MixtralConfig(num_hidden_layers=1, **sizes)
    model, counts, _ = trained(config, (2, 512), on_h100s, shardings={"*.experts.*": ("rank", None, None)}, fuse=False)
    assert counts.syncs == 0 and last_graph_plan().rank_flops < 0.55 * last_graph_plan().flops
    assert len(local(model.model.layers[0].mlp.experts.down_proj)) == config.num_local_experts // 2


def train_fused_experts_on_a_long_sequence():
    train_experts_on_a_long_sequence(fuse=True)


JOBS = {train_in_stages: 3, train_experts_on_a_long_sequence: 2}
SLOW_JOBS = {
    train_in_fused_stages: 3,
    train_in_stages_that_replay: 2,
    train_stages_that_replay_their_gathers: 4,
    train_in_stages_of_two_ranks: 4,
    train_fused_experts_on_a_long_sequence: 2,
    train_experts_with_tokens_that_stay: 2,
}


@pytest.mark.parametrize(
    "job", [*JOBS, *(pytest.param(job, marks=pytest.mark.slow) for job in SLOW_JOBS)], ids=lambda job: job.__name__
)
def test_all_ranks_calls_match(tmp_path, job):
    launch(job, (JOBS | SLOW_JOBS)[job], tmp_path)
