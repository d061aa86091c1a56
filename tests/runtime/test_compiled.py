"""What one compiled call promises: its outputs, its errors and the kinds of graph that it takes."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxshard
from fxshard import ShardedTensor, ShardingError
from tests.support import assert_same, compiled, local, on_all_ranks, split

pytestmark = pytest.mark.core


@pytest.mark.ranks(2)
def test_only_large_fresh_outputs_stay_sharded(mesh):
    def program(x):
        return x[:512] * 2, x * 2, x[1:]

    x = split(torch.randn(513, 512), mesh)
    assert [type(out) for out in compiled(program, mesh)(x)] == [torch.Tensor, ShardedTensor, ShardedTensor]
    assert [type(out) for out in compiled(program, mesh, outputs="plain")(x)] == [
        torch.Tensor,
        torch.Tensor,
        ShardedTensor,
    ]


@pytest.mark.ranks(2)
def test_outputs_have_eagers_strides(mesh):
    def program(x):
        return x.t() * 2, (x + 1)[:, ::2], (x + 2).expand(2, 6, 4), x.t().contiguous()

    x = torch.randn(6, 4)
    assert [out.stride() for out in compiled(program, mesh)(split(x, mesh))] == [out.stride() for out in program(x)]


@pytest.mark.ranks(2)
def test_changing_sizes_and_numbers(mesh):
    def program(x, rows, scale):
        return x[:rows].mean(0) * scale + x.shape[0], x.shape[0] * rows

    sharded = compiled(program, mesh)
    for size, rows, scale in [(4, 2, 0.5), (7, 3, 1.5), (9, 5, -2.0), (7, 3, 2.5)]:
        x = torch.randn(size, 3)
        assert_same(sharded(split(x, mesh), rows, scale), program(x, rows, scale))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def under_autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        return x.round() @ w.round()


GRAPHS = {
    "checkpoint": lambda x, w: checkpoint(lambda a: F.dropout((a @ w).sin(), 0.5), x, use_reentrant=False).cos(),
    "custom function": lambda x, w: Reversed.apply(x @ w).sin(),
    "custom function on an argument": lambda x, w: Reversed.apply(x),
    "autocast": under_autocast,
    "cond": lambda x, w: torch.cond(x.sum() > 0, lambda a: a.sin(), lambda a: a.cos(), (x @ w,)),
    "no rule": lambda x, w: torch.linalg.inv(w + 9 * torch.eye(4)) @ x.t(),
    "mask": lambda x, w: (x @ w)[x > 0],
    "as_strided": lambda x, w: (x @ w).as_strided((3, 3), (5, 2), 1).sin() + (x @ w).diagonal().sum(),
    "number": lambda x, w: x @ w * x.max().item(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", GRAPHS)
def test_kinds_of_graph(mesh, name):
    plain = torch.randn(6, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    sharded, results = [split(tensor, mesh) for tensor in plain], []
    with torch._inductor.config.patch(fallback_random=True), torch._dynamo.config.patch(capture_scalar_outputs=True):
        for program, args in ((compiled(GRAPHS[name], mesh), sharded), (GRAPHS[name], plain)):
            torch.manual_seed(1)
            result = program(*args)
            result.float().sum().backward()
            results.append((result, [arg.grad for arg in args]))
    assert_same(*results)
    assert local(sharded[0].grad).shape == (3, 4)


@pytest.mark.ranks(2)
def test_autograd_details(mesh):
    a, b = (split(torch.randn(4, 2, requires_grad=True), mesh) for _ in range(2))
    used, _ = compiled(lambda a, b: (a.sin().sum(), b.sin().sum()), mesh)(a, b)
    used.backward(retain_graph=True)
    used.backward()
    assert b.grad is None
    assert_same(a.grad, 2 * a.cos())

    h = a * 1
    needs_it, does_not = compiled(lambda t: t.sin(), mesh)(h), compiled(lambda t: (t + 1).sin(), mesh)(h)
    h.mul_(2)
    assert_same(torch.autograd.grad(does_not.sum(), a, retain_graph=True)[0], (a + 1).cos())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs_it.sum().backward()
    with pytest.raises(ShardingError, match="create_graph"):
        torch.autograd.grad(does_not.sum(), a, create_graph=True)


@pytest.mark.ranks(2)
def test_a_write_between_the_passes_matters_only_to_the_outputs_that_need_the_value(mesh):
    x = torch.randn(4, 2, requires_grad=True)
    for given in (x, split(x, mesh)):
        sines, powers = compiled(lambda t: (t.sin(), t.exp().t()), mesh)(given)
        powers.mul_(2)
        assert_same(torch.autograd.grad(sines.sum(), given, retain_graph=True)[0], x.cos())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(sines.sum() + powers.sum(), given, retain_graph=True)
        powers.detach().fill_(torch.inf)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            sines.sum().backward()


@pytest.mark.ranks(2)
def test_fallbacks_are_listed_or_refused(mesh):
    def program(x):
        return torch.histc(x, 4)

    x = torch.randn(8, 4)
    assert_same(compiled(program, mesh)(split(x, mesh)), program(x))
    (fallback,) = fxshard.last_plan().fallbacks
    assert (fallback.op, fallback.comm_bytes, fallback.tensor_bytes) == ("aten.histc.default", 64, 128)
    with pytest.raises(ShardingError, match=r"strict=True(.|\n)*histc.*test_compiled.py"):
        compiled(program, mesh, strict=True)(x)


@pytest.mark.ranks(2)
def test_bad_options(mesh):
    for options, message in [
        ({"fuze": False}, "no option 'fuze'. Did you mean 'fuse'"),
        ({"fuse": "no"}, "option 'fuse' is 'no'. Use True or False"),
        ({"outputs": "sharded"}, "Use 'auto' or 'plain'"),
        ({"seed": 1.5}, "Use an int"),
        ({"mesh": {"dp": 2, "tp": 4}}, "dp=2 x tp=4 needs 8 ranks, but the job has 2"),
        ({"mesh": {"dp": 0}}, "'dp': 0 is not an axis"),
        ({"mesh": (2,)}, "Use a DeviceMesh, or a dict"),
        ({"shardings": ["*.weight"]}, "Map name patterns to specs"),
    ]:
        torch.compiler.reset()
        with pytest.raises(Exception, match=message):
            torch.compile(lambda x: x + 1, backend="fxshard", options=options)(torch.ones(2))
    with pytest.raises(ShardingError, match="mark_sharding: spec names axis 'tp'"):
        compiled(lambda x: fxshard.mark_sharding(x + 1, mesh, ("tp",)), mesh)(torch.ones(2))
    with pytest.raises(ShardingError, match=r"x uses the mesh x=2 .* Use one mesh"):
        compiled(lambda x: x + 1, {"a": 1, "b": 2})(split(torch.ones(2), mesh))


@pytest.mark.ranks(3)
def test_plain_inputs_that_differ_are_an_error_on_every_rank(mesh):
    def program(total, batch):
        total += batch.sum()

    total, is_last = torch.zeros(()), dist.get_rank() == 2
    with pytest.raises(ShardingError, match=r"input batch differs between ranks: the values on rank 2 .*from_local"):
        compiled(program, mesh)(total, torch.tensor([1.0, 2.0]).roll(int(is_last)))
    torch.compiler.reset()
    with pytest.raises(ShardingError, match=r"float32\[2\] on rank 0, torch.float32\[3\] on rank 2"):
        compiled(program, mesh)(total, torch.ones(2 + is_last))
    torch.compiler.reset()
    with pytest.raises(ShardingError, match="ranks 0 and 2 traced different graphs"):
        compiled(lambda x: x * (2 if is_last else 3), mesh)(total)
    assert total == 0

    always = compiled(program, mesh, check_inputs="always")
    for _ in range(4):
        always(total, torch.ones(2))
    with pytest.raises(ShardingError, match="input batch differs"):
        always(total, torch.ones(2) * is_last)
    assert total == 8


@pytest.mark.ranks(2, 3, (2, 2))
@pytest.mark.sampled(3)
def test_random_draws_depend_on_neither_mesh_nor_plan_nor_other_ranks_seeds(mesh):
    def program(x):
        return F.dropout(x, 0.25), torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)

    alone = dist.init_device_mesh("cpu", (mesh.size(), 1), mesh_dim_names=("all", "one"))["one"]
    x, results = torch.ones(101, 64), []
    for where, options in (
        (alone, {}),
        (mesh, {"solver": "random", "seed": 1}),
        (mesh, {"solver": "random", "seed": 2}),
    ):
        torch.manual_seed(0 if where is alone else dist.get_rank())
        results.append(
            compiled(program, where, **options)(x if where is alone else split(x, mesh, options["seed"] - 1))
        )
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
    assert len(set(on_all_ranks(torch.rand(()).item()))) == mesh.size()

    dropped, first, second, _ = results[0]
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02) and dropped.max() == pytest.approx(
        4 / 3
    )
    assert first.histc(10, 0, 1).min() > 0.085 * x.numel() and first.min() >= 0 and first.max() < 1
    neighbours = torch.stack([first[1:, 1:], first[:-1, 1:], first[1:, :-1], second[1:, 1:]]).flatten(1)
    assert (neighbours.corrcoef() - torch.eye(4)).abs().max() < 0.05
    assert [fallback.op for fallback in fxshard.last_plan().fallbacks] == ["aten.randn_like.default"]
    again = compiled(program, mesh, solver="random", seed=2)
    assert not torch.equal(again(x)[1], again(x)[1])


@pytest.mark.ranks(2)
def test_a_convolutional_network_under_a_random_plan(mesh):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 6, 3, padding=1),
        torch.nn.BatchNorm2d(6),
        torch.nn.ReLU(inplace=True),
        torch.nn.MaxPool2d(2),
        torch.nn.Conv2d(6, 6, 3, groups=3),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(6, 5),
    )
    reference, x, target = copy.deepcopy(model), torch.randn(3, 3, 8, 8), torch.tensor([4, 0, 2])
    for each in (compiled(model, mesh, solver="random", strict=True), reference):
        F.cross_entropy(each(x), target).backward()
    assert_same(*([m.state_dict(), [p.grad for p in m.parameters()]] for m in (model, reference)))
    assert any(isinstance(parameter, ShardedTensor) for parameter in model.parameters())


def test_outside_torchrun_the_program_runs_on_one_device():
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    assert_same(torch.compile(model, backend="fxshard", options={"fuse": False})(x), model(x))
    assert not dist.is_initialized() and type(model.weight) is torch.nn.Parameter
    assert fxshard.last_plan().comm_bytes == 0
    assert_same(fxshard.mark_sharding(x.clone(), {"tp": 1}, ("tp", None)).sum(0), x.sum(0))


@pytest.mark.core
@pytest.mark.ranks(2)
def test_compiled_code_can_ask_for_a_sharded_arguments_own_part(mesh):
    def rows_here(x):
        return len(x.to_local()) if isinstance(x, fxshard.ShardedTensor) else -1

    run, x = compiled(rows_here, mesh), torch.ones(6, requires_grad=True)
    assert [run(tensor) for tensor in (x, split(x, mesh), split(x, mesh) * 2)] == [-1, 3, 3]
