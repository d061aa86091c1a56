"""The `options` of `torch.compile(..., backend="fxshard")`."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Protocol

import torch
from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    StrictBool,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
)
from torch.distributed.device_mesh import DeviceMesh

from fxshard.errors import UsageError
from fxshard.formats.units import quantity
from fxshard.layout import Mesh

MeshLike = DeviceMesh | Mesh | Mapping[str, int]  # A dict gives the size of each axis.
_REDUCE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)
_REMEDIES = {  # Where pydantic's own message does not say what to do.
    "fuse": "Use True or False.",
    "strict": "Use False or True.",
    "seed": "Use an int.",
    "verify": "Use the number of calls to verify, such as 2.",
    "pipeline": "Name the mesh axis that holds the stages, or use 'auto'.",
    "microbatches": "Use a positive int, or 'auto'.",
    "hardware": "Name a profile file, or a built-in one such as 'h100'.",
    "shardings": "Map name patterns to specs, as in {'*.q_proj.weight': ('tp', None)}.",
}


class SavedPlan(Protocol):
    """A `Plan`, which a later layer defines."""

    def save(self, path: str | os.PathLike[str]) -> None: ...


def parse_mesh(mesh: object) -> DeviceMesh | Mesh:
    if isinstance(mesh, DeviceMesh | Mesh):
        return mesh
    if isinstance(mesh, Mapping):
        return Mesh.from_dict(dict(mesh))
    raise UsageError(f"mesh is {mesh!r}. Use a DeviceMesh, or a dict of axis sizes such as {{'dp': 2, 'tp': 4}}.")


def _as_tuple(spec: Any) -> Any:
    return tuple(map(_as_tuple, spec)) if isinstance(spec, list | tuple) else spec


def _as_pairs(shardings: Any) -> Any:
    if not isinstance(shardings, Mapping | None):
        raise ValueError("is not a mapping.")
    return tuple((pattern, _as_tuple(spec)) for pattern, spec in (shardings or {}).items())


def _as_path(name: Any) -> Any:
    return os.fspath(name) if isinstance(name, os.PathLike) else name


def _reduce_dtype(dtype: Any) -> torch.dtype | None:
    if not any(dtype is choice for choice in _REDUCE_DTYPES):
        raise ValueError(f"is {dtype!r}. Use {' or '.join(map(repr, _REDUCE_DTYPES))}.")
    return dtype


def _offload(offload: Any) -> Any:
    if offload is not False and offload != "auto":
        raise ValueError(f"is {offload!r}. Use False, or 'auto' to let the solver keep tensors in host memory.")
    return offload


def _quantity(kind: str, may_be_zero: bool = True) -> BeforeValidator:
    return BeforeValidator(lambda value: quantity(value, kind, may_be_zero))


@dataclasses.dataclass(frozen=True)
class Options:
    mesh: Annotated[DeviceMesh | Mesh | None, PlainValidator(lambda mesh: mesh)] = None
    shardings: Annotated[tuple[tuple[str, Any], ...], BeforeValidator(_as_pairs)] = ()
    hardware: Annotated[str | None, BeforeValidator(_as_path)] = None
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    fuse: StrictBool = True
    strict: StrictBool = False
    outputs: Literal["auto", "plain"] = "auto"
    check_inputs: Literal["auto", "first", "always"] = "auto"
    verify: Annotated[StrictInt, Field(ge=0)] = 0
    solver: Literal["ilp", "random"] = "ilp"
    seed: StrictInt = 0
    memory_limit: Annotated[float, _quantity("bytes", may_be_zero=False)] | None = None
    optimizer_state_bytes: Annotated[float, _quantity("")] = 8.0
    offload: Annotated[Literal[False, "auto"], PlainValidator(_offload)] = False
    time_limit: Annotated[float, _quantity("seconds")] = 600.0
    reduce_dtype: Annotated[torch.dtype | None, PlainValidator(_reduce_dtype)] = None
    plan: Annotated[SavedPlan | str | os.PathLike[str] | None, PlainValidator(lambda plan: plan)] = None
    pipeline: StrictStr | None = None
    microbatches: Annotated[StrictInt, Field(gt=0)] | Literal["auto"] = "auto"

    @property
    def cuts_batch(self) -> bool:
        return self.microbatches != 1 and (self.pipeline is not None or self.microbatches != "auto")

    def to_compare(self) -> dict[str, str]:
        """Returns the options that all ranks must share. Paths may differ, and the mesh is checked elsewhere."""
        return {name: repr(value) for name, value in vars(self).items() if name not in ("mesh", "hardware", "plan")}

    @staticmethod
    def parse(options: Mapping[str, Any]) -> Options:
        known = [option.name for option in dataclasses.fields(Options)]
        for name in (name for name in options if name not in known):
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise UsageError(f"fxshard has no option {name!r}.{hint} The options are: {', '.join(known)}.")
        mesh = None if options.get("mesh") is None else parse_mesh(options["mesh"])
        try:
            return _validator().validate_python({**options, "mesh": mesh})
        except ValidationError as error:
            fault = error.errors()[0]
        name, context = str(fault["loc"][0]), fault.get("ctx", {})
        if name in _REMEDIES or "expected" in context:
            remedy = _REMEDIES.get(name) or f"Use {context['expected']}."
            raise UsageError(f"option {name!r} is {options[name]!r}. {remedy}")
        raise UsageError(f"option {name!r} {context['error']}")


@functools.cache
def _validator() -> TypeAdapter[Options]:
    return TypeAdapter(Options)
