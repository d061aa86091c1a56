"""Layouts from what users write, and to DTensor placements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.distributed import tensor as dtensor

from fxshard.errors import ShardingError, UsageError
from fxshard.layout import ranges
from fxshard.layout.layout import REPLICATE, Layout, Partial, Placement, Split
from fxshard.layout.mesh import Mesh

Spec = Sequence[Any]
AxesPerDim = tuple[tuple[int, ...], ...]


def parse_spec(spec: Spec, ndim: int, mesh: Mesh, where: str) -> tuple[AxesPerDim, dict[int, Partial]]:
    """Returns the axes that split each dim, outermost first, and the axes over which the value is partial."""
    if not isinstance(spec, tuple | list):
        raise UsageError(f"{where}: a spec is a tuple with one entry per dim, such as ('tp', None), but got {spec!r}.")
    if any(isinstance(entry, dtensor.Placement) for entry in spec):
        return _parse_placements(spec, ndim, mesh, where)
    if len(spec) != ndim:
        raise UsageError(
            f"{where}: spec {spec!r} has {len(spec)} entries, but the tensor has {ndim} dims. "
            "Give one entry per dim, with None for a dim that is not split."
        )
    groups = [() if entry is None else entry if isinstance(entry, tuple | list) else (entry,) for entry in spec]
    axes = tuple(tuple(_axis(name, mesh, where) for name in group) for group in groups)
    used = [axis for group in axes for axis in group]
    if repeated := [axis for axis in used if used.count(axis) > 1]:
        raise UsageError(f"{where}: spec {spec!r} uses axis {mesh.names[repeated[0]]!r} twice. An axis splits one dim.")
    return axes, {}


def _axis(name: Any, mesh: Mesh, where: str) -> int:
    if isinstance(name, str) and name in mesh.names:
        return mesh.names.index(name)
    if type(name) is int and -mesh.ndim <= name < mesh.ndim:
        return name % mesh.ndim
    known = " and ".join(map(repr, mesh.names))
    raise UsageError(f"{where}: spec names axis {name!r}, but the mesh has {known}. Use one of those, or its index.")


def _parse_placements(spec: Spec, ndim: int, mesh: Mesh, where: str) -> tuple[AxesPerDim, dict[int, Partial]]:
    if len(spec) != mesh.ndim:
        raise UsageError(f"{where}: got {len(spec)} placements, but the mesh has {mesh.ndim} axes. Give one per axis.")
    axes: list[tuple[int, ...]] = [()] * ndim
    partial = {}
    for axis, placement in enumerate(spec):
        if type(placement) is dtensor.Shard and -ndim <= placement.dim < ndim:
            axes[placement.dim] += (axis,)
        elif type(placement) is dtensor.Partial and placement.reduce_op in ("sum", "max", "min"):
            partial[axis] = Partial(placement.reduce_op)  # type: ignore[arg-type]
        elif type(placement) is not dtensor.Replicate:
            raise UsageError(
                f"{where}: {placement!r} is not a placement for a tensor of {ndim} dims. "
                "Use Shard(dim), Replicate(), or Partial with 'sum', 'max' or 'min'."
            )
    if len(set(partial.values())) > 1:
        raise UsageError(f"{where}: {spec!r} mixes kinds of Partial, whose order would matter. Use one kind.")
    return tuple(axes), partial


def layout_from_spec(spec: Spec, shape: Sequence[int], mesh: Mesh, where: str) -> Layout:
    axes_per_dim, partial = parse_spec(spec, len(shape), mesh, where)
    placements: dict[int, Placement] = dict(partial)
    for dim, axes in enumerate(axes_per_dim):
        levels = ranges.nested_chunks(shape[dim], [mesh.shape[axis] for axis in axes])
        placements.update({axis: Split(dim, parts) for axis, parts in zip(axes, levels, strict=True)})
    return Layout(tuple(shape), tuple(placements.get(axis, REPLICATE) for axis in range(mesh.ndim)))


def spread(shape: Sequence[int], mesh: Mesh) -> Layout:
    """Returns a split over all axes, of the first dim that leaves the ranks nearly equal parts."""
    waste = [-size % mesh.size / max(size, 1) for size in shape]
    dim = next((dim for dim, share in enumerate(waste) if share <= 0.05), waste.index(min(waste)))
    return layout_from_spec(
        [tuple(range(mesh.ndim)) if other_dim == dim else None for other_dim in range(len(shape))], shape, mesh, ""
    )


def nearest_placements(layout: Layout) -> tuple[dtensor.Placement, ...]:
    """Returns the DTensor placements that split the same dims, though perhaps at other places."""
    return tuple(
        dtensor.Shard(p.dim)
        if isinstance(p, Split)
        else dtensor.Partial(p.op)
        if isinstance(p, Partial)
        else dtensor.Replicate()
        for p in layout.placements
    )


def exact_placements(layout: Layout, mesh: Mesh, description: str) -> tuple[dtensor.Placement, ...]:
    placements = nearest_placements(layout)
    if layout_from_spec(placements, layout.shape, mesh, "placements") != layout:
        raise ShardingError(
            f"DTensor placements cannot express {description}. to_dtensor() moves the data to the nearest that can."
        )
    return placements


def marked_layout(spec: Spec, shape: tuple[int, ...], mesh: Mesh, where: str) -> Layout:
    layout = layout_from_spec(spec, shape, mesh, where)
    if layout.is_partial:
        raise UsageError(f"{where}: a whole tensor cannot be marked as Partial. Wrap each rank's term with from_local.")
    return layout
