"""Measures the ranks' devices and links in a second or two, once for each machine and mesh."""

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
from typing import Any

import torch
import torch.distributed as dist

from fxshard.cost import has_all_gather
from fxshard.documents import cache_folder
from fxshard.errors import UsageError
from fxshard.hardware import FORMAT_VERSION, Hardware, Link, Timing, default_hardware, load_profile, save_profile
from fxshard.runtime.world import World
from fxshard.torch_internals import autocast_disabled, autograd_skipped, collectives, real_tensors

_log = logging.getLogger("fxshard")
_MEASURING = "measures the hardware"
_KNOWN: weakref.WeakKeyDictionary[World, Hardware] = weakref.WeakKeyDictionary()
_MIB = 1 << 20
_USABLE_SHARE = 0.95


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
    key = (FORMAT_VERSION, torch.__version__, dist.get_backend(), world.mesh.shape, machines)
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


class _Probe:
    """All ranks measure at once, since in a real step too they share memory and links. It draws no random numbers."""

    def __init__(self, world: World) -> None:
        self.world, self.is_cpu = world, world.device_type == "cpu"
        self.matrix, self.row = self._ones(16 * 1024, 2048), self._ones(1, 2048)  # Larger than a cache.

    def hardware(self) -> Hardware:
        fallback, axes = default_hardware(self.world.device_type), range(self.world.mesh.ndim)
        flops = self._flops(torch.float32)
        return Hardware(
            flops,
            self._flops(torch.bfloat16) / flops,
            self._memory_speed(),
            self._optimizer_speed(),
            fallback.dispatch_seconds,
            tuple(self._link(axis) if self.world.mesh.shape[axis] > 1 else fallback.links[0] for axis in axes),
            device_type=self.world.device_type,
        )

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.world.device_type)

    def _seconds(self, work: Callable[[], Any], repeats: int, rounds: int = 3) -> float:
        """The mean over `repeats`, which counts the slow calls that gloo often has, in the round that went best."""
        synchronize = torch.get_device_module(self.world.device_type).synchronize
        work()
        synchronize()
        self.world.gather(None, _MEASURING)
        found = []
        for _ in range(rounds):
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            synchronize()
            found.append((time.perf_counter() - started) / repeats)
        return statistics.mean(self.world.gather(min(found), _MEASURING))

    def _flops(self, dtype: torch.dtype) -> float:
        # Some CPUs emulate half precision, hundreds of times slower.
        size = 4096 if not self.is_cpu else 768 if dtype == torch.float32 else 256
        matrix = self._ones(size, size, dtype=dtype)
        return 2 * size**3 / self._seconds(lambda: matrix @ matrix, 2)

    def _memory_speed(self) -> float:
        return self.matrix.nbytes / self._seconds(lambda: self.row @ self.matrix.t(), 2 if self.is_cpu else 20)

    def _latency(self, collective: Callable[[], Any]) -> float:
        """On CPUs it is timed between products, since cold caches and sleeping threads can double it."""
        if not self.is_cpu:
            return self._seconds(collective, 16)
        found = []
        for block in self.matrix.chunk(32):
            self.row @ block.t()
            started = time.perf_counter()
            collective()
            found.append(time.perf_counter() - started)
        return statistics.mean(self.world.gather(statistics.mean(sorted(found)[:-4]), _MEASURING))

    def _optimizer_speed(self) -> float:
        weights = [self._ones(_MIB if self.is_cpu else 4 * _MIB) for _ in range(4)]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return sum(weight.nbytes for weight in weights) / self._seconds(torch.optim.AdamW(weights).step, 2)

    def _link(self, axis: int) -> Link:
        ranks, me = self.world.mesh.shape[axis], self.world.rank.coordinate[axis]
        group = self.world.rank.group_names[axis]

        def exchange(tensor: torch.Tensor) -> torch.Tensor:
            sizes = [0 if peer == me else len(tensor) // (ranks - 1) for peer in range(ranks)]
            return collectives.all_to_all_single(tensor, sizes, sizes, group)

        gather = direct = self._timing(exchange, ranks, ranks - 1, ranks - 1)
        if has_all_gather(self.world.device_type):
            gather = self._timing(lambda t: collectives.all_gather_into_tensor(t, ranks, group), ranks, 1, ranks - 1)
        return Link(
            direct,
            gather,
            self._timing(lambda t: collectives.all_reduce(t, "sum", group), ranks, ranks, 2 * (ranks - 1)),
            self._timing(lambda t: collectives.reduce_scatter_tensor(t, "sum", ranks, group), ranks, ranks, ranks - 1),
        )

    def _timing(self, start: Callable[[torch.Tensor], torch.Tensor], ranks: int, given: int, sent: int) -> Timing:
        """For a collective that takes `given` blocks and sends `sent` of them."""
        small, large = 256, (2 if self.is_cpu else 16) * _MIB // ranks
        few, many = self._ones(given * small), self._ones(given * large)
        latency = self._latency(lambda: collectives.wait_tensor(start(few)))
        seconds = self._seconds(lambda: collectives.wait_tensor(start(many)), 2)
        return Timing(latency, sent * large * many.element_size() / max(seconds - latency, seconds / 2))
