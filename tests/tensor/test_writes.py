"""Writes to sharded tensors are exact, and cost nothing extra."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fxshard
from tests.support import assert_same, bytes_allocated, bytes_per_call, collectives_in, compiled, local, profiled, split
from tests.tensor.test_state import counting_builds


@pytest.mark.core
@pytest.mark.ranks(2)
def test_adding_in_place_is_one_kernel_and_no_collective(mesh):
    def increment(t):
        t += 1

    t, program = split(torch.zeros(1000, 64), mesh), compiled(increment, mesh, fuse=True)
    memory = local(t).data_ptr()
    _, (code,) = run_and_get_code(program, t)
    code = code.split("def call(")[1].split("return")[0]
    assert len(re.findall(r"^ +cpp_fused\w*\(", code, re.MULTILINE)) == 1
    assert "c10d" not in code and "empty_strided_cpu(" not in code
    program(t)
    with profiled(profile_memory=True) as events:
        program(t)
    assert collectives_in(events) == [] and bytes_allocated(events) == 0
    assert local(t).data_ptr() == memory and torch.equal(local(t), torch.full((500, 64), 3.0))


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.sampled(3)
def test_a_compiled_optimizer_step_has_no_collective(mesh, foreach):
    plain = [torch.nn.Parameter(torch.randn(shape)) for shape in ((7, 4), (4, 6), (5,))]
    sharded = copy.deepcopy(plain)
    fxshard.mark_sharding(sharded[0], mesh, ("x", None))
    fxshard.mark_sharding(sharded[1], mesh, (None, "x"))
    for parameters in (plain, sharded):
        optimizer = torch.optim.AdamW(parameters, lr=0.1, foreach=foreach)
        step = optimizer.step if parameters is plain else compiled(optimizer.step, mesh, fuse=True, strict=True)
        for _ in range(4):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters).backward()
            with profiled() as events:
                step()
    assert collectives_in(events) == [] and fxshard.last_plan().comm_bytes == 0 and fxshard.last_plan().step_seconds > 0
    assert_same(sharded, plain)
    assert local(optimizer.state[sharded[1]]["exp_avg"]).shape == (4, 3)


HEADS, SLOTS, WIDTH = 4, 8, 16


def write_pages(cache, k, v, page, slot):
    pages = cache.view(-1, 2, SLOTS, HEADS, WIDTH)
    pages[page, 0, slot] = k
    pages[:, 1][page, slot] = v


def attend_pages(cache, q, k, v, page, slot, table, mask):
    write_pages(cache, k, v, page, slot)
    keys, values = (cache.view(-1, 2, SLOTS, HEADS, WIDTH)[table, i].flatten(0, 1).transpose(0, 1) for i in (0, 1))
    return F.scaled_dot_product_attention(q.transpose(0, 1)[None], keys[None], values[None], mask)


def paged_cache(pages, mesh, by):
    plain = torch.zeros(pages, 2 * SLOTS, HEADS, WIDTH, device=mesh.device_type)
    return plain, split(plain, mesh, {"pages": 0, "heads": 2}[by])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("by", ["heads", "pages"])
def test_a_paged_cache_through_prefill_and_decode(mesh, by):
    (plain, cache), table = paged_cache(7, mesh, by), torch.tensor([6, 1, 3])
    program, shape = compiled(attend_pages, mesh, strict=True), local(cache).shape
    for positions in (torch.arange(14), *torch.arange(14, 18).split(1)):
        q, k, v = torch.randn(3, len(positions), HEADS, WIDTH).clone().unbind()
        args = (
            q,
            k,
            v,
            table[positions // SLOTS],
            positions % SLOTS,
            table,
            torch.arange(3 * SLOTS) <= positions[:, None],
        )
        assert_same((program(cache, *args), cache), (attend_pages(plain, *args), plain))
    assert local(cache).shape == shape != plain.shape


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("by", ["heads", "pages"])
@pytest.mark.sampled(3)
def test_the_cost_of_a_write_does_not_grow_with_the_cache(mesh, by, fuse):
    costs = []
    for pages in (32, 512):
        torch.compiler.reset()
        (plain, cache), program = paged_cache(pages, mesh, by), compiled(write_pages, mesh, fuse=fuse)
        args = (
            torch.randn(2, HEADS, WIDTH),
            torch.randn(2, HEADS, WIDTH),
            torch.tensor([pages - 1, 2]),
            torch.tensor([3, 0]),
        )
        sent = bytes_per_call(program, (cache, *args))
        with profiled(profile_memory=True) as events:
            program(cache, *args)
        costs.append((sent, bytes_allocated(events)))
        write_pages(plain, *args)
        assert_same(cache, plain)
    assert costs[0] == costs[1] and costs[0][0] == 0 and costs[0][1] < 8192, costs


LOCAL_WRITES = {
    "index_copy_": lambda x, rows: x.index_copy_(0, rows, torch.ones(3, 256)),
    "index_add_": lambda x, rows: x.index_add_(0, rows, torch.ones(3, 256)),
    "scatter_": lambda x, rows: x.scatter_(0, rows[None], 2.0),
    "row": lambda x, rows: x[700].mul_(3).add_(x[701]),
    "window": lambda x, rows: x[510:514, ::2].add_(1),
    "transposed": lambda x, rows: x.t().__setitem__((slice(None), rows), 1.0),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", LOCAL_WRITES)
def test_small_writes_neither_send_nor_copy_the_shard(mesh, name):
    plain, rows = torch.randn(1024, 256), torch.tensor([1023, 4, 512])
    x = split(plain, mesh)
    for program in (compiled(LOCAL_WRITES[name], mesh), LOCAL_WRITES[name]):
        for _ in range(3):
            LOCAL_WRITES[name](plain, rows)
            with profiled(profile_memory=True) as events:
                program(x, rows)
        assert collectives_in(events) == [] and bytes_allocated(events) < local(x).nbytes / 16
        assert_same(x, plain)


@pytest.mark.core
@pytest.mark.ranks(2)
def test_aliasing_selects_a_specialization_only_if_the_graph_writes(mesh):
    def update(a, b):
        return a.add_(1) * b

    def pairs(x, y):
        return [(x[:4], y[:4]), (x[:4], x[2:6]), (x[:4], x[3:7]), (x[:4], x[2:6]), (y[1:5], x[:4])]

    for program, specializations in ((update, 3), (torch.mul, 1)):
        actual, expected = ([torch.arange(24.0).view(8, 3), torch.ones(8, 3)] for _ in range(2))
        sharded = compiled(lambda a, b, program=program: program(a, b), mesh)
        with counting_builds() as builds:
            assert_same([sharded(*args) for args in pairs(*actual)], [program(*args) for args in pairs(*expected)])
        assert_same(actual, expected)
        assert builds.call_count == specializations


@pytest.mark.core
@pytest.mark.ranks(2)
def test_many_views_of_one_tensor_do_not_use_up_dynamos_recompiles(mesh):
    plain = torch.randn(12, 4)
    x, program = split(plain, mesh), compiled(lambda row: row.mul_(2), mesh)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True), counting_builds() as builds:
        for row in range(12):
            program(x[row])
        with torch.inference_mode():
            program(x[3])
    plain[3] *= 2
    assert_same(x, plain * 2)
    assert builds.call_count == 13


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_split", [False, True])
def test_what_eager_rejects_is_rejected_with_nothing_changed(mesh, is_split):
    place = (lambda t: split(t, mesh)) if is_split else torch.clone
    plain = torch.randn(6, 4)
    x, other, leaf = place(plain), place(plain), place(plain).requires_grad_()
    for program, args, message in [
        (lambda a, b: (a.add_(1), b.add_(1)), (other, leaf), "leaf Variable"),
        (lambda a, b: (a.add_(1), b.add_(1)), (other, leaf[1:]), "leaf Variable"),
        (lambda a, b: (a.add_(1), b.mul_(2)), (other, x[:1].expand(3, 4)), "more than one element"),
        (lambda a, b: (a.add_(1), b[1:].add_(b[:-1])), (other, x), "some elements of the input"),
        (lambda a, b: a.copy_(b), (x[1:], x[:-1]), "some elements of the input"),
    ]:
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match=message):
            compiled(program, mesh)(*args)
        assert_same([x, other, leaf], [plain] * 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, True])
def test_an_index_out_of_range_is_an_error_on_every_rank(mesh, fuse):
    x = split(torch.zeros(6, 4), mesh)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(lambda t, rows: t.__setitem__(rows, 1.0), mesh, fuse=fuse)(x, torch.tensor([1, 6]))


@pytest.mark.ranks(2)
def test_a_large_plain_tensor_is_sharded_only_without_live_views(mesh):
    def update(cache, new):
        cache.add_(new)

    new, program = split(torch.ones(1024, 512), mesh), compiled(update, mesh)
    free, viewed = torch.zeros(1024, 512), torch.zeros(1024, 512)
    view = viewed[1000]
    program(free, new)
    program(viewed, new)
    assert local(free).shape == (512, 512) and type(viewed) is torch.Tensor
    assert_same([free, view], [torch.ones(1024, 512), torch.ones(512)])
