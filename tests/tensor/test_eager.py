"""A ShardedTensor in eager code acts as the whole tensor would."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxshard
from fxshard.tensor import eager
from tests.support import LiveBytes, assert_same, bytes_per_call, collectives_in, local, profiled, split

pytestmark = pytest.mark.core
ROWS = torch.tensor([6, 0, 3])

READS = [
    lambda x: x * x.t().t().sum(0) + torch.arange(6),
    lambda x: (
        x.sum().item(),
        x.max().item(),
        x[3, 2].item(),
        x.tolist(),
        bool((x > 0).any()),
        f"{x[1, 1]:.3f}" == f"{x[1, 1].item():.3f}",
    ),
    lambda x: (
        x.view(-1)[3:29:5],
        x.reshape(3, 14),
        x.diagonal(),
        x.unfold(0, 3, 2),
        x.expand(2, 7, 6),
        x.view(torch.int16),
    ),
    lambda x: (
        x @ x.t(),
        x.softmax(0),
        F.layer_norm(x, (6,)),
        x.std(0),
        x.norm(),
        x.cumsum(0),
        x.sort(0).values,
        x.argmax(),
    ),
    lambda x: (x[ROWS], x[x > 0], x.nonzero(), torch.linalg.svdvals(x), torch.cat([x, x]), torch.stack(x.unbind(1))),
    lambda x: (
        x.double(),
        x.to("cpu", torch.int32),
        x.t().contiguous(),
        torch.zeros_like(x),
        x.new_ones(2),
        x.new_full((7, 6), 3.0),
    ),
    lambda x: (
        torch.equal(x, x.clone()),
        torch.equal(x, x.clamp(max=x.max().item() - 1e-3)),  # They differ on one rank only.
        torch.allclose(x, x + 1),
        torch.complex(x, x).conj().imag,
        torch.tensor(x.numpy()),
    ),
    lambda x: (torch.rand_like(x), F.dropout(x), torch.multinomial(x.abs(), 2)),
    lambda x: (torch.tensor_split(x, torch.tensor([2, 5])), torch.arange(9).tensor_split((x[:, 0] > 0).cumsum(0))),
]

WRITES = [
    lambda x: x.add_(torch.arange(6.0)).mul_(x.sum(1, keepdim=True)),
    lambda x: (x[2:6:3, 1:].zero_(), x[5].fill_(2), x.t()[1].copy_(x[:, 3] * 2), x.view(-1)[7:31].neg_()),
    lambda x: (
        x.diagonal().add_(10),
        x.view(torch.int32).bitwise_and_(0x7FFFFFFF),
        x.view(torch.uint8)[:, 1::4].zero_(),
    ),
    lambda x: (
        x.index_put_((ROWS,), torch.ones(6)),
        x.index_add_(0, ROWS, x[:3].clone()),
        x.index_copy_(1, ROWS % 5, x[:, :3] * 2),
    ),
    lambda x: (
        x.scatter_(0, ROWS.view(1, 3), 5.0),
        x.masked_fill_(x < 0, 0.5),
        x.__setitem__(x == 5, torch.arange(3.0)),
    ),
    lambda x: (torch.add(x, 1, out=x), torch.mm(torch.eye(7), x.cos(), out=x), torch.sum(x, 1, out=x[:, 0].clone())),
    lambda x: (
        torch._foreach_mul_([x], 2.0),
        torch._foreach_add_([x[1:]], [torch.ones(6, 6)]),
        torch._foreach_norm([x]),
    ),
    lambda x: (x.t_(), x.unsqueeze_(0), x.shape, x[0, 1].add_(1), x.squeeze_()),
    lambda x: (x.cumsum_(0), x[:6].tril_(), x[1:].normal_(), x[:1].expand(3, 6).fill_(4.0)),
    lambda x: (torch.zeros(7, 6).add_(x), torch.zeros(6).copy_(x[4]), x.data.mul_(2), x.detach()[0].sub_(1)),
]


@pytest.mark.ranks(3, (2, 2))
@pytest.mark.parametrize("number", range(len(READS + WRITES)))
@pytest.mark.sampled(2)
def test_same_as_the_whole_tensor(mesh, number):
    for dim, context in ((0, torch.enable_grad), (1, torch.inference_mode)):
        with context():
            plain = torch.randn(7, 6)
            sharded = split(plain, mesh, dim)
            memory, shape = local(sharded).data_ptr(), local(sharded).shape
            alias = sharded.detach()
            results = []
            for tensor in (sharded, plain):
                torch.manual_seed(1)
                results.append((READS + WRITES)[number](tensor))
            assert_same((results[0], sharded), (results[1], plain))
            assert (local(alias).data_ptr(), local(alias).shape) == (memory, shape)


@pytest.mark.ranks(2)
def test_gradients_flow_through_views_and_writes(mesh):
    def loss(x):
        h = x.sin()
        h[1:5:2].mul_(h[0].clone())
        return (h.t() @ x).logsumexp(0).sum()

    plain = torch.randn(7, 6, requires_grad=True)
    sharded = split(plain, mesh, 1)
    loss(plain).backward()
    loss(sharded).backward()
    assert_same(sharded.grad, plain.grad)
    assert sharded.grad.placements == sharded.placements


@pytest.mark.ranks(2)
def test_views_writes_and_repr_send_nothing(mesh):
    x = split(torch.randn(8, 6), mesh)
    with profiled() as events:
        x[1:7:2, 2:].mul_(2)
        x[5].add_(x[6])
        x[torch.tensor([7, 0])] = 1.0
        x.view(-1)[5:40].zero_()
        text = f"{x} {x[3:]!r}"
    assert collectives_in(events) == []
    assert text == "ShardedTensor(f32[8@x, 6], device='cpu') ShardedTensor(f32[5@x(1+4), 6], device='cpu')"


@pytest.mark.ranks(2)
def test_a_reduction_sends_only_its_result(mesh):
    assert bytes_per_call(lambda x: (x.norm(), x.mean(1)), [split(torch.randn(512, 512), mesh)]) < 2048


OPTIMIZERS = {
    "single": lambda groups: torch.optim.AdamW(groups, lr=0.1, foreach=False, amsgrad=True),
    "foreach": lambda groups: torch.optim.AdamW(groups, lr=0.1, foreach=True),
    "fused": lambda groups: torch.optim.AdamW(groups, lr=0.1, fused=True),
    "subclass": lambda groups: type("Mine", (torch.optim.AdamW,), {})(groups, lr=0.1, fused=True),
    "SGD": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, foreach=True),
    **{name: getattr(torch.optim, name) for name in ("Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop")},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_work_on_local_tensors(mesh, kind):
    plain = [torch.nn.Parameter(torch.randn(shape)) for shape in ((7, 4), (5,), (1, 3))]
    sharded = copy.deepcopy(plain)
    for parameter in sharded[::2]:
        fxshard.mark_sharding(parameter, mesh, ("x", None))
    for parameters in (plain, sharded):
        optimizer = OPTIMIZERS[kind]([{"params": parameters[:2]}, {"params": parameters[2:]}])
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(3):
            sum(parameter.sin().sum() for parameter in parameters).backward()
            stale = parameters[0].sin().sum()
            with profiled() as events, mock.patch.object(eager, "dispatch", wraps=eager.dispatch) as dispatch:
                optimizer.step()
            assert collectives_in(events) == []
    assert_same(sharded, plain)
    assert dispatch.called == (kind in ("subclass", "SGD"))
    shapes = {local(state).shape for state in optimizer.state[sharded[0]].values() if state.ndim}
    assert shapes == {(4 - dist.get_rank(), 4)}
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(2)
def test_large_parameters_are_updated_in_blocks(mesh):
    """Here the last one is listed twice, in a group of its own."""
    for kind in sorted(OPTIMIZERS.keys() - {"foreach", "fused", "subclass", "SGD"}):
        tensors = (torch.randn(167, 40), torch.randn(40, 67).t(), torch.randn(1, 900), torch.randn(8, 90))
        plain = list(map(torch.nn.Parameter, tensors))
        sharded, states = copy.deepcopy(plain), []
        for parameter in (*sharded[:2], sharded[3]):
            fxshard.mark_sharding(parameter, mesh, ("x", None))
        for parameters in (plain, sharded):
            with pytest.warns(UserWarning, match="duplicate"):
                optimizer = OPTIMIZERS[kind]([{"params": parameters[:3]}, {"params": parameters[3:] * 2}])
            for _ in range(3):
                sum(parameter.sin().sum() for parameter in parameters).backward()
                with mock.patch("fxshard.tensor.optimizers.OPTIMIZER_BLOCK_BYTES", 512), LiveBytes() as live:
                    optimizer.step()
            states.append([optimizer.state[parameter] for parameter in parameters])
        assert_same((sharded, states[1]), (plain, states[0]))
        assert live.peak < local(sharded[0]).nbytes, kind


@pytest.mark.ranks(2)
def test_a_change_of_metadata_is_seen_by_elementwise_ops(mesh):
    for change in (torch.Tensor.t_, lambda x: x.set_(x.t()), lambda x: setattr(x, "data", x.t())):
        plain = torch.randn(4, 4)
        x, other = split(plain, mesh), split(plain, mesh)
        change(x)
        assert_same((x - other, copy.deepcopy(x) - other), (plain.t() - plain,) * 2)


@pytest.mark.ranks(2)
def test_what_eager_rejects_is_rejected(mesh):
    plain = torch.randn(6, 4)
    x = split(plain, mesh)
    for program, message in [
        (lambda: x[:1].expand(3, 4).add_(1), "more than one element"),
        (lambda: x[1:].add_(x[:-1]), "some elements of the input"),
        (lambda: x.add_(torch.ones(5)), "must match"),
        (lambda: x.index_put_((torch.tensor([6]),), torch.tensor(1.0)), "out of bounds"),
        (lambda: split(plain, mesh).requires_grad_().add_(1), "leaf Variable"),
        (lambda: x.as_strided((25,), (1,)), "out of bounds"),
    ]:
        with pytest.raises((RuntimeError, IndexError), match=message):
            program()
        assert_same(x, plain)


@pytest.mark.ranks(2)
def test_assigning_data_and_loading_whole_weights(mesh):
    model, source = torch.nn.Linear(4, 6), torch.nn.Linear(4, 6)
    fxshard.mark_sharding(model.weight, mesh, ("x", None))
    model.load_state_dict(source.state_dict())
    assert_same(model.weight, source.weight)
    for new in (lambda: model.weight.data * 2, lambda: source.weight.data * 2):
        model.weight.data = new()
        assert_same(model.weight, source.weight * 2)
        assert local(model.weight).shape == (3, 4)
    model.double()
    assert_same(model(torch.ones(4, dtype=torch.float64)), 2 * source.weight.double().sum(1) + source.bias)


@pytest.mark.ranks(3, (2, 2))
@pytest.mark.parametrize("order", [2.0, 1.0, float("inf")])
def test_clipping_takes_one_collective_for_each_axis(mesh, order):
    plain = [torch.randn(shape, requires_grad=True) for shape in ((7, 3), (2, 5), (4,), (1, 2))]
    sharded = [split(plain[0], mesh), split(plain[1], mesh, 1), plain[2].detach().clone(), split(plain[3], mesh)]
    for ours, theirs in zip(sharded, plain, strict=True):
        theirs.grad = torch.randn_like(theirs)
        ours.grad = torch.zeros_like(ours).copy_(theirs.grad)
    with profiled() as events:
        norm = torch.nn.utils.clip_grad_norm_(sharded, 0.5, order)
    expected = torch.nn.utils.clip_grad_norm_(plain, 0.5, order)
    assert_same((norm, [t.grad for t in sharded]), (expected, [t.grad for t in plain]))
    assert len(collectives_in(events)) == mesh.ndim
