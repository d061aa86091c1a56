"""The choice of symmetric memory, and the graphs that use it. NCCL stands in for its ops, which need real peers."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
import torch.nn.functional as F

import fxshard
from fxshard.compiler import cache, symmetric_verdicts
from fxshard.distributed import transport
from fxshard.distributed.transport import Thresholds, symmetric_memory
from fxshard.distributed.world import world_for
from fxshard.selfcheck import symmetric_memory as trial
from tests.cuda.interpret.test_values import on_cpu, on_gpus
from tests.cuda.support import assert_all_ranks_match
from tests.null_gpu import nccl
from tests.support import assert_same, compiled, fast_links, split


@contextlib.contextmanager
def tried(mesh, fault=None, is_checked=True):
    """Gives the group's transport, and the mock of the one-shot all-reduce."""

    def one_shot(term, op, group, total):
        dist.all_reduce(total.copy_(term), group=mesh.get_group())
        total.view(-1)[-1] += fault == "wrong" and mesh.get_rank() == 1

    def buffer(nbytes):
        if fault == "no memory" and mesh.get_rank() == 1:
            raise RuntimeError("CUDA driver error")
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")

    def seconds(way):
        is_symmetric = way.__name__ in ("fused", "in_one_shot")
        return 1.0 if is_symmetric == (fault == "slow") else 0.5 + 0.5 * (fault == "level")

    world, summing = world_for(mesh, torch.device("cuda")), mock.Mock(wraps=one_shot)
    stand_ins = {"_seconds": seconds, "nvlink_peers": lambda: set() if fault == "no link" else {0, 1}}
    with (
        mock.patch.multiple(trial, _ONE_SHOT_BYTES=(64, 4096), _WIDTH=16, _ROWS=(2,), **stand_ins),
        mock.patch.multiple(symmetric_verdicts, symmetric_buffer=buffer, rendezvous=mock.Mock()),
        mock.patch.object(symmetric_memory, "symmetric_ops", lambda: mock.Mock(one_shot_all_reduce_out=summing)),
        mock.patch.dict(transport._TRANSPORTS),
        mock.patch("fxshard.cost.model._flops_in_tiles", lambda *_: 0.0),  # Any part of these products is one tile.
        symmetric._test_mode(),
    ):
        if is_checked:
            assert trial.try_it(world).note.startswith("used" if fault in (None, "wrong") else "not used")
            summing.reset_mock()
        symmetric_verdicts.adopt_symmetric_memory(world)
        assert not summing.call_count  # A job tries nothing.
        yield transport.transport_of(world.rank.group_names[0], is_cpu=False), summing


@on_gpus
@pytest.mark.parametrize("fault", [None, "wrong", "slow", "level", "no link", "no memory"])
def test_it_serves_only_where_it_is_right_and_faster(mesh, fault):
    expected = {None: Thresholds(4096, 128, 128), "wrong": Thresholds(0, 128, 128)}.get(fault, Thresholds())
    with tried(mesh, fault) as (link, one_shot):
        assert link.thresholds == expected
        for count in (8, 7, 2048):  # Only the first is small and aligned.
            assert transport.wait_tensor(link.all_reduce(torch.ones(count).cuda())).tolist() == [2] * count
        assert one_shot.call_count == (fault is None)


@on_gpus
def test_a_job_uses_nccl_where_fxshard_check_has_not_run(mesh):
    with tried(mesh, is_checked=False) as (link, _):
        assert type(link) is transport.Transport and not symmetric_verdicts.rendezvous.called


@on_gpus
def test_a_trial_that_hangs_ends_the_check_and_revokes_the_verdict(mesh):
    def hang(_):
        ended.wait(30)
        raise SystemExit(1)

    world, ended = world_for(mesh, torch.device("cuda")), threading.Event()
    with tried(mesh), mock.patch.object(trial, "_SECONDS", 0.1), mock.patch.object(trial._Trial, "thresholds", hang):
        with mock.patch("os._exit", lambda status: ended.set()), pytest.raises(SystemExit):
            trial.try_it(world)
        assert ended.is_set() and cache.recall(symmetric_verdicts.verdict_key(world, 0)) == Thresholds()


def watched(name):
    return mock.patch.object(symmetric, name, wraps=getattr(symmetric, name))


class SequenceParallel(torch.nn.Module):
    def __init__(self, mesh, dim):
        super().__init__()
        self.mesh, self.spec = mesh, ("x", None, None) if dim == 0 else (None, "x", None)
        self.gate, self.up, self.down = (
            torch.nn.Linear(*sizes, bias=False) for sizes in ((16, 32), (16, 32), (32, 16))
        )

    def forward(self, x):
        y = self.down(F.silu(self.gate(x)) * self.up(x))
        return x + (y if self.mesh is None else fxshard.mark_sharding(y, self.mesh, self.spec))


@on_gpus
@pytest.mark.parametrize("dim", [0, 1])
def test_products_fuse_with_their_collectives_and_equal_eager(mesh, dim):
    model, x = SequenceParallel(None, dim), torch.randn(2, 4, 16, requires_grad=True)
    on_gpu, part = copy.deepcopy(model).cuda(), split(x.detach().cuda().requires_grad_(), mesh, dim)
    on_gpu.mesh, pins = mesh, {"down.weight": (None, "x"), "*.weight": ("x", None)}
    with (
        tried(mesh),
        fast_links(),
        watched("_fused_all_gather_matmul_fallback") as gather,
        watched("_fused_matmul_reduce_scatter_fallback") as scatter,
    ):
        nccl.calls.clear()
        result = compiled(on_gpu, mesh, fuse=True, shardings=pins)(part)
        assert [len(call.args[1]) for call in gather.call_args_list] == [2] and scatter.call_count == 1, (
            fxshard.last_plan().code()
        )
        result.square().sum().backward()
    assert_all_ranks_match(list(nccl.calls))
    (expected := model(x)).square().sum().backward()
    gradients = ([tensor.grad for tensor in (x, *module.parameters())] for x, module in ((part, on_gpu), (x, model)))
    assert_same(on_cpu([result, next(gradients)]), [expected, next(gradients)])


@on_gpus
def test_generated_code_sums_in_one_shot(mesh):
    x, w = torch.randn(4, 1 << 16), torch.randn(1 << 16, 4) / 256  # Gathering these would take longer.
    function = compiled(lambda x, w: (x @ w).tanh(), mesh, fuse=True, hardware="h100")
    with tried(mesh) as (_, one_shot):
        assert_same(on_cpu(function(split(x.cuda(), mesh, 1), split(w.cuda(), mesh))), (x @ w).tanh())
        assert one_shot.call_count == 1
