"""Programs that are not one static graph. Each must equal eager, and split both its work and its weights."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxshard
from tests.support import (
    assert_same,
    assuming,
    collectives_in,
    compiled,
    graph_plans,
    local,
    profiled,
    split,
    whole,
    with_links,
)

PRODUCTS = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "_sparse_addmm", "convolution", "mkldnn_rnn_layer")}


def splitting():
    """Arithmetic and the optimizer are slow, so that even tiny weights are split."""
    slow = {"flops_per_second": 1e8, "optimizer_bytes_per_second": 1e7}
    return assuming(lambda device: dataclasses.replace(with_links(1e-8, 1e11, device), **slow))


class Program(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *args):
        return self.function(*self.parts.values(), *args)


def mlp(inputs=24, outputs=24, *more):
    return nn.Sequential(nn.Linear(inputs, 48), nn.Tanh(), *more, nn.Linear(48, outputs))


def work_in(events):
    """The multiplications of the innermost products, which are those on local tensors."""

    def has_inner(event):
        return any(child.name in PRODUCTS or has_inner(child) for child in event.cpu_children)

    def work(event):
        first, second = event.input_shapes[event.name.endswith("addmm") :][:2]
        return math.prod(first) * (second[-1] if event.name.endswith("mm") else second[0])

    return sum(work(event) for event in events if event.name in PRODUCTS and not has_inner(event))


def steps(run, model, draw, loss_of, optimizer=torch.optim.SGD, count=4):
    """Returns the losses and weights, and the last step's work."""
    torch.manual_seed(1)
    optimizer, losses = optimizer(model.parameters(), lr=0.01), []

    def step(args):
        optimizer.zero_grad()
        (loss := loss_of(run(*args), *args)).backward()
        optimizer.step()
        losses.append(loss)  # It keeps the graph alive, as a loop's variable does.

    for number in range(count - 1):
        step(draw(number))
    with profiled(record_shapes=True) as events:
        step(draw(count))
    return whole([losses, model.state_dict()]), work_in(events)


def energy(result, *_):
    return result.square().mean()


def assert_right_and_split(mesh, model, draw, loss_of=energy, fullgraph=False, fuse=False, **training):
    expected, all_work = steps(twin := copy.deepcopy(model), twin, draw, loss_of, **training)
    run = torch.compile(model, backend="fxshard", fullgraph=fullgraph, options={"mesh": mesh, "fuse": fuse})
    with splitting():
        actual, work = steps(run, model, draw, loss_of, **training)
    assert_same(actual, expected)
    held = sum(local(weight).numel() for weight in model.parameters()) / sum(map(torch.numel, model.parameters()))
    assert 0 < work < 0.65 * all_work and held < 0.65, (work / all_work, held)


def rows(_):
    return (torch.randn(64, 24),)


def masked(net, head, x):
    hidden = net(x)
    return head(hidden[x[:, 0] > 0])


def counted(net, head, x):
    hidden = net(x)
    return head(hidden * hidden.abs().mean().item())[: (x[:, 0] > 0).sum().item()]


def repeated(net, head, x):
    return head(net(x).repeat_interleave((x[:, 0] > 0) + 1, dim=0))


def early_exit(net, head, x):
    for layer in (net, head):
        x = F.linear(F.linear(x, layer[0].weight).tanh(), layer[2].weight)
        if x.abs().max() > 1e6:
            break
    return x


def routed(net, head, x):
    result = torch.zeros_like(x)
    for number, expert in enumerate((net, head)):
        (picked,) = torch.where((x[:, 0] > 0) == number)
        result.index_add_(0, picked, expert(x[picked]))
    return result


def attending(attention, x):
    for _ in range(2):
        x = attention(x, x, x, need_weights=False)[0]
        if x.isnan().any():
            break
    return x


def factorised(net, head, x):
    features = head(net(x))
    return torch.linalg.cholesky(features.T @ features + torch.eye(24))


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize("name", ["masked", "counted", "repeated", "early_exit", "routed", "factorised"])
def test_sizes_and_branches_from_data(mesh, name):
    model = Program(globals()[name], net=mlp(), head=mlp())
    assert_right_and_split(mesh, model, rows, fullgraph=name not in ("early_exit", "routed"))


@pytest.mark.ranks(2)
def test_attention_that_uncompiled_code_calls_is_planned(mesh):
    assert_right_and_split(mesh, Program(attending, attention=nn.MultiheadAttention(24, 2)), rows)
    assert graph_plans(fxshard.last_plan())


@pytest.mark.core
@pytest.mark.ranks(2)
def test_new_sizes_from_data_compile_nothing(mesh):
    run = torch.compile(
        Program(masked, net=mlp(), head=mlp()), backend="fxshard", fullgraph=True, options={"fuse": False}
    )
    with splitting():
        sizes = {len(run(*rows(step))) for step in range(12)}
    assert len(sizes) > 4 and len(graph_plans(fxshard.last_plan())) <= 3


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize("name", ["mask", "deep mask", "masked_select", "rows", "repeat_interleave"])
def test_each_rank_keeps_its_own_rows_of_a_selection(mesh, name):
    x, mask = torch.randn(13, 4, 3, requires_grad=True), torch.rand(13, 4) > 0.4
    select = {
        "mask": lambda t: t[mask[:, 0]],
        "deep mask": lambda t: t[mask],
        "masked_select": lambda t: t.masked_select(mask[..., None]),
        "rows": lambda t: t[mask[:, 0].nonzero()[:, 0]],
        "repeat_interleave": lambda t: t.repeat_interleave(mask.sum(1), dim=0),
    }[name]
    sharded = split(x, mesh)
    with profiled() as events:
        picked = select(sharded)
    assert not collectives_in(events) and 0 < len(local(picked)) < len(picked)
    gradients = [torch.autograd.grad(result.sin().sum(), t)[0] for result, t in ((picked, sharded), (select(x), x))]
    assert_same([picked, gradients[0]], [select(x), gradients[1]])


@pytest.mark.ranks(2, slow=[3])
def test_distinct_and_nonzero_elements(mesh):
    def both(t):
        return t.unique(return_inverse=True, return_counts=True), t.unique(), t.nonzero()

    ids = torch.randint(9, (11, 3))
    assert_same(found := both(split(ids, mesh)), both(ids))
    assert len(local(found[0][1])) < 11


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_sparse_matrices(mesh, layout):
    adjacency = getattr((torch.rand(64, 64) > 0.9).float(), f"to_sparse_{layout}")()
    model = Program(lambda net, x, links: torch.sparse.mm(links, net(x)).relu(), net=nn.Linear(24, 24))
    assert_right_and_split(mesh, model, lambda step: (*rows(step), adjacency))
    product = adjacency @ split(x := torch.randn(64, 8), mesh)
    assert_same(product, adjacency @ x)
    assert len(local(product)) < 64


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize(
    ("table", "optimizer"),
    [
        ({"sparse": True, "mode": "sum"}, "SGD"),
        ({"sparse": True, "mode": "mean", "padding_idx": 3}, "Adagrad"),
        ({"sparse": True}, "Adagrad"),
        ({"max_norm": 1.0}, "SGD"),
    ],
    ids=str,
)
def test_tables_are_split_by_rows(mesh, table, optimizer):
    table = (nn.EmbeddingBag if "mode" in table else nn.Embedding)(600, 24, **table)
    model = Program(lambda table, net, ids: net(table(ids)), table=table, net=mlp())
    assert_right_and_split(
        mesh, model, lambda _: (torch.randint(600, (32, 5)),), optimizer=getattr(torch.optim, optimizer)
    )
    assert local(table.weight).numel() <= 300 * 24 and table.weight.grad.is_sparse == table.sparse


@pytest.mark.ranks(2)
def test_sparse_adam_keeps_its_state_in_shards(mesh):
    def train(table, run):
        optimizer = torch.optim.SparseAdam(table.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            run(torch.arange(9) * (step + 7)).square().sum().backward()
            optimizer.step()
        return table.weight, optimizer.state[table.weight]["exp_avg"]

    twin = copy.deepcopy(table := nn.Embedding(100, 4, sparse=True))
    with splitting():
        assert_same(ours := train(table, compiled(table, mesh)), train(twin, twin))
    assert local(ours[1]).shape == (50, 4)


def recurrent(cell, head, x):
    output, state = cell(x)
    return head(output) + (state[1] if isinstance(state, tuple) else state).mean()


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {"num_layers": 2, "batch_first": True}),
        ("LSTM", {"proj_size": 8, "bias": False}),
        ("GRU", {"bidirectional": True}),
        ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_rnns_of_any_length(mesh, kind, settings):
    cell = getattr(nn, kind)(12, 16, **settings)
    model = Program(recurrent, cell=cell, head=mlp(cell(torch.zeros(1, 12))[0].shape[-1]))
    assert_right_and_split(mesh, model, lambda step: (torch.randn(12 + step, 12 + step, 12),), fullgraph=True)


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_an_rnn_under_autocast_and_under_any_plan(mesh, kind):
    def step(run):
        output = run(x)[0]
        return output, torch.autograd.grad(output.float().square().sum(), list(cell.parameters()))

    cell, x = getattr(nn, kind)(4, 6, 2), torch.randn(5, 7, 4)
    expected = whole(step(cell))
    with torch.autocast("cpu"):
        coarse = whole(step(cell))
    for seed in range(3):  # Forward and backward may then get different rows.
        assert_same(step(compiled(cell, mesh, solver="random", seed=seed)), expected)
    with torch.autocast("cpu"):
        torch.testing.assert_close(whole(step(compiled(cell, mesh))), coarse, rtol=0.05, atol=0.05)


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["a causal mask", "in place"])
def test_torchs_own_containers_are_compiled(mesh, way):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, mask = nn.TransformerEncoder(layer, 2), nn.Transformer.generate_square_subsequent_mask(8)
    if way == "in place":
        twin = copy.deepcopy(model := mlp())
        model.compile(backend="fxshard", options={"fuse": False, "strict": True})
        with splitting():
            assert_same(steps(model, model, rows, energy)[0], steps(twin, twin, rows, energy)[0])
    else:
        assert_right_and_split(
            mesh, model, lambda _: (torch.randn(8, 8, 16), mask), lambda y, *_: y[..., 0].square().mean()
        )
    assert graph_plans(fxshard.last_plan()) and not fxshard.last_plan().fallbacks


def curvature(u, x):
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return (slope[:, 1] * u[:, 0] - bend[:, 0]).square().mean()


def penalty(score, x):
    return (torch.autograd.grad(score.sum(), x, create_graph=True)[0].norm(dim=1) - 1).square().mean() + score.mean()


def stopped(net, head, x):
    hidden = net(x)
    with torch.no_grad():
        scale = hidden.abs().mean()
    hidden = hidden * hidden.detach().sigmoid() / scale
    return head(hidden.mul_(2).relu_().softmax(-1))


def points(_):
    return (torch.randn(64, 24, requires_grad=True),)


SECOND_ORDER = {
    "third derivative": lambda: (mlp(), curvature),
    "stopped gradients": lambda: (Program(stopped, net=mlp(), head=mlp()), penalty),
    "batch norm": lambda: (mlp(24, 1, nn.BatchNorm1d(48)), penalty),
    "spectral norm": lambda: (mlp(24, 1, nn.utils.parametrizations.spectral_norm(nn.Linear(48, 48))), penalty),
}


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SECOND_ORDER)
def test_second_derivatives_are_planned_and_recompute_nothing(mesh, name):
    model, loss_of = SECOND_ORDER[name]()
    assert_right_and_split(mesh, model, points, loss_of)
    assert len(graph_plans(fxshard.last_plan())) >= 3


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_derivative_sees_forwards_dropout_mask(mesh, fuse):
    run = compiled(lambda x: F.dropout(x**3, 0.5), mesh, fuse=fuse)
    for _ in range(3):
        y = run(x := torch.rand(16, 8).add(1).requires_grad_())
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_same([slope, torch.autograd.grad(slope.sum(), x)[0]], [3 * y / x, 6 * y / x**2])
        assert 0 < y.count_nonzero() < y.numel()


@pytest.mark.ranks(2)
def test_learning_to_learn(mesh):
    def outer_gradients(run, model):
        x, weights = torch.ones(8, 24).cumsum(0).sin(), dict(model.named_parameters())
        for _ in range(3):
            slopes = torch.autograd.grad(energy(run(weights, x)), list(weights.values()), create_graph=True)
            weights = {
                name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes, strict=True)
            }
        return torch.autograd.grad(energy(run(weights, x)), list(model.parameters()))

    def forward(weights, x):
        return F.linear(
            F.linear(x, weights["0.weight"], weights["0.bias"]).tanh(), weights["2.weight"], weights["2.bias"]
        )

    expected = outer_gradients(forward, model := mlp())
    with splitting():
        assert_same(outer_gradients(compiled(forward, mesh), model), expected)
    assert local(model[0].weight).numel() < model[0].weight.numel()


@pytest.mark.ranks(2, slow=[3])
def test_jagged_rows(mesh):
    def jagged(step):
        return (torch.nested.nested_tensor([torch.randn(9 + step % 2, 24), torch.randn(30, 24)], layout=torch.jagged),)

    def twice(net, head, x):
        hidden = net(x)
        torch._dynamo.graph_break()
        return head(hidden).values()

    assert_right_and_split(mesh, mlp(), jagged, lambda result, _: energy(result.values()))
    assert_right_and_split(mesh, Program(twice, net=mlp(), head=mlp()), jagged)


@pytest.mark.ranks(2)
def test_an_uncompiled_encoder_with_sharded_weights_takes_torchs_nested_path(mesh):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        fxshard.mark_sharding(model.layers[0].linear1.weight, mesh, ("x", None))
        assert_same(model(x, src_key_padding_mask=padding), expected)


@pytest.mark.ranks(2)
def test_a_frozen_models_weights_are_split(mesh):
    teacher, x = mlp().requires_grad_(False), torch.randn(64, 24)
    expected = teacher(x)
    with splitting():
        assert_same(compiled(teacher, mesh)(x), expected)
    assert all(local(weight).numel() < weight.numel() for weight in (teacher[0].weight, teacher[2].weight))
