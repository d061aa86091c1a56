"""The `options` of `torch.compile(..., backend="fxshard")`."""

from __future__ import annotations

import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from fxshard.errors import UsageError
from fxshard.formats.documents import quantity
from fxshard.layout import Mesh

_CHOICES: dict[str, tuple[Any, ...]] = {
    "fuse": (True, False),
    "strict": (False, True),
    "outputs": ("auto", "plain"),
    "check_inputs": ("first", "always"),
    "mode": ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
    "solver": ("ilp", "random"),
    "reduce_dtype": (None, torch.float32, torch.bfloat16, torch.float16),
}


@dataclasses.dataclass(frozen=True)
class Options:
    mesh: DeviceMesh | Mesh | None = None
    shardings: tuple[tuple[str, Any], ...] = ()
    hardware: str | None = None
    mode: str = "default"
    fuse: bool = True
    strict: bool = False
    outputs: str = "auto"
    check_inputs: str = "first"
    solver: str = "ilp"
    seed: int = 0
    memory_limit: float | None = None
    optimizer_state_bytes: float = 8.0
    time_limit: float = 600.0
    reduce_dtype: torch.dtype | None = None
    plan: Any = None  # A `Plan`, or the path of one.

    def to_compare(self) -> dict[str, str]:
        """What must be the same on every rank. Paths may differ, and the mesh is checked where it is made."""
        return {name: repr(value) for name, value in vars(self).items() if name not in ("mesh", "hardware", "plan")}

    @staticmethod
    def parse(given: Mapping[str, Any]) -> Options:
        known = [option.name for option in dataclasses.fields(Options)]
        for name, value in given.items():
            if name not in known:
                close = difflib.get_close_matches(str(name), known, n=1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise UsageError(f"fxshard has no option {name!r}.{hint} The options are: {', '.join(known)}.")
            if name in _CHOICES and not any(type(value) is type(c) and value == c for c in _CHOICES[name]):
                raise UsageError(f"option {name!r} is {value!r}. Use {' or '.join(map(repr, _CHOICES[name]))}.")
        if type(given.get("seed", 0)) is not int:
            raise UsageError(f"option 'seed' is {given['seed']!r}. Use an int.")
        if not isinstance(hardware := given.get("hardware"), str | os.PathLike | None):
            raise UsageError(
                f"option 'hardware' is {hardware!r}. Name a profile file, or a built-in one such as 'h100'."
            )
        given = {**given, "hardware": None if hardware is None else os.fspath(hardware)}
        for name, unit in {"memory_limit": "bytes", "optimizer_state_bytes": "number", "time_limit": "seconds"}.items():
            if name in given and (given[name] is not None or name != "memory_limit"):
                given[name] = quantity(given[name], unit, f"option {name!r}", may_be_zero=name != "memory_limit")
        mesh = None if given.get("mesh") is None else parse_mesh(given["mesh"])
        return Options(**{**given, "mesh": mesh, "shardings": _parse_shardings(given.get("shardings"))})


def parse_mesh(mesh: Any) -> DeviceMesh | Mesh:
    if isinstance(mesh, DeviceMesh | Mesh):
        return mesh
    if isinstance(mesh, Mapping):
        return Mesh.from_dict(dict(mesh))
    raise UsageError(f"mesh is {mesh!r}. Use a DeviceMesh, or a dict of axis sizes such as {{'dp': 2, 'tp': 4}}.")


def _parse_shardings(shardings: Any) -> tuple[tuple[str, Any], ...]:
    if shardings is None:
        return ()
    if not isinstance(shardings, Mapping) or not all(isinstance(pattern, str) for pattern in shardings):
        raise UsageError(
            f"option 'shardings' is {shardings!r}. Map name patterns to specs, as in "
            f"{{'*.q_proj.weight': ('tp', None)}}."
        )
    return tuple((pattern, _as_tuple(spec)) for pattern, spec in shardings.items())


def _as_tuple(spec: Any) -> Any:
    return tuple(map(_as_tuple, spec)) if isinstance(spec, list | tuple) else spec
