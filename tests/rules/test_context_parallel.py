"""Long causal and masked attention, split along its sequence."""

import contextlib
import copy
import dataclasses
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxshard
from fxshard.ir import ops
from fxshard.layout import ranges
from fxshard.rules import RULES
from fxshard.rules.attention_tiles import merged
from fxshard.rules.bands import Band, balanced
from tests.models import small_llama
from tests.support import LiveBytes, assert_same, compiled, last_graph_plan, slow_arithmetic


@contextlib.contextmanager
def short_is_long():
    with (
        mock.patch("fxshard.capture.long_attention.LEAST_PAIRS", 16),
        mock.patch.dict("fxshard.rules.attention_tiles.TILE_QUERIES", cpu=5, cuda=5),
        mock.patch("fxshard.rules.attention_tiles.TILE_KEYS", 7),
    ):
        yield


def only(way):
    """Leaves the solver one way to split a sequence."""
    rule = RULES[ops.tiled_attention]
    kept = dataclasses.replace(rule, factors=lambda call: [f for f in rule.factors(call) if f.band and f.sends == way])
    return mock.patch.dict(RULES, dict.fromkeys((ops.tiled_attention, ops.tiled_attention_backward), kept))


def masks(numbers):
    places = torch.arange(numbers.shape[1], device=numbers.device)
    return places[:, None], places, places[:, None] >= places


def padded(numbers):
    return masks(numbers)[2] & numbers.bool()[:, None, None]


def packed(numbers):
    return masks(numbers)[2] & (numbers[:, None, :, None] == numbers[:, None, None])


def sliding(numbers):
    rows, columns, _ = masks(numbers)
    return (columns <= rows) & (rows - columns < 9)


def infinite(numbers):
    return torch.zeros((), device=numbers.device).masked_fill(~sliding(numbers), -math.inf)


def finite(numbers):
    rows, columns, _ = masks(numbers)
    slopes = torch.arange(1, 5, device=numbers.device)[:, None, None] / 8
    return torch.where(padded(numbers), (columns - rows) * slopes, torch.finfo(torch.float32).min)


MASKS = {"causal": lambda numbers: None, "padded": padded, "packed": packed, "sliding": sliding}
ADDITIVE = {"finite": finite, "infinite": infinite}  # They take no ring.
CASES = [(mask, way) for mask in MASKS for way in (None, "ring")] + [(mask, None) for mask in ADDITIVE]


def attention_case(mask, length=41, dtype=torch.float32, key_heads=2):
    def attend(query, key, value, numbers):
        dense = (MASKS | ADDITIVE)[mask](numbers)
        return F.scaled_dot_product_attention(query, key, value, dense, is_causal=dense is None, enable_gqa=True)

    shapes = [(2, 4, length, 8), *[(2, key_heads, length, 8)] * 2]
    tensors = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    # The first sequence starts with padding, whose queries see no key.
    return attend, tensors, torch.stack([torch.arange(length) // 11, torch.arange(length) // 20 + 1])


def with_gradients(function, tensors, *rest):
    result = function(*tensors, *rest)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape).cos()
    return result, torch.autograd.grad((result * weights).sum(), tensors)


@pytest.mark.ranks(3, slow=[2, (2, 2)])
@pytest.mark.parametrize(("mask", "way"), CASES)
def test_attention_splits_along_its_sequence(mesh, mask, way):
    attend, tensors, numbers = attention_case(mask)
    with short_is_long(), only(way), slow_arithmetic():
        actual = with_gradients(compiled(attend, mesh), tensors, numbers)
    assert_same(actual, with_gradients(attend, tensors, numbers))
    plan = last_graph_plan()
    assert plan.rank_flops < (0.6 if mesh.ndim > 1 else 1.25 / mesh.size()) * plan.flops
    assert {sent.sending.kind for sent in plan.within_calls} == {way} - {None}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("given", ["attention_mask", "position_ids", "nothing"])
@pytest.mark.sampled(3)
def test_no_rank_holds_the_dense_mask_of_transformers(mesh, given):
    length, model = (
        4100,
        small_llama(1, hidden_size=8, num_attention_heads=1, num_key_value_heads=1, vocab_size=9, intermediate_size=8),
    )
    ids, places = torch.randint(9, (1, length)), torch.arange(length)[None]
    extra = {"attention_mask": (places >= 70).long(), "position_ids": places % 1900}
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False, **{k: v for k, v in extra.items() if k == given}}
    eager = copy.deepcopy(model)
    with slow_arithmetic():
        sharded = compiled(model, mesh)
        sharded(**inputs).loss.backward()
        model.zero_grad()
        with LiveBytes() as memory:
            (loss := sharded(**inputs).loss).backward()
    (expected := eager(**inputs).loss).backward()
    assert_same([loss, *(p.grad for p in model.parameters())], [expected, *(p.grad for p in eager.parameters())])
    assert 0 < memory.largest < length**2 and "CP" in str(fxshard.last_plan()).splitlines()[1]
    plan = last_graph_plan()
    assert plan.rank_flops < 0.52 * plan.flops and plan.flops < 1.1 * 3.5 * 2 * 8 * length**2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", [None, "ring"])
@pytest.mark.slow
def test_fused_code_serves_other_lengths(mesh, way):
    attend = attention_case("padded")[0]
    with short_is_long(), only(way), slow_arithmetic():
        sharded = torch.compile(attend, backend="fxshard", dynamic=True, options={"mesh": mesh})
        for length in (37, 50, 43):
            _, tensors, numbers = attention_case("padded", length)
            assert_same(with_gradients(sharded, tensors, numbers), with_gradients(attend, tensors, numbers))
    assert last_graph_plan().rank_flops < 0.6 * last_graph_plan().flops


def test_a_band_counts_its_pairs():
    generator = random.Random(0)
    for _ in range(200):
        queries, keys, lowest = generator.randint(1, 9), generator.randint(1, 9), generator.randint(-9, 3)
        band = Band(
            queries, keys, generator.choice([None, lowest]), generator.choice([None, lowest + generator.randint(0, 9)])
        )
        start = generator.randrange(queries)
        offsets = [key - query for query in range(start, queries) for key in range(keys)]
        lowest, highest = (default if at is None else at for at, default in ((band.lowest, -99), (band.highest, 99)))
        assert band.pairs(((start, queries),)) == sum(lowest <= offset <= highest for offset in offsets)


def test_balanced_parts_share_causal_work_evenly():
    band = Band(8190, 8190, highest=0)
    assert band.largest_share(ranges.chunk(8190, 4)) > 0.43 and band.largest_share(balanced(8190, (4,))) < 0.251


def test_hugely_negative_scores_are_not_weighed_by_a_rounded_log_sum_exp():
    query, key, value = torch.zeros(1, 1, 40, 8), torch.ones(1, 1, 40, 8), torch.randn(1, 1, 40, 8)
    query[..., 0] = -1e6
    result, _ = torch.ops.fxshard.attend(query[:, :, 23:], key, value, None, [], "", [None, 0], [23, 40], [0, 40])
    assert_same(result, F.scaled_dot_product_attention(query, key, value, is_causal=True)[:, :, 23:])


def test_merged_halves_weigh_one_together_under_huge_scores():
    values, huge = torch.ones(1, 3), torch.tensor([1e9])
    assert merged((values, huge), (values, huge))[0].equal(values)
