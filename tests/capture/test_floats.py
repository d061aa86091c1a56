"""A Python float that changes between calls is an input of the compiled graph."""

import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fxshard.runtime import sized
from tests.support import assert_same, compiled, local, split

pytestmark = pytest.mark.core
VALUES = (0.1, 0.7, 1.3, -2.9, 0.3, 5.1)
USES = {
    "arithmetic": lambda x, s: (s * x + s) / s - (1 - s / 3) * x.sub(s) + s / (x * x + 1),
    "comparisons": lambda x, s: (x > s, s <= x, torch.eq(x, s), x.sum().lt(-s)),
    "alpha": lambda x, s: (torch.add(x, x.sin(), alpha=s), x.clone().sub_(x, alpha=2 * s)),
    "other dtypes": lambda x, s: (x.long() * s, x.double() + s, x.bfloat16() * s, x.half()[0, 0] / s, x.sum() * s),
    "a returned float": lambda x, s: (x * s, s * 2),
    "a branch": lambda x, s: x * s if s > -10 else x,
}


def counting_compilations():
    return mock.patch.object(sized, "specialize", wraps=sized.specialize)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", USES)
def test_all_values_after_the_first_share_one_compilation(mesh, use):
    x = torch.linspace(-3, 3, 32).view(8, 4)
    program, sharded = compiled(USES[use], mesh), split(x, mesh)
    with counting_compilations() as built:
        for value in VALUES:
            results = program(sharded, value)
            assert_same(results, USES[use](x, value))
    assert built.call_count == 2


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_fused_step_takes_a_changing_rate_and_loss_scale(mesh):
    def loss_of(weight, x, scale):
        return (x @ weight).tanh().sum() * scale

    def update(weight, rate):
        weight.add_(weight.grad, alpha=-rate)
        weight *= 1 - rate / 10

    x, eager = torch.randn(4, 8), torch.randn(8, 6, requires_grad=True)
    ours = split(eager, mesh, dim=1)
    fused = [compiled(function, mesh, fuse=True) for function in (loss_of, update)]
    with counting_compilations() as built:
        for value in VALUES:
            for weight, (forward, step) in ((eager, (loss_of, update)), (ours, fused)):
                weight.grad = None
                forward(weight, x, value).backward()
                with torch.no_grad():
                    step(weight, value / 10)
    assert_same((ours, ours.grad), (eager, eager.grad))
    assert built.call_count == 4 and local(ours).shape == (8, 3)


@pytest.mark.ranks(2)
def test_a_float_that_must_stay_a_number_is_right_and_warns_once(mesh):
    def program(x, slope):
        return torch.nn.functional.leaky_relu(x, slope) * slope

    x, ours = torch.randn(8, 4), compiled(program, mesh)
    with mock.patch.object(logging.getLogger("fxshard"), "warning") as warning:
        for value in VALUES:
            assert_same(ours(x, value), program(x, value))
    assert [call.args[1] for call in warning.call_args_list] == ["slope"] * (dist.get_rank() == 0)
