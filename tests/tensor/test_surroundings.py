"""What a tensor or a module carries, and other people's code around sharded tensors. Each must act as in eager."""

import copy
import functools
import gc
import io
import threading
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import fxshard
from fxshard.planner.solver import space
from fxshard.runtime import compiled as runtime
from fxshard.runtime import sized
from tests import databases
from tests.support import assert_same, compiled, fast_links, local, on_all_ranks, split, whole


def mlp():
    return nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 4))


def conjugate_views(shard, compile):
    field = shard(torch.randn(6, 4, dtype=torch.cfloat))
    view = field.conj()
    view[1:].mul_(2j)
    field.add_(1j)
    view.imag[0] = 3
    return (
        field,
        view.clone(),
        view.t() @ field,
        copy.deepcopy(view),
        compile(lambda z: z.mul_(1j).sum())(view),
        view.is_conj(),
    )


def attributes(shard, compile):
    weight = shard(nn.Parameter(torch.randn(4, 4)))
    weight.rate = 0.5
    torch.save(weight, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).rate


def a_hook_for_all_modules(shard, compile):
    model, x = mlp(), torch.randn(4, 6)
    shard(model[0].weight)
    run = compile(lambda x: model(x))
    before = run(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, result: result * 2):
        hooked = run(x)
    return before, hooked, run(x)


def a_gradient_that_is_held_before_sharding(shard, compile):
    model = mlp()
    model[0].weight.grad = held = torch.ones(10, 6)
    (optimizer := torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)).step()
    momentum = optimizer.state[model[0].weight]["momentum_buffer"]
    shard(model[0].weight)
    compile(model)(torch.randn(4, 6)).sum().backward()
    optimizer.step()
    return held, held is model[0].weight.grad, momentum


def writes_in_checkpoints(shard, compile):
    """Eager repeats those that come before the last op that saves a tensor, or all if it is reentrant."""
    model, counts = nn.Sequential(nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Linear(10, 6)), torch.zeros(3).unbind()
    early, late, alone = (count.clone() for count in counts)
    shard(model[0].weight)

    def block(x):
        early.add_(1)
        x = model(x).tanh()
        late.add_(1)
        return x + 1

    def counted(x):
        x = x.sin()
        alone.add_(1)
        return x

    def run(x):
        for is_reentrant in (False, True):
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        return checkpoint(counted, x, use_reentrant=False)

    compile(run)(torch.randn(4, 6, requires_grad=True)).sum().backward()
    return early, late, alone, list(model.buffers()), [weight.grad for weight in model.parameters()]


def a_hook_that_comes_and_goes(shard, compile):
    model, x = mlp(), torch.randn(3, 6)
    shard(model[0].weight)
    run = compile(model)
    before = run(x)
    with model[1].register_forward_pre_hook(lambda module, args: args[0] * 0):
        during = run(x)
    return before, during, run(x)


def methods_of_a_class_that_are_replaced(shard, compile):
    class Gate(nn.Module):
        def forward(self, x):
            return self.activation(x) * x

        def activation(self, x):
            return x.tanh()

    model, x = nn.Sequential(nn.Linear(6, 10), Gate()), torch.randn(3, 6)
    shard(model[0].weight)
    seen = [(run := compile(model))(x)]
    for name in ("activation", "forward"):
        setattr(Gate, name, lambda self, x: x.relu())
        seen.append(run(x))
    return seen


def sharded_data_for_a_plain_tensor(shard, compile):
    source, follower = shard(torch.randn(6, 4)), nn.Parameter(torch.zeros(6, 4))
    follower.data = source
    source.mul_(2)
    follower.square().sum().backward()
    return follower, follower.grad, isinstance(follower, nn.Parameter)


def a_vector_of_parameters(shard, compile):
    model = mlp()
    nn.utils.vector_to_parameters(vector := shard(torch.randn(114)), model.parameters())
    vector.mul_(0.5)
    compile(model)(torch.randn(3, 6)).sum().backward()
    return model.state_dict(), [parameter.grad for parameter in model.parameters()]


def parametrizations_in_mid_run(shard, compile):
    model, x = mlp(), torch.randn(3, 6)
    shard(model[0].weight), shard(model[2].weight)
    seen = [(run := compile(model))(x).detach()]
    parametrizations.weight_norm(model[0]), parametrizations.spectral_norm(model[2])
    seen.append(run(x).detach())
    for layer in model[::2]:
        parametrize.remove_parametrizations(layer, "weight")
    return seen, run(x), model.state_dict()


def numpy_shares_a_results_memory(shard, compile):
    result = shard(torch.rand(6, 4)) * 2
    array = result.numpy()
    array += 1
    result.mul_(3)
    return result, torch.tensor(array)


def a_tensor_from_elements(shard, compile):
    rows = shard(torch.rand(6, 2) * 9)
    return torch.tensor([row[1] for row in rows]), torch.tensor(list(rows.long()[:, 0]))


def an_uninitialised_buffer(shard, compile):
    buffer = torch.full((8, 8), float(dist.get_rank()))
    compile(lambda out, x: out.copy_(x.sin()))(buffer, shard(torch.randn(8, 8)))
    return buffer


def an_lstms_workspace(shard, compile):
    lstm, x = nn.LSTM(20, 20), shard(torch.randn(6, 8, 20)).requires_grad_()
    for _ in range(6):
        lstm(x)[0].sum().backward()
    return x.grad


def an_average_through_data(shard, compile):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))).requires_grad_(False), shard(torch.randn(4, 8))
    run, seen = compile(model), []
    for _ in range(30):
        for parameter in list(model.parameters()) * 2:  # The second new tensor gets the address of the old one.
            parameter.data = 0.99 * parameter.data
        seen.append(run(x))
    return seen


def equal_values_restored_on_one_rank(shard, compile):
    model, x = nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(6))), torch.randn(8, 4)
    run = compile(model)
    for step in range(14):
        run(x)
        if (step, dist.get_rank()) == (4, 1):
            model.load_state_dict(copy.deepcopy(model.state_dict()))
    return model.state_dict()


def modules_in_each_ranks_own_order(shard, compile):
    heads = nn.ModuleDict({name: nn.Linear(6, 4) for name in "abc"})
    order = list("abc" if dist.get_rank() else "cab")
    return compile(lambda x: {name: heads[name](x) for name in order})(torch.randn(3, 6)), heads.state_dict()


def opt_einsum(shard, compile):
    from opt_einsum import contract

    weight = torch.randn(4, 5, requires_grad=True)
    return torch.autograd.grad(contract("ab,bc->ac", shard(torch.randn(6, 4)), weight).sin().sum(), weight)


def a_copy_that_a_thread_saves(shard, compile):
    kept, file = shard(nn.Parameter(torch.randn(6, 4))).detach().to("cpu", copy=True), io.BytesIO()
    if dist.get_rank() == 0:
        (thread := threading.Thread(target=torch.save, args=(kept, file))).start()
        thread.join()
    return torch.load(io.BytesIO(on_all_ranks(file.getvalue())[0]))


def writes_through_data_before_backward(shard, compile):
    model, x = mlp(), torch.randn(8, 6, requires_grad=True)
    shard(model[0].weight)
    run, seen = compile(lambda x: model(x) * model[2].bias.exp()), []
    writes = [
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", weight.data + 1),
        lambda weight: weight.data.mul_(1),
    ]
    for write in writes:
        loss = run(x).square().sum()
        for weight in model.parameters():
            write(weight)
        seen.append(torch.autograd.grad(loss, [x, *model.parameters()]))
    return seen


def arrays_of_a_weight_follow_it(shard, compile):
    weight = shard(nn.Parameter(torch.randn(6, 4)))
    array, row, optimizer = weight.detach().numpy(), weight.detach()[4].numpy()[1:], torch.optim.Adam([weight], 0.1)
    weight.square().sum().backward()
    optimizer.step()
    seen = [torch.tensor(array)]
    weight.data.mul_(2)
    seen.append(torch.tensor(array))
    with torch.no_grad():
        compile(lambda w: w.add_(1))(weight)
    return seen, torch.tensor(array), torch.tensor(row)


def a_reentrant_checkpoint_of_data(shard, compile):
    model = mlp()
    shard(model[0].weight)
    compile(lambda x: model[2](checkpoint(model[:2], x, use_reentrant=True)))(torch.randn(4, 6)).sum().backward()
    return model[0].weight.grad is None, model[2].weight.grad


def side_effects_in_checkpoints(shard, compile):
    model, seen = mlp(), []
    model.calls = 0
    shard(model[0].weight)

    def counted(x):
        model.calls += 1
        return model(x)

    def listed(x):
        seen.append(x.sum())
        return model(x)

    for block in (counted, listed):
        compile(lambda f, x: checkpoint(f, x.sin(), use_reentrant=False))(block, torch.randn(4, 6)).sum().backward()
    return model.calls, seen, model[0].weight.grad


def cached_functions(shard, compile):
    settings = {"scale": 2.0}
    noise, total, scale = map(functools.cache, (lambda n: torch.randn(n), torch.zeros, lambda: settings["scale"]))
    run = compile(lambda x: x * noise(x.shape[1]) * scale() + total(1).add_(1))
    seen = []
    for width in (4, 4, 5, 6, 4):
        seen.append(run(shard(torch.ones(6, width))))
        settings["scale"] += 1
    scale.cache_clear()
    return seen, run(shard(torch.ones(6, 4))), total(1)


def a_module_without_ops_whose_class_changes(shard, compile):
    class Nothing(nn.Module):
        def forward(self, x):
            return x

    run, x = compile(nn.Sequential(Nothing(), nn.Tanh())), shard(torch.randn(4, 6))
    before, Nothing.forward = run(x), lambda self, x: -x
    return before, run(x)


def float16_terms_that_cancel(shard, compile):
    terms = shard(torch.tensor([6e4] * 3 + [-6e4] * 2 + [-5e4], dtype=torch.float16))
    return terms.sum(), compile(torch.sum)(terms)


PROGRAMS = (
    writes_through_data_before_backward, arrays_of_a_weight_follow_it, a_reentrant_checkpoint_of_data,
    side_effects_in_checkpoints, cached_functions, a_module_without_ops_whose_class_changes, float16_terms_that_cancel,
    a_hook_for_all_modules, a_gradient_that_is_held_before_sharding, writes_in_checkpoints,
    conjugate_views, attributes, a_hook_that_comes_and_goes, sharded_data_for_a_plain_tensor, a_vector_of_parameters,
    methods_of_a_class_that_are_replaced,
    parametrizations_in_mid_run, numpy_shares_a_results_memory, a_tensor_from_elements, an_uninitialised_buffer,
    an_lstms_workspace, an_average_through_data, equal_values_restored_on_one_rank, modules_in_each_ranks_own_order,
    opt_einsum, a_copy_that_a_thread_saves,
)  # fmt: skip


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("name", [program.__name__ for program in PROGRAMS])
def test_a_program_equals_eager(mesh, name):
    def shard(tensor):
        fxshard.mark_sharding(tensor, mesh, ("x", *[None] * (tensor.ndim - 1)))
        assert len(local(tensor)) < len(tensor)
        return tensor

    expected = whole(globals()[name](lambda tensor: tensor, lambda function: function))
    torch.manual_seed(0)
    assert_same(globals()[name](shard, lambda function: compiled(function, mesh)), expected)


@pytest.mark.ranks(2)
def test_ranks_that_call_modules_in_different_orders_are_told(mesh):
    heads, run = [nn.Linear(6, 4) for _ in range(2)], compiled(lambda head, x: head(x), mesh)
    with pytest.raises(fxshard.ShardingError, match="visit their modules in different orders"):
        for head in heads[:: 1 if dist.get_rank() else -1]:
            run(head, torch.ones(3, 6))


@pytest.mark.ranks(2)
def test_a_loaders_worker_is_refused_and_the_ranks_stay_in_step(mesh):
    rows = split(torch.arange(8.0).view(4, 2), mesh)
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: rows.tolist(), multiprocessing_context="fork"
    )
    with pytest.raises(fxshard.ShardingError, match="a forked process"):
        list(loader)
    assert rows[1:3].tolist() == [[2, 3], [4, 5]]


@pytest.mark.ranks(2)
def test_torchmetrics_counts_each_row_once(mesh):
    import torchmetrics

    shared, own, x = torchmetrics.SumMetric(), torchmetrics.SumMetric(), split(torch.arange(4.0), mesh)
    shared.update(compiled(torch.abs, mesh)(x))
    own.update(x.to_local())
    assert shared.compute() == own.compute() == 6


@pytest.mark.ranks(2)
def test_a_padded_stencil_has_few_strategies(mesh):
    def advance(u):
        padded = nn.functional.pad(u, (1, 1, 1, 1))
        return u + padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]

    grid, decided = torch.randn(512, 512, dtype=torch.float64), mock.Mock(wraps=space.Decision)
    with mock.patch.object(space, "Decision", decided), fast_links():
        result = compiled(advance, mesh)(split(grid, mesh))
    assert_same(result, advance(grid))
    assert (
        all(max(call.args[0].counts) < 40 for call in decided.call_args_list) and local(result).numel() < 0.51 * 512**2
    )


def test_the_code_for_old_values_of_a_float_is_freed():
    run, graphs, specialize = compiled(nn.functional.leaky_relu, None), [], sized.specialize

    def noted(*args):
        graphs.append(weakref.ref((made := specialize(*args)).captured.graph))
        return made

    with mock.patch.object(runtime, "_KEPT_FLOAT_VALUES", 3), mock.patch.object(sized, "specialize", noted):
        for step in range(1, 12):
            (result := run(torch.full((2,), -1.0, requires_grad=True), step / 16)).sum().backward()
            assert result[0] == -step / 16
    gc.collect()
    assert len(graphs) == 11 and sum(graph() is not None for graph in graphs) <= 4


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["nn.LSTM", "nn.BatchNorm2d", "nn.MultiheadAttention", "optim.AdamW", "optim.LBFGS"])
def test_entries_of_torchs_databases(mesh, name):
    assert {verdict for verdict, *_ in databases.verdicts(mesh, name, samples=2)} - {"rejected by eager"} == {"passed"}


@pytest.mark.parametrize("watch", [torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(print)])
def test_a_gradient_that_cannot_be_seen_is_not_left_out(watch):
    def both(x):
        return (hidden := x.sin()), hidden.square().sum()

    def with_break(x):
        hidden = x.sin()
        torch._dynamo.graph_break()
        return hidden, hidden.square().sum()

    x = torch.randn(4, requires_grad=True)
    hidden, loss = compiled(both, None)(x)
    watch(hidden)
    hidden.sum().backward(retain_graph=True)  # All of this one reaches it.
    with pytest.raises(fxshard.ShardingError, match="has a hook or retains its gradient"):
        loss.backward()
    hidden, loss = compiled(with_break, None)(x)
    hidden.retain_grad()
    loss.backward()
    assert_same(hidden.grad, 2 * hidden)


@pytest.mark.ranks(2)
def test_a_weight_whose_gradient_lies_in_a_flat_buffer_is_not_cut_off_from_it(mesh):
    model, flat = nn.Linear(64, 64, bias=False), torch.zeros(5000)
    model.weight.grad = flat[:4096].view(64, 64)
    with pytest.raises(fxshard.ShardingError, match="share its gradient's memory"):
        fxshard.mark_sharding(model.weight, mesh, ("x", None))
    with fast_links():
        compiled(model, mesh)(torch.ones(1, 64)).sum().backward()
    assert flat.sum() == 4096


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["tensor", "edge"])
def test_asking_for_a_gradient_that_a_graph_would_hide_raises(mesh, name):
    model = mlp()
    hidden, loss = compiled(lambda x: (h := model[0](x), model[1:](h).sum()), mesh)(torch.randn(4, 6))
    wanted = hidden if name == "tensor" else torch.autograd.graph.get_gradient_edge(hidden)
    assert_same(torch.autograd.grad(hidden.square().sum(), [wanted], retain_graph=True)[0], 2 * hidden)
    with pytest.raises(fxshard.ShardingError, match="among the inputs of autograd"):
        torch.autograd.grad(loss + hidden.sum(), [wanted])


scale = 1.0


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, owner):
        ctx.owner, ctx.rate = owner, owner.rate
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * scale * ctx.owner.gain * ctx.rate * ctx.owner.table["key"], None


@pytest.mark.core
@pytest.mark.parametrize("name", ["scale", "gain", "table", "rate"])
def test_state_that_a_custom_backward_reads_must_not_change_after_forward(name):
    model, x = nn.Identity(), torch.ones(3, requires_grad=True)
    model.gain, model.rate, model.table = 2.0, 3.0, {"key": 5.0}
    run = compiled(lambda owner, x: Scaled.apply(x.sin(), owner).sum(), None)
    assert_same(torch.autograd.grad(run(model, x), x)[0], 30 * x.cos())
    loss = run(model, x)
    owner = {"scale": globals(), "table": model.table}.get(name, vars(model))
    with mock.patch.dict(owner, {"key" if name == "table" else name: 7.0}):
        if name == "rate":  # Forward has put it on the context, so eager too uses the old one.
            assert_same(torch.autograd.grad(loss, x)[0], 30 * x.cos())
        else:
            with pytest.raises(fxshard.ShardingError, match=f"{name}.* has changed since forward"):
                loss.backward()
