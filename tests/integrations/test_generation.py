"""`generate()` on a model that is compiled in place."""

import copy
import random

import pytest
import torch
import torch.distributed as dist

import fxshard
from tests.models import small_llama
from tests.support import fast_links, graph_plans, local

SEARCHES = {"greedy": {}, "sampled": {"do_sample": True}, "beam": {"num_beams": 3}}


def pair(mesh):
    model = small_llama(layers=1).eval()
    twin = copy.deepcopy(model)
    model.compile(backend="fxshard", options={"mesh": mesh, "fuse": False, "strict": True})
    return model, twin


def assert_same_tokens(model, twin, prompt, mask, **settings):
    torch.manual_seed(0)
    expected = twin.generate(prompt, attention_mask=mask, pad_token_id=0, **settings)
    torch.manual_seed(dist.get_rank())
    with fast_links():
        assert model.generate(prompt, attention_mask=mask, pad_token_id=0, **settings).tolist() == expected.tolist()
    assert any(local(parameter).numel() < parameter.numel() for parameter in model.parameters())


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.slow)])
def test_each_search_gives_eagers_tokens_whatever_the_other_ranks_seeds(mesh, cache):
    (model, twin), prompt = pair(mesh), torch.randint(3, 200, (4, 6))
    for settings in SEARCHES.values():
        assert_same_tokens(
            model, twin, prompt, torch.ones_like(prompt), max_new_tokens=5, cache_implementation=cache, **settings
        )


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_twenty_calls_of_different_sizes_take_few_graphs(mesh, cache):
    (model, twin), draws = pair(mesh), random.Random(0)
    for call in range(20):
        prompt = torch.randint(
            3,
            200,
            (draws.choice([1, 1, 2, 3, 4, 5, 8]), draws.randint(2, 30)),
            generator=torch.Generator().manual_seed(call),
        )
        mask = torch.ones_like(prompt)
        mask[1:, : call % 2] = 0
        assert_same_tokens(model, twin, prompt, mask, max_new_tokens=draws.randint(2, 9), cache_implementation=cache)
    assert len(graph_plans(fxshard.last_plan())) <= 5


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_only_the_first_ranks_clock_and_own_criteria_stop_generating(mesh):
    (model, twin), prompt = pair(mesh), torch.randint(3, 200, (1, 6))
    settings = {"max_new_tokens": 9, "min_new_tokens": 9, "pad_token_id": 0}
    expected = twin.generate(prompt, **settings)

    def is_cancelled(tokens, scores):
        return torch.tensor([tokens.shape[1] >= 9])

    is_first = dist.get_rank() == 0
    with fast_links():
        assert model.generate(prompt, max_time=1e-9 if is_first else 1e9, **settings).equal(expected[:, :7])
        assert model.generate(prompt, max_time=1e9 if is_first else 1e-9, **settings).equal(expected)
        assert model.generate(prompt, stopping_criteria=[is_cancelled] * is_first, **settings).equal(expected[:, :9])
