"""What one rank and its links achieve, and the file in which such a profile is kept."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from fxshard.formats import profile
from fxshard.formats.documents import read_json, write_whole
from fxshard.formats.schema import validating


@dataclass(frozen=True)
class Timing:
    """One kind of collective, by the bytes that each rank sends."""

    seconds: float  # With no payload.
    bytes_per_second: float


@dataclass(frozen=True)
class Link:
    """The collectives along one mesh axis."""

    all_to_all: Timing
    all_gather: Timing
    all_reduce: Timing
    reduce_scatter: Timing

    @staticmethod
    def uniform(seconds: float, bytes_per_second: float) -> Link:
        return Link(*[Timing(seconds, bytes_per_second)] * 4)


@dataclass(frozen=True)
class Hardware:
    flops_per_second: float  # In float32.
    half_precision_speedup: float
    memory_bytes_per_second: float
    optimizer_bytes_per_second: float  # Of parameters, in a default AdamW step.
    dispatch_seconds: float  # Python's time to launch a kernel, or to pass an op on a sharded tensor on.
    links: tuple[Link, ...]  # For the last axes of a mesh. Any axes before those have the first link.
    between_hosts: Link | None = None  # In place of `links`, for an axis that spans more than `ranks_per_host`.
    ranks_per_host: int = 8
    memory_bytes: float | None = None
    device_type: str = "cpu"
    fresh_bytes_per_second: float | None = None  # Filling memory that the system has only just mapped.

    def link(self, axis: int, shape: Sequence[int]) -> Link:
        if self.between_hosts is not None and math.prod(shape[axis:]) > self.ranks_per_host:
            return self.between_hosts
        return self.links[max(0, len(self.links) - len(shape) + axis)]


def _gpu(tflops: float, half_tflops: float, gib: int, memory: float, nvlink: float, network: float) -> Hardware:
    """From peak figures, with bandwidths in GB/s one way. docs/planning.md has their sources and the shares reached."""

    def link(seconds: float, peak: float) -> Link:
        return Link(Timing(1.5 * seconds, 0.6e9 * peak), *[Timing(seconds, 0.75e9 * peak)] * 3)

    speeds = (0.7e12 * tflops, half_tflops / tflops, 0.8e9 * memory, 0.04e9 * memory)
    return Hardware(*speeds, 1e-5, (link(2e-5, nvlink),), link(5e-5, network), 8, gib * 2**30, "cuda")


BUILT_IN = {
    # Round figures, for one core with gloo on one host.
    "cpu": Hardware(
        6e10, 1.0, 1e10, 6e8, 1e-5, (Link(Timing(3e-4, 1e9), Timing(5e-4, 3e8), Timing(1e-3, 6e8), Timing(1e-3, 4e8)),)
    ),
    "a100": _gpu(19.5, 312, 79, 2039, 300, 25),
    "h100": _gpu(67, 989, 79, 3350, 450, 50),
    "h200": _gpu(67, 989, 139, 4800, 450, 50),
    "b200": _gpu(80, 2250, 178, 8000, 900, 50),
}


def default_hardware(device_type: str) -> Hardware:
    """For choices that cannot wait for a measurement."""
    return BUILT_IN["cpu" if device_type == "cpu" else "h100"]


def save_profile(hardware: Hardware, path: str | os.PathLike[str]) -> None:
    fields = {
        name: value for name, value in dataclasses.asdict(hardware).items() if name in profile.ProfileFile.model_fields
    }
    write_whole(path, json.dumps({"version": profile.VERSION, **fields}, indent=2).encode() + b"\n")


def load_profile(name: str | os.PathLike[str]) -> Hardware:
    """A built-in profile, or one from a file."""
    if isinstance(name, str) and name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    where, remedy = f"hardware profile {os.fspath(name)!r}", f"Name a valid profile, or one of {', '.join(BUILT_IN)}."
    stored = read_json(name, where, profile.VERSION, profile.MOST_BYTES, remedy)
    with validating(where, "profile", remedy):
        file = profile.ProfileFile.decode(stored)

    def link(row: profile.LinkRow) -> Link:
        return Link(**{name: Timing(**dict(timing)) for name, timing in row})

    between_hosts = None if file.between_hosts is None else link(file.between_hosts)
    return dataclasses.replace(Hardware(**dict(file)), links=tuple(map(link, file.links)), between_hosts=between_hosts)
