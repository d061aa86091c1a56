"""DTensor's strategies serve as rules once they have been checked."""

import contextlib
import itertools
import logging

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding
from torch.utils._python_dispatch import TorchDispatchMode

import fxshard
from fxshard.rules import Along, analyse, borrowed
from fxshard.rules.checking import call_on
from fxshard.rules.registry import rule_for
from tests.operators import entries
from tests.support import assert_same, compiled, local, slow_arithmetic, split


@torch.library.custom_op("borrowed::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
    return scale * x @ weight


@torch.library.custom_op("borrowed::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


project.register_fake(lambda x, weight, scale: x @ weight)
running_sum.register_fake(torch.empty_like)


@register_sharding(torch.ops.borrowed.project.default)
def project_strategy(x, weight, scale):
    return [([Shard(0)], [Shard(0), Replicate(), None]), ([Partial()], [Shard(1), Shard(0), None])]


@register_sharding(torch.ops.borrowed.running_sum.default)
def hasty_strategy(x):
    return [([Shard(0)], [Shard(0)])]


@pytest.mark.core
@pytest.mark.ranks(2, slow=[3, (2, 2)])
def test_a_custom_op_is_split_by_its_dtensor_strategy(mesh):
    x, weight = torch.randn(1200, 33), torch.randn(33, 300)
    with slow_arithmetic():
        results = [run(split(x, mesh), weight, 2.0) for run in (project, compiled(project, mesh, strict=True))]
    assert_same(results, [2 * x @ weight] * 2)
    assert all(len(local(result)) <= 600 for result in results)
    assert_same(project(split(x, mesh, 1), split(weight, mesh), 2.0), results[0])


@pytest.mark.core
@pytest.mark.ranks(2)
def test_a_wrong_strategy_is_refused_by_name(mesh):
    x = torch.randn(8, 3)
    assert_same([run(split(x, mesh)) for run in (running_sum, compiled(running_sum, mesh))], [x.cumsum(0)] * 2)
    (fallback,) = fxshard.last_plan().fallbacks
    assert "hasty_strategy for borrowed.running_sum.default gives another result for S(0) -> S(0)" in fallback.reason


def test_the_refusal_is_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "fxshard"):
        fxshard.make_plan(lambda x: running_sum(x), (torch.randn(9, 5),), mesh={"x": 2})
    assert "hasty_strategy" in caplog.text


class Calls(TorchDispatchMode):
    """Lists the calls of ops that have a rule of fxshard's own and a strategy of DTensor's."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if rule_for(func) and borrowed._borrowed_rule(func):
            call = call_on(func, args, kwargs or {})[0]
            self.found.setdefault(call.signature, call)
        return func(*args, **(kwargs or {}))


@pytest.mark.slow
def test_dtensor_has_no_right_strategy_that_the_rules_lack():
    with Calls() as calls:
        for entry in entries().values():
            for sample in itertools.islice(entry.sample_inputs("cpu", torch.float32, set_seed=False), 4):
                with contextlib.suppress(Exception):
                    entry(sample.input, *sample.args, **sample.kwargs)
    lacking, compared = {}, 0
    for call in calls.found.values():
        ours = {tuple(map(plain_use, factor.inputs + factor.outputs)) for factor in analyse(call).factors}
        right = [uses for uses, fault in borrowed.verdicts(call).items() if not fault]
        right = [] if call.op == torch.ops.aten.any.default else right  # Its sum of booleans is the rules' maximum.
        compared += len(right)
        lacking |= {str(call.op): (uses, [v.shape for v in call.inputs]) for uses in right if uses not in ours}
    assert compared > 1000 and not lacking, lacking


def plain_use(use):
    return Along(use.dim) if isinstance(use, Along) else use
