"""Mixtures of experts."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

import fxshard
from fxshard.distributed import dispatch
from fxshard.distributed.experts import _CARRIED
from fxshard.ir.graph import Call, Value
from fxshard.rules.checking import MESHES, check_strategy, strategies_of
from tests.support import (
    assert_same,
    bytes_per_call,
    collectives_of,
    compiled,
    fast_links,
    graph_plans,
    last_graph_plan,
    local,
    on_all_ranks,
    split,
    whole,
)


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


def moe_layer(kind, top=1, experts=8, width=32, **changes):
    sizes = {"hidden_size": width, "num_experts_per_tok": top, "experts_implementation": "grouped_mm", **changes}
    if kind == "mixtral":
        config = transformers.MixtralConfig(num_local_experts=experts, intermediate_size=48, **sizes)
        layer = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    else:  # It has biases, and its gate and up projections alternate.
        config = transformers.GptOssConfig(num_local_experts=experts, intermediate_size=12, **sizes)
        layer = transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=width**-0.5)
    return layer


def run_layer(layer, tokens, choices):
    result = layer(tokens, choices, torch.full(choices.shape, 0.5, device=choices.device))
    return result, torch.autograd.grad(result.square().sum() / len(result) ** 0.5, [tokens, *layer.parameters()])


@pytest.mark.ranks((2, 2), slow=[4])
def test_tokens_go_to_their_experts_and_back_and_no_further(mesh):
    count, layer = 2048, moe_layer("mixtral", width=256)
    eager, tokens = copy.deepcopy(layer), torch.randn(count, 256, requires_grad=True)
    axes = mesh.mesh_dim_names
    sharded = compiled(layer, mesh, shardings={"*": (axes, None, None)})
    for choices in (torch.randint(8, (count, 1)), torch.full((count, 1), 5)):
        with fast_links():
            assert_same(run_layer(sharded, split(tokens, mesh), choices), run_layer(eager, tokens, choices))
    assert [len(local(p)) for p in layer.parameters()] == [2, 2]
    plan, there_and_back = last_graph_plan(), 4 * tokens.nbytes / 4 * sum(1 - 1 / size for size in mesh.shape)
    assert plan.rank_flops == plan.flops / 4 and not plan.fallbacks

    inputs, choices = split(tokens, mesh), torch.randint(8, (count, 1))
    sent = bytes_per_call(lambda: run_layer(sharded, inputs, choices), (), calls=2)
    assert 0.8 * there_and_back < sent < 1.3 * there_and_back


@pytest.mark.ranks(3, (2, 2))
@pytest.mark.parametrize("kind", ["mixtral", "gpt-oss"])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled(5)
def test_any_plan_of_experts(mesh, kind, seed):
    layer, tokens = moe_layer(kind, top=2, experts=4), torch.randn(13, 32, requires_grad=True)
    eager, choices = copy.deepcopy(layer), torch.randint(3, (13, 2))
    sharded = compiled(layer, mesh, solver="random", seed=seed, strict=True)
    assert_same(run_layer(sharded, tokens, choices), run_layer(eager, tokens, choices))
    assert any(on_all_ranks("experts_of_shard" in fxshard.last_plan().code()))  # A rank's share may be empty.


@pytest.mark.ranks(2)
def test_a_fused_gate_and_up_projection_is_split_by_segment(mesh):
    layer, tokens = moe_layer("mixtral", top=2), torch.randn(13, 32, requires_grad=True)
    eager, choices = copy.deepcopy(layer), torch.randint(8, (13, 2))
    with fast_links():
        sharded = compiled(layer, mesh, shardings={"down_proj": (None, None, "x")})
        assert_same(run_layer(sharded, tokens, choices), run_layer(eager, tokens, choices))
    assert "96@x(48+48 in 2 runs)" in repr(layer.gate_up_proj)


@pytest.mark.ranks((2, 2), slow=[3])
@pytest.mark.parametrize(("kind", "experts"), [("gpt-oss", 12), pytest.param("mixtral", 8, marks=pytest.mark.slow)])
def test_waves_of_experts_give_the_same_result(mesh, kind, experts):
    layer, tokens = moe_layer(kind, top=2, experts=experts), torch.randn(64, 32, requires_grad=True)
    eager, spec = copy.deepcopy(layer), {"*_proj": (mesh.mesh_dim_names, None, None)}
    as_on_gpus = functools.partial(lambda numbers, along, _: numbers(along, "cuda"), dispatch._wave_numbers)
    sharded = compiled(layer, mesh, shardings=spec)
    for choices in (torch.randint(experts, (64, 2)), torch.full((64, 2), 1), torch.full((64, 2), experts - 1)):
        with fast_links(), mock.patch.object(dispatch, "_wave_numbers", as_on_gpus):
            assert_same(run_layer(sharded, split(tokens, mesh), choices), run_layer(eager, tokens, choices))
    assert {sent.sending.axis for sent in last_graph_plan().within_calls} == set(range(mesh.ndim))


@pytest.mark.ranks(2)
def test_rows_that_have_travelled_live_as_long_as_the_graph(mesh):
    layer, tokens = moe_layer("mixtral", width=256), split(torch.randn(2048, 256, requires_grad=True), mesh)
    sharded, choices = compiled(layer, mesh, shardings={"*": ("x", None, None)}), torch.randint(8, (2048, 1))
    before = set(_CARRIED)
    with fast_links():
        loss = sharded(tokens, choices, torch.ones(choices.shape)).square().sum()
    first = torch.autograd.grad(loss, [*layer.parameters()], retain_graph=True)
    assert len(_CARRIED.keys() - before) == 1
    assert_same(torch.autograd.grad(loss, [*layer.parameters()]), list(map(whole, first)))
    assert _CARRIED.keys() <= before


@pytest.mark.parametrize("mesh_shape", [{"ep": 4}, {"dp": 2, "ep": 4}])
def test_a_pin_of_the_experts_dim_keeps_them_in_place_even_where_gathering_is_faster(mesh_shape):
    layer, tokens = moe_layer("mixtral", top=2, width=256), torch.empty(1 << 16, 256, requires_grad=True)
    arguments = tokens, torch.empty(1 << 16, 2, dtype=torch.int64), torch.empty(1 << 16, 2)

    def experts_at_hand(**options):
        (plan,) = graph_plans(fxshard.make_plan(layer, arguments, mesh=mesh_shape, hardware="h100", **options))
        return {each.inputs[2].largest_shape[0] for each in plan.assignment.calls if len(each.inputs) >= 4}

    assert experts_at_hand() == {8} and experts_at_hand(shardings={"*_proj": ("ep", None, None)}) == {2}


@pytest.mark.ranks(2)
def test_experts_that_are_marked_stay_in_place_too(mesh):
    layer, tokens = moe_layer("mixtral", top=2), torch.randn(1 << 14, 32, requires_grad=True)
    eager, unmarked, choices = copy.deepcopy(layer), copy.deepcopy(layer), torch.randint(8, (1 << 14, 2))

    def experts_at_hand(model):
        torch.compiler.reset()
        assert_same(run_layer(compiled(model, mesh), split(tokens, mesh), choices), expected)
        return {each.inputs[2].largest_shape[0] for each in last_graph_plan().assignment.calls if len(each.inputs) >= 4}

    for weight in layer.parameters():
        fxshard.mark_sharding(weight, mesh, ("x", None, None))
    expected = run_layer(eager, tokens, choices)
    with fast_links():
        assert [experts_at_hand(unmarked), experts_at_hand(layer)] == [{8}, {4}]
