"""Tries symmetric memory beside NCCL on this machine's GPUs, and notes for later jobs what is right and faster."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxshard._torch.symmetric import nvlink_peers, symmetric_ops
from fxshard.compiler import cache
from fxshard.compiler.symmetric_verdicts import connect, is_allowed, verdict_key
from fxshard.distributed import transport
from fxshard.distributed.transport import Thresholds, Transport
from fxshard.distributed.transport.symmetric_memory import BUFFER_BYTES, DTYPES
from fxshard.distributed.world import World, world_for
from fxshard.formats.units import format_bytes
from fxshard.ir.graph import leaves
from fxshard.layout import Mesh
from fxshard.selfcheck.findings import Check, Finding

_log = logging.getLogger("fxshard")
_WHAT = "tries symmetric memory"
_SECONDS = 60.0
_ONE_SHOT_BYTES = (4 << 10, 32 << 10, 256 << 10, BUFFER_BYTES)
_WIDTH, _ROWS = 4096, (128, 512, 2048)  # For each rank.
_ROUNDS, _REPEATS, _LEAST_GAIN = 5, 4, 1.03
_Pair = tuple[Callable[[], Any], Callable[[], Any]]  # By NCCL, and by symmetric memory.


def checks(world: World) -> Iterator[Check]:
    """Yields a check for each number of neighbouring GPUs that can make up a mesh's innermost axis."""
    per_host = world.mesh.shape[-1]
    for ranks in range(2, per_host + 1) if world.device_type == "cuda" else ():
        if per_host % ranks == 0:
            mesh = world.mesh if ranks == per_host else Mesh((world.mesh.size // ranks, ranks), ("groups", "rank"))
            yield Check(f"symmetric memory among {ranks} GPUs", functools.partial(_try_on, mesh, world.device))


def _try_on(mesh: Mesh, device: torch.device) -> Finding:
    return try_it(world_for(mesh, device))


def try_it(world: World) -> Finding:
    """Tries symmetric memory along the last axis. After any fault jobs use NCCL, so that fails no check."""
    axis = world.mesh.ndim - 1
    cache.remember(key := verdict_key(world, axis), Thresholds())  # This is what stays if the trial never ends.
    if not _is_linked(world, axis):
        return Finding(0.0, 0.0, note="not used: NVLink does not join them, or it is switched off")
    try:
        with _deadline():
            thresholds = _Trial(world, axis).thresholds()
    except RuntimeError as error:
        if getattr(world.watchdog, "has_failed", False):
            raise
        return Finding(0.0, 0.0, note=f"not used: {str(error)[:200]}")
    cache.remember(key, thresholds)
    uses = [f"sums up to {format_bytes(thresholds.most_one_shot_bytes)}"] * bool(thresholds.most_one_shot_bytes)
    for kind, least in (("gathers", thresholds.least_gathered_bytes), ("scatters", thresholds.least_scattered_bytes)):
        uses += [f"{kind} from {format_bytes(least)}"] if least < math.inf else []
    return Finding(
        0.0, 0.0, note=f"used for {', '.join(uses)}" if uses else "not used: it is not both right and faster"
    )


@contextlib.contextmanager
def _deadline() -> Iterator[None]:
    """Ends the process if the context takes too long, since nothing can interrupt a kernel that waits for a peer."""

    def give_up() -> None:
        _log.critical("fxshard: symmetric memory did not answer within %g s. Jobs here will use NCCL alone.", _SECONDS)
        os._exit(1)

    (timer := threading.Timer(_SECONDS, give_up)).start()
    try:
        yield
    finally:
        timer.cancel()


def _is_linked(world: World, axis: int) -> bool:
    """Returns whether NVLink joins all ranks of every group along `axis`."""
    try:
        peers = nvlink_peers() if is_allowed() else set()
    except RuntimeError:
        peers = set()
    place = (*world.rank.coordinate[:axis], *world.rank.coordinate[axis + 1 :])
    reports = world.gather((place, platform.node(), torch.cuda.current_device(), peers), _WHAT)
    return all(
        host == other_host and device != other_device and other_device in reachable
        for number, (group, host, device, reachable) in enumerate(reports)
        for other_group, other_host, other_device, _ in reports[number + 1 :]
        if group == other_group
    )


def _seconds(way: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_REPEATS):
        way()
    torch.cuda.synchronize()
    return time.perf_counter() - started


class _Trial:
    """Each failure, and each verdict, is the same on all ranks."""

    def __init__(self, world: World, axis: int) -> None:
        self.world, self.axis, self.ranks = world, axis, world.mesh.shape[axis]
        self.group, self.ops = world.rank.group_names[axis], symmetric_ops()
        self.generator = torch.Generator().manual_seed(world.number)
        self.nccl, self.symmetric = Transport(self.group), connect(world, self.group, Thresholds(BUFFER_BYTES))

    def thresholds(self) -> Thresholds:
        return Thresholds(self._most_one_shot_bytes(), *map(self._least_bytes, (self._gathers, self._scatters)))

    def _most_one_shot_bytes(self) -> int:
        def sums(tensor: torch.Tensor) -> _Pair:
            def in_one_shot() -> torch.Tensor:
                return self.symmetric.all_reduce(tensor)

            return lambda: transport.wait_tensor(self.nccl.all_reduce(tensor)), in_one_shot

        most = 0
        for nbytes in _ONE_SHOT_BYTES:
            pairs = [sums(self._integers(nbytes // dtype.itemsize, dtype=dtype)) for dtype in DTYPES]
            # Replicas must get the same bits, even from terms whose sum depends on their order.
            total = self.symmetric.all_reduce(torch.randn(nbytes // 4, generator=self.generator, device="cpu").cuda())
            totals = transport.wait_tensor(self.nccl.all_gather(total, self.ranks)).view(self.ranks, -1)
            if not (self._all(bool((totals == total).all())) and self._are_right(pairs)):
                return 0
            if not self._is_faster(pairs[-1]):
                break
            most = nbytes
        return most

    def _least_bytes(self, pair_of: Callable[[torch.dtype, int, int, int], _Pair]) -> float:
        """Returns the least size, of the whole matrix that is gathered or scattered, from which fusing gains."""
        if not self._are_right([pair_of(dtype, 32, 64, dim) for dtype in DTYPES for dim in (0, 1)]):
            return math.inf
        least = math.inf
        for rows in reversed(_ROWS):
            if not self._is_faster(pair_of(torch.bfloat16, rows, _WIDTH, 0)):
                break
            least = self.ranks * rows * _WIDTH * torch.bfloat16.itemsize
        return least

    def _gathers(self, dtype: torch.dtype, rows: int, width: int, dim: int) -> _Pair:
        shard = self._integers(*[2] * dim, rows, width, dtype=dtype)
        weight = self._integers(width, self._share_of(width), dtype=dtype)

        def apart() -> list[torch.Tensor]:
            whole = transport.wait_tensor(self.nccl.all_gather(shard, self.ranks))
            whole = torch.cat(whole.chunk(self.ranks), dim) if dim else whole
            return [whole, whole @ weight]

        def fused() -> list[torch.Tensor]:
            whole, products = self.ops.fused_all_gather_matmul(shard, [weight], dim, self.group)
            return [whole, *products]

        return apart, fused

    def _scatters(self, dtype: torch.dtype, rows: int, width: int, dim: int) -> _Pair:
        left = self._integers(*[2] * dim, self.ranks * rows, self._share_of(width), dtype=dtype)
        right = self._integers(left.shape[-1], width, dtype=dtype)

        def apart() -> torch.Tensor:
            terms = torch.cat((left @ right).chunk(self.ranks, dim)) if dim else left @ right
            return transport.wait_tensor(self.nccl.reduce_scatter(terms, self.ranks))

        def fused() -> torch.Tensor:
            return self.ops.fused_matmul_reduce_scatter(left, right, "sum", dim, self.group)

        return apart, fused

    def _share_of(self, width: int) -> int:
        return max(8, width // self.ranks // 8 * 8)

    def _integers(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns integers so small that short sums of their products are exact."""
        return torch.randint(-1, 2, shape, generator=self.generator, dtype=torch.int8, device="cpu").cuda().to(dtype)

    def _all(self, verdict: bool) -> bool:
        return all(self.world.gather(verdict, _WHAT))

    def _are_right(self, pairs: Sequence[_Pair]) -> bool:
        with self.world.watchdog.step(_WHAT):
            results = [[leaves(torch.Tensor, way()) for way in pair] for pair in pairs]
            is_right = all(all(map(torch.equal, *both)) for both in results)
        return self._all(is_right)

    def _is_faster(self, pair: _Pair) -> bool:
        with self.world.watchdog.step(_WHAT):
            rounds = [list(map(_seconds, pair)) for _ in range(_ROUNDS + 1)][1:]
        reports = self.world.gather([statistics.median(column) for column in zip(*rounds, strict=True)], _WHAT)
        nccl, symmetric = map(max, zip(*reports, strict=True))
        return nccl > _LEAST_GAIN * symmetric
