"""Helpers for tests on the null GPU."""

import collections
import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from fxshard.distributed.watchdog import Watchdog
from fxshard.distributed.world import World
from tests.null_gpu import nccl
from tests.null_gpu.stubs import counted
from tests.support import on_all_ranks


class _AnsweringStore(dist.Store):
    """Has whatever an absent first rank would have put there, which is only NCCL's ids."""

    def set(self, key, value):
        pass

    def get(self, key):
        return bytes(128)

    def check(self, keys):
        return False


_STORE = _AnsweringStore()  # Torch does not keep it alive.


@contextlib.contextmanager
def one_rank_of(size, rank=0):
    """Makes this process one rank of a job over ProcessGroupNCCL, whose other ranks do not exist."""
    torch.compiler.reset()
    torch.cuda.empty_cache()
    with (
        mock.patch.object(nccl, "is_alone", True),
        mock.patch.object(World, "number", 0),  # It does the first rank's work too, such as planning.
        mock.patch("fxshard.distributed.world.watchdog_of", lambda _: watchdog),
    ):
        dist.init_process_group("nccl", store=_STORE, rank=rank % size, world_size=size)
        # It has no rank to wait for, but makes the digests.
        watchdog = Watchdog((rank % size,), dist.HashStore(), rank % size)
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
    queues, transfers = [], {"send": {}, "recv": {}}
    for of_rank in on_all_ranks(calls):
        queues.append(
            collections.deque(call._replace(rank=0, outstanding=0) for call in of_rank if call.name not in transfers)
        )
        for call in (call for call in of_rank if call.name in transfers):
            ends = (call.rank, call.argument) if call.name == "send" else (call.argument, call.rank)
            transfers[call.name].setdefault((call.communicator, *ends), []).append((call.count, call.dtype))
    assert transfers["send"] == transfers["recv"]

    while any(queues):  # A collective ends once it is next on all ranks of its communicator.
        heads = collections.Counter(queue[0] for queue in queues if queue)
        complete = [queue for queue in queues if queue and heads[queue[0]] == queue[0].size]
        assert complete, f"the ranks would wait for ever in {list(heads)}"
        for queue in complete:
            queue.popleft()


def assert_blocking_sends_end(calls):
    """Even if each send and receive held its rank up until the peer had reached its half of it."""
    queues = [collections.deque(of_rank) for of_rank in on_all_ranks(calls)]
    while any(queues):
        heads = [(queue, queue[0]) for queue in queues if queue]
        pairs = [
            (sender, receiver)
            for sender, send in heads
            for receiver, recv in heads
            if send._replace(name="recv", rank=send.argument, argument=send.rank, outstanding=recv.outstanding) == recv
            and send.name == "send"
        ]
        assert pairs, f"the ranks would wait for ever in {[head for _, head in heads]}"
        for queue in pairs[0]:
            queue.popleft()
