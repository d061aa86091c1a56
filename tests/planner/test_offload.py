"""Plans that meet a memory limit with the host's memory, or with microbatches."""

import copy
import dataclasses
import itertools
import logging
import warnings

import pytest
import torch
import transformers
from torch import nn

import fxshard
from fxshard.cost.hardware import BUILT_IN, save_profile
from fxshard.integrations.jobs import Recipe, language_job
from fxshard.plan import text
from tests.integrations.test_quantized import bitsandbytes
from tests.support import assert_same, compiled, graph_plans, last_graph_plan, slow_arithmetic

GIB = 1 << 30


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Sequential):
    def __init__(self, width=4096, depth=6):
        super().__init__(*(Block(width) for _ in range(depth)))

    def forward(self, x):
        return super().forward(x).float().square().mean()


def plan(model=None, rows=2048, **options):
    with torch.device("meta"):
        arguments = model or Model(), (torch.empty(2, rows, 4096),)
    return fxshard.make_plan(*arguments, **{"mesh": 2, "hardware": "a100", **options})


def on_host(made):
    return made._reports[0].memory.on_host


@pytest.mark.slow
def test_a_lower_limit_offloads_more_and_never_gives_a_shorter_step(tmp_path):
    limits = [20, 8, 6, 4.5, 3.5, 3]
    plans = [plan(memory_limit=limit * GIB, offload="auto") for limit in limits]
    assert plans[0].host_bytes == 0 and plans[0].step_seconds == plan().step_seconds
    assert all(each.peak_bytes <= limit * GIB for each, limit in zip(plans, limits, strict=True))
    assert all(more.step_seconds <= less.step_seconds for more, less in itertools.pairwise(plans))
    assert "weights" not in on_host(plans[2]) and {"weights", "optimizer state"} <= on_host(plans[-1]).keys()

    plans[-1].save(tmp_path / "plan.json")
    again = plan(plan=tmp_path / "plan.json", memory_limit=3 * GIB, offload="auto")
    assert again.timings["solve"] == 0 and on_host(again) == on_host(plans[-1])
    assert "On the host" in "\n".join(text.lines_of(again._contents)) and "fxshard.fetch" in again.code()


def test_frozen_weights_are_fetched_a_layer_ahead_for_inference():
    with torch.no_grad():
        made = plan(memory_limit=1.25 * GIB, offload="auto")
    assert on_host(made).keys() == {"weights"} and made.peak_bytes < 1.25 * GIB
    assert graph_plans(made)[0].timeline.hidden_seconds > 0


def test_a_plan_that_does_not_fit_says_what_would():
    with pytest.raises(fxshard.ShardingError, match=r'about (\d+) GPUs in place of 2, or the option offload="auto"'):
        plan(memory_limit=4 * GIB)
    with pytest.raises(fxshard.ShardingError, match="Use False, or 'auto'"):
        plan(offload=True)


def test_no_more_is_offloaded_than_the_host_has(tmp_path):
    small = dataclasses.replace(BUILT_IN["a100"], host_memory_bytes=2 * GIB)
    save_profile(small, tmp_path / "small.json")
    with pytest.raises(fxshard.ShardingError, match=r"more host memory than 1.0 GiB"):
        plan(memory_limit=3 * GIB, offload="auto", hardware=tmp_path / "small.json")


@pytest.mark.ranks(2)
def test_microbatches_meet_a_limit_that_nothing_else_does(mesh):
    eager, x = Model(16, 3), torch.randn(4096, 16)
    model = copy.deepcopy(eager)
    with slow_arithmetic():
        with pytest.raises(fxshard.ShardingError, match="no plan fits"):
            compiled(model, mesh, memory_limit=600_000, microbatches=1)(x)
        torch.compiler.reset()
        (loss := compiled(model, mesh, memory_limit=600_000)(x)).backward()
    (expected := eager(x)).backward()
    assert_same([loss, *(w.grad for w in model.parameters())], [expected, *(w.grad for w in eager.parameters())])
    assert last_graph_plan().pipeline.microbatches > 1 and fxshard.last_plan().peak_bytes <= 600_000
    assert last_graph_plan().rank_flops <= 0.55 * last_graph_plan().flops


class Autocasts(Model):
    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16):
            return super().forward(x)


def test_cuda_autocast_is_planned_on_a_machine_with_no_gpu(caplog):
    with torch.autocast("cpu", torch.bfloat16):
        expected = plan().step_seconds
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING, "fxshard"):
        warnings.simplefilter("ignore")
        with torch.autocast("cuda", torch.bfloat16):
            assert plan().step_seconds == expected
    with torch.device("meta"):
        inside = Autocasts()
    assert plan(inside).step_seconds == expected < plan().step_seconds / 5
    assert torch.cuda.is_available() or "takes autocast" in caplog.text


@pytest.mark.slow
def test_a_7b_model_is_fine_tuned_in_float32_on_two_gpus_of_22_gib():
    with torch.device("meta"):
        model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig()), torch.empty(2, 2048).long()
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    with torch.autocast("cpu", torch.bfloat16):
        made = fxshard.make_plan(model, (), batch, mesh=2, hardware="a100", memory_limit="22GiB", offload="auto")
    print(*text.lines_of(made._contents), made.timings, sep="\n")
    assert made.peak_bytes <= 22 * GIB / 1.2 and made.host_bytes > 25 * GIB


@pytest.mark.slow
def test_a_70b_model_is_fine_tuned_with_qlora_on_two_gpus_of_22_gib(tmp_path):
    bitsandbytes()
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes).save_pretrained(tmp_path)
    job = language_job(str(tmp_path), Recipe(2, 2048, "nf4", None, 16, checkpoints=True, decodes=False, trains=True))
    made = fxshard.make_plan(*job, mesh=2, hardware="a100", memory_limit="22GiB", offload="auto")
    print(*text.lines_of(made._contents), made.timings, sep="\n")
    assert made.peak_bytes <= 22 * GIB and not made.fallbacks
    assert graph_plans(made)[0].rank_flops < 0.55 * graph_plans(made)[0].flops
