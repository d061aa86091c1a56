"""Mixtures of experts."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import fxshard
from fxshard.ir.graph import Call, Value
from fxshard.rules.checking import MESHES, check_strategy, strategies_of
from tests.support import assert_same, collectives_of, compiled, fast_links, last_graph_plan, local, split


@pytest.mark.core
@pytest.mark.parametrize("shapes", [[(9, 4), (4, 4, 8)], [(4, 9), (9, 8)], [(4, 8, 4), (4, 9)], [(3, 5, 4), (3, 4, 8)]])
def test_every_strategy_of_torchs_grouped_product(shapes):
    inputs = [torch.randn(shape) if shape[-1] != 9 else torch.randn(shape[::-1]).T for shape in shapes]
    inputs += [torch.tensor([2, 2, 7, 9], dtype=torch.int32)] * (2 in map(len, shapes))
    expected, divided = torch._grouped_mm(*inputs), 0
    call = Call(torch.ops.aten._grouped_mm.default, tuple(map(Value.like, inputs)), {}, (Value.like(expected),))
    for mesh in MESHES:
        for strategy in strategies_of(call, mesh):
            check_strategy(call, strategy, mesh, inputs, [expected])
            divided += strategy.share < 1
    assert divided > 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.sampled(2)
def test_each_rank_holds_whole_experts(mesh, fuse):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=4, vocab_size=99, **sizes)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(99, (2, 9))
    eager = copy.deepcopy(model)
    sharded = compiled(model, mesh, fuse=fuse, shardings={"*.experts.*": ("x", None, None)})
    with fast_links():
        losses = [each(input_ids=ids, labels=ids, use_cache=False).loss for each in (sharded, eager)]
    sum(losses).backward()
    assert_same([losses[0], *(p.grad for p in model.parameters())], [losses[1], *(p.grad for p in eager.parameters())])
    assert [len(local(p)) for p in model.model.layers[0].mlp.experts.parameters()] == [2, 2]
    assert not any("grouped" in fallback.op for fallback in fxshard.last_plan().fallbacks)
    assert last_graph_plan().rank_flops < 0.6 * last_graph_plan().flops


@pytest.mark.ranks(2)
def test_tokens_travel_to_their_experts_where_those_have_a_capacity(mesh):
    groups, tokens, width, experts, capacity = 4, 32, 64, 8, 4
    gate, up, down = (
        torch.randn(shape) / 8 for shape in [(width, experts), (experts, width, 96), (experts, 96, width)]
    )

    def layer(x, gate, up, down):
        weight, expert = (x @ gate).softmax(-1).max(-1)
        chosen = F.one_hot(expert, experts)
        slot = (chosen.cumsum(1) * chosen).sum(-1) - 1
        route = (chosen[..., None] * (slot[..., None, None] == torch.arange(capacity))).float()
        hidden = torch.einsum("egcm,emh->egch", torch.einsum("gsec,gsm->egcm", route, x), up).relu()
        return x + weight[..., None] * torch.einsum(
            "gsec,egcm->gsm", route, torch.einsum("egch,ehm->egcm", hidden, down)
        )

    x, eager = torch.randn(groups, tokens, width), [torch.nn.Parameter(weight) for weight in (gate, up, down)]
    ours = copy.deepcopy(eager)
    with fast_links():
        losses = [compiled(lambda *args: layer(*args).square().mean(), mesh)(split(x, mesh), *ours)]
    losses.append(layer(x, *eager).square().mean())
    sum(losses).backward()
    assert_same([losses[0], *(p.grad for p in ours)], [losses[1], *(p.grad for p in eager)])
    assert [len(local(weight)) for weight in ours[1:]] == [experts // 2] * 2
    assert collectives_of(last_graph_plan()).count("all_to_all") == 2
