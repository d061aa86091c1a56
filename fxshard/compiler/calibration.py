"""Measures the ranks' devices and links in a few seconds, once for each machine and mesh."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import platform
import statistics
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fxshard._torch import pages
from fxshard._torch.ambient import Neutral
from fxshard._torch.autograd import autograd_skipped
from fxshard._torch.tracing import real_tensors
from fxshard.compiler.symmetric_verdicts import adopt_symmetric_memory
from fxshard.cost.hardware import Hardware, Link, Timing, default_hardware, load_profile, save_profile
from fxshard.cost.model import FRESH_BYTES, OPTIMIZER_BLOCK_BYTES, has_all_gather
from fxshard.distributed import transport
from fxshard.distributed.launch import backend_names
from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.formats import profile
from fxshard.formats.cache import cache_folder, is_private, write_entry
from fxshard.lowering.cpu import products

_log = logging.getLogger("fxshard")
_MEASURING = "measures the hardware"
_KNOWN: weakref.WeakKeyDictionary[World, Hardware] = weakref.WeakKeyDictionary()
_MIB = 1 << 20
_GPU_BYTES: weakref.WeakKeyDictionary[World, int] = weakref.WeakKeyDictionary()
_USABLE_SHARE = 0.95  # Of a host's memory.
_GPU_RESERVE_BYTES = 768 * _MIB  # For the code of kernels and libraries, which CUDA loads at their first use.
_GPU_ROUNDING_BYTES = 256 * _MIB  # So that the next start finds its plan in the cache.
_METHOD = 6  # In the cache's key, so that a change in how to measure takes effect.
_LEAST_ROUNDS, _CPU_SECONDS = 5, 3.0


def hardware_for(world: World) -> Hardware:
    """Returns the hardware profile, measuring it once if need be. All ranks must call this together."""
    if world.mesh.size == 1:
        return default_hardware(world.device_type)  # There is nothing to choose.
    if world not in _KNOWN:
        is_first = not any(world.rank.coordinate)
        if world.device_type == "cuda":
            with _measuring():
                adopt_symmetric_memory(world)
        path = _cache_path(world)
        hardware = world.gather(_without_measuring(world, path) if is_first else None, _MEASURING)[0]
        if hardware is None:
            with _measuring():
                hardware = _Probe(world).hardware()
            if is_first:
                write_cache(hardware, path)
        _KNOWN[world] = hardware
    return _KNOWN[world]


@contextlib.contextmanager
def _measuring() -> Iterator[None]:
    with (
        real_tensors(),
        torch.inference_mode(False),
        torch.no_grad(),
        Neutral(default_dtype=torch.float32),
        autograd_skipped(),
    ):
        yield


def device_bytes(world: World) -> int | None:
    """Returns what one rank's tensors may take of its device. All ranks must call this together."""
    if world.device_type == "cuda":
        if world not in _GPU_BYTES:
            _GPU_BYTES[world] = min(world.gather(_gpu_bytes(world), "reads its free memory"))
        return _GPU_BYTES[world]
    return host_bytes(world)


def host_bytes(world: World) -> int | None:
    """Returns one rank's share of its host's memory."""
    if not hasattr(os, "sysconf"):
        return None
    return int(_USABLE_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / world.ranks_on_host)


def _gpu_bytes(world: World) -> int:
    """Returns a GPU's usable bytes, after making NCCL take the buffers that it allocates on first use."""
    with _measuring(), world.watchdog.step("connects its communicators"):
        for group, ranks in zip(world.rank.group_names, world.mesh.shape, strict=False):
            if ranks > 1:
                sample = torch.zeros(ranks, device=world.device)
                transport.wait_tensor(transport.all_gather_into_tensor(sample[:1], ranks, group))
                transport.wait_tensor(transport.Transport(group).all_reduce(sample))
                transport.wait_tensor(transport.all_to_all_single(sample, [1] * ranks, [1] * ranks, group))
        torch.cuda.synchronize(world.gpu)
    usable = torch.cuda.mem_get_info(world.gpu)[0] + torch.cuda.memory_reserved(world.gpu) - _GPU_RESERVE_BYTES
    return max(1, usable // _GPU_ROUNDING_BYTES) * _GPU_ROUNDING_BYTES


def _cache_path(world: World) -> Path:
    if world.device_type == "cuda":
        device = (torch.cuda.get_device_name(), torch.backends.cuda.matmul.fp32_precision)
    else:
        device = (torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} of {os.cpu_count()} threads")
    with world.watchdog.step(_MEASURING):
        carriers = [transport.transport_of(name, world.device_type == "cpu").name for name in world.rank.group_names]
    machines = world.gather((platform.node(), device, carriers), _MEASURING)
    key = (profile.VERSION, _METHOD, torch.__version__, backend_names(), world.mesh.shape, machines)
    shape = "x".join(map(str, world.mesh.shape))
    name = f"{world.device_type}-{shape}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"
    return cache_folder() / "profiles" / name


def _without_measuring(world: World, path: Path) -> Hardware | None:
    # Ranks that take turns on a core would time the scheduler, and the plan would then shun every collective.
    if world.device_type == "cpu" and world.ranks_on_host > (os.cpu_count() or 1):
        return default_hardware("cpu")
    return _read_cache(path)


def correction_path(measured: Hardware, world: World, subject: str) -> Path:
    """Names a profile that is corrected for one model. It lapses when the machine is measured again."""
    key = (measured.flops_per_second, measured.memory_bytes_per_second, world.mesh.shape, subject)
    return cache_folder() / "profiles" / f"corrected-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.json"


def corrected(path: Path, world: World) -> Hardware | None:
    """Returns the first rank's corrected profile, if it has one. All ranks must call this together."""
    return world.gather(None if world.number else _read_cache(path), "looks for a corrected profile")[0]


def _read_cache(path: Path) -> Hardware | None:
    try:
        return load_profile(path) if is_private(path) else None
    except UsageError:
        return None


def write_cache(hardware: Hardware, path: Path) -> None:
    try:
        save_profile(hardware, path, write_entry)
        _log.info("Measured the hardware into %s.", path)
    except OSError as error:
        _log.warning("Cannot write %s (%s), so later jobs will lack these measurements.", path, error.strerror)


_Sampler = Callable[[], float]  # Returns the seconds that one operation, byte or call has just taken.


class _Probe:
    """All ranks measure at once, since in a real step too they share memory and links. It draws no random numbers."""

    def __init__(self, world: World) -> None:
        self.world, self.is_cpu = world, world.device_type == "cpu"
        self.matrix, self.row = self._ones(16 * 1024, 2048), self._ones(1, 2048)  # Larger than a cache.

    def hardware(self) -> Hardware:
        fallback, shape = default_hardware(self.world.device_type), self.world.mesh.shape
        filling = self._timer(lambda: pages.allocate((FRESH_BYTES,), (1,), torch.uint8).fill_(1), FRESH_BYTES, 1)
        device = [*map(self._product, (torch.float32, torch.bfloat16)), self._reading(), self._updating(), filling]
        links = {axis: self._link(axis) for axis, ranks in enumerate(shape) if ranks > 1}
        timers = [timer for link in links.values() for *both, _ in link.values() for timer in both]
        on_gpu = [] if self.is_cpu else [self._fetching()]
        seconds = self._typical(device + timers + on_gpu)

        def link(axis: int) -> Link:
            timings = {
                name: Timing(seconds[empty], nbytes / max(seconds[full] - seconds[empty], seconds[full] / 2))
                for name, (empty, full, nbytes) in links[axis].items()
            }
            return Link(**{"all_gather": timings["all_to_all"]} | timings)

        flops, half_flops, memory_speed, optimizer_speed, fresh_speed = (1 / seconds[timer] for timer in device)
        return Hardware(
            flops,
            half_flops / flops,
            memory_speed,
            optimizer_speed,
            fallback.dispatch_seconds,
            tuple(link(axis) if axis in links else fallback.links[0] for axis in range(len(shape))),
            device_type=self.world.device_type,
            attention_speed=fallback.attention_speed,
            overlap=fallback.overlap,
            fresh_bytes_per_second=fresh_speed if self.is_cpu else None,  # CUDA's allocator keeps what it has mapped.
            host_bytes_per_second=1 / seconds[on_gpu[0]] if on_gpu else fallback.host_bytes_per_second,
        )

    def _ones(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.world.device)

    def _typical(self, samplers: list[_Sampler]) -> dict[_Sampler, float]:
        """Returns for each sampler the mean over rounds of the slowest rank's time, without the outliers.

        A shared CPU's speed changes from one second to the next, so each round takes a sample of everything.
        """
        ends, rounds = time.monotonic() + (_CPU_SECONDS if self.is_cpu else 0), list[list[float]]()
        while len(rounds) <= _LEAST_ROUNDS or all(self.world.gather(time.monotonic() < ends, _MEASURING)):
            rounds.append([sample() for sample in samplers])
        warm = torch.tensor(self.world.gather(rounds[1:], _MEASURING), dtype=torch.float64, device="cpu")
        outliers = len(rounds) // 5
        kept = warm.amax(0).sort(0).values[outliers:-outliers]
        return dict(zip(samplers, kept.mean(0).tolist(), strict=True))

    def _timer(self, run: Callable[[], Any], amount: float = 1, repeats: int = 2) -> _Sampler:
        synchronize = torch.get_device_module(self.world.device_type).synchronize

        def sample() -> float:
            synchronize()
            self.world.gather(None, _MEASURING)
            started = time.perf_counter()
            for _ in range(repeats):
                run()
            synchronize()
            return (time.perf_counter() - started) / repeats / amount

        return sample

    def _product(self, dtype: torch.dtype) -> _Sampler:
        # Some CPUs emulate half precision, hundreds of times slower.
        size = 4096 if not self.is_cpu else 768 if dtype == torch.float32 else 192
        matrix = self._ones(size, size, dtype=dtype)
        if self.is_cpu and dtype == torch.float32 and products.is_onednn_faster():
            return self._timer(lambda: products.product(matrix, matrix, None), 2 * size**3)
        return self._timer(lambda: matrix @ matrix, 2 * size**3)

    def _reading(self) -> _Sampler:
        return self._timer(lambda: self.row @ self.matrix.t(), self.matrix.nbytes, 2 if self.is_cpu else 20)

    def _fetching(self) -> _Sampler:
        target = self._ones(16 * _MIB)
        source = torch.empty_like(target, device="cpu", pin_memory=True)
        return self._timer(lambda: target.copy_(source, non_blocking=True), target.nbytes)

    def _updating(self) -> _Sampler:
        block = OPTIMIZER_BLOCK_BYTES * torch.get_num_threads() if self.is_cpu else 16 * _MIB
        weights = [self._ones(block // 4) for _ in range(max(1, (32 if self.is_cpu else 64) * _MIB // block))]
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return self._timer(torch.optim.AdamW(weights).step, block * len(weights), 1 if self.is_cpu else 2)

    def _latency(self, collective: Callable[[], Any]) -> _Sampler:
        """Returns a sampler of latency. On CPUs it runs between matmuls, as cold caches can double that."""

        def sample() -> float:
            samples = []
            for block in self.matrix.chunk(16):
                self.row @ block.t()
                started = time.perf_counter()
                collective()
                samples.append(time.perf_counter() - started)
            return statistics.mean(sorted(samples)[:-3])  # A few wait for a late rank, or for a core.

        return sample if self.is_cpu else self._timer(collective, repeats=16)

    def _link(self, axis: int) -> dict[str, tuple[_Sampler, _Sampler, int]]:
        """Returns for each collective samplers of a tiny and a large call, and the bytes of the large one."""
        ranks, me = self.world.mesh.shape[axis], self.world.rank.coordinate[axis]
        group = self.world.rank.group_names[axis]
        small, large = 256, (2 if self.is_cpu else 16) * _MIB // ranks

        def exchange(tensor: torch.Tensor) -> torch.Tensor:
            sizes = [0 if peer == me else len(tensor) // (ranks - 1) for peer in range(ranks)]
            return transport.all_to_all_single(tensor, sizes, sizes, group)

        def probe(start: Callable[[torch.Tensor], Any], taken: int, sent: int) -> tuple[_Sampler, _Sampler, int]:
            """Returns the samplers for a collective that takes `taken` blocks and sends `sent` of them."""
            few, many = (self.matrix.view(-1)[: taken * block] for block in (small, large))
            empty = self._latency(lambda: transport.wait_tensor(start(few)))
            return empty, self._timer(lambda: transport.wait_tensor(start(many))), sent * large * many.itemsize

        probes = {
            "all_to_all": probe(exchange, ranks - 1, ranks - 1),
            "all_reduce": probe(lambda t: transport.all_reduce(t, "sum", group), ranks, 2 * (ranks - 1)),
            "reduce_scatter": probe(
                lambda t: transport.reduce_scatter_tensor(t, "sum", ranks, group), ranks, ranks - 1
            ),
        }
        if has_all_gather(self.world.device_type):
            probes["all_gather"] = probe(lambda t: transport.all_gather_into_tensor(t, ranks, group), 1, ranks - 1)
        return probes
