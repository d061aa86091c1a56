"""Layouts as files hold them: each is listed once, and is elsewhere its position in that list."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch

from fxshard.formats.schema import Numbers, Schema, Whole
from fxshard.layout import ranges
from fxshard.layout.layout import REPLICATE, Layout, Partial, Placement, Split
from fxshard.layout.mesh import Mesh

_Item = TypeVar("_Item")


class PlacementRow(Schema):
    kind: str  # "replicate", "split", or how the terms of a partial value combine.
    dim: Whole | None = None
    parts: tuple[tuple[tuple[Whole, Whole], ...], ...] | None = None


LayoutRows = tuple[tuple[Numbers, Numbers], ...]  # A shape, and a placement for each axis.
PlacementRows = tuple[PlacementRow, ...]


class Numbering(dict[Any, int]):
    def __missing__(self, key: Hashable) -> int:
        return self.setdefault(key, len(self))

    def of(self, items: Sequence[Hashable]) -> Numbers:
        return tuple(self[item] for item in items)


def rows_of(layouts: Numbering) -> dict[str, Any]:
    """Returns the fields `layouts` and `placements` of a file."""
    placements = Numbering()
    rows = tuple((layout.shape, placements.of(layout.placements)) for layout in layouts)
    return {"layouts": rows, "placements": tuple(map(_written, placements))}


def layouts_in(rows: LayoutRows, placement_rows: PlacementRows, mesh: Mesh) -> list[Layout]:
    """Raises ValueError for any that is not valid."""
    placements = list(map(_read, placement_rows))
    layouts = [Layout(shape, tuple(pick(placements, n, "placement") for n in numbers)) for shape, numbers in rows]
    for number, layout in enumerate(layouts):
        if not _is_valid(layout, mesh):
            raise ValueError(f"layouts[{number}] does not fit its shape or the mesh {mesh}")
    return layouts


def pick(items: Sequence[_Item], number: int, what: str) -> _Item:
    if not 0 <= number < len(items):
        raise ValueError(f"there is no {what} {number}")
    return items[number]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.lower()), torch.dtype):
        raise ValueError(f"{name[:60]!r} is an unknown dtype")
    return dtype


def _written(placement: Placement) -> PlacementRow:
    if isinstance(placement, Split):
        return PlacementRow(kind="split", dim=placement.dim, parts=placement.parts)
    return PlacementRow(kind=placement.op if isinstance(placement, Partial) else "replicate")


def _read(placement: PlacementRow) -> Placement:
    if placement.kind == "split" and placement.dim is not None and placement.parts is not None:
        return Split(placement.dim, placement.parts)
    if placement.kind not in ("replicate", "sum", "max", "min", "softmax"):
        raise ValueError(f"{str(placement.model_dump())[:80]} is not a placement")
    return REPLICATE if placement.kind == "replicate" else Partial(placement.kind)  # type: ignore[arg-type]


def _is_valid(layout: Layout, mesh: Mesh) -> bool:
    def fits(split: Split, ranks: int) -> bool:
        if not 0 <= split.dim < len(layout.shape) or len(split.parts) != ranks:
            return False
        is_inside = all(start >= 0 and stop <= layout.shape[split.dim] for start, stop in itertools.chain(*split.parts))
        return is_inside and all(ranges.normalize(part) == part for part in split.parts)

    pairs = zip(layout.placements, mesh.shape, strict=False)
    is_sized = len(layout.placements) == mesh.ndim and min(layout.shape, default=0) >= 0
    return is_sized and all(fits(placement, ranks) for placement, ranks in pairs if isinstance(placement, Split))
