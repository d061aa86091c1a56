"""`cond`, `while_loop`, `scan`, `flex_attention` and `local_map`."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.distributed.tensor import Partial
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxshard
from fxshard.rules.ops.flex_attention import _as_flags, _local_tables
from tests.support import assert_same, compiled, fast_links, graph_plans, last_graph_plan, local, split

pytestmark = pytest.mark.core


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        hidden = self.first(x)
        with torch.no_grad():
            is_left = x.sum() > 0
        return torch.cond(is_left, lambda h: self.left(h).tanh(), lambda h: self.right(h).sin(), (hidden,)) + hidden


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(64, 64)

    def forward(self, x):
        def step(count, state):
            return count + 1, self.cell(state).tanh()

        return torch.while_loop(lambda count, state: count < 3, step, (torch.tensor(0), x))[1]


class Recurrence(Loop):
    def forward(self, x):
        def step(state, row):
            state = self.cell(state + row).tanh()
            return state, state.sin()

        last, all_states = scan(step, x[:2] / 2, x.view(-1, 2, 64))
        return all_states + last


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("build", [Branches, Loop, Recurrence])
def test_the_bodies_of_control_flow_are_sharded_and_train(mesh, build):
    plain, x = build(), torch.rand(6, 64)
    x.requires_grad_()  # Else eager's `while_loop`, and `scan` in torch 2.11, pass no gradient from step to step.
    sharded = copy.deepcopy(plain)
    run = compiled(sharded, mesh, strict=True, shardings={"*.weight": ("x", None)})
    for batch in (x, (-x).detach().requires_grad_()):
        results = []
        for function, model in ((run, sharded), (plain, plain)):
            model.zero_grad()
            with fast_links():
                (result := function(batch)).square().sum().backward()
            results.append((result.detach(), [parameter.grad for parameter in model.parameters()]))
            del result
        assert_same(*results)
    plans = graph_plans(fxshard.last_plan())
    assert sum(plan.rank_flops for plan in plans) <= 0.51 * sum(plan.flops for plan in plans)


@pytest.mark.ranks(2)
def test_control_flow_on_sharded_arguments_compiled_or_not(mesh):
    def function(x):
        def shrink(x):
            return torch.while_loop(lambda x: x.norm() > 1, lambda x: (x / 2,), (x,))[0]

        return torch.cond(x.sum() > 0, shrink, lambda x: x.cumsum(0), (x,)) * 2

    run = compiled(function, mesh, strict=True)
    for x in (torch.rand(7, 4), -torch.rand(7, 4), torch.rand(9, 4) / 100):
        assert_same(run(split(x, mesh)), function(x))
        assert_same(function(split(x, mesh)), function(x))


def window(batch, head, query, key):
    return (query >= key) & (query - key < 40 + 30 * batch + head)


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_flex_attention_sees_global_indices(mesh, dim, fuse):
    query, key, value = torch.randn(3, 6, 300, 16), torch.randn(3, 3, 300, 16), torch.randn(3, 3, 300, 16)
    slopes, mask = torch.rand(6), create_block_mask(window, 3, 6, 300, 300, device="cpu")

    def attend(query, key, value):
        def biased(score, batch, head, row, column):
            return score - slopes[head] * (row - column) / 50 + batch * column / 100

        query = (
            fxshard.mark_sharding(query, mesh, tuple("x" if d == dim else None for d in range(4))) if marks else query
        )
        return flex_attention(query, key, value, biased, mask, enable_gqa=True)

    marks = False
    expected = attend(query, key, value)
    marks = True
    with fast_links():
        assert_same(compiled(attend, mesh, strict=True, fuse=fuse)(split(query, mesh, dim), key, value), expected)
    (strategy,) = (s for s in last_graph_plan().assignment.calls if len(s.inputs) > 3)
    assert strategy.share < 0.7


def test_a_shards_block_mask_lists_every_block_that_its_rows_need():
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 400), 1, 1, 900, 900, device="cpu")
    rows, columns = torch.arange(900)[:, None], torch.arange(1024)
    dense = (rows >= columns) & (rows - columns < 400)
    for start, length in ((0, 450), (450, 450), (256, 256), (890, 10)):
        tables = _local_tables(list(mask.as_tuple()[:-1]), (0, 0, start), (1, 1, length), (1, 1, 900))
        partial, full, by_columns = (_as_flags(*tables[first : first + 2])[0, 0] for first in (2, 4, 6))
        blocks = [part.view(len(part), 8, 128) for part in dense[start : start + length].split(128)]
        needed, whole = (torch.stack([test(block, (0, 2)) for block in blocks]) for test in (torch.any, torch.all))
        assert ((partial | full) >= needed).all() and (full <= whole).all() and not (partial & full).any()
        assert by_columns.equal(partial.T) and (partial | full).sum() <= needed.sum() + 2 * len(blocks)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("sums", ["itself", "by its spec"])
def test_local_map_runs_on_parts_and_is_differentiable(mesh, sums):
    shapes = []

    def block(x, up, down, scale):
        shapes.append(up.shape)
        terms = (x @ up).tanh() @ down * scale
        return differentiable.all_reduce(terms) if sums == "itself" else terms, x @ up

    out_specs = [(None, None) if sums == "itself" else [Partial()], (None, "x")]
    mapped = fxshard.local_map(block, mesh, [None, (None, "x"), ("x", None), None], out_specs)
    plain = [torch.randn(shape, requires_grad=True) for shape in ((4, 5), (5, 7), (7, 5))]
    ours = [plain[0].detach().requires_grad_(), split(plain[1], mesh, 1), split(plain[2], mesh, 1)]

    def program(x, up, down):
        result, hidden = mapped(x.sin(), up, down, 2.0)
        return result.cos().sum() + hidden.square().mean()

    hidden = plain[0].sin() @ plain[1]
    expected = (hidden.tanh() @ plain[2] * 2).cos().sum() + hidden.square().mean()
    actual = compiled(program, mesh)(*ours)
    (actual + expected).backward()
    assert_same((actual, [t.grad for t in ours]), (expected, [t.grad for t in plain]))
    assert shapes == [local(ours[1]).shape]


@pytest.mark.ranks(2)
def test_local_map_refuses_what_it_would_get_wrong(mesh):
    def summed(part):
        dist.all_reduce(total := part.sum())
        return total

    x = split(torch.arange(6.0), mesh)
    assert_same(fxshard.local_map(summed, mesh, [("x",)], ())(x), torch.tensor(15.0))
    for function, in_specs, out_specs, message in [
        (summed, [("x",)], (), "autograd does not see"),
        (torch.neg, [("x",), None], ("x",), "in_specs has 2 entries"),
        (torch.neg, [("y",)], ("x",), "argument 0"),
        (lambda part: (part, part), [("x",)], ("x",), "returns 2 tensors"),
        (lambda part: part.neg_(), [("x",)], ("x",), "writes to"),
    ]:
        with pytest.raises(fxshard.ShardingError, match=message):
            fxshard.local_map(function, mesh, in_specs, out_specs)(x.clone().requires_grad_())
