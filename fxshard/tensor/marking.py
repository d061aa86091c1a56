"""The functions through which users state layouts themselves."""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from fxshard._torch.dynamo import without_dynamo
from fxshard.capture.marks import note_mark, register_mark
from fxshard.checks.consistency import require_same, take_first_ranks
from fxshard.checks.history import settle_before_saving
from fxshard.checks.ledger import new_identity
from fxshard.distributed.storage import ShardedStorage, Wrapper, is_root, layout_of, store_of
from fxshard.distributed.world import World, world_for
from fxshard.errors import ShardingError, UsageError
from fxshard.ir.geometry import Geometry
from fxshard.layout import REPLICATE, Layout, Placement, Split, ranges
from fxshard.layout.spec import AxesPerDim, Spec, layout_from_spec, marked_layout, nearest_placements, parse_spec
from fxshard.options import MeshLike, parse_mesh
from fxshard.tensor.derived import release_derived_weights
from fxshard.tensor.foreign import array_obstacle
from fxshard.tensor.sharded import FromLocal, ShardedTensor, pin_gradient
from fxshard.tensor.state import reopen
from fxshard.tensor.swap import obstacle, reshard_in_place, shard_in_place, unshard_in_place

_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def mark_sharding(t: _Tensor, mesh: MeshLike, spec: Spec) -> _Tensor:
    """Lays `t` out on `mesh` as `spec` says, and returns it.

    In eager code this shards `t` in place. In compiled code it pins the value and its gradient from here on, and the
    caller's storage keeps its layout.
    """
    if torch.compiler.is_dynamo_compiling():
        note_mark(t, register_mark(mesh, spec))
    else:
        _mark_eagerly(t, mesh, spec)
    return t


@without_dynamo
def _mark_eagerly(tensor: torch.Tensor, mesh: Any, spec: Spec) -> None:
    world = _world_of(tensor, mesh, "mark_sharding")
    store_as(tensor, world, spec, "mark_sharding", is_state=isinstance(tensor, torch.nn.Parameter))


def store_as(tensor: torch.Tensor, world: World, spec: Spec, where: str, is_state: bool) -> None:
    """Shards or reshards in place. State that differs between ranks takes the first rank's values."""
    layout = marked_layout(spec, tuple(tensor.shape), world.mesh, where)
    if isinstance(tensor, Wrapper):
        is_here = store_of(tensor).world.matches(world)
        if is_root(tensor) and (is_here or store_of(tensor).is_provisional):
            reshard_in_place(tensor, layout, world)
            store_of(tensor).is_pinned = True
            return
        if is_here and layout_of(tensor) == layout:
            return
    with _swapping(tensor, world, where):
        if not isinstance(tensor, Wrapper):
            agree = take_first_ranks if is_state else require_same
            agree([(f"{where}: the tensor", tensor)], world)
        shard_in_place(tensor, layout, world, is_state)
    assert isinstance(tensor, Wrapper)
    store_of(tensor).is_pinned = True


@without_dynamo
def clear_sharding(t: _Tensor) -> _Tensor:
    """Makes `t` and its gradient plain tensors again, in place, and returns `t`."""
    if isinstance(t, Wrapper):
        with _swapping(t, store_of(t).world, "clear_sharding"):
            settle_before_saving({"the tensor": t})
            unshard_in_place(t)
        reopen(t)
    return t


@contextlib.contextmanager
def _swapping(tensor: torch.Tensor, world: World, where: str) -> Iterator[None]:
    """Raises on every rank unless each can swap `tensor`."""
    with contextlib.ExitStack() as stack:
        if obstacle(tensor):
            stack.callback(release_derived_weights([tensor]))
            gc.collect()
        own = obstacle(tensor) or (None if isinstance(tensor, Wrapper) else array_obstacle(tensor))
        for rank, reason in zip(world.ranks, world.gather(own, f"calls {where}"), strict=True):
            if reason:
                raise ShardingError(f"{where}: cannot change this tensor in place on rank {rank}: {reason}.")
        yield


def _world_of(tensor: Any, mesh: Any, where: str) -> World:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"{where}: expected a tensor, but got {type(tensor).__name__}.")
    refuse_dtensor(tensor, where)
    world = world_for(parse_mesh(mesh), tensor.device)
    if tensor.device.type != world.device_type:
        raise UsageError(
            f"{where}: the tensor is on {tensor.device}, but the mesh is of {world.device_type} devices. Move it first."
        )
    return world


def refuse_dtensor(value: Any, where: str) -> None:
    if isinstance(value, dtensor.DTensor):
        raise UsageError(
            f"{where} does not take a DTensor. Convert it with fxshard.from_local(t.to_local(), t.device_mesh, "
            "t.placements)."
        )


@without_dynamo
def from_dtensor(tensor: dtensor.DTensor) -> torch.Tensor:
    """Returns a `DTensor` as a sharded tensor over the same memory, with no exchange. Differentiable."""
    world, placements = world_for(tensor.device_mesh, tensor.device), tensor.placements
    layout = layout_from_spec(placements, tensor.shape, world.mesh, "a DTensor")
    local = tensor.to_local(grad_placements=nearest_placements(layout.reduced()))
    if layout.is_replicated:
        return local
    if tuple(local.shape) != layout.local_shape(world.rank.coordinate):
        raise UsageError(f"a DTensor of shape {list(tensor.shape)} and {placements} has a part of {list(local.shape)}.")
    geometry = Geometry.dense(layout.shape, local.dtype, like=tensor.stride())
    return FromLocal.apply(local, ShardedStorage(local.detach(), layout, geometry, world, history=new_identity(world)))


def as_dtensor(tensor: torch.Tensor, mesh: DeviceMesh, placements: Sequence[dtensor.Placement]) -> dtensor.DTensor:
    """Returns a `DTensor` with the `placements`, except that a partial sum is completed."""
    if isinstance(tensor, ShardedTensor):
        converted = tensor.to_dtensor()
    else:
        converted = dtensor.DTensor.from_local(tensor, mesh, [dtensor.Replicate()] * mesh.ndim)
    return converted.redistribute(mesh, [dtensor.Replicate() if p.is_partial() else p for p in placements])


@without_dynamo
def from_local(local: torch.Tensor, mesh: MeshLike, spec: Spec) -> ShardedTensor:
    """Wraps each rank's own `local` as its part of one tensor, over the same memory. Differentiable.

    Parts follow each other in rank order along each split dim, and may differ in size. Only shapes are exchanged.
    """
    world = _world_of(local, mesh, "from_local")
    if isinstance(local, Wrapper):
        raise UsageError("from_local: the tensor is sharded already. Use mark_sharding to change its layout.")
    (axes, partial), reports = world.together(
        "from_local",
        lambda: parse_spec(spec, local.ndim, world.mesh, "from_local"),
        share=lambda parsed: (tuple(local.shape), (local.dtype, local.ndim, parsed), local.stride()),
        is_brief=True,
    )
    for rank, (_, kind, _) in zip(world.ranks, reports, strict=True):
        if kind != reports[0][1]:
            raise ShardingError(
                f"from_local: ranks {world.ranks[0]} and {rank} differ in dtype, number of dims or spec: "
                f"{reports[0][1]} and {kind}. Pass the same on every rank."
            )
    shapes = dict(zip(world.mesh.coordinates(), (shape for shape, _, _ in reports), strict=True))
    layout = layout_of_parts(shapes, axes, dict(partial), world, "from_local")
    geometry = Geometry.dense(layout.shape, local.dtype, like=reports[0][2])
    tensor = FromLocal.apply(
        local, ShardedStorage(local.detach(), layout, geometry, world, history=new_identity(world))
    )
    pin_gradient(tensor)
    return tensor


def layout_of_parts(
    shapes: dict[tuple[int, ...], tuple[int, ...]],
    axes_per_dim: AxesPerDim,
    placements: dict[int, Placement],
    world: World,
    where: str,
) -> Layout:
    whole_shape, ranks = [], range(world.mesh.size) if world.device_mesh is None else world.ranks
    for dim, axes in enumerate(axes_per_dim):
        lengths: dict[tuple[int, ...], tuple[int, int]] = {}
        for rank, (coordinate, shape) in zip(ranks, shapes.items(), strict=True):
            length, first = lengths.setdefault(tuple(coordinate[axis] for axis in axes), (shape[dim], rank))
            if length != shape[dim]:
                raise ShardingError(
                    f"{where}: dim {dim} has size {length} on rank {first} and {shape[dim]} on rank {rank}, but the "
                    "spec does not split it between them. Name that mesh axis in the spec, or pass equal sizes. If "
                    "each rank has padded its own rows, pad all to the longest: take a tensor of this length through "
                    "torch.distributed.all_reduce(length, op=ReduceOp.MAX), and pad each part to that."
                )
        blocks = sorted(lengths)
        edges = list(itertools.accumulate((lengths[block][0] for block in blocks), initial=0))
        spans = dict(zip(blocks, itertools.pairwise(edges), strict=True))
        for level, axis in enumerate(axes):
            parts = (
                ranges.normalize(spans[b] for b in blocks if b[level] == level_index)
                for level_index in range(world.mesh.shape[axis])
            )
            placements[axis] = Split(dim, tuple(parts))
        whole_shape.append(edges[-1])
    return Layout(tuple(whole_shape), tuple(placements.get(axis, REPLICATE) for axis in range(world.mesh.ndim)))
