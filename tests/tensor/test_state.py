"""Parameters and buffers are sharded in place, and nothing that holds them notices."""

import copy
import gc
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxshard
from fxshard import ShardedTensor
from fxshard.runtime import sized
from tests.support import assert_same, compiled, fast_links, local

pytestmark = pytest.mark.core


def mlp():
    return torch.nn.Sequential(
        torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), torch.nn.ReLU(), torch.nn.Linear(64, 32)
    )


def step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def counting_builds():
    return mock.patch.object(sized, "specialize", wraps=sized.specialize)


@pytest.mark.ranks(2)
def test_an_optimizer_that_has_already_stepped_keeps_working(mesh):
    model, x = mlp(), torch.randn(8, 32)
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    step(model, optimizers[0], x)
    sharded = compiled(model, mesh)
    with fast_links(), counting_builds() as builds:
        for _ in range(3):
            step(sharded, optimizers[0], x)
    for _ in range(4):
        step(reference, optimizers[1], x)
    assert_same(model.state_dict(), reference.state_dict())
    assert local(model[0].weight).numel() == local(model[0].weight.grad).numel() == 32 * 32
    assert isinstance(model[1].running_mean, ShardedTensor)
    assert builds.call_count == 1


@pytest.mark.ranks(2)
def test_gradients_and_hooks_carry_over(mesh):
    model, x, seen = mlp(), torch.randn(8, 32), []
    reference = copy.deepcopy(model)
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    reference[0].weight.register_hook(lambda gradient: gradient * 2)
    model[0].weight.register_post_accumulate_grad_hook(seen.append)
    with fast_links():
        for each in (model, compiled(model, mesh), reference, reference):
            each(x).square().sum().backward()
    assert isinstance(model[0].weight, ShardedTensor) and [p is model[0].weight for p in seen] == [True, True]
    assert_same(model[0].weight.grad, reference[0].weight.grad)


@pytest.mark.ranks(2)
def test_a_first_call_under_inference_mode_leaves_parameters_trainable(mesh):
    model, x = mlp().eval(), torch.randn(8, 32)
    reference, sharded = copy.deepcopy(model), compiled(model, mesh)
    with fast_links():
        with torch.inference_mode():
            sharded(x)
        assert isinstance(model[0].weight, ShardedTensor)
        for each, owner in ((sharded, model), (reference, reference)):
            step(each, torch.optim.SGD(owner.parameters(), lr=0.1), x)
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("holder", ["graph", "views"])
def test_sharding_waits_while_something_would_be_cut_off(mesh, holder):
    model, x = mlp(), torch.randn(8, 32)
    reference, sharded = copy.deepcopy(model), compiled(model, mesh)
    held = model(x).sum() if holder == "graph" else model.state_dict() if dist.get_rank() else None
    with fast_links(), mock.patch.object(logging.getLogger("fxshard"), "warning") as warning:
        (sharded(x).square().sum() + (held if holder == "graph" else 0)).backward()
        (reference(x).square().sum() + (reference(x).sum() if holder == "graph" else 0)).backward()
        assert type(model[0].weight) is torch.nn.Parameter and warning.call_count == (dist.get_rank() == 0)
        assert_same(model[0].weight.grad, reference[0].weight.grad)
        del held
        assert_same(sharded(x), reference(x))
    assert local(model[0].weight).numel() == 32 * 32


@pytest.mark.ranks(2)
def test_a_profiler_that_records_shapes_only_delays_sharding(mesh):
    model, x = torch.nn.Linear(256, 512), torch.randn(2, 256)
    with fast_links(), torch.no_grad():
        expected, step = model(x), compiled(model, mesh)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            assert_same(step(x), expected)
        assert not isinstance(model.weight, ShardedTensor)
        del profile
        gc.collect()
        assert_same([step(x), step(x)], [expected, expected])
    assert local(model.weight).numel() == 256 * 256


@pytest.mark.ranks(3)
def test_parameters_and_buffers_that_differ_take_rank_zeros(mesh):
    def build(seed):
        torch.manual_seed(seed)
        model = mlp().eval()
        model[1].running_mean.normal_()
        return model

    reference, model = build(0), build(dist.get_rank())
    assert_same(compiled(model, mesh)(torch.ones(2, 32)), reference(torch.ones(2, 32)))
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.ranks(2)
def test_blocks_compiled_one_by_one_share_a_plan(mesh):
    model, x = torch.nn.Sequential(mlp(), mlp(), mlp()), torch.randn(8, 32)
    expected = copy.deepcopy(model)(x)
    blocks = torch.nn.Sequential(*(compiled(block, mesh) for block in model))
    with fast_links(), counting_builds() as builds:
        assert_same(blocks(x), expected)
    assert [local(block[0].weight).numel() for block in model] == [32 * 32] * 3
    assert builds.call_count == 2  # The first block's input needs no gradient.


@pytest.mark.ranks(2)
def test_the_printed_plan(mesh):
    model = torch.nn.Sequential(mlp(), mlp())
    with fast_links():
        compiled(lambda x: model(x) * torch.histc(x, 32), mesh)(torch.randn(8, 32)).sum().backward()
    plan = fxshard.last_plan()
    text = " ".join(str(plan).split())
    assert "{0,1}.0.weight f32[64@x, 32]" in text and "{0,1}.3.weight f32[32, 64@x]" in text
    assert "x all_reduce(x) f32[8, 32] partial(x) -> f32[8, 32]" in text and "sent per rank" in text
    assert "aten.histc.default: its bins depend on" in text and "test_state.py:" in text
    assert plan.comm_bytes > 0 and plan.step_seconds > 0 and min(plan.timings.values()) > 0


class Tied(torch.nn.Embedding):
    def forward(self, ids):
        return torch.nn.functional.linear(super().forward(ids).tanh(), self.weight).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.sampled(2)
def test_the_gradient_of_tied_embeddings_is_made_once(mesh):
    eager, ids = Tied(4001, 64, padding_idx=5), torch.tensor([3, 4000, 3, 5, 2001])
    model = copy.deepcopy(eager)
    run = compiled(model, mesh, fuse=True, shardings={"weight": ("x", None)})
    eager(ids).backward()
    loss = run(ids)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        loss.backward()
    # The events of a fused graph give only what it allocates less what it frees, so these are the raw ones.
    allocated = sum(max(0, event.nbytes()) for event in profile.profiler.kineto_results.events())
    assert_same(model.weight.grad, eager.weight.grad)
    assert local(model.weight).nbytes <= allocated < 1.5 * local(model.weight).nbytes < eager.weight.nbytes
