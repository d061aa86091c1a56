"""An exported program splits the bodies of its control flow, and stays one program."""

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows

import fxshard
from tests.compiler.test_joint import Stacked
from tests.runtime.test_higher_order import Branches, Loop, Recurrence
from tests.support import assert_same, graph_plans, local, on_all_ranks, slow_arithmetic


class Rows(Loop):
    def forward(self, x):
        return map_rows(lambda row: self.cell(row).relu(), x.view(-1, 2, 64))


class Nested(Branches):
    """The loop's length and its branches depend on sharded values, and the result is written to the argument."""

    def forward(self, x):
        def step(state):
            return (torch.cond(state.sum() > 0, lambda h: self.left(h) / 2, lambda h: self.right(h) / 3, (state,)),)

        return x.copy_(torch.while_loop(lambda state: state.square().mean() > 0.01, step, (self.first(x),))[0])


class Sampling(Loop):
    def forward(self, x):
        def step(count, state):
            return count + 1, self.cell(state) + torch.randn_like(state)

        return torch.while_loop(lambda count, state: count < 3, step, (torch.zeros(()), x))[1]


def exported(model, x, mesh, folder, **options):
    with slow_arithmetic():
        plan = fxshard.export(model, (x,), out=folder / "out", mesh=mesh, **options)
    return plan, fxshard.load_exported(folder / "out", mesh=mesh, device="cpu")


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize(
    ("build", "rows"), [(Branches, 1), (Loop, 1), (Recurrence, 4), (Stacked, 1), (Rows, 4), (Nested, 1)]
)
def test_bodies_are_split(mesh, tmp_path, build, rows):
    model, x = build(), torch.rand(rows, 64) * 9
    plan, program = exported(model, x, mesh, tmp_path)
    for batch in (x, -x):
        ours, theirs = batch.clone(), batch.clone()
        with torch.no_grad():
            assert_same((program(ours), ours), (model(theirs), theirs))
    assert not plan.fallbacks
    plans = graph_plans(plan)
    assert sum(each.rank_flops for each in plans) <= 0.5 * sum(each.flops for each in plans)
    assert sum(each.flops for each in plans[1:]) > 0
    weights = [weight for weight in program.state_dict().values() if weight.ndim > 1]
    assert rows > 1 or all(local(weight).numel() < weight.numel() for weight in weights)


@pytest.mark.ranks(2)
def test_a_body_draws_the_first_ranks_random_numbers(mesh, tmp_path):
    model, x = Sampling(), torch.rand(4, 64)
    _, program = exported(model, x, mesh, tmp_path)
    torch.manual_seed(mesh.get_rank())
    results = on_all_ranks(program(x))
    torch.manual_seed(0)
    with torch.no_grad():
        assert_same(results, [model(x)] * 2)


@pytest.mark.ranks(2)
def test_a_body_keeps_the_autocast_that_it_was_exported_under(mesh, tmp_path):
    model, x = Branches(), torch.rand(4, 64)
    with torch.autocast("cpu"), torch.no_grad():
        expected, (_, program) = model(x), exported(model, x, mesh, tmp_path)
    torch.testing.assert_close(program(x), expected, atol=2**-6, rtol=2**-6)  # Two roundings to bfloat16.


@pytest.mark.ranks(3, slow=[(2, 2)])
@pytest.mark.parametrize("build", [Recurrence, pytest.param(Nested, marks=pytest.mark.slow)])
def test_any_plan_of_the_bodies_is_right(mesh, tmp_path, build):
    model, x = build(), torch.rand(4, 64) * 9
    for seed in range(3):
        _, program = exported(model, x, mesh, tmp_path / str(seed), solver="random", seed=seed)
        with torch.no_grad():
            assert_same(program(x.clone()), model(x.clone()))
