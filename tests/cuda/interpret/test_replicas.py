"""Ranks that could come to decide differently: by the rounding of their kernels, or on when to record a CUDA graph."""

import copy

import pytest
import torch
import torch.distributed as dist

import fxshard
from bench.llama import Llama, Sizes, errors, losses_and_gradients
from tests.cuda.interpret.test_values import on_cpu, on_gpus
from tests.null_gpu.stubs import counted
from tests.support import (
    assert_identical,
    assert_same,
    compiled,
    fast_links,
    last_graph_plan,
    local,
    on_all_ranks,
    slow_arithmetic,
    split,
)


@torch.library.custom_op("tests::rounded_by_rank", mutates_args=())
def rounded_by_rank(x: torch.Tensor) -> torch.Tensor:
    """A copy whose second column is a last bit higher on the second rank, as another kernel's result might be."""
    result = x.clone()
    result[:, 1] *= 1 + dist.get_rank() * torch.finfo(x.dtype).eps
    return result


rounded_by_rank.register_fake(torch.empty_like)


@on_gpus
@pytest.mark.parametrize("choice", ["argmax", "threshold"])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_tie_routes_a_token_alike_on_all_ranks(mesh, choice, microbatches):
    def route(x, experts):
        scores = rounded_by_rank(x)
        if choice == "argmax":
            chosen = scores.argmax(1, keepdim=True) == torch.arange(2, device=x.device)
        else:
            chosen = scores >= scores.amax(1, keepdim=True)
        return (fxshard.mark_sharding(chosen.float(), mesh, (None, "x"))[..., None] * experts).sum(1), scores

    experts = torch.tensor([[1.0], [100.0]]).expand(2, 16).contiguous()
    run = compiled(route, mesh, hardware="h100", microbatches=microbatches)
    results = on_cpu(run(torch.ones(4, 2).cuda(), split(experts.cuda(), mesh)))
    assert_identical(results, [torch.full((4, 16), 1.0 if choice == "argmax" else 101.0), torch.ones(4, 2)])


@on_gpus
def test_what_leaves_a_graph_has_the_same_bits_on_all_ranks(mesh):
    def program(x, average):
        average.lerp_(rounded := rounded_by_rank(x), 0.5)
        return 2 * rounded

    x, average = torch.ones(4, 4).cuda(), torch.zeros(4, 4).cuda()
    result = compiled(program, mesh, hardware="h100")(x, average)
    assert_identical(on_cpu([result, average]), [torch.full((4, 4), 2.0), torch.full((4, 4), 0.5)])


@on_gpus
@pytest.mark.parametrize("cause", ["a weight moves", "a result is kept"])
def test_ranks_record_and_replay_cuda_graphs_together(mesh, cause):
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)), torch.randn(4, 32)
    on_gpu, shardings = (
        copy.deepcopy(model).cuda(),
        {
            "0.weight": ("x", None),
            "0.bias": (None,),  # Its gradient is gathered, so backward communicates too.
            "1.weight": (None, "x"),
        },
    )
    run, ways, kept = compiled(on_gpu, mesh, fuse=True, mode="reduce-overhead", shardings=shardings), [], []
    model(x).square().sum().backward()

    def step(keeps):
        on_gpu.zero_grad()
        result = run(x.cuda())
        loss = result.square().sum()
        assert_same(on_cpu(result), model(x))
        kept[:] = [result.detach()] * keeps
        del result
        loss.backward()
        assert_same(on_cpu(on_gpu[0].weight.grad), model[0].weight.grad)

    for number in range(9):
        if (number, dist.get_rank(), cause) == (4, 1, "a weight moves"):
            store = on_gpu[0].weight._store
            store.local = store.local.clone()
        with fast_links():
            counts = counted(step, number >= 4 and dist.get_rank() == 1 and cause == "a result is kept")
        ways.append((counts.captures, counts.graph_launches))
    assert last_graph_plan().sends(False) and last_graph_plan().sends(True)
    assert on_all_ranks(ways) == [ways] * 2 and ways[3] == ways[-1] == (0, 2), ways
    assert local(on_gpu[0].weight).shape == (32, 32)


@on_gpus
def test_fused_code_under_autocast_is_as_precise_as_eagers(mesh):
    """At positions beyond 1,000, with rotary angles that are a float32 product."""
    model, (tokens, labels) = Llama(Sizes(1, 64, 128, 4, 2, 203)), torch.randint(203, (2, 4, 32))
    batch = [tensor.clone() for tensor in (tokens, torch.arange(1001, 1033), labels)]
    exact = losses_and_gradients(model, model, batch, None)
    model, batch = model.cuda(), [tensor.cuda() for tensor in batch]
    eagers = errors(losses_and_gradients(model, model, batch, torch.bfloat16), exact)
    with slow_arithmetic():
        ours = errors(losses_and_gradients(model, compiled(model, mesh, fuse=True), batch, torch.bfloat16), exact)
    assert all(mine <= 1.5 * theirs for mine, theirs in zip(ours, eagers, strict=True)), (ours, eagers)
    assert last_graph_plan().rank_flops < 0.51 * last_graph_plan().flops
