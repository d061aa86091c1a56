"""Split attention, experts and stages on the CUDA path. The reference is eager on the CPU."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxshard
from fxshard.distributed import experts
from fxshard.lowering import stage_steps
from tests.cuda.interpret.test_values import on_cpu, on_gpus
from tests.cuda.support import assert_all_ranks_match
from tests.null_gpu import nccl, races
from tests.planner.test_pipeline import mlp, staged
from tests.rules.test_context_parallel import attention_case, only, short_is_long, with_gradients
from tests.rules.test_experts import moe_layer, run_layer
from tests.support import (
    assert_same,
    compiled,
    fast_links,
    last_graph_plan,
    local,
    on_all_ranks,
    slow_arithmetic,
    split,
)


def on_gpu(tensors):
    return [tensor.detach().cuda().requires_grad_(tensor.requires_grad) for tensor in tensors]


@on_gpus
@pytest.mark.parametrize(("mask", "way", "dtype"), [("causal", "ring", torch.float16), ("padded", None, torch.float32)])
def test_attention_splits_along_its_sequence(mesh, mask, way, dtype):
    attend, tensors, numbers = attention_case(mask, dtype=dtype, key_heads=2 if mask == "causal" else 4)
    nccl.calls.clear()
    with short_is_long(), only(way), slow_arithmetic():
        actual = with_gradients(compiled(attend, mesh), on_gpu(tensors), numbers.cuda())
    assert_all_ranks_match(list(nccl.calls))
    tolerances = {"rtol": 1e-4, "atol": 1e-5} if dtype == torch.float32 else {"rtol": 4e-3, "atol": 4e-3}
    torch.testing.assert_close(on_cpu(actual), on_cpu(with_gradients(attend, tensors, numbers)), **tolerances)
    assert last_graph_plan().rank_flops < 0.6 * last_graph_plan().flops


@on_gpus
def test_tokens_go_to_their_experts(mesh):
    eager, tokens = moe_layer("mixtral"), torch.randn(16, 32, requires_grad=True)
    layer = compiled(copy.deepcopy(eager).cuda(), mesh, shardings={"*": ("x", None, None)})
    for choices in (torch.randint(8, (16, 1)), torch.full((16, 1), 5)):
        nccl.calls.clear()
        with fast_links():
            actual = run_layer(layer, split(*on_gpu([tokens]), mesh), choices.cuda())
        assert_all_ranks_match(list(nccl.calls))
        assert_same(on_cpu(actual), run_layer(eager, tokens, choices))
    assert "dispatch" in {sent.sending.kind for sent in last_graph_plan().within_calls}


@on_gpus
def test_one_wave_of_tokens_travels_while_the_other_computes(mesh):
    layer, tokens = moe_layer("mixtral").cuda(), split(torch.randn(16, 32, device="cuda", requires_grad=True), mesh)
    sharded, under_way, product = compiled(layer, mesh, shardings={"*": ("x", None, None)}), [], experts._product

    def noting(*operands):
        under_way.append(races.in_flight())
        return product(*operands)

    with fast_links(), mock.patch.object(experts, "_product", noting):
        run_layer(sharded, tokens, torch.arange(16, device="cuda")[:, None] % 8)
    assert len(under_way) == 8 and all(under_way)  # Two products in each of two waves, in both passes.


@on_gpus
def test_microbatches_gather_their_weights_on_a_second_stream(mesh):
    eager, x, streams, start = mlp(), torch.randn(512, 16), [], stage_steps.start_in_background
    model = copy.deepcopy(eager).cuda()
    for layer in (layer for layer in model if isinstance(layer, torch.nn.Linear)):
        fxshard.mark_sharding(layer.weight, mesh, ("x", None))

    def noting(code, *inputs):
        return start(lambda tensors: (streams.append(torch.cuda.current_stream()), code(tensors))[1], *inputs)

    with fast_links(), mock.patch.object(stage_steps, "start_in_background", noting):
        (loss := compiled(lambda x: model(x).square().mean(), mesh, microbatches=2)(x.cuda())).backward()
    (expected := eager(x).square().mean()).backward()
    gradients = [[p.grad for p in each.parameters()] for each in (model, eager)]
    assert_same(on_cpu([loss, *gradients[0]]), [expected, *gradients[1]])
    assert streams and torch.cuda.current_stream() not in streams


@on_gpus
def test_stages_train(mesh):
    eager, x = mlp(), torch.randn(4, 16)
    model = copy.deepcopy(eager).cuda()
    (loss := staged(lambda x: model(x).square().mean(), mesh)(x.cuda())).mul(3).backward()
    (expected := eager(x).square().mean()).mul(3).backward()
    assert_same(
        on_cpu([loss, *(p.grad for p in model.parameters())]), [expected, *(p.grad for p in eager.parameters())]
    )
    assert sum(local(p).numel() for p in model.parameters()) == 2 * 17 * 16


@on_gpus
def test_each_stage_and_microbatch_has_attention_dropout_of_its_own(mesh):
    weights = torch.nn.ParameterList(torch.eye(8, device="cuda") for _ in range(2))

    def masks(x):
        results = [F.scaled_dot_product_attention(*[x * 0] * 2, x @ weight, dropout_p=0.5) for weight in weights]
        return torch.stack([result.flatten(1) for result in results], 1)

    drawn = on_cpu(staged(masks, mesh, solver="ilp")(torch.eye(8, device="cuda").repeat(2, 1, 1, 1))).flatten(0, 1)
    assert len(drawn.unique(dim=0)) == 4 and len(set(map(str, on_all_ranks(drawn.tolist())))) == 1
    assert {segment.stage for segment in last_graph_plan().pipeline.segments if segment.is_looped} == {0, 1}
