"""Helpers for tests on the null GPU."""

import collections
import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from fxshard.runtime.lockstep import Alone
from tests.null_gpu import nccl
from tests.null_gpu.stubs import counted
from tests.support import on_all_ranks


@contextlib.contextmanager
def first_rank_of(size):
    """Makes this process rank 0 of a job over ProcessGroupNCCL, whose other ranks do not exist."""
    torch.compiler.reset()
    torch.cuda.empty_cache()
    with mock.patch.object(nccl, "is_alone", True), mock.patch("fxshard.runtime.world.lockstep_of", lambda _: Alone()):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()


def on_gpu(build):
    """A model whose weights are allocated and never touched."""
    with torch.device("meta"):
        model = build()
    model.to_empty(device="cuda").tie_weights()
    return model


def steady(step, warm_ups=3):
    """The counts and the NCCL calls of a step, once compiling and the first calls' checks are over."""
    for _ in range(warm_ups):
        step()
    torch.cuda.reset_peak_memory_stats()
    nccl.calls.clear()
    return counted(step), list(nccl.calls)


def assert_all_ranks_match(calls):
    """Each rank passes its own. Other counts, dtypes or orders would hang NCCL, or corrupt what it sends."""
    by_rank = on_all_ranks(calls)
    orders = [[(call.name, call.size) for call in own if call.name not in ("send", "recv")] for own in by_rank]
    assert all(order == orders[0] for order in orders)

    collectives, transfers = collections.defaultdict(lambda: collections.defaultdict(list)), {"send": {}, "recv": {}}
    for call in (call for own in by_rank for call in own):
        if call.name in transfers:
            ends = (call.rank, call.argument) if call.name == "send" else (call.argument, call.rank)
            transfers[call.name].setdefault((call.communicator, *ends), []).append((call.count, call.dtype))
        else:
            members = collectives[call.communicator, call.size]
            members[call.rank].append((call.name, call.count, call.dtype, call.argument))
    assert transfers["send"] == transfers["recv"]
    for (_, size), members in collectives.items():
        assert list(members.values()) == [members[0]] * size
