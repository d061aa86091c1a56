"""Mixed precision, and other settings that are in force while fxshard traces, lowers or runs backward."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn

import fxshard
from bench.llama import Llama, Sizes, errors, losses_and_gradients
from fxshard.plan.actions import Start
from tests.support import (
    assert_identical,
    assert_same,
    assuming,
    compiled,
    fast_links,
    last_graph_plan,
    local,
    slow_arithmetic,
    split,
    whole,
    with_links,
)

pytestmark = pytest.mark.core


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64 by default": lambda: default_dtype(torch.float64),
    "bfloat16 by default": lambda: default_dtype(torch.bfloat16),
    "another default device": lambda: torch.device("meta"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, True])
def test_a_region_without_autocast_keeps_float32_in_both_passes(mesh, fuse):
    def program(positions, head):
        narrow = positions @ torch.eye(8)
        with torch.autocast("cpu", enabled=False):
            return narrow, positions @ head

    positions, head = 2049.0 + torch.arange(48.0).view(6, 8), torch.eye(8, requires_grad=True)
    results = []
    for run, args in (
        (program, (positions, head)),
        (compiled(program, mesh, fuse=fuse), (split(positions, mesh), head)),
    ):
        with torch.autocast("cpu", torch.float16), fast_links():
            narrow, wide = run(*args)
        results.append((narrow, wide, *torch.autograd.grad(wide.sum() * 128, head)))  # float16 would overflow.
    assert_identical(*reversed(results))
    assert_identical(results[1][1], positions)
    assert last_graph_plan().rank_flops < last_graph_plan().flops


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rotary_angles_of_late_positions_are_as_precise_as_under_eagers_autocast(mesh, fuse):
    model, (tokens, labels) = Llama(Sizes(4, 64, 128, 4, 2, 203)), torch.randint(203, (2, 4, 32))
    batch, reference = (tokens.clone(), torch.arange(1001, 1033), labels.clone()), copy.deepcopy(model)
    exact = losses_and_gradients(reference, reference, batch, None)
    eagers = errors(losses_and_gradients(reference, reference, batch, torch.bfloat16), exact)
    with slow_arithmetic():
        ours = errors(losses_and_gradients(model, compiled(model, mesh, fuse=fuse), batch, torch.bfloat16), exact)
    assert all(mine <= 1.5 * theirs for mine, theirs in zip(ours, eagers, strict=True)), (ours, eagers)
    assert last_graph_plan().rank_flops < 0.51 * last_graph_plan().flops


class Counting(torch.autograd.Function):
    """Its backward has a product, and ops whose dtype is the default one."""

    @staticmethod
    def forward(ctx, x, counts):
        ctx.save_for_backward(counts)
        return x * (counts / 3)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * (ctx.saved_tensors[0] / 7)).float(), None


def training_step(mesh, around_forward=contextlib.nullcontext, around_backward=contextlib.nullcontext, **settings):
    def program(x, counts, labels):
        hidden = layers[1](Counting.apply(layers[0](x), counts).float().softmax(0).tanh())
        return nn.functional.cross_entropy(hidden, labels) + hidden.cumsum(0).amax()

    torch.manual_seed(0)
    layers, x = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 6)]), torch.randn(6, 8)
    args = (x if mesh is None else split(x, mesh), torch.arange(16), torch.arange(6))
    run = program if mesh is None else compiled(program, mesh, solver="random", seed=3)
    for _ in range(3):
        with around_forward():
            loss = run(*args)
        tangent = torch.ones_like(loss)
        with around_backward():
            gradients = torch.autograd.grad(loss, list(layers.parameters()), tangent, **settings)
    return whole([loss, gradients])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_sees_nothing_of_the_settings_that_it_runs_under(mesh, name, create_graph):
    assert_same(training_step(mesh, around_backward=SETTINGS[name], create_graph=create_graph), training_step(None))
    assert fxshard.last_plan().comm_bytes


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", list(SETTINGS)[1:])
def test_a_call_under_other_defaults_equals_eager_under_those(mesh, name):
    assert_same(*(training_step(where, SETTINGS[name], SETTINGS[name]) for where in (mesh, None)))
    assert fxshard.last_plan().comm_bytes and not fxshard.last_plan().fallbacks


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SETTINGS)
def test_a_plans_code_is_the_same_whenever_it_is_asked_for(mesh, name):
    training_step(mesh)
    with SETTINGS[name]():
        code = fxshard.last_plan().code()
    assert "f32[" in code and "bf16[" not in code and "f64[" not in code


@pytest.mark.ranks(2)
def test_an_export_keeps_the_default_dtype_that_it_was_traced_under(mesh, tmp_path):
    class Thirds(nn.Module):
        def forward(self, counts):
            return counts / 3

    fxshard.export(Thirds(), (torch.arange(6),), out=tmp_path / "export", mesh=mesh)
    loaded = fxshard.load_exported(tmp_path / "export")
    with default_dtype(torch.bfloat16):
        thirds = loaded(torch.arange(6))
    assert_identical(thirds, torch.arange(6) / 3)


def test_a_graph_that_cannot_be_captured_leaves_autocast_as_it_was():
    def program(x):
        with torch.autocast("cpu", enabled=False):
            x.unfold(0, 2, 2).add_(1)
        return x @ x

    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(program, None)(torch.ones(4, 4)).dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("spec", [(None, None), ("x", None)], ids=["whole", "split"])
@pytest.mark.parametrize(("asked", "dtype"), [(None, torch.float32), (torch.bfloat16, torch.bfloat16)], ids=str)
def test_ranks_sum_a_gradient_in_its_own_dtype_under_autocast(mesh, spec, asked, dtype):
    layer, x = nn.Linear(32, 32, bias=False), torch.ones(256, 32)

    def program(x):
        return fxshard.mark_sharding(layer(x), mesh, ("x", None)).float().sum()

    hardware = dataclasses.replace(with_links(1e-8, 1e7), flops_per_second=1e8)  # Rows are worth splitting, not moving.
    with torch.autocast("cpu", torch.bfloat16), assuming(lambda _: hardware):
        loss = compiled(program, mesh, shardings={"*weight": spec}, reduce_dtype=asked)(split(x, mesh))
    loss.backward()
    assert_identical(layer.weight.grad, torch.full((32, 32), 256.0))
    transfers = [
        each for start in last_graph_plan().actions[True] if isinstance(start, Start) for each in start.bucket.transfers
    ]
    assert {transfer.dtype for transfer in transfers if transfer.step.source.is_partial} == {dtype}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("copies", [1, 4], ids=["one use", "repeated blocks"])
def test_a_narrow_weight_keeps_its_wide_gradient(mesh, copies):
    def program(x):
        total = 0
        for layer in layers:  # In bfloat16, the sum of the two uses' gradients would lose the small one.
            total = total + (layer(512 * x) + layer(x)).float().sum()
        return total

    layers = nn.ModuleList(nn.Linear(8, 4, bias=False, dtype=torch.bfloat16) for _ in range(copies))
    for layer in layers:
        layer.weight.grad_dtype = torch.float32
    run = compiled(program, mesh, shardings={"*weight": ("x", None)})
    for _ in range(2):
        run(torch.ones(1, 8, dtype=torch.bfloat16)).backward()
    weight = layers[0].weight
    assert_identical(weight.grad, torch.full((4, 8), 2 * 513.0))
    assert local(weight).shape == local(weight.grad).shape == (2, 8)
    assert fxshard.clear_sharding(weight).grad_dtype == weight.grad.dtype == torch.float32
