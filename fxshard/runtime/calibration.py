"""Measures the ranks' devices and links in a few seconds, once for each machine and mesh."""

from __future__ import annotations

import hashlib
import logging
import os
import platform
import statistics
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fxshard.cost import FRESH_BYTES, OPTIMIZER_BLOCK_BYTES, has_all_gather
from fxshard.documents import cache_folder
from fxshard.errors import UsageError
from fxshard.hardware import FORMAT_VERSION, Hardware, Link, Timing, default_hardware, load_profile, save_profile
from fxshard.passes import pages
from fxshard.runtime.world import World
from fxshard.torch_internals import autocast_disabled, autograd_skipped, collectives, real_tensors

_log = logging.getLogger("fxshard")
_MEASURING = "measures the hardware"
_KNOWN: weakref.WeakKeyDictionary[World, Hardware] = weakref.WeakKeyDictionary()
_MIB = 1 << 20
_USABLE_SHARE = 0.95
_METHOD = 3  # In the cache's key, so that a change in how to measure takes effect.
_ROUNDS, _LATENCY_ROUNDS = 7, 5


def hardware_for(world: World) -> Hardware:
    """The same on all ranks, which must call this together."""
    if world.mesh.size == 1:
        return default_hardware(world.device_type)  # There is nothing to choose.
    if world not in _KNOWN:
        is_first = not any(world.rank.coordinate)
        path = _cache_path(world)
        hardware = world.gather(_without_measuring(world, path) if is_first else None, _MEASURING)[0]
        if hardware is None:
            with real_tensors(), torch.inference_mode(False), torch.no_grad(), autocast_disabled(), autograd_skipped():
                hardware = _Probe(world).hardware()
            if is_first:
                _write_cache(hardware, path)
        _KNOWN[world] = hardware
    return _KNOWN[world]


def device_bytes(world: World) -> int | None:
    """What one rank's tensors may take of its device."""
    if world.device_type == "cuda":
        return int(_USABLE_SHARE * torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    if not hasattr(os, "sysconf"):
        return None
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return int(_USABLE_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / sharing)


def _cache_path(world: World) -> Path:
    if world.device_type == "cuda":
        device = (torch.cuda.get_device_name(), torch.backends.cuda.matmul.fp32_precision)
    else:
        device = (torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} of {os.cpu_count()} threads")
    machines = world.gather((platform.node(), device), _MEASURING)
    key = (FORMAT_VERSION, _METHOD, torch.__version__, dist.get_backend(), world.mesh.shape, machines)
    shape = "x".join(map(str, world.mesh.shape))
    return cache_folder() / f"{world.device_type}-{shape}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"


def _without_measuring(world: World, path: Path) -> Hardware | None:
    # Ranks that take turns on a core would time the scheduler, and the plan would then shun every collective.
    if world.device_type == "cpu" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (os.cpu_count() or 1):
        return default_hardware("cpu")
    try:
        return load_profile(path)
    except UsageError:
        return None


def _write_cache(hardware: Hardware, path: Path) -> None:
    try:
        save_profile(hardware, path)
        _log.info("Measured the hardware into %s.", path)
    except OSError as error:
        _log.warning("Cannot write %s (%s), so each job will measure the hardware again.", path, error.strerror)


class _Job(NamedTuple):
    run: Callable[[], Any]
    amount: float  # Of operations or bytes in one run.
    repeats: int = 2


class _Collective(NamedTuple):
    start: Callable[[torch.Tensor], torch.Tensor]
    given: int  # Blocks that it takes.
    sent: int

    def on(self, data: torch.Tensor, block: int) -> Callable[[], Any]:
        tensor = data[: self.given * block]
        return lambda: collectives.wait_tensor(self.start(tensor))


class _Probe:
    """All ranks measure at once, since in a real step too they share memory and links. It draws no random numbers."""

    def __init__(self, world: World) -> None:
        self.world, self.is_cpu = world, world.device_type == "cpu"
        self.matrix, self.row = self._ones(16 * 1024, 2048), self._ones(1, 2048)  # Larger than a cache.

    def hardware(self) -> Hardware:
        fallback, axes = default_hardware(self.world.device_type), range(self.world.mesh.ndim)
        products = (self._product(torch.float32), self._product(torch.bfloat16))
        filling = _Job(lambda: pages.allocate((FRESH_BYTES,), (1,), torch.uint8).fill_(1), FRESH_BYTES, 1)
        flops, half_flops, memory_speed, optimizer_speed, fresh_speed = self._speeds(
            *products, self._reading(), self._updating(), filling
        )
        return Hardware(
            flops,
            half_flops / flops,
            memory_speed,
            optimizer_speed,
            fallback.dispatch_seconds,
            tuple(self._link(axis) if self.world.mesh.shape[axis] > 1 else fallback.links[0] for axis in axes),
            device_type=self.world.device_type,
            fresh_bytes_per_second=fresh_speed if self.is_cpu else None,  # CUDA's allocator keeps what it has mapped.
        )

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.world.device_type)

    def _speeds(self, *jobs: _Job) -> list[float]:
        """The median over rounds of the slowest rank's, whose pace a step keeps.

        The jobs take turns, so that a slow spell of the machine does not fall on one of them.
        """
        turns = [[self._seconds(job) for job in jobs] for _ in range(1 + _ROUNDS)][1:]
        slowest = torch.tensor(self.world.gather(turns, _MEASURING), dtype=torch.float64, device="cpu").amax(0)
        return [job.amount / seconds for job, seconds in zip(jobs, slowest.median(0).values.tolist(), strict=True)]

    def _seconds(self, job: _Job) -> float:
        synchronize = torch.get_device_module(self.world.device_type).synchronize
        synchronize()
        self.world.gather(None, _MEASURING)
        started = time.perf_counter()
        for _ in range(job.repeats):
            job.run()
        synchronize()
        return (time.perf_counter() - started) / job.repeats

    def _product(self, dtype: torch.dtype) -> _Job:
        # Some CPUs emulate half precision, hundreds of times slower.
        size = 4096 if not self.is_cpu else 768 if dtype == torch.float32 else 192
        matrix = self._ones(size, size, dtype=dtype)
        return _Job(lambda: matrix @ matrix, 2 * size**3)

    def _reading(self) -> _Job:
        return _Job(lambda: self.row @ self.matrix.t(), self.matrix.nbytes, 2 if self.is_cpu else 20)

    def _updating(self) -> _Job:
        block = OPTIMIZER_BLOCK_BYTES * torch.get_num_threads() if self.is_cpu else 16 * _MIB
        weights = [self._ones(block // 4) for _ in range(max(1, (32 if self.is_cpu else 64) * _MIB // block))]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return _Job(torch.optim.AdamW(weights).step, block * len(weights), 1 if self.is_cpu else 2)

    def _latency(self, collective: Callable[[], Any]) -> float:
        """On CPUs it is timed between products, since cold caches and sleeping threads can double it."""
        if not self.is_cpu:
            return 1 / self._speeds(_Job(collective, 1, 16))[0]
        found = []
        for block in self.matrix.chunk(32):
            self.row @ block.t()
            started = time.perf_counter()
            collective()
            found.append(time.perf_counter() - started)
        return statistics.mean(self.world.gather(statistics.mean(sorted(found)[:-4]), _MEASURING))

    def _link(self, axis: int) -> Link:
        ranks, me = self.world.mesh.shape[axis], self.world.rank.coordinate[axis]
        group = self.world.rank.group_names[axis]

        def exchange(tensor: torch.Tensor) -> torch.Tensor:
            sizes = [0 if peer == me else len(tensor) // (ranks - 1) for peer in range(ranks)]
            return collectives.all_to_all_single(tensor, sizes, sizes, group)

        probes = [
            _Collective(exchange, ranks - 1, ranks - 1),
            _Collective(lambda t: collectives.all_reduce(t, "sum", group), ranks, 2 * (ranks - 1)),
            _Collective(lambda t: collectives.reduce_scatter_tensor(t, "sum", ranks, group), ranks, ranks - 1),
        ]
        if has_all_gather(self.world.device_type):
            probes.append(_Collective(lambda t: collectives.all_gather_into_tensor(t, ranks, group), 1, ranks - 1))
        direct, reduce, scatter, *gather = self._timings(probes, ranks)
        return Link(direct, gather[0] if gather else direct, reduce, scatter)

    def _timings(self, probes: list[_Collective], ranks: int) -> list[Timing]:
        small, large = 256, (2 if self.is_cpu else 16) * _MIB // ranks
        data = self._ones(ranks * large)
        rounds = [[self._latency(probe.on(data, small)) for probe in probes] for _ in range(_LATENCY_ROUNDS)]
        latencies = map(statistics.median, zip(*rounds, strict=True))
        rates = self._speeds(*(_Job(probe.on(data, large), 1) for probe in probes))
        return [
            Timing(latency, probe.sent * large * data.itemsize / max(1 / rate - latency, 0.5 / rate))
            for probe, latency, rate in zip(probes, latencies, rates, strict=True)
        ]
