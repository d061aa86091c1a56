"""Describes a call's arguments and its result for an export, and builds the result again."""

from __future__ import annotations

import json
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import sympy
import torch

from fxshard._torch.symbols import evaluate_source, source_of_formula
from fxshard.capture import View
from fxshard.errors import UsageError
from fxshard.formats.export import GeometryRow, ResultRow
from fxshard.formats.layout_table import dtype_name, dtype_named, pick
from fxshard.ir.geometry import Geometry
from fxshard.ir.sizes import mapped
from fxshard.layout import Layout, Split, ranges

_PLAIN = bool | int | float | str | None
_DEEPEST = 8


def geometry_row(geometry: Geometry, splits: Any = ()) -> GeometryRow:
    shape, strides, offset, splits = mapped(sympy.Basic, _source, (*geometry[:3], splits))
    return GeometryRow(shape=shape, strides=strides, offset=offset, dtype=dtype_name(geometry.dtype), splits=splits)


def _source(formula: Any) -> str:
    return source_of_formula(formula, {each: int(each.name[1:]) for each in formula.free_symbols})


def _at(sizes: Sequence[int], tree: Any) -> Any:
    return mapped(str, lambda source: evaluate_source(source, sizes), tree) if sizes else tree


def geometry_in(row: GeometryRow, sizes: Sequence[int]) -> Geometry:
    shape, strides, offset = _at(sizes, (row.shape, row.strides, row.offset))
    return Geometry(shape, strides, offset, dtype_named(row.dtype))


def placed(row: GeometryRow, planned: Layout, sizes: Sequence[int]) -> tuple[Geometry, Layout]:
    """Returns a tensor's geometry and layout at a call's sizes."""
    geometry, placements = geometry_in(row, sizes), list(planned.placements)
    if all(isinstance(size, int) for size in row.shape):
        return geometry, planned
    for axis, parts in _at(sizes, row.splits):
        placements[axis] = Split(cast(Split, placements[axis]).dim, tuple(map(ranges.normalize, parts)))
    return geometry, Layout(geometry.shape, tuple(placements))


def named_arguments(positional: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns each argument and all that it holds, under names such as `cache.layers[0].keys`."""
    names = (positional[index] if index < len(positional) else f"args[{index}]" for index in range(len(args)))
    named = [*zip(names, args, strict=True), *kwargs.items()]
    return {path: item for name, value in named for path, item in _walk(name, value, _DEEPEST)}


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


def describe_result(value: Any, known: Callable[[Any], ResultRow | None]) -> ResultRow:
    """Describes a result for the export's interface. `known` describes arguments and tensors."""
    if isinstance(value, _PLAIN):
        return ResultRow(kind="value", text=json.dumps(value))
    if (described := known(value)) is not None:
        return described
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return ResultRow(kind=kind, items=tuple(describe_result(item, known) for item in value))
    if not isinstance(value, Mapping) or not all(isinstance(key, _PLAIN) for key in value):
        raise UsageError(
            f"export: the result holds a {type(value).__name__}. Return tensors, numbers, text, arguments, and tuples, "
            "lists or dicts of those."
        )
    items = (describe_result(item, known).model_copy(update={"key": json.dumps(key)}) for key, item in value.items())
    return ResultRow(kind="dict", items=tuple(items))


class Fields(dict[Any, Any]):
    """Stands for any dict that was returned, whose keys may also have been attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no {name!r}, but {', '.join(map(repr, self))}.")
        return self[name]


def viewed_roots(result: ResultRow) -> Iterator[int | None]:
    if result.view is not None:
        yield result.root
    for item in result.items:
        yield from viewed_roots(item)


def build_result(
    result: ResultRow, roots: Sequence[torch.Tensor], named: Mapping[str, Any], sizes: Sequence[int]
) -> Any:
    if result.kind == "tensor":
        return View(0, geometry_in(result.view, sizes) if result.view else None).of(
            pick(roots, result.root or 0, "tensor")
        )
    if result.kind in ("argument", "value"):
        return named[result.text or ""] if result.kind == "argument" else json.loads(result.text or "")
    items = [build_result(item, roots, named, sizes) for item in result.items]
    if result.kind == "dict":
        return Fields(zip((json.loads(item.key or "") for item in result.items), items, strict=True))
    return items if result.kind == "list" else tuple(items)
