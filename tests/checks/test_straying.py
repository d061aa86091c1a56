"""Ranks that feed different values into one program, once the checks of the first calls are over."""

import collections
import contextlib
import logging
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fxshard
from fxshard.checks.digests import digests
from fxshard.checks.ledger import Ledger, ledger_of
from fxshard.distributed.world import world_for
from tests import straying
from tests.conftest import POOL
from tests.fuzz import draw_cases
from tests.programs import Case
from tests.support import assert_same, collectives_in, compiled, local, on_all_ranks, profiled, split
from tests.workflows.test_launch import torchrun

pytestmark = pytest.mark.core


def mlp(mesh, width=10):
    model = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 40))
    for layer in model[::2]:
        fxshard.mark_sharding(layer.weight, mesh, ("x", None))
    return model


def settle(mesh):
    ledger_of(world_for(mesh, torch.device("cpu"))).settle()


def assert_noticed(mesh, step, message, within=10):
    """`step` takes how far this rank strays."""
    for _ in range(12):
        step(0)
    done = 0
    with pytest.raises(fxshard.ShardingError, match=message):
        for done in range(within):  # noqa: B007
            step(int(dist.get_rank() == 1))
    assert len(set(on_all_ranks(done))) == 1
    with contextlib.suppress(fxshard.ShardingError):
        settle(mesh)


def slips(mesh):
    model, x, other, table = mlp(mesh), torch.randn(8, 6), mlp(mesh), split(torch.randn(8, 6), mesh)
    run, run_other = compiled(model, mesh), compiled(other, mesh)
    norm = nn.BatchNorm1d(40).eval()
    normed, optimizer = compiled(nn.Sequential(model, norm), mesh), torch.optim.AdamW(model.parameters())
    tokens, large = torch.arange(3000), torch.randn(600, 512)
    lookup = compiled(lambda tokens: model[0].weight[tokens % 10].sum(), mesh)
    with_large = compiled(lambda x: model(x).sum() + large.sum(), mesh)
    array = np.ones(5000, dtype=np.float32)
    with_array = compiled(lambda x: model(x).sum() + torch.from_numpy(array).sum(), mesh)
    op_by_op = compiled(lambda x: model(x).sum() + x.t_().t_().sum(), mesh)

    def train(rate):
        run(x).sum().backward()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    def step_with(kind=torch.optim.Adam, **settings):
        run(x).sum().backward()
        kind([model[0].weight], **settings).step()

    def count_steps(far):
        train(1e-3)
        optimizer.state[model[0].weight]["step"] += far

    def draw(far):
        table.normal_(generator=torch.Generator().manual_seed(far)).sum()

    def one_token(far):
        tokens[1234] = 1234 + far
        lookup(tokens)

    def write(tensor, far):
        tensor.detach()[1].add_(0.01 * far)

    return {
        "input": (lambda far: run(x + 1e-3 * far), "input .* differs between ranks 0 and 1"),
        "order of rows": (lambda far: run(x.roll(far, 0)), "input .* differs"),
        "one token": (one_token, "input tokens differs"),
        "gradient": (lambda far: run(x).chunk(2)[far].square().mean().backward(), "the gradient of an output differs"),
        "buffer": (lambda far: (write(norm.running_mean, far), normed(x)), "running_mean differs"),
        "buffer's data": (lambda far: (write(norm.running_mean.data, far), normed(x)), "running_mean differs"),
        "whole weight": (lambda far: (write(model[2].bias, far), run(x)), "2.bias differs"),
        "sharded weight": (lambda far: (far and model[0].weight.detach().neg_(), run(x)), "0.weight differs"),
        "large tensor": (lambda far: (large.mul_(1 + far), with_large(x)), "large differs"),
        "array": (lambda far: (np.add(array, far, out=array), with_array(x)), "array.* differs"),
        "other weights": (lambda far: (run(x), run_other(x), (run, run_other)[far](x)), "0.weight differs"),
        "learning rate": (lambda far: train(1e-3 * (1 + far)), "the optimizer's lr differs"),
        "switch": (lambda far: step_with(maximize=bool(far)), "the optimizer's maximize differs"),
        "NumPy's rate": (lambda far: step_with(lr=np.float32(1e-3 * (1 + far))), "the optimizer's lr differs"),
        "optimizer": (lambda far: step_with((torch.optim.Adam, torch.optim.Adamax)[far]), "differs"),
        "count of steps": (count_steps, "the optimizer's count of steps differs"),
        "generator": (draw, "a sharded tensor differs"),
        "eager operand": (lambda far: (table * (x + far)).sum(), "a plain operand differs .* runs mul"),
        "eager number": (lambda far: (table * (1.0 + far)).sum(), "a number differs"),
        "eager rows": (lambda far: table[:, far].sum(), "a sharded tensor differs"),
        "eager gradient": (
            lambda far: (model[0].weight.full_tensor() * (1 + far)).sum().backward(),
            "a gradient differs",
        ),
        "graph op by op": (lambda far: op_by_op(x + far), "differs"),
    }


@pytest.mark.ranks(2, slow=[3])
def test_each_slip_is_an_error_on_every_rank_within_a_few_steps(mesh):
    for name in slips(mesh):
        torch.compiler.reset()
        torch.manual_seed(0)
        print(name)
        assert_noticed(mesh, *slips(mesh)[name])


@pytest.mark.ranks(2)
def test_rounding_and_what_one_rank_does_by_itself_pass(mesh):
    model, x, rank = mlp(mesh), torch.randn(8, 6), dist.get_rank()
    run, optimizer = compiled(model, mesh), torch.optim.AdamW(model.parameters())
    for _ in range(12):
        (run(x * (1 + 2e-7 * rank)) * (1 + 1e-5 * rank)).sum().backward()
        optimizer.step()
        if rank:
            local(model[0].weight * torch.rand(6) * 0.3)
        local(model[0].weight).mul_(1 + rank)  # A rank's own part is its own affair.
    settle(mesh)


@pytest.mark.ranks(2)
def test_the_check_sends_no_collective_and_first_keeps_its_meaning(mesh):
    model, x, sent = mlp(mesh), torch.randn(8, 6), {}
    for mode in ("auto", "first"):
        run = compiled(model, mesh, check_inputs=mode)
        for _ in range(8):
            run(x)
        with profiled() as events:
            for _ in range(12):
                run(x + dist.get_rank() * (mode == "first"))
        sent[mode] = collectives_in(events)
    assert sent["auto"] == sent["first"] != []


@pytest.mark.ranks(2)
def test_always_raises_in_the_very_backward(mesh):
    model = mlp(mesh)
    output = compiled(model, mesh, check_inputs="always")(torch.randn(8, 6))
    with pytest.raises(fxshard.ShardingError, match="the gradient of an output differs"):
        output.chunk(2)[dist.get_rank()].sum().backward()
    assert model[0].weight.grad is None


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["save", "async_save", "full_state_dict", "full_tensor"])
def test_nothing_is_saved_after_a_stray_last_step(mesh, how, tmp_path):
    model, x = mlp(mesh), torch.randn(8, 6)
    run = compiled(model, mesh)
    for step in range(5):
        run(x + dist.get_rank() * (step == 4))
    with pytest.raises((fxshard.ShardingError, dcp.CheckpointException), match=r"input .* differs"):
        if how == "full_tensor":
            model.state_dict()["0.weight"].full_tensor()
        elif how == "full_state_dict":
            fxshard.full_state_dict(model)
        else:
            getattr(dcp, how)(model.state_dict(), checkpoint_id=tmp_path)
    assert not list(tmp_path.glob("*.distcp"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["save", "full_state_dict"])
def test_nor_are_whole_weights(mesh, how, tmp_path):
    model, x = nn.Linear(6, 4), split(torch.randn(8, 6), mesh)
    run = compiled(lambda x: model(x).sum(), mesh)
    for step in range(5):
        (run(x) * (1 + dist.get_rank() * (step == 4))).backward()
    assert not isinstance(model.weight, fxshard.ShardedTensor)
    with pytest.raises(fxshard.ShardingError, match="the gradient of an output differs"):
        dcp.save(model.state_dict(), checkpoint_id=tmp_path) if how == "save" else fxshard.full_state_dict(model)


@pytest.mark.ranks(2)
def test_many_whole_weights_take_turns_and_all_are_looked_at_before_saving(mesh):
    model, x = nn.Sequential(mlp(mesh), *(nn.LayerNorm(40) for _ in range(12))), torch.randn(8, 6)
    run = compiled(model, mesh)

    def step(far):
        model[5].bias.detach().add_(far * 0.1)
        run(x).sum().backward()

    with mock.patch("fxshard.checks.calls.digests", wraps=digests) as made:
        assert_noticed(mesh, step, "5.bias differs", within=16)
    assert max(len(call.args[0]) for call in made.call_args_list[4:]) <= 8
    model[5].bias.detach().zero_()
    step(0)
    model[7].weight.detach().add_(dist.get_rank())
    with pytest.raises(fxshard.ShardingError, match=r"7\.weight differs"):
        fxshard.full_state_dict(model)


@pytest.mark.ranks(2)
def test_a_long_stretch_of_ops_that_send_nothing_is_still_compared(mesh):
    tensor = split(torch.zeros(4), mesh)
    with mock.patch("fxshard.checks.ledger._MOST_LOCAL_KEYS", 16):
        for step in range(100):
            tensor.add_(1.0 + dist.get_rank() * (step == 3))
        assert len(ledger_of(world_for(mesh, torch.device("cpu")))._open.local) <= 17
    with pytest.raises(fxshard.ShardingError, match="runs many ops"):
        settle(mesh)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (5,), (33,), (3, 70001)])
def test_a_digest_follows_the_values_and_not_the_strides(dtype, shape):
    tensor = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    changed = tensor.clone()
    changed.view(-1)[-1] = ~changed.view(-1)[-1] if dtype == torch.bool else changed.view(-1)[-1] + 5000
    digest, of_strided, of_changed = digests([tensor, torch.stack([tensor, tensor], -1)[..., 0], changed])
    assert digest.checksum == of_strided.checksum and not digest.is_close_to(of_changed)


def test_digests_of_extreme_values():
    mask = torch.full((64, 64), torch.finfo(torch.float32).min).triu(1)
    odd = torch.tensor([torch.nan, torch.inf, 1.0]).repeat(20)
    seeds = torch.full((40,), 1 << 62)
    for tensor, other in [(mask, mask.triu(2)), (odd, odd.roll(1)), (odd[:3], odd[1:4]), (seeds, seeds + 1)]:
        digest, same, different = digests([tensor, tensor.clone(), other])
        assert digest.is_close_to(same) and not digest.is_close_to(different)


LAST_CALL = """
import os, torch, fxshard
torch.manual_seed(0)
model, x = torch.nn.Linear(6, 4), torch.randn(8, 6)
fxshard.mark_sharding(model.weight, {"x": 2}, ("x", None))
run = torch.compile(model, backend="fxshard", options={"fuse": False, "hardware": "cpu"})
for step in range(5):
    run(x + int(os.environ["RANK"]) * (step == 4))
torch.distributed.destroy_process_group()
"""


def test_a_job_whose_last_call_strays_exits_with_an_error(tmp_path):
    with pytest.raises(AssertionError, match=r"fxshard: input .* differs between ranks"):
        torchrun(sys.executable, LAST_CALL, tmp_path)


def stray_cases(count):
    pairs = ((case, straying.draw_stray(case, 0)) for case in draw_cases(count, number=1, meshes=[(2,)]))
    return [pair for pair in pairs if pair[1].kind != "control flow" and straying.is_defined(*pair)]


def test_random_programs_that_stray_end_in_an_error_or_in_eagers_result():
    endings = collections.Counter(straying.run(POOL, *pair) for pair in stray_cases(8))
    assert endings["fxshard's error"] >= 3


def test_a_rank_that_makes_one_call_more_is_noticed_wherever_its_window_ends():
    source = "def program(x):\n    x.add_(1)\n    return []"
    for calls in (3, 4):
        case = Case(((4,),), (((),),), (("b[0]",),) * calls, source, (False,), (2,), "ilp", 0)
        assert straying.run(POOL, case, straying.Stray("control flow", 1, calls - 1, 1)) == "fxshard's error"


def test_those_programs_notice_a_missing_check():
    POOL.run((2,), __name__, "find_a_wrong_result", {"pairs": [p for p in stray_cases(16) if p[1].kind != "buffer"]})


def find_a_wrong_result(pairs):
    with mock.patch.object(Ledger, "_read", return_value=None):
        for case, stray in pairs:
            torch.compiler.reset()
            try:
                straying.check(case, stray)
                is_wrong = False
            except (AssertionError, straying.Noticed) as error:
                is_wrong = "not close" in str(error)
            if any(on_all_ranks(is_wrong)):
                return
    pytest.fail("no result was wrong")


@pytest.mark.ranks(2, 3)
def test_a_programs_own_collectives_see_the_whole_tensor(mesh):
    plain, ranks = torch.arange(14.0).view(7, 2), dist.get_world_size()
    tensor = split(plain, mesh)
    with mock.patch.object(logging.getLogger("fxshard"), "warning"):
        dist.all_reduce(tensor, async_op=True).wait()
        assert_same(tensor, plain * ranks)
        dist.all_reduce(tensor[:, 1], dist.ReduceOp.MAX)
        dist.broadcast(tensor, 1)
        assert_same(tensor, plain * ranks)
        gathered = [torch.empty(7, 2) for _ in range(ranks)]
        dist.all_gather(gathered, tensor)
        assert_same(gathered, [plain * ranks] * ranks)
        assert local(tensor).shape[0] < 7

        def averaged(x):
            dist.all_reduce(x)
            return x / ranks

        assert_same(compiled(averaged, mesh)(split(plain, mesh)), plain)
        with pytest.raises(fxshard.ShardingError, match="Receive into a plain tensor"):
            dist.scatter(tensor, [plain + rank for rank in range(ranks)] if dist.get_rank() == 0 else None, 0)
    with pytest.raises(fxshard.ShardingError, match="to_local"):
        dist.send(tensor, (dist.get_rank() + 1) % ranks)
    for share in (torch.from_dlpack, torch.utils.dlpack.to_dlpack):
        with pytest.raises(RuntimeError, match=r"to_local|data pointer"):
            torch.from_dlpack(share(tensor)).sum()
