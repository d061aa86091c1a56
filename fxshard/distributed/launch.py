"""What the launcher says about this process, and the process group that fxshard makes if the program has none."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from fxshard.distributed import board
from fxshard.distributed.roll_call import roll_call
from fxshard.errors import ShardingError, UsageError

_log = logging.getLogger("fxshard")


class _Launcher(NamedTuple):
    """The names of its environment variables."""

    name: str
    size: str
    rank: str
    local_rank: str


# In this order, since `srun` may start `mpirun`, and either may start `torchrun`.
_LAUNCHERS = (
    _Launcher("torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK"),
    _Launcher("mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),  # A batch script is no step.
    _Launcher("mpiexec", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
)
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")


def _number(variable: str) -> int:
    if not (text := os.environ[variable].strip()).isdecimal():
        raise UsageError(f"{variable} is {os.environ[variable]!r}. Set it to a whole number, or unset it.")
    return int(text)


def _launcher() -> _Launcher | None:
    """Returns the launcher that started this process as a rank of a job, if any did."""
    if os.environ.get("WORLD_SIZE") == "1" and "MASTER_ADDR" not in os.environ:
        return None
    found = (each for each in _LAUNCHERS if each.size in os.environ and each.rank in os.environ)
    return next((each for each in found if each is _LAUNCHERS[0] or _number(each.size) > 1), None)


def is_alone() -> bool:
    """Returns whether there is no process group, and no launcher has started this process as a rank."""
    return not dist.is_initialized() and _launcher() is None


def job_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else _number(each.size) if (each := _launcher()) else 1


def own_device(wanted: torch.device | str | None) -> torch.device:
    """Returns the device to use. By default, and for a bare "cuda", that is the GPU of the local rank."""
    device = torch.device(wanted or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda" or device.index is not None:
        return device
    variable = next((each.local_rank for each in _LAUNCHERS if each.local_rank in os.environ), None)
    return torch.device(
        "cuda", _number(variable) % torch.cuda.device_count() if variable else torch.cuda.current_device()
    )


def host_name() -> str:
    """Returns a name that is equal on the ranks of one host. Two torchrun agents on one machine count as two hosts."""
    return f"{platform.node()} {os.environ.get('GROUP_RANK', '')}"


class Hosts(NamedTuple):
    most_ranks: int = 1  # On any one.
    is_even: bool = True  # Each has that many, with consecutive numbers.

    @staticmethod
    def of(names: Sequence[str]) -> Hosts:
        """Sums up the hosts from each rank's `host_name`."""
        runs = [len(list(run)) for _, run in itertools.groupby(names)]
        most = max(len(list(run)) for _, run in itertools.groupby(sorted(names)))
        return Hosts(most, set(runs) == {most})


def backend_names(group: dist.ProcessGroup | None = None) -> dict[str, str]:
    """Returns a group's backend for each device type. `get_backend` says "undefined" unless one was named."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def uses_nccl() -> bool:
    return dist.is_initialized() and any("nccl" in name for name in backend_names().values())


def join(device: torch.device) -> bool:
    """Makes the default process group, unless there is one or this process is alone. Returns whether it has."""
    if dist.is_initialized() or (launcher := _launcher()) is None:
        return False
    rank, size = _number(launcher.rank), _number(launcher.size)
    if missing := [variable for variable in _ADDRESS if variable not in os.environ]:
        raise UsageError(
            f"this is rank {rank} of {size}, going by {launcher.size}, but without {' and '.join(missing)} it cannot "
            "find the others. Set those to the first rank's host and a free port, or start the ranks with torchrun. "
            "If each process is meant to run by itself, set WORLD_SIZE=1."
        )
    store, *_ = next(dist.rendezvous("env://", rank, size))
    has_nccl, is_on_gpu = torch.cuda.is_available() and dist.is_nccl_available(), device.type == "cuda"
    problem = _gloo_problem() if has_nccl and is_on_gpu else ""
    roll = dist.PrefixStore("fxshard joins", store)
    token, problem = roll_call(roll, rank, size, problem, max, lambda is_done: _wait_for_job(is_done, rank, size))
    if problem and not rank:
        _log.warning("The process group has NCCL alone, and takes no CPU tensors, since gloo cannot start: %s", problem)
    backend = "gloo" if not has_nccl else "cuda:nccl" if problem else "cpu:gloo,cuda:nccl"
    with gloo_connecting_late(is_on_gpu):
        dist.init_process_group(backend, store=dist.PrefixStore(token, store), rank=rank, world_size=size)
    return True


def _wait_for_job(is_done: Callable[[], bool], rank: int, size: int) -> None:
    limit = board.timeout_seconds()
    for waited in board.polls(size):
        if is_done():
            return
        if waited > limit:
            raise ShardingError(
                f"ranks wait in vain: rank {rank} is ready, but not all {size} have come to their first compiled call "
                f"or sharded tensor within {limit:g} s. If a rank is only slow, raise FXSHARD_TIMEOUT."
            )


def _gloo_problem() -> str:
    """Returns why gloo finds no network interface on this host, or nothing if it does."""
    try:
        dist.ProcessGroupGloo(dist.HashStore(), 0, 1)  # type: ignore[call-arg]
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""


@contextlib.contextmanager
def gloo_connecting_late(is_wanted: bool) -> Iterator[None]:
    """Groups that are made meanwhile connect two ranks over gloo only when a CPU tensor first passes between them.

    A job on GPUs then starts wherever NCCL does, even if the hosts' names resolve to addresses that are of no use.
    """
    is_set_here = is_wanted and "TORCH_GLOO_LAZY_INIT" not in os.environ
    if is_set_here:
        os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    try:
        yield
    finally:
        if is_set_here:
            del os.environ["TORCH_GLOO_LAZY_INIT"]


def gpu_name(index: int) -> str:
    """Returns a name that two ranks in one NCCL communicator must not share, or "" if they may share a GPU."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return ""
    return f"{torch.cuda.get_device_properties(index).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def shared_gpu_message(ranks: Sequence[int], gpus: Sequence[tuple[str, int, int]]) -> str:
    """Returns an error message if two ranks share a GPU, or "". `gpus` has each one's name, index and device count."""
    owners: dict[str, int] = {}
    for rank, (name, index, devices) in zip(ranks, gpus, strict=True):
        if name and owners.setdefault(name, rank) != rank:
            return (
                f"ranks {owners[name]} and {rank} both have their tensors on cuda:{index}, and NCCL needs a GPU for "
                "each rank. Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before model.cuda(), and start "
                f"no more ranks on a host than it has GPUs ({devices})."
            )
    return ""
