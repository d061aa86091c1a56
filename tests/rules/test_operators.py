"""A sample of torch's operator database, results whose size depends on data, and rules for custom ops."""

import random
from unittest import mock

import pytest
import torch

import fxshard
from tests.conftest import POOL
from tests.operators import check_sample, entries
from tests.support import assert_same, collectives_of, compiled, last_graph_plan, local, split
from tests.sweep import problems, run_entry


@pytest.mark.slow
def test_a_sample_of_the_operator_database():
    results = [run_entry(POOL, name, samples=1, seed=0) for name in random.Random(0).sample(sorted(entries()), 12)]
    assert [line for found in results for line in problems(found)] == []
    assert sum(found["is_split"] is True for found in results) >= 8


@pytest.mark.ranks(3)
def test_complex_views_keep_their_gradient(mesh):
    def program(x):
        return torch.view_as_complex(x), torch.view_as_real(torch.view_as_complex(x) * 2j)[1:]

    x = torch.randn(5, 2, requires_grad=True)
    found = []
    for function, leaf in ((program, x), (compiled(program, mesh), split(x, mesh))):
        first, second = function(leaf)
        found.append(torch.autograd.grad(first.abs().sum() + second.sin().sum(), leaf))
    assert_same(found[1], found[0])


@pytest.mark.ranks(3)
def test_the_sweep_notices_a_wrong_result_and_a_gather(mesh):
    sample = ((torch.randn(6), 0), {})
    assert check_sample(entries()["sort"], sample, False, "eager", 0, mesh) == ("passed", "", 6)
    with mock.patch.dict("fxshard.rules.ops.summaries._JOINS", {torch.ops.aten.cumsum.default: torch.sub}):
        assert check_sample(entries()["cumsum"], sample, False, "eager", 0, mesh)[0] == "WRONG"


@pytest.mark.ranks(3)
def test_results_whose_size_depends_on_data(mesh):
    def program(x):
        chosen = x[x > 0.5] * 2
        return chosen, (x * 3).round().unique(), (x < 0).nonzero() + 1, x[x.sum(1) > 0].sum(0)

    for seed in range(2):
        x = torch.randn(7, 4, generator=torch.Generator().manual_seed(seed))
        assert_same(compiled(program, mesh)(split(x, mesh)), program(x))


@torch.library.custom_op("custom::affine", mutates_args=())
def affine(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x @ weight + bias


@torch.library.custom_op("custom::ordered", mutates_args=())
def ordered(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.sort(dim).values


@torch.library.custom_op("custom::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


affine.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[1]))
ordered.register_fake(lambda x, dim: torch.empty_like(x))


def ordered_rule(x, dim):
    labels = " ".join("_" if at == dim % x.ndim else f"d{at}" for at in range(x.ndim))
    return f"{labels} -> {labels}" if x.ndim > 1 else None


@pytest.mark.ranks(3)
def test_custom_ops_run_split_under_their_rules(mesh):
    def program(x, weight, bias):
        return ordered(affine(x, weight, bias), -1)

    fxshard.register_rule(affine, "... k, k n, +n -> ... n")
    fxshard.register_rule(torch.ops.custom.ordered, ordered_rule)
    x, *others = torch.randn(601, 2, 8), torch.randn(8, 512), torch.randn(512)
    for function in (program, compiled(program, mesh, strict=True)):
        result = function(split(x, mesh), *others)
        assert_same(result, program(x, *others))
        assert len(local(result)) in (201, 199)
    assert collectives_of(last_graph_plan()) == []


def test_check_rule_accepts_right_rules_and_names_the_split_that_breaks_a_wrong_one():
    args = torch.randn(2, 5, 4), torch.randn(4, 3), torch.randn(3)
    fxshard.register_rule(affine, "... k, k n, +n -> ... n")
    fxshard.check_rule(affine, *args)
    fxshard.register_rule(affine, "... k, k n, n -> ... n")  # Each rank would add the bias.
    with pytest.raises(fxshard.ShardingError, match=r"wrong for f32\[2, 5, 4@x\], f32\[4@x, 3\], f32\[3\] ->"):
        fxshard.check_rule(affine, *args)

    fxshard.register_rule(ordered, ordered_rule)
    fxshard.check_rule(ordered, args[0], dim=1)
    with pytest.raises(ValueError, match="does not cover these arguments"):
        fxshard.check_rule(ordered, args[2], 0)
    fxshard.register_rule(ordered, "... -> ...")
    with pytest.raises(fxshard.ShardingError, match="must stay whole"):
        fxshard.check_rule(ordered, args[0], 1)


@pytest.mark.parametrize(
    ("op", "rule", "message"),
    [
        (torch.sort, "a -> a", "is not one operator"),
        (torch.ops.aten.mm.default, "m k, k n -> m n", "already splits"),
        (double_, "a -> a", "writes to an argument"),
        (ordered, 3, "Give an equation"),
        (ordered, "a b", "not an equation"),
        (ordered, "a ... -> a", "not an equation"),
        (ordered, "a a -> a", "twice in one tensor"),
        (ordered, "a _ -> a b", "in no input"),
        (ordered, "a -> a", "Name each dim"),
        (ordered, "a b, a -> a b", "one term for each tensor"),
        (ordered, "a b -> b a", "sizes 5 and 4 need different names"),
        (ordered, "_ _ -> _ _", "splits no dim"),
    ],
)
def test_a_bad_rule_is_explained(op, rule, message):
    with pytest.raises(ValueError, match=message):
        fxshard.register_rule(op, rule)
        fxshard.check_rule(op, torch.randn(4, 5), 0)
