"""`fxshard plan` plans the job that its flags describe."""

import copy
import re

import pytest
import torch
import transformers

import fxshard
from fxshard import cli
from fxshard.capture.stand_ins import model_from_config
from tests.integrations.test_quantized import bitsandbytes

WIDTH, INNER, WORDS, LAYERS, TOKENS = 4096, 14336, 1024, 2, 8 * 2048


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("fxshard.compiler.driver.rivals_of", lambda *_: ())
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": WORDS, "num_hidden_layers": LAYERS}
    transformers.LlamaConfig(num_attention_heads=32, **sizes).save_pretrained(tmp_path)

    def run(*flags):
        cli.main(["plan", str(tmp_path), "--mesh", "x=8", "--quiet", "--save", str(tmp_path / "plan"), *flags])
        speed, share = re.search(r"([\d,]+) tokens a second.*MFU ([\d.]+)%", capsys.readouterr().out).groups()
        return fxshard.Plan.load(tmp_path / "plan"), int(speed.replace(",", "")), float(share) / 100

    return run


def test_recomputing_costs_time_and_adds_no_useful_flops(plan):
    weights = LAYERS * (4 * WIDTH + 3 * INNER) * WIDTH + WORDS * WIDTH
    (plain, *_), (again, speed, share) = plan(), plan("--checkpointing")
    assert 1 < again.step_seconds / plain.step_seconds < 1.4
    assert speed == pytest.approx(TOKENS / again.step_seconds, abs=1)
    assert share == pytest.approx(6 * weights * speed / (8 * 989e12), rel=0.1)  # Attention adds a little.


def test_under_a_limit_the_solver_needs_no_more_memory_than_checkpointing_by_hand():
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 4, "vocab_size": 64}
    model = model_from_config(transformers.LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes), torch.bfloat16)
    tokens, options = torch.empty(1, 16384, dtype=torch.int64, device="meta"), {"hardware": "h100", "microbatches": 1}
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    by_hand = fxshard.make_plan(model, (tokens,), {"labels": tokens}, mesh=1, **options)
    solved = fxshard.make_plan(plain, (tokens,), {"labels": tokens}, mesh=1, memory_limit=by_hand.peak_bytes, **options)
    assert solved.peak_bytes <= by_hand.peak_bytes and "of 8 blocks" in str(solved)


def test_decoding_takes_the_weights_reading_and_a_little_for_each_layer(plan):
    decoding, speed, _ = plan("--decode", "--batch", "1", "--sequence", "256")
    reading = 2 * (LAYERS * (4 * WIDTH + 3 * INNER) + WORDS) * WIDTH / 8 / (0.8 * 3350e9)
    assert 30e-6 < (decoding.step_seconds - reading) / LAYERS < 100e-6  # gpt-fast spends about 60 us beside reading.
    assert speed == round(1 / decoding.step_seconds)


@pytest.mark.slow
def test_precisions_and_adapters(plan):
    bitsandbytes()
    (bf16, *_), (mixed, *_), (float8, *_) = (plan("--precision", name) for name in ("bf16", "bf16-mixed", "float8"))
    assert float8.step_seconds < bf16.step_seconds < mixed.step_seconds < 1.5 * bf16.step_seconds
    assert plan("--dtype", "fp32", "--precision", "bf16")[0].step_seconds == mixed.step_seconds
    lora, qlora = plan("--lora")[0], plan("--lora", "8", "--precision", "nf4", "--checkpointing")[0]
    assert len(qlora._reports) == 1  # As in a live job, PEFT's hook on the embeddings breaks no graph.
    assert lora.step_seconds < 0.9 * bf16.step_seconds
    assert "lora_A" in str(lora) and "u8[" in str(qlora)
    limited = ("--precision", "bf16-mixed", "--batch", "1", "--memory-limit", "1GiB")
    assert plan(*limited, "--offload")[0].host_bytes


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [(["--decode", "--checkpointing"], "is for training"), (["--precision", "int8"], "Add --lora")],
)
def test_flags_that_do_not_go_together_are_refused(plan, flags, remedy):
    bitsandbytes()
    with pytest.raises(SystemExit, match=remedy):
        plan(*flags)


def test_a_little_too_much_memory_repeats_single_products_and_no_more_than_it_must():
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 4, "vocab_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=8, use_cache=False, **sizes)
    tokens, options = torch.empty(1, 16384, dtype=torch.int64, device="meta"), {"hardware": "h100", "microbatches": 1}
    free = fxshard.make_plan(config, (tokens,), {"labels": tokens}, mesh=1, **options)
    limit = free.peak_bytes // 2  # A sixth of it is left to what the allocator reserves.
    tight = fxshard.make_plan(config, (tokens,), {"labels": tokens}, mesh=1, memory_limit=limit, **options)
    assert 0.95 < tight.peak_bytes / (limit / 1.2) <= 1 and "rank, 32 products recomputed" in str(tight)
