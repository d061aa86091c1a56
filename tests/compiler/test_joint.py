"""The pieces of a graph with control flow are planned together."""

import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.distributed.tensor import Partial

import fxshard
from tests.runtime.test_higher_order import Branches, Loop, Recurrence
from tests.support import assert_same, compiled, fast_links, graph_plans, local, slow_arithmetic


class CutMlp(nn.Module):
    """By itself, the first piece would split its weight and send nothing. The branches would then pay for that."""

    def __init__(self):
        super().__init__()
        self.up, self.left, self.right = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        hidden = self.up(x).relu()
        branches = (lambda h: self.left(h).tanh(), lambda h: self.right(h).sin())
        return torch.cond(x.sum() > 0, *branches, (hidden,)).square().mean()


class Chain(nn.Sequential):
    """Each block is the body of a loop."""

    def __init__(self):
        super().__init__(*(nn.Linear(256, 256, bias=False) for _ in range(4)))

    def forward(self, x):
        for layer in self._modules.values():
            x = scan(lambda x, scale, layer=layer: (layer(x).tanh() * scale, scale.clone()), x, torch.ones(2))[0]
        return x.square().mean()


def one_by_one():
    return mock.patch("fxshard.compiler.ahead.planning.plans_jointly", lambda options: False)


@pytest.mark.parametrize("build", [Branches, Loop, Recurrence])
def test_make_plan_splits_the_bodies_of_control_flow(build):
    with torch.device("meta"):
        model, x = build(), torch.empty(1 << 14, 64)
    plan = fxshard.make_plan(
        model, (x,), mesh={"x": 2}, hardware="h100", strict=True, shardings={"*.weight": ("x", None)}
    )
    assert not plan.fallbacks
    assert all(plan.sharder(name).local_shape(0) == (32, 64) for name, p in model.named_parameters() if p.ndim == 2)
    assert len(graph_plans(plan)) > 1


@pytest.mark.ranks(2)
def test_a_live_job_hands_on_the_layout_that_its_branches_want(mesh):
    eager, x = CutMlp(), torch.rand(8192, 64)
    model = copy.deepcopy(eager)
    run = compiled(model, mesh, hardware="cpu")
    for batch in (x, -x):
        (loss := run(batch)).backward()
        (expected := eager(batch)).backward()
        assert_same((loss, [p.grad for p in model.parameters()]), (expected, [p.grad for p in eager.parameters()]))
    live, settings = fxshard.last_plan(), {"mesh": {"x": 2}, "hardware": "cpu", "fuse": False}
    plans = graph_plans(live)
    assert len(plans) == 4 and sum(plan.rank_flops for plan in plans) <= 0.51 * sum(plan.flops for plan in plans)
    assert live.comm_bytes == fxshard.make_plan(CutMlp(), (x,), **settings).comm_bytes
    with one_by_one():
        assert 10 * live.comm_bytes < fxshard.make_plan(CutMlp(), (x,), **settings).comm_bytes


@pytest.mark.ranks(2)
def test_the_weights_of_a_branch_are_sharded_before_it_is_taken_in_each_layer_that_shares_a_graph(mesh):
    eager, x = nn.Sequential(Branches(), Branches()), torch.rand(1, 64)
    model = copy.deepcopy(eager)
    forward = compiled(lambda layer, x: layer(x), mesh)
    with slow_arithmetic():
        forward(model[1], forward(model[0], x)).sum().backward()
    eager(x).sum().backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, eager)))
    assert {local(weight).numel() for weight in model.parameters() if weight.ndim == 2} == {32 * 64}


def test_the_first_loops_leave_memory_for_the_later_ones():
    def plan():
        settings = {"mesh": {"x": 2}, "hardware": "cpu", "fuse": False, "memory_limit": 2_900_000}
        return fxshard.make_plan(Chain(), (torch.randn(8, 256),), **settings)

    joint = plan()
    assert [math.prod(joint.sharder(f"{layer}.weight").local_shape(0)) for layer in range(4)] == [128 * 256] * 4
    with one_by_one(), pytest.raises(fxshard.ShardingError, match="no plan fits"):
        plan()


@pytest.mark.ranks(2)
def test_a_branch_that_cannot_be_traced_ahead_costs_only_the_joint_plan(mesh):
    eager, x = Branches(), torch.rand(6, 64)
    with (
        mock.patch("fxshard.compiler.ahead.tracing.capture", side_effect=RuntimeError) as capture,
        torch.autocast("cpu"),
    ):
        assert compiled(eager, mesh)(x).dtype == torch.bfloat16
        assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
    assert capture.called == (mesh.get_rank() == 0)


class Stacked(nn.Module):
    """Its layers are the rows of one weight."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Parameter(torch.randn(4, 64, 64) / 8)

    def forward(self, x):
        return scan(lambda x, weight: ((x @ weight).tanh(), x.sum()), x, self.layers)[0]


@pytest.mark.ranks(2)
def test_a_stack_of_weights_that_is_scanned_is_sharded_within_its_rows(mesh):
    eager, x = Stacked(), torch.rand(2, 64, requires_grad=True)
    model, settings = copy.deepcopy(eager), {"mesh": {"x": 2}, "hardware": "cpu", "fuse": False}
    with fast_links():
        compiled(model, mesh)(x).sum().backward()
    eager(x).sum().backward()
    assert_same(model.layers.grad, eager.layers.grad)
    assert local(model.layers).shape in ((4, 32, 64), (4, 64, 32))
    plans = graph_plans(fxshard.last_plan())
    assert sum(plan.rank_flops for plan in plans) == 0.5 * sum(plan.flops for plan in plans)
    ahead = fxshard.make_plan(Stacked(), (x,), shardings={"layers": (None, "x", None)}, **settings)
    assert ahead.sharder("layers").local_shape(0) == (4, 32, 64)


def mlp(x, up, down):
    return (x @ up).relu() @ down, x @ up


class Mapped(nn.Module):
    def __init__(self, function=mlp):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(8, 7)), nn.Parameter(torch.randn(7, 8))
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.mlp = fxshard.local_map(function, {"x": 2}, [None, (None, "x"), ("x", None)], [[Partial()], (None, "x")])

    def forward(self, x):
        result, hidden = self.mlp(self.first(x), self.up, self.down)
        return self.last(result).square().mean() + hidden.mean()


@pytest.mark.ranks(2)
def test_local_map_shards_its_weights_and_make_plan_knows_that(mesh):
    model, x, settings = Mapped(), torch.randn(4, 8), {"mesh": {"x": 2}, "hardware": "cpu", "fuse": False}
    eager = copy.deepcopy(model)
    eager.mlp = mlp
    run, ahead = torch.compile(model, backend="fxshard", options=settings), fxshard.make_plan(model, (x,), **settings)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, eager)]
    for function, optimizer in [*zip((run, eager), optimizers, strict=True)] * 2:
        function(x).backward()
        optimizer.step()
    assert_same(list(model.parameters()), list(eager.parameters()))
    assert local(model.up).shape == (8, 4 - mesh.get_rank())
    for name, weight in model.named_parameters():
        assert local(weight).shape == ahead.sharder(name).local_shape(mesh.get_rank())
    assert ahead.comm_bytes == fxshard.last_plan().comm_bytes > 0


def test_make_plan_says_when_a_local_map_needs_ranks():
    with pytest.raises(fxshard.ShardingError, match="local_map cannot run without ranks"):
        fxshard.make_plan(Mapped(lambda x, *_: x * torch.distributed.get_rank()), (torch.randn(4, 8),), mesh={"x": 2})
