"""What one rank and its links achieve, and the file in which such a profile is kept."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxshard.errors import UsageError

FORMAT_VERSION = 1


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

    def link(self, axis: int, axes: int) -> Link:
        return self.links[max(0, len(self.links) - axes + axis)]


# Round figures, for one CPU core with gloo on one host, and for an H100 with NVLink.
BUILT_IN = {
    "cpu": Hardware(
        6e10, 1.0, 1e10, 6e8, 1e-5, (Link(Timing(3e-4, 1e9), Timing(5e-4, 3e8), Timing(1e-3, 6e8), Timing(1e-3, 4e8)),)
    ),
    "h100": Hardware(5e13, 12.0, 2.5e12, 1.2e11, 1e-5, (Link(Timing(3e-5, 1.5e11), *[Timing(2e-5, 3e11)] * 3),)),
}


def default_hardware(device_type: str) -> Hardware:
    """For choices that cannot wait for a measurement."""
    return BUILT_IN["cpu" if device_type == "cpu" else "h100"]


def save_profile(hardware: Hardware, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.tmp")  # Another job may be reading the file.
    draft.write_text(json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(hardware)}, indent=2) + "\n")
    draft.replace(path)


def load_profile(name: str | os.PathLike[str]) -> Hardware:
    """A built-in profile, or one from a file."""
    if name in BUILT_IN:
        return BUILT_IN[str(name)]
    where = f"hardware profile {os.fspath(name)!r}"
    try:
        stored = json.loads(Path(name).read_text(encoding="utf-8-sig"))
    except OSError as error:
        known = " or ".join(map(repr, BUILT_IN))
        raise UsageError(f"{where}: {error.strerror}. Name a profile file, or {known}.") from None
    except ValueError as error:
        raise UsageError(f"{where} is not JSON: {error}. Correct it, or start from a cached profile.") from None
    version = stored.pop("version", None) if isinstance(stored, dict) else None
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{where} has version {version!r}, but this fxshard reads version {FORMAT_VERSION}. "
            "Upgrade fxshard, or start from a cached profile."
        )
    return _parse(Hardware, stored, f"{where}: ", "")


def _parse(kind: Any, stored: Any, where: str, path: str) -> Any:
    names = [field.name for field in dataclasses.fields(kind)]
    if not isinstance(stored, dict) or stored.keys() != set(names):
        found = f"has the keys {sorted(stored)}" if isinstance(stored, dict) else f"is {stored!r}"
        raise UsageError(f"{where}{path.rstrip('.') or 'it'} {found}. Give it just these: {', '.join(names)}.")

    def field(name: str, value: Any) -> Any:
        if kind is Link:
            return _parse(Timing, value, where, f"{path}{name}.")
        if name == "links":
            if not isinstance(value, list) or not value:
                raise UsageError(f"{where}links is {value!r}. List one link for each mesh axis.")
            return tuple(_parse(Link, link, where, f"links[{at}].") for at, link in enumerate(value))
        may_be_zero = name.endswith("seconds")
        if type(value) not in (int, float) or not 0 <= value < math.inf or not (value or may_be_zero):
            raise UsageError(f"{where}{path}{name} is {value!r}. Use a positive number.")
        return float(value)

    return kind(**{name: field(name, value) for name, value in stored.items()})
