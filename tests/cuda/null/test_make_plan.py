"""`make_plan` plans the job that would run: the same graph, layouts and peak as a live job's."""

from unittest import mock

import pytest
import torch
import torchao.quantization
import transformers

import fxshard
from fxshard.capture.stand_ins import model_from_config
from fxshard.compiler import driver
from fxshard.rules.registry import flops_of
from tests.cuda.null.test_memory import held_bytes
from tests.cuda.support import one_rank_of, steady
from tests.support import compiled

RANKS, BATCH, LENGTH = 4, 8, 1024


class Adapted(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        settings = {"bias": False, "device": base.weight.device}
        self.base, self.down = base, torch.nn.Linear(base.in_features, 16, **settings)
        self.up = torch.nn.Linear(16, base.out_features, **settings)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x.float()))).to(x.dtype)


def job_of(case, device):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "vocab_size": 8192}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes)
    model = model_from_config(config, torch.float32 if case == "autocast" else torch.bfloat16).to_empty(device=device)
    ids = torch.zeros(BATCH, LENGTH, dtype=torch.int64, device=device)
    if case == "checkpointing":
        model.gradient_checkpointing_enable()
    if case == "lora":
        for layer in model.requires_grad_(False).model.layers:
            layer.self_attn.q_proj, layer.mlp.up_proj = Adapted(layer.self_attn.q_proj), Adapted(layer.mlp.up_proj)
    if case == "quantization":
        torchao.quantization.quantize_(model, torchao.quantization.Int8WeightOnlyConfig())
        return model, {"input_ids": ids, "use_cache": False}
    if case == "decoding":
        cache = transformers.StaticCache(config, max_cache_len=LENGTH)
        cache.early_initialization(BATCH, 16, 128, torch.bfloat16, device)
        return model, {"input_ids": ids[:, :1].clone(), "past_key_values": cache, "use_cache": True}
    return model, {"input_ids": ids, "labels": ids.clone(), "use_cache": False}


def products_in(graph):
    """Torch picks among attention kernels by the GPU and its libraries, so a product is known by its operands."""
    heavy = (call for call in graph.calls if flops_of(call))
    return [(call.is_backward, flops_of(call), call.inputs[0].shape, call.inputs[0].dtype) for call in heavy]


def layouts_in(plan):
    return {name: stored.layout for name, stored in plan._contents.stored.items()}


@pytest.mark.slow
def test_adapters_under_checkpointing_peak_as_planned():
    """No product reads the residual's gradient itself here, only casts of it."""
    config = transformers.LlamaConfig(
        num_hidden_layers=12, hidden_size=1024, intermediate_size=1024, num_attention_heads=8, vocab_size=256
    )
    with one_rank_of(1):
        before = held_bytes()
        model = model_from_config(config, torch.bfloat16).to_empty(device="cuda").requires_grad_(False)
        for owner in [part for layer in model.model.layers for part in (layer.self_attn, layer.mlp)]:
            for name, layer in owner.named_children():
                setattr(owner, name, Adapted(layer) if isinstance(layer, torch.nn.Linear) else layer)
        model.gradient_checkpointing_enable()
        ids, run = torch.zeros(64, 512, dtype=torch.int64, device="cuda"), compiled(model, None, fuse=True)
        steady(lambda: run(input_ids=ids, labels=ids, use_cache=False).loss.backward(), warm_ups=2)
        assert 0.9 <= (torch.cuda.max_memory_allocated() - before) / fxshard.last_plan().peak_bytes <= 1.05


@pytest.mark.parametrize("case", ["checkpointing", "autocast", "lora", "decoding", "quantization", "stages"])
@pytest.mark.sampled(3)
def test_a_plan_made_ahead_is_the_live_jobs(case):
    options = {"mesh": {"x": RANKS}, "hardware": "h100", "fuse": False}
    options |= {"mesh": {"pp": 2, "x": 2}, "pipeline": "pp", "microbatches": 2} if case == "stages" else {}
    with (
        torch.set_grad_enabled(case not in ("decoding", "quantization")),
        torch.autocast("cuda", torch.bfloat16, enabled=case == "autocast"),
        mock.patch.object(driver, "solve", wraps=driver.solve) as solve,
    ):
        model, arguments = job_of(case, "meta")
        ahead = fxshard.make_plan(model, (), arguments, **options)
        with one_rank_of(RANKS):
            model, arguments = job_of(case, "cuda")
            torch.compile(model, backend="fxshard", options=options)(**arguments)
            live = fxshard.last_plan()
    planned, run = (products_in(call.args[0].graph) for call in solve.call_args_list)
    assert planned == run and len(run) >= 16
    assert layouts_in(ahead) == layouts_in(live)
    assert any(not layout.is_replicated for layout in layouts_in(live).values()) or live.comm_bytes
    assert (ahead.peak_bytes, ahead.step_seconds) == pytest.approx((live.peak_bytes, live.step_seconds), rel=0.02)
