"""Forward mode, function transforms, gradients of gradients, and other corners of autograd."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fxshard
from tests.support import assert_same, compiled, fast_links, last_graph_plan, local, split

pytestmark = pytest.mark.core


def twins(build, mesh):
    """A plain model, and one with its matrices split by rows."""
    plain, sharded = ((torch.manual_seed(0), build())[1] for _ in range(2))
    for parameter in sharded.parameters():
        if parameter.ndim > 1:
            fxshard.mark_sharding(parameter, mesh, ("x", *[None] * (parameter.ndim - 1)))
    return plain, sharded


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 10), *middle, nn.Tanh(), nn.Linear(10, 4))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.ranks(2)
def test_dual_tensors_keep_their_tangents(mesh):
    (plain, sharded), x, direction = twins(mlp, mesh), torch.randn(8, 6), torch.randn(8, 6)
    run = compiled(sharded, mesh)
    run(x)
    with forward_ad.dual_level():
        results = [tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction)))) for f in (run, plain)]
    assert_same(*results)


TRANSFORMS = {
    "vmap": lambda w, x: torch.vmap(lambda row: torch.outer(row, w[0]).softmax(0))(x),
    "grad": lambda w, x: torch.func.grad(lambda w: (x @ w).tanh().sum())(w),
    "descent": lambda w, x: w - 0.1 * torch.func.grad(lambda w: (x @ w).tanh().sum())(w),
    "jvp": lambda w, x: torch.func.jvp(lambda x: (x @ w).softmax(0), (x,), (x.cos(),)),
    "per sample": lambda w, x: torch.vmap(torch.func.grad(lambda w, row: (row @ w).sin().sum()), (None, 0))(w, x),
    "jacrev": lambda w, x: torch.func.jacrev(lambda w: (x @ w).tanh().sum(1))(w),
}


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_inside_compiled_code_are_split(mesh, name):
    function, weight, x = TRANSFORMS[name], torch.randn(6, 4), torch.randn(64, 6)
    with fast_links():
        assert_same(compiled(function, mesh, strict=True)(split(weight, mesh, 1), split(x, mesh)), function(weight, x))
    assert any(strategy.share < 1 for strategy in last_graph_plan().assignment.calls)
    assert_same(function(split(weight, mesh, 1), split(x, mesh)), function(weight, x))


@pytest.mark.ranks(2)
def test_transforms_around_a_compiled_model(mesh):
    (plain, sharded), x = twins(mlp, mesh), torch.randn(3, 8, 6)
    run = compiled(sharded, mesh)
    run(x[0])
    for transform in (
        torch.vmap,
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x,)),
    ):
        assert_same(transform(run)(x), transform(plain)(x))


@pytest.mark.ranks(2)
def test_batched_gradients(mesh):
    (plain, sharded), x, stacked = twins(mlp, mesh), torch.randn(8, 6, requires_grad=True), torch.randn(3, 8, 4)
    results = [
        torch.autograd.grad(run(x), [x, *model.parameters()], stacked, is_grads_batched=True)
        for run, model in ((compiled(sharded, mesh), sharded), (plain, plain))
    ]
    assert_same(*results)


CRITICS = {
    "plain": mlp,
    "batch norm": lambda: mlp(nn.BatchNorm1d(10)),
    "spectral norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(10, 10))),
    "dropout": lambda: mlp(nn.Dropout(0.5)),
}


def penalise(run, x):
    torch.manual_seed(1)
    hidden = x.clone().requires_grad_().sin()
    score = run(hidden).square().sum()
    (slope,) = torch.autograd.grad(score, hidden, create_graph=True)
    (score + (slope.norm(dim=1) - 1).square().mean()).backward()
    return torch.rand(1)


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("name", CRITICS)
def test_a_gradient_penalty_reaches_the_weights(mesh, name):
    (plain, sharded), x = twins(lambda: CRITICS[name]().double(), mesh), torch.randn(8, 6, dtype=torch.float64)
    with torch._inductor.config.patch(fallback_random=True):
        assert_same(penalise(compiled(sharded, mesh), x), penalise(plain, x))
    assert_same((gradients(sharded), list(sharded.buffers())), (gradients(plain), list(plain.buffers())))
    assert local(sharded[0].weight.grad).shape[0] < 10


@pytest.mark.ranks(2)
def test_a_second_derivative_that_cannot_be_had_is_an_error(mesh):
    model, x = twins(CRITICS["dropout"], mesh)[1], torch.randn(8, 6, requires_grad=True)
    with pytest.raises(fxshard.ShardingError, match=r"a checkpoint .*fallback_random"):
        penalise(compiled(lambda x: checkpoint(model, x, use_reentrant=False), mesh), x.detach())
    hidden = x * 2
    result = compiled(lambda hidden: (hidden + 1).exp().sum(), mesh)(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(result, x, create_graph=True)


@pytest.mark.ranks(2)
def test_second_derivatives_through_local_parts(mesh):
    x = torch.randn(6, 2, requires_grad=True)
    ours = split(x, mesh)
    for tensor, cube in ((x, x**3), (ours, fxshard.from_local(ours.to_local() ** 3, mesh, ("x", None)))):
        torch.autograd.grad((cube * tensor).sum(), tensor, create_graph=True)[0].square().sum().backward()
    assert_same(ours.grad, x.grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad])
def test_sparse_embedding_gradients(mesh, optimizer):
    (plain, sharded), tokens = (
        twins(lambda: nn.Embedding(9, 4, sparse=True), mesh),
        torch.tensor([[1, 7, 1], [8, 0, 3]]),
    )
    for run, model in ((compiled(sharded, mesh), sharded), (plain, plain)):
        update = optimizer(model.parameters(), lr=0.1)
        for _ in range(2):
            run(tokens).square().sum().backward()
            update.step()
        assert model.weight.grad.is_sparse
    assert_same((sharded.weight, sharded.weight.grad.to_dense()), (plain.weight, plain.weight.grad.to_dense()))
    assert local(sharded.weight).shape[0] < 9


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("hook", ["weight_norm", "spectral_norm", "prune"])
@pytest.mark.parametrize("is_marked", [False, True])
def test_parameters_behind_a_hook_are_sharded(mesh, hook, is_marked):
    def build():
        layer = nn.Linear(64, 256)
        return prune.l1_unstructured(layer, "weight", 0.5) if hook == "prune" else getattr(nn.utils, hook)(layer)

    plain, sharded = twins(build, mesh) if is_marked else ((torch.manual_seed(0), build())[1] for _ in range(2))
    x = torch.randn(2, 64)
    with fast_links():
        for run, model in ((compiled(sharded, mesh), sharded), (plain, plain)):
            for _ in range(2):
                run(x).square().sum().backward()
                torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert_same(list(sharded.parameters()), list(plain.parameters()))
    assert max(local(parameter).numel() for parameter in sharded.parameters()) == 64 * 128


@pytest.mark.ranks(2)
def test_data_that_points_at_a_plain_tensor_shares_its_memory(mesh):
    models, x, flat = twins(mlp, mesh), torch.randn(8, 6), torch.randn(114)
    seen = []
    for run, model in ((models[0], models[0]), (compiled(models[1], mesh), models[1])):
        run(x)
        vector, wide = flat.clone(), flat[:80].view(4, 20).clone()
        nn.utils.vector_to_parameters(vector, model.parameters())
        model[2].weight.data = wide[:, ::2]
        vector.mul_(0.5)
        run(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        seen.append((run(x), vector, wide, copy.deepcopy(model)(x)))
    assert_same(*seen)


BAGS = [
    {"mode": "sum", "per_sample_weights": torch.linspace(-1, 1, 12)},
    {"mode": "mean", "padding_idx": -2},
    {"mode": "max", "padding_idx": 3},
    {"mode": "mean", "include_last_offset": True},
    {"mode": "max", "offsets": None},
]


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("settings", BAGS, ids=lambda settings: " ".join([settings["mode"], *settings]))
@pytest.mark.sampled(2)
def test_an_embedding_bag_leaves_its_table_split(mesh, settings):
    settings = {"offsets": torch.tensor([0, 2, 2, 3, 7, 12]), **settings}
    indices = torch.tensor([1, 1, 3, 998, 0, 999, 500, 4, 998, 5, 6, 3])
    indices = indices.view(3, 4) if settings["offsets"] is None else indices
    table = torch.randn(1000, 6).round().requires_grad_()

    def bags(table):
        return F.embedding_bag(indices, table, **settings)

    (expected := bags(table)).sin().sum().backward()
    for dim in (0, 1):
        ours = split(table, mesh, dim)
        with fast_links():
            (actual := compiled(bags, mesh, strict=True)(ours)).sin().sum().backward()
        assert_same((actual, ours.grad), (expected, table.grad))
        assert fxshard.last_plan().comm_bytes < table.nbytes / 10


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_float8_casts_and_weights(mesh, fuse):
    def function(x, weight, table):
        small = (x / (x.abs().amax() / 448)).to(torch.float8_e4m3fn)
        return small, small.float() @ weight.float(), table[torch.tensor([0, 5])].float(), torch.cat([small, small]).t()

    args = torch.randn(8, 6), torch.randn(6, 4).to(torch.float8_e5m2), torch.randn(6, 4).to(torch.float8_e4m3fn)
    for run in (compiled(function, mesh, fuse=fuse, strict=True), function):
        results = run(*(split(arg, mesh) for arg in args))
        assert_same([result.float() for result in results], [result.float() for result in function(*args)])


@pytest.mark.parametrize("by_rows", [False, True])
def test_the_rule_for_scaled_products(by_rows):
    first, second = (torch.randn(shape).to(torch.float8_e4m3fn) for shape in ((6, 64), (48, 64)))
    scales = (torch.rand(6, 1), torch.rand(1, 48)) if by_rows else (torch.tensor(0.5), torch.tensor(2.0))
    try:
        torch._scaled_mm(first, second.t(), *scales, out_dtype=torch.float32)
    except RuntimeError:
        pytest.skip("this release of torch has no such kernel for CPUs")
    op = torch.ops.aten._scaled_mm.default
    fxshard.check_rule(op, first, second.t(), *scales, torch.randn(48), None, torch.float32)


@pytest.mark.ranks(2)
def test_a_scaled_product_is_split(mesh):
    def product(x, weight, scale):
        return torch._scaled_mm(x.to(torch.float8_e4m3fn), weight.t(), scale, scale, out_dtype=torch.float32)

    x, weight, scale = torch.randn(16, 64), torch.randn(96, 64).to(torch.float8_e4m3fn), torch.tensor(0.5)
    for dim in (0, 1):
        with fast_links():
            assert_same(
                compiled(product, mesh, strict=True)(x, split(weight, mesh, dim), scale), product(x, weight, scale)
            )
        assert last_graph_plan().rank_flops == last_graph_plan().flops / 2


@pytest.mark.ranks(2)
def test_label_smoothing_with_large_logits(mesh):
    def loss(logits, target):
        return F.cross_entropy(logits, target, label_smoothing=0.1)

    logits, target = (torch.randn(8, 1000) * 4 + 1e6).requires_grad_(), torch.arange(8)
    ours = split(logits, mesh, 1)
    actual, expected = compiled(loss, mesh)(ours, target), loss(logits, target)
    (actual + expected).backward()
    assert_same((actual, ours.grad), (expected, logits.grad))
