"""How a rank's program is called: the JSON that its archive holds beside it. The dataclasses here are the format."""

from __future__ import annotations

import dataclasses
import json
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard.capture import View
from fxshard.errors import UsageError
from fxshard.formats.layout_table import LayoutRows, Numbers, PlacementRows, dtype_name, dtype_named, pick
from fxshard.ir.geometry import Geometry

FORMAT_VERSION = 1
NAME = "fxshard.json"
_PLAIN = bool | int | float | str | None
_DEEPEST = 8


@dataclass
class Place:
    """A `Geometry` of a whole tensor."""

    shape: Numbers
    strides: Numbers
    offset: int
    dtype: str

    @staticmethod
    def of(geometry: Geometry) -> Place:
        return Place(*geometry[:3], dtype_name(geometry.dtype))

    def geometry(self) -> Geometry:
        return Geometry(self.shape, self.strides, self.offset, dtype_named(self.dtype))


@dataclass
class Input:
    name: str
    is_stored: bool  # If so, it is in the rank's weights. Otherwise the caller passes it.
    is_written: bool
    place: Place
    layout: int


@dataclass
class Result:
    kind: str  # "tensor", "argument", "value", "tuple", "list" or "dict".
    key: str | None = None  # Within a dict, as JSON.
    text: str | None = None  # The name of an argument, or a value as JSON.
    root: int | None = None  # Counts through the inputs after the literals, and then the outputs.
    view: Place | None = None
    items: tuple[Result, ...] = ()


@dataclass
class Interface:
    stamp: str  # As in the rank's weights.
    rank: int
    groups: tuple[str, ...]  # What the program calls the process group of each mesh axis.
    is_random: bool
    positional: tuple[str, ...]  # The names of the arguments that may be passed by position.
    values: dict[str, str]  # The arguments that are not tensors, which the program has built in.
    tensors: tuple[str, ...]  # Those that are, whether it reads them or not.
    constants: int  # How many of the first inputs are literals.
    inputs: tuple[Input, ...]
    outputs: tuple[tuple[Place, int], ...]  # Each with its layout.
    result: Result
    layouts: LayoutRows
    placements: PlacementRows


def named_arguments(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each argument and all that it holds, under names such as `cache.layers[0].keys`."""
    names = (positional[at] if at < len(positional) else f"args[{at}]" for at in range(len(args)))
    given = [*zip(names, args, strict=True), *kwargs.items()]
    return {path: item for name, value in given for path, item in _walk(name, value, _DEEPEST)}


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    if not depth or isinstance(value, torch.Tensor | type | types.ModuleType | types.FunctionType):
        return
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _walk(f"{name}[{key!r}]", item, depth - 1)
    else:
        for key, item in getattr(value, "__dict__", {}).items():
            yield from _walk(f"{name}.{key}", item, depth - 1)


def plain_values(named: Mapping[str, Any]) -> dict[str, str]:
    return {name: repr(value) for name, value in named.items() if isinstance(value, _PLAIN)}


def describe_result(value: Any, known: Callable[[Any], Result | None]) -> Result:
    """`known` describes arguments and tensors."""
    if isinstance(value, _PLAIN):
        return Result("value", text=json.dumps(value))
    if (found := known(value)) is not None:
        return found
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return Result(kind, items=tuple(describe_result(item, known) for item in value))
    if not isinstance(value, Mapping) or not all(isinstance(key, _PLAIN) for key in value):
        raise UsageError(
            f"export: the result holds a {type(value).__name__}. Return tensors, numbers, text, arguments, and tuples, "
            "lists or dicts of those."
        )
    items = (dataclasses.replace(describe_result(item, known), key=json.dumps(key)) for key, item in value.items())
    return Result("dict", items=tuple(items))


class Fields(dict[Any, Any]):
    """Stands for any dict that was returned, whose keys may also have been attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name!r}, but {', '.join(map(repr, self))}.")
        return self[name]


def viewed_roots(result: Result) -> Iterator[int | None]:
    if result.view is not None:
        yield result.root
    for item in result.items:
        yield from viewed_roots(item)


def build_result(result: Result, roots: Sequence[torch.Tensor], named: Mapping[str, Any]) -> Any:
    if result.kind == "tensor":
        return View(0, result.view.geometry() if result.view else None).of(pick(roots, result.root or 0, "tensor"))
    if result.kind in ("argument", "value"):
        return named[result.text or ""] if result.kind == "argument" else json.loads(result.text or "")
    items = [build_result(item, roots, named) for item in result.items]
    if result.kind == "dict":
        return Fields(zip((json.loads(item.key or "") for item in result.items), items, strict=True))
    return items if result.kind == "list" else tuple(items)
