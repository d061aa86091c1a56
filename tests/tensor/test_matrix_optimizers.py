"""Muon and Adafactor update shards as they would whole weights, in few collectives."""

import pytest
import torch

import fxshard
from tests.support import assert_same, collectives_in, profiled, split, whole


def steps(kind, settings, shapes, mesh):
    """Sharded weights and plain ones after three steps, and the collectives of the last."""
    plain = [torch.randn(shape, requires_grad=True) for shape in shapes]
    sharded = [split(weight, mesh, number % weight.ndim) for number, weight in enumerate(plain)]
    fxshard.clear_sharding(sharded[-1])
    fxshard.mark_sharding(sharded[0], mesh, ("x", None))
    ours, theirs = kind(sharded, **settings), kind(plain, **settings)
    for _ in range(3):
        for weight, twin in zip(sharded, plain, strict=True):
            twin.grad = torch.randn_like(twin)
            weight.grad = torch.empty_like(weight).copy_(twin.grad)
        theirs.step()
        with profiled() as events:
            ours.step()
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert all(weight.to_local().numel() < weight.numel() for weight in sharded[:2])
    return whole(sharded), whole(plain), events


@pytest.mark.core
@pytest.mark.ranks(2, 3, (2, 2))
@pytest.mark.parametrize("settings", [{}, {"weight_decay": 0.1, "maximize": True, "d": 1.5, "foreach": True}])
def test_adafactor_sums_twice_for_all_weights(mesh, settings):
    shapes = [(8, 6), (5, 7), (3, 4, 5), (9,), (2, 6), (3, 4, 5), (4, 4)]
    actual, expected, events = steps(torch.optim.Adafactor, settings, shapes, mesh)
    assert_same(actual, expected)
    assert len(collectives_in(events)) == 2 * mesh.ndim


@pytest.mark.core
@pytest.mark.ranks(2, 3, (2, 2))
@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_each_rank_does_its_share_of_muons_products(mesh, settings):
    shapes = [(8, 6), (5, 7), (12, 4), (6, 6), (2, 6), (4, 9), (4, 4)]
    actual, expected, events = steps(torch.optim.Muon, {"lr": 0.1, **settings}, shapes, mesh)
    assert_same(actual, expected)
    assert sum(event.name == "aten::addmm" for event in events) <= 10 * (1 + -(-6 // mesh.size()))
