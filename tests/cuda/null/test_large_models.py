"""Models at their real widths and with their default configs, as one rank of 8 or 64 sees them."""

import itertools

import pytest
import torch
import transformers

import fxshard
from fxshard.plan.actions import Finish, Start
from tests.cuda.support import on_gpu, one_rank_of, steady
from tests.support import graph_plans, local

GIB = 1 << 30


def llama_8b(layers):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes)).bfloat16()


class Training:
    def __init__(self, build, batch, autocast=None, **options):
        self.model, self.autocast = on_gpu(build), autocast
        self.optimizer, self.tokens = torch.optim.AdamW(self.model.parameters()), torch.randint(1000, batch).cuda()
        self.compiled = torch.compile(self.model, backend="fxshard", options={"hardware": "h100", **options})

    def forward(self):
        with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
            return self.compiled(input_ids=self.tokens, labels=self.tokens)

    def step(self):
        output = self.forward()
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, ranks, most_flops=1.05):
        counts, calls = steady(self.step, warm_ups=5)
        plan, graphs = fxshard.last_plan(), graph_plans(fxshard.last_plan())
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        print(f"Planned {plan.peak_bytes / GIB:.2f} GiB, allocated {peak / GIB:.2f}, reserved {reserved / GIB:.2f}")
        assert (counts.syncs, counts.mallocs) == (0, 0)
        assert 0 < counts.copies_to_host <= 6  # The digests, which go to pinned memory.
        assert counts.triton_launches and counts.products and calls
        assert not plan.fallbacks
        assert sum(graph.rank_flops for graph in graphs) <= most_flops / ranks * sum(graph.flops for graph in graphs)
        assert 0.9 <= peak / plan.peak_bytes <= 1.0
        assert max(call.outstanding for call in calls) < most_in_flight(graphs)
        return counts, calls


def most_in_flight(graphs):
    passes = (actions for graph in graphs for actions in graph.actions)
    changes = ([isinstance(action, Start) - isinstance(action, Finish) for action in actions] for actions in passes)
    return max(max(itertools.accumulate(own), default=0) for own in changes)


@pytest.mark.parametrize(
    ("layers", "limit"),
    [
        (1, 5),
        pytest.param(8, None, marks=pytest.mark.slow),
        pytest.param(4, 6, marks=pytest.mark.slow),
        pytest.param(32, 24, marks=pytest.mark.slow),
    ],
)
def test_llama_trains(layers, limit):
    with one_rank_of(8):
        options = {"memory_limit": limit and limit * GIB, "optimizer_state_bytes": 4}
        Training(lambda: llama_8b(layers), (8, 4096), **options).check(8, most_flops=1.4 if limit else 1.05)
        assert limit is None or torch.cuda.max_memory_reserved() <= limit * GIB


@pytest.mark.parametrize("layers", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_gpt2_trains_with_dropout_under_autocast_and_a_grad_scaler(layers):
    with one_rank_of(8, rank=-1):
        config = transformers.GPT2Config(n_layer=layers)
        training = Training(lambda: transformers.GPT2LMHeadModel(config), (64, 1024), torch.float16)
        _, calls = training.check(8)
        assert "50257@rank(7x6288+6241)" in str(fxshard.last_plan())  # Aligned, where even parts would have 6,283.

        scaler, peak = torch.amp.GradScaler(), torch.cuda.max_memory_allocated()

        def scaled_step():
            output = training.forward()
            scaler.scale(output.loss).backward()
            scaler.unscale_(training.optimizer)
            torch.nn.utils.clip_grad_norm_(training.model.parameters(), 1.0)
            scaler.step(training.optimizer)
            scaler.update()
            training.optimizer.zero_grad()

        _, scaled_calls = steady(scaled_step, warm_ups=1)
        assert len(scaled_calls) == len(calls) + 1
        assert torch.cuda.max_memory_allocated() < 1.01 * peak


@pytest.mark.slow
@pytest.mark.parametrize(("layers", "limit"), [(1, None), (12, 7)])
def test_bert_trains_with_dropout_on_64_ranks(layers, limit):
    with one_rank_of(64):
        config = transformers.BertConfig(num_hidden_layers=layers)
        options = {"mesh": {"host": 8, "rank": 8}, "memory_limit": limit and limit * GIB, "fuse": layers > 1}
        Training(lambda: transformers.BertForMaskedLM(config), (1024, 512), torch.bfloat16, **options).check(64, 1.4)
        assert limit is None or torch.cuda.max_memory_reserved() <= limit * GIB


@pytest.mark.parametrize("length", [64, pytest.param(4096, marks=pytest.mark.slow)], ids=["small cache", "split cache"])
def test_decoding_with_a_static_cache_is_one_cuda_graph_a_token(length):
    with one_rank_of(8), torch.no_grad():
        model = on_gpu(lambda: llama_8b(1)).eval()
        cache, token = transformers.StaticCache(model.config, length), torch.tensor([[5]]).cuda()
        model(token, past_key_values=cache)
        decode = torch.compile(model, backend="fxshard", options={"hardware": "h100", "mode": "reduce-overhead"})
        counts, calls = steady(lambda: decode(token, past_key_values=cache), warm_ups=4)
        assert (counts.graph_launches, counts.captures, counts.syncs) == (1, 0, 0)
        assert (counts.triton_launches, counts.products, calls) == (0, 0, [])
        assert fxshard.last_plan().comm_bytes and local(model.lm_head.weight).numel() == 128256 * 4096 // 8
        assert isinstance(cache.layers[0].keys, fxshard.ShardedTensor) == (length > 64)
