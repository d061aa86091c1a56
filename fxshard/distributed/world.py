"""A mesh bound to real processes, and the few ways in which they compare notes."""

from __future__ import annotations

import atexit
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fxshard.distributed import transport
from fxshard.distributed.ledger import Ledger, ledger_of
from fxshard.distributed.pieces import Rank
from fxshard.distributed.watchdog import Alone, Watchdog, backend_names, user_line, watchdog_of
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.layout_table import dtype_name
from fxshard.layout import Layout, Mesh

_Result = TypeVar("_Result")


@dataclass(frozen=True, eq=False)
class World:
    device_mesh: DeviceMesh | None  # None outside `torchrun`.
    device_type: str
    rank: Rank
    ranks: tuple[int, ...]  # Global ranks, in the mesh's row-major order.

    @staticmethod
    def described(mesh: Mesh, device_type: str) -> World:
        """For a process on its own that plays the first rank. Each axis's name stands in for its group's."""
        return World(None, device_type, Rank(mesh, (0,) * mesh.ndim, mesh.names), (0,))

    @property
    def mesh(self) -> Mesh:
        return self.rank.mesh

    @property
    def number(self) -> int:
        """This rank's place in the mesh's row-major order."""
        return sum(offset * math.prod(self.mesh.shape[axis + 1 :]) for axis, offset in enumerate(self.rank.coordinate))

    @functools.cached_property
    def watchdog(self) -> Watchdog | Alone:
        return Alone() if self.device_mesh is None else watchdog_of(self.ranks)

    @functools.cached_property
    def ledger(self) -> Ledger | None:
        return ledger_of(self.watchdog) if isinstance(self.watchdog, Watchdog) else None

    def new_identity(self) -> int:
        """The history of a sharded tensor that all ranks are making together."""
        return 0 if self.ledger is None else self.ledger.new_identity()

    def replicated(self, shape: tuple[int, ...]) -> Layout:
        return Layout.replicated(shape, self.mesh.ndim)

    def matches(self, other: World) -> bool:
        """Whether a layout means the same in both. Axis names may differ."""
        if self is other:
            return True
        return (self.device_type, self.mesh.shape, self.ranks) == (other.device_type, other.mesh.shape, other.ranks)

    def _groups(self) -> list[dist.ProcessGroup]:
        """Innermost first. Going axis by axis needs no group over the whole mesh, which may be part of a larger one."""
        axes = [axis for axis, size in enumerate(self.mesh.shape) if size > 1]
        return [self.device_mesh.get_group(axis) for axis in reversed(axes) if self.device_mesh is not None]

    def gather(self, mine: Any, what: str, detail: Callable[[], str] = str) -> list[Any]:
        """Every rank's object, in the order of `ranks`. `what` and `detail` complete "rank 0 ..." in errors."""
        gathered = [mine]
        # The backend's own threads write to the buffers.
        with self.watchdog.step(what, user_line(), detail), torch.inference_mode(False):
            for group in self._groups():
                parts: list[Any] = [None] * group.size()
                dist.all_gather_object(parts, gathered, group=group)
                gathered = [item for part in parts for item in part]
        return gathered

    def require_alike(self, mine: Any, what: str, remedy: str) -> None:
        reports = self.gather(mine, f"compares {what}")
        for rank, report in zip(self.ranks, reports, strict=True):
            if report != reports[0]:
                raise ShardingError(f"{what} differs between ranks {self.ranks[0]} and {rank}. {remedy}")

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The first rank's values of a tensor that has one shape on all."""
        what = f"takes the first rank's {dtype_name(tensor.dtype)}{list(tensor.shape)}"
        with self.watchdog.step(what, user_line()), torch.inference_mode(False):
            copy = tensor.detach().to(self.device_type, memory_format=torch.contiguous_format, copy=True)
            for group in self._groups():
                dist.broadcast(copy.view(-1).view(torch.uint8), group=group, group_src=0)
        return copy.to(tensor.device)

    def from_first_on_host(self, data: torch.Tensor) -> torch.Tensor:
        """The same for a few bytes on the CPU, without waiting for any GPU. The first rank waits for nobody."""
        if self.device_type == "cpu":
            return self.from_first(data)
        with self.watchdog.step(f"takes the first rank's {len(data)} bytes", user_line()):
            return torch.frombuffer(bytearray(self.watchdog.from_first(data.numpy().tobytes())), dtype=torch.uint8)

    def together(
        self, what: str, work: Callable[[], _Result], share: Callable[[_Result], Any] = lambda _: None
    ) -> tuple[_Result, list[Any]]:
        """Runs `work`, which must not communicate, and raises on every rank if it fails on any.

        Returns its result, and what `share` makes of each rank's.
        """
        try:
            with self.watchdog.working():
                result = work()
                shared = share(result)
        except Exception as error:
            self.gather((f"{type(error).__name__}: {error}", None), f"is done with {what}")
            raise
        reports = self.gather((None, shared), f"is done with {what}")
        for rank, (problem, _) in zip(self.ranks, reports, strict=True):
            if problem is not None:
                raise ShardingError(f"{what} failed on rank {rank}: {problem}")
        return result, [item for _, item in reports]


_WORLDS: dict[Any, tuple[Any, World]] = {}


def world_for(mesh: DeviceMesh | Mesh | None, device: torch.device) -> World:
    """`mesh`, or all ranks if it is None. Under `torchrun` this makes a process group if there is none."""
    if isinstance(mesh, DeviceMesh):
        if id(mesh) not in _WORLDS:
            _make_current(device)
            _WORLDS[id(mesh)] = mesh, _bind(mesh)
        return _WORLDS[id(mesh)][1]
    _join(device)
    size = dist.get_world_size() if dist.is_initialized() else 1
    mesh = mesh or _default_mesh(size)
    key, group = (mesh, device.type), dist.group.WORLD
    if is_new := key not in _WORLDS or _WORLDS[key][0] is not group:
        with watchdog_of(tuple(range(size))).step(f"makes the mesh {mesh} of {device.type} devices", user_line()):
            pass
    if mesh.size != size:
        remedy = f"Start {mesh.size} ranks with torchrun, or give axis sizes that multiply to {size}."
        raise UsageError(f"mesh: {mesh} needs {mesh.size} ranks, but the job has {size}. {remedy}")
    if is_new:
        if dist.is_initialized():
            _make_current(device)
            with torch.inference_mode(False):
                world = _bind(_device_mesh(mesh, device.type))
        else:
            world = World(None, device.type, Rank(mesh, (0,) * mesh.ndim, ()), (0,))
        _WORLDS[key] = group, world
    return _WORLDS[key][1]


def _device_mesh(mesh: Mesh, device_type: str) -> DeviceMesh:
    """Where there are GPUs, a bare `init_process_group()` gives NCCL alone, which cannot send CPU tensors."""
    backends: Any = None
    if device_type in ("cpu", "cuda") and device_type not in backend_names():
        backends = dict.fromkeys(range(mesh.ndim), dist.get_default_backend_for_device(device_type))
    return init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.names, backend_override=backends)


def own_device(wanted: torch.device | str | None) -> torch.device:
    """By default, and for "cuda" with no index, the GPU that `torchrun` means this process to have."""
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device(
        "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
    )


def is_alone() -> bool:
    """Whether there is no process group, and `torchrun` did not start this process."""
    return not dist.is_initialized() and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1 if is_alone() else int(os.environ["WORLD_SIZE"])


def _make_current(device: torch.device) -> None:
    """NCCL sends objects from the current GPU, which `model.to(device)` leaves as the first one on every rank."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def _join(device: torch.device) -> None:
    if dist.is_initialized() or is_alone():
        return
    _make_current(device)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # Each host has a count of its own.
    if restarts != "0" and os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        # The store outlives a restart, and gloo would hang on the addresses that dead ranks have left in it.
        store, rank, size = next(dist.rendezvous("env://"))
        dist.init_process_group(backend, store=dist.PrefixStore(restarts, store), rank=rank, world_size=size)
    else:
        dist.init_process_group(backend)
    atexit.register(_leave)


def _leave() -> None:
    _WORLDS.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _default_mesh(size: int) -> Mesh:
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if 1 < per_host < size and size % per_host == 0:
        return Mesh((size // per_host, per_host), ("host", "rank"))
    return Mesh((size,), ("rank",))


def shape_of(mesh: DeviceMesh | Mesh) -> Mesh:
    if isinstance(mesh, Mesh):
        return mesh
    return Mesh(tuple(mesh.shape), mesh.mesh_dim_names or tuple(map(str, range(mesh.ndim))))


def _bind(device_mesh: DeviceMesh) -> World:
    coordinate = device_mesh.get_coordinate()
    if coordinate is None:
        raise UsageError(f"mesh: rank {dist.get_rank()} is not in {device_mesh}. Use a mesh only on its own ranks.")
    axes = range(device_mesh.ndim)
    groups = [device_mesh.get_group(axis) for axis in axes]
    if any(group.rank() != index for group, index in zip(groups, coordinate, strict=True)):
        raise UsageError(f"mesh: the ranks of {device_mesh} do not increase along each axis. Sort them.")
    for group in groups:
        transport.register(group)
    rank = Rank(shape_of(device_mesh), tuple(coordinate), tuple(group.group_name for group in groups))
    return World(device_mesh, device_mesh.device_type, rank, tuple(device_mesh.mesh.flatten().tolist()))
