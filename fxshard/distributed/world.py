"""Process groups for a mesh, and helpers to gather or broadcast Python objects across its ranks."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fxshard._torch.ambient import Neutral
from fxshard.distributed import transport
from fxshard.distributed.ending import destroy_at_exit, guard_endings
from fxshard.distributed.launch import (
    Hosts,
    backend_names,
    gloo_connecting_late,
    gpu_name,
    join,
    shared_gpu_message,
    uses_nccl,
)
from fxshard.distributed.naming import user_line
from fxshard.distributed.pieces import Rank
from fxshard.distributed.watchdog import Alone, Watchdog, watchdog_of
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.layout_table import dtype_name
from fxshard.job import per_job
from fxshard.layout import Layout, Mesh

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class World:
    device_mesh: DeviceMesh | None  # None outside `torchrun`.
    device_type: str
    rank: Rank
    ranks: tuple[int, ...]  # Global ranks, in the mesh's row-major order.
    gpu: int | None = None  # The index of this rank's.

    @staticmethod
    def described(mesh: Mesh, device_type: str) -> World:
        """Returns a world for a lone process that plays the first rank. Each axis's name stands in for its group's."""
        return World(None, device_type, Rank(mesh, (0,) * mesh.ndim, mesh.names), (0,))

    @property
    def mesh(self) -> Mesh:
        return self.rank.mesh

    @property
    def number(self) -> int:
        """This rank's place in the mesh's row-major order."""
        return sum(offset * math.prod(self.mesh.shape[axis + 1 :]) for axis, offset in enumerate(self.rank.coordinate))

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type) if self.gpu is None else torch.device(self.device_type, self.gpu)

    @property
    def ranks_on_host(self) -> int:
        """The most that share one host, those outside the mesh included where the launcher tells."""
        return max(self.watchdog.hosts.most_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))

    def neutral(self) -> Neutral:
        """Returns a context for fxshard's own work, in which this rank's GPU is the current one in any thread."""
        return Neutral(self.gpu)

    @functools.cached_property
    def watchdog(self) -> Watchdog | Alone:
        return Alone() if self.device_mesh is None else watchdog_of(self.ranks)

    def replicated(self, shape: tuple[int, ...]) -> Layout:
        return Layout.replicated(shape, self.mesh.ndim)

    def matches(self, other: World) -> bool:
        """Returns whether a layout means the same in both. Axis names may differ."""
        if self is other:
            return True
        return (self.device_type, self.mesh.shape, self.ranks) == (other.device_type, other.mesh.shape, other.ranks)

    def _groups(self) -> list[dist.ProcessGroup]:
        """Returns the axes' groups, innermost first. A part of a larger mesh has no group of all its ranks."""
        axes = [axis for axis, size in enumerate(self.mesh.shape) if size > 1]
        return [self.device_mesh.get_group(axis) for axis in reversed(axes) if self.device_mesh is not None]

    def new_host_group(self) -> dist.ProcessGroup:
        """Returns a new gloo group of all these ranks, which must call this together."""
        is_part = len(self.ranks) < dist.get_world_size()
        return dist.new_group(sorted(self.ranks), backend="gloo", use_local_synchronization=is_part)

    @functools.cached_property
    def _host_group(self) -> dist.ProcessGroup:
        return self.new_host_group()

    def gather_on_host(self, mine: _Result, what: str) -> list[_Result]:
        """Does what `gather` does, without waiting for a GPU."""
        if self.device_type == "cpu" or self.mesh.size == 1:
            return self.gather(mine, what)
        parts: list[Any] = [None] * self.mesh.size
        with self.watchdog.step(what, user_line()), self.neutral(), torch.inference_mode(False):
            dist.all_gather_object(parts, mine, group=self._host_group)
        return list(map(dict(zip(sorted(self.ranks), parts, strict=True)).__getitem__, self.ranks))

    def gather(self, mine: _Result, what: str, detail: Callable[[], str] = str, meets: bool = False) -> list[_Result]:
        """Returns every rank's object, in the order of `ranks`. `what` and `detail` complete "rank 0 ..." in errors."""
        gathered = [mine]
        # The backend's own threads write to the buffers.
        with self.watchdog.step(what, user_line(), detail, meets=meets), self.neutral(), torch.inference_mode(False):
            for group in self._groups():
                parts: list[Any] = [None] * group.size()
                dist.all_gather_object(parts, gathered, group=group)
                gathered = [item for part in parts for item in part]
        return gathered

    def require_alike(self, mine: object, what: str, remedy: str) -> None:
        reports = self.gather(mine, f"compares {what}")
        for rank, report in zip(self.ranks, reports, strict=True):
            if report != reports[0]:
                raise ShardingError(f"{what} differs between ranks {self.ranks[0]} and {rank}. {remedy}")

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the first rank's values of a tensor that has one shape on all."""
        what = f"takes the first rank's {dtype_name(tensor.dtype)}{list(tensor.shape)}"
        with self.watchdog.step(what, user_line()), self.neutral(), torch.inference_mode(False):
            copy = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
            for group in self._groups():
                dist.broadcast(copy.view(-1).view(torch.uint8), group=group, group_src=0)
        return copy.to(tensor.device)

    def from_first_on_host(self, data: torch.Tensor) -> torch.Tensor:
        """Returns a few of the first rank's bytes without waiting for a GPU. The first rank waits for nobody."""
        if self.device_type == "cpu":
            return self.from_first(data)
        with self.watchdog.step(f"takes the first rank's {len(data)} bytes", user_line()):
            return torch.frombuffer(bytearray(self.watchdog.from_first(data.numpy().tobytes())), dtype=torch.uint8)

    def together(
        self,
        what: str,
        work: Callable[[], _Result],
        share: Callable[[_Result], Any] = lambda _: None,
        is_brief: bool = False,
    ) -> tuple[_Result, list[Any]]:
        """Runs `work`, which must not communicate, and raises on every rank if it fails on any.

        Returns its result, and what `share` makes of each rank's. Ranks that are done wait on the host, unless the
        work `is_brief` and a round trip to the store would cost more.
        """
        try:
            with self.watchdog.working():
                result = work()
                shared = share(result)
        except Exception as error:
            self.gather((f"{type(error).__name__}: {error}", None), f"is done with {what}", meets=not is_brief)
            raise
        reports = self.gather((None, shared), f"is done with {what}", meets=not is_brief)
        for rank, (problem, _) in zip(self.ranks, reports, strict=True):
            if problem is not None:
                raise ShardingError(f"{what} failed on rank {rank}: {problem}")
        return result, [item for _, item in reports]


@per_job
def _worlds() -> dict[Any, tuple[Any, World]]:
    return {}


def world_for(mesh: DeviceMesh | Mesh | None, device: torch.device) -> World:
    """Returns the world of `mesh`, or of all ranks for None. Under a launcher it makes any missing group."""
    device = torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device
    with Neutral(), torch.inference_mode(False):
        world = _given_world(mesh, device) if isinstance(mesh, DeviceMesh) else _whole_world(mesh, device)
    if device.type == "cuda" and world.gpu not in (None, device.index):
        raise UsageError(
            f"rank {dist.get_rank()} has its part of the mesh {world.mesh} on {world.device}, but this tensor is on "
            f"{device}. Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) in each thread, before .cuda()."
        )
    return world


def _given_world(mesh: DeviceMesh, device: torch.device) -> World:
    if id(mesh) not in _worlds():
        if mesh.get_coordinate() is None:
            raise UsageError(f"mesh: rank {dist.get_rank()} is not in {mesh}. Use a mesh only on its own ranks.")
        if mesh.device_type == "cuda":
            device = device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
            _claim_gpu(device, tuple(mesh.mesh.flatten().tolist()), backend_names(mesh.get_group(0)).get("cuda", ""))
        _worlds()[id(mesh)] = mesh, _bind(mesh, device)
    return _worlds()[id(mesh)][1]


def _whole_world(mesh: Mesh | None, device: torch.device) -> World:
    if join(device):
        destroy_at_exit(_worlds().clear)
    ranks = tuple(range(dist.get_world_size() if dist.is_initialized() else 1))
    watchdog, size = _watchdog(ranks), len(ranks)
    mesh = mesh or _default_mesh(size, watchdog.hosts)
    key, group = (mesh, device.type), dist.group.WORLD
    if is_new := key not in _worlds() or _worlds()[key][0] is not group:
        with watchdog.step(f"makes the mesh {mesh} of {device.type} devices", user_line()):
            pass
    if mesh.size != size:
        remedy = f"Start {mesh.size} ranks with torchrun, or give axis sizes that multiply to {size}."
        raise UsageError(f"mesh: {mesh} needs {mesh.size} ranks, but the job has {size}. {remedy}")
    if is_new and not dist.is_initialized():
        _worlds()[key] = group, World(None, device.type, Rank(mesh, (0,) * mesh.ndim, ()), (0,))
    elif is_new:
        if device.type == "cuda":
            _claim_gpu(device, ranks, backend_names().get("cuda", "nccl"))
        _worlds()[key] = group, _bind(_device_mesh(mesh, device.type), device)
    return _worlds()[key][1]


def _watchdog(ranks: tuple[int, ...]) -> Watchdog | Alone:
    if uses_nccl():
        guard_endings()  # Ahead of the watchdog, whose own handler at exit then runs first.
    return watchdog_of(ranks)


def _claim_gpu(device: torch.device, ranks: tuple[int, ...], backend: str) -> None:
    """Refuses ranks that share a GPU, before NCCL would. Then makes it current, for the program's own collectives."""
    if isinstance(watchdog := _watchdog(ranks), Watchdog) and "nccl" in backend:
        mine = (gpu_name(device.index), device.index, torch.cuda.device_count())
        if fault := watchdog.summarised("names its GPU", mine, functools.partial(shared_gpu_message, watchdog.ranks)):
            raise UsageError(fault)
    torch.cuda.set_device(device)


def _device_mesh(mesh: Mesh, device_type: str) -> DeviceMesh:
    """Makes a `DeviceMesh`. It adds gloo for CPUs where a bare `init_process_group()` has given NCCL alone."""
    backends: Any = None
    if device_type in ("cpu", "cuda") and device_type not in backend_names():
        backends = dict.fromkeys(range(mesh.ndim), dist.get_default_backend_for_device(device_type))
    with gloo_connecting_late(device_type == "cuda" and uses_nccl()):
        return init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.names, backend_override=backends)


def _default_mesh(size: int, hosts: Hosts) -> Mesh:
    if hosts.is_even and 1 < hosts.most_ranks < size:
        return Mesh((size // hosts.most_ranks, hosts.most_ranks), ("host", "rank"))
    return Mesh((size,), ("rank",))


def shape_of(mesh: DeviceMesh | Mesh) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    return Mesh(tuple(mesh.shape), mesh.mesh_dim_names or tuple(map(str, range(mesh.ndim))))


def _bind(device_mesh: DeviceMesh, device: torch.device) -> World:
    coordinate, ranks = device_mesh.get_coordinate() or (), tuple(device_mesh.mesh.flatten().tolist())
    axes = range(device_mesh.ndim)
    groups = [device_mesh.get_group(axis) for axis in axes]
    if any(group.rank() != index for group, index in zip(groups, coordinate, strict=True)):
        raise UsageError(f"mesh: the ranks of {device_mesh} do not increase along each axis. Sort them.")
    for group in groups:
        transport.register(group)
    rank = Rank(shape_of(device_mesh), tuple(coordinate), tuple(group.group_name for group in groups))
    _watchdog(ranks)
    return World(
        device_mesh, device_mesh.device_type, rank, ranks, device.index if device_mesh.device_type == "cuda" else None
    )
