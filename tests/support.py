"""Helpers that tests of several topics share."""

import contextlib
import dataclasses
import statistics
from unittest import mock

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fxshard
from bench.meters import bytes_written
from fxshard.cost.hardware import Link, default_hardware
from fxshard.ir.graph import leaves


def compiled(function, mesh, **options):
    return torch.compile(function, backend="fxshard", options={"mesh": mesh, "fuse": False, **options})


def whole(tree):
    """Plain, detached copies of the tensors in `tree`."""
    return tree_map_only(
        torch.Tensor,
        lambda t: t.detach().full_tensor() if isinstance(t, fxshard.ShardedTensor) else t.detach().clone(),
        tree,
    )


def assert_same(actual, expected):
    torch.testing.assert_close(whole(actual), whole(expected), rtol=1e-4, atol=1e-5, equal_nan=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(whole(actual), whole(expected), rtol=0, atol=0)


def on_first_rank(function, *args, **kwargs):
    """The others wait for it."""
    dist.barrier()
    if dist.get_rank() == 0:
        with mock.patch.object(dist, "barrier"):  # Libraries would take this for a call that all ranks make.
            function(*args, **kwargs)
    dist.barrier()


def local(tensor):
    return tensor.to_local().detach() if isinstance(tensor, fxshard.ShardedTensor) else tensor


def split(tensor, mesh, dim=0):
    """A copy of `tensor` with `dim` split over all axes of `mesh`."""
    spec = [None] * tensor.ndim
    spec[dim] = mesh.mesh_dim_names
    return fxshard.mark_sharding(tensor.detach().clone().requires_grad_(tensor.requires_grad), mesh, tuple(spec))


def on_all_ranks(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def graph_plans(plan):
    return [entry.plan for entry in plan._contents.entries.values() if entry.plan]


def last_graph_plan():
    return graph_plans(fxshard.last_plan())[-1]


def collectives_of(graph_plan, backward=False):
    reshards = [move for move in graph_plan.reshards if move.is_backward == backward]
    return [step.kind for move in reshards for step in move.steps if step.kind != "local"]


def with_links(seconds, bytes_per_second=1e11, device_type="cpu"):
    link = Link.uniform(seconds, bytes_per_second)
    return dataclasses.replace(default_hardware(device_type), dispatch_seconds=0.0, links=(link,))


def assuming(hardware_of):
    """Plans for the hardware that `hardware_of` gives for a device type, so that tests do not depend on timings."""
    return mock.patch("fxshard.compiler.target.hardware_for", lambda world: hardware_of(world.device_type))


def fast_links():
    """Makes splitting pay for tiny models, as it does for real ones on real links."""
    return assuming(lambda device: with_links(1e-8, 1e11) if device == "cpu" else with_links(1e-12, 1e14, device))


def slow_arithmetic():
    """As `fast_links`, and FLOPs are all that counts, as they are at real sizes."""
    return assuming(lambda device: dataclasses.replace(with_links(1e-8, 1e11, device), flops_per_second=1e7))


def bytes_per_call(fn, args, calls=5):
    """The median, since the thread that watches the ranks sometimes writes to the store meanwhile."""
    found = []
    for _ in range(2 * calls):
        start = bytes_written()
        fn(*args)
        found.append(bytes_written() - start)
    return statistics.median_high(found[calls:])


@contextlib.contextmanager
def profiled(**settings):
    """Gives a list that holds, afterwards, the profiler's events for what really ran."""
    events = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **settings) as profile:
        yield events
    events += profile.events()


def collectives_in(events):
    return [event.name for event in events if event.name.startswith(("gloo:", "nccl:", "shm:"))]


def bytes_allocated(events):
    return sum(max(0, event.self_cpu_memory_usage) for event in events)


class LiveBytes(TorchDispatchMode):
    """The most memory that new plain tensors hold at once, and the largest. The profiler misses what gloo frees."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.largest = {}, 0, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Dynamo would otherwise run everything eagerly.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given, made = ({StorageWeakRef(s): s.nbytes() for s in storages(tree)} for tree in ((args, kwargs), result))
        self.live = {key: nbytes for key, nbytes in self.live.items() if not key.expired()}
        self.live |= {key: nbytes for key, nbytes in made.items() if key not in given}
        self.peak, self.largest = max(self.peak, sum(self.live.values())), max(self.largest, 0, *self.live.values())
        return result


def storages(tree):
    tensors = [t._store.local if isinstance(t, fxshard.ShardedTensor) else t for t in leaves(torch.Tensor, tree)]
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_meta]
