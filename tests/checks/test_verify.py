"""The option `verify`."""

import copy
import dataclasses
import inspect
from unittest import mock

import pytest
import torch
from torch import nn

import fxshard
from fxshard.lowering.passes import in_place
from fxshard.rules import RULES
from fxshard.runtime import verifying
from tests.models import small_llama
from tests.support import assert_same, compiled, last_graph_plan, local, slow_arithmetic

aten = torch.ops.aten


class Model(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.dropout(self.norm(self.up(x)))
        hidden = hidden.flip(0)  # The line of the planted faults.
        return self.down(hidden.tanh())


LINE = next(n for n, text in enumerate(*inspect.getsourcelines(Model)) if "planted" in text)


def trained(model, run, steps=3):
    torch.manual_seed(1)
    for _ in range(steps):
        run(torch.randn(6, 8)).square().mean().backward()
    return model.state_dict(), [parameter.grad for parameter in model.parameters()], torch.rand(2)


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"microbatches": 2, "pipeline": "x"}], ids=["split", "stages"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_it_changes_nothing_and_ends_after_its_calls(mesh, dropout, options):
    model = Model(dropout)
    twin, spy = copy.deepcopy(model), mock.patch.object(verifying, "Judge", wraps=verifying.Judge)
    with slow_arithmetic(), spy as judges:
        expected = trained(twin, compiled(twin, mesh, **options))
        assert_same(trained(model, compiled(model, mesh, verify=2, **options)), expected)
    assert judges.call_count == 2 and any(local(p).numel() < p.numel() for p in model.parameters())


@pytest.mark.ranks(2)
def test_a_language_model_passes_under_autocast(mesh):
    model, ids = small_llama(1), torch.randint(203, (2, 9))
    with slow_arithmetic(), torch.autocast("cpu"):
        compiled(model, mesh, verify=1)(input_ids=ids, labels=ids, use_cache=False)
    assert last_graph_plan().rank_flops < 0.7 * last_graph_plan().flops


def assert_caught(mesh, op, **options):
    model = Model()
    before = copy.deepcopy(model.state_dict())
    with slow_arithmetic(), pytest.raises(fxshard.ShardingError) as caught:
        compiled(model, mesh, verify=1, **options)(torch.randn(6, 8))
    assert f"The first op that differs is {op}, at {__file__}:{LINE}." in str(caught.value), caught.value
    assert_same(model.state_dict(), before)


@pytest.mark.ranks(2)
def test_it_names_the_op_whose_rule_is_wrong(mesh):
    rule = RULES[aten.flip.default]
    with mock.patch.dict(RULES, {aten.flip.default: dataclasses.replace(rule, local=lambda call: call.arg("self"))}):
        assert_caught(mesh, "aten.flip.default")


@pytest.mark.ranks(2)
def test_it_names_the_op_that_a_pass_has_broken(mesh):
    original = in_place.write_in_place

    def broken(graph):
        for node in graph.find_nodes(op="call_function", target=aten.flip.default):
            node.update_arg(1, [1])
        original(graph)

    with mock.patch.object(in_place, "write_in_place", broken):
        assert_caught(mesh, "aten.flip.default")
