"""The memory behind a sharded tensor, which all of its views share, and reading and writing through those views."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxshard._torch.tensors import (
    lazy_signs,
    make_wrapper_subclass,
    refuse_data_pointer,
    set_geometry,
    set_lazy_signs,
    storage_id,
)
from fxshard.distributed.collectives import redistribute
from fxshard.distributed.eager_strategies import cheapest_strategy
from fxshard.distributed.naming import user_line
from fxshard.distributed.world import World
from fxshard.ir.geometry import Geometry, in_order, view_steps
from fxshard.ir.graph import Call, Value
from fxshard.layout import Layout, Mesh, route
from fxshard.layout.local import put
from fxshard.rules import Analysis, Strategy, analyse
from fxshard.rules.execute import execute
from fxshard.rules.ops.slices import sliced_window

aten = torch.ops.aten
NO_SIGNS = (False, False)  # Of a tensor that is not a conjugate or negative view.


class LocalShard(NamedTuple):
    local: torch.Tensor
    layout: Layout

    def to(self, layout: Layout, world: World) -> torch.Tensor:
        if layout == self.layout:
            return self.local
        what = _describe_move(self.layout, layout, world.mesh, self.local.dtype)
        with world.neutral(), world.watchdog.step(what, user_line()) if what else contextlib.nullcontext():
            return redistribute(self.local, self.layout, layout, world.rank)


@functools.lru_cache(maxsize=1 << 12)
def _describe_move(source: Layout, target: Layout, mesh: Mesh, dtype: torch.dtype) -> str | None:
    """Describes a reshard for the watchdog, or returns None if it sends nothing."""
    if all(step.kind == "local" for step in route(source, target, mesh)):
        return None
    return f"turns the sharded tensor {source.describe(mesh, dtype)} into {target.describe(mesh, dtype)}"


class _Stage(NamedTuple):
    call: Call
    analysis: Analysis
    strategy: Strategy


@dataclass(eq=False)
class ShardedStorage:
    local: torch.Tensor
    layout: Layout
    geometry: Geometry  # Of the whole tensor, which is dense. Views count their offsets from its start.
    world: World
    is_provisional: bool = False  # Nobody chose the layout, so the next plan may.
    is_pinned: bool = False  # The user chose it, with `mark_sharding` or the option `shardings`.
    was_whole: bool = False  # It was a plain tensor on every rank, so it has room to be whole again.
    history: int = 0  # See `fxshard.checks.history`.
    is_state: bool = False  # It is a parameter's or a buffer's, so whoever gathers it may be about to save it.
    is_borrowed: bool = False  # `local` is whole, and is the memory of a plain tensor too.
    is_result: bool = False  # An op has made it, so no layout has been promised for it.
    awaits_sum: bool = False  # It is a gradient that stays partial until `no_sync` is over.
    is_offloaded: bool = False  # A plan keeps `local` in host memory, where the GPU still addresses it.
    is_state_offloaded: bool = False  # A plan keeps the optimizer's state for it there.

    def __deepcopy__(self, memo: dict[int, Any]) -> Snapshot:
        """Returns a snapshot on the CPU. Only `async_save` copies a store by itself."""
        alone = dataclasses.replace(self.world, device_mesh=None)
        return Snapshot(
            self.local.detach().to("cpu", copy=True), self.layout, self.geometry, alone, history=self.history
        )

    def is_like(self, other: ShardedStorage) -> bool:
        """Returns whether the same place in both local tensors stands for the same element."""
        return (
            (self.layout is other.layout or self.layout == other.layout)
            and self.geometry.strides == other.geometry.strides
            and self.world.matches(other.world)
        )

    def layout_of(self, view: Geometry) -> Layout:
        """Returns the layout that `read` gives."""
        stages = self._stages(view)
        return stages[-1].strategy.outputs[0] if stages else self.layout

    def is_local(self, view: Geometry) -> bool:
        """Returns whether `read` sends nothing."""
        stages = self._stages(view)
        before = (self.layout, *(stage.strategy.outputs[0] for stage in stages))
        return all(stage.strategy.inputs[0] == layout for stage, layout in zip(stages, before, strict=False))

    def read(self, view: Geometry) -> LocalShard:
        """Slices stay where they are, so this usually sends nothing, and gives a view of the local tensor."""
        shard = LocalShard(self.local, self.layout)
        for stage in self._stages(view):
            shard = self._apply(stage, shard.to(stage.strategy.inputs[0], self.world))
        return shard

    def update(self, view: Geometry, change: Callable[[LocalShard], object]) -> None:
        """Lets `change` write to this rank's part of a view, and sees that the write reaches the store."""
        stages = self._stages(view)
        local = in_order(self.local, self.geometry.strides) if stages else self.local
        self._descend(LocalShard(local, self.layout), stages, change)
        if local is not self.local:
            self.local.copy_(local)

    def _descend(self, shard: LocalShard, stages: tuple[_Stage, ...], change: Callable[[LocalShard], object]) -> None:
        if not stages:
            change(shard)
            return
        stage, layout = stages[0], stages[0].strategy.inputs[0]
        outer = shard.local if layout == shard.layout else shard.to(layout, self.world).clone()
        if stage.call.op == aten.as_strided.default:
            outer = outer.contiguous()
        inner = self._apply(stage, outer)
        self._descend(inner, stages[1:], change)
        if inner.local.numel() and storage_id(inner.local) != storage_id(outer):
            outer.copy_(self._undo(stage, outer, inner.local))
        if outer is not shard.local:
            shard.local.copy_(LocalShard(outer, layout).to(shard.layout, self.world))

    def _apply(self, stage: _Stage, local: torch.Tensor) -> LocalShard:
        if stage.call.op == aten.as_strided.default:
            local = local.contiguous()
        return LocalShard(execute(*stage, [local], self.world.rank.coordinate)[0], stage.strategy.outputs[0])

    def _undo(self, stage: _Stage, outer: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
        """Returns the new value of `outer`, where this rank could take `inner` from it only by copying."""
        if stage.call.op != aten.slice.Tensor:
            return inner.contiguous().view(-1).view(outer.dtype).view(outer.shape)
        dim, window = sliced_window(stage.call)
        return put(outer, dim, window.positions(stage.strategy.inputs[0].held(dim, self.world.rank.coordinate)), inner)

    def _stages(self, view: Geometry) -> tuple[_Stage, ...]:
        if view == self.geometry:
            return ()
        return _plan_view(self.geometry, view, self.layout, self.world.mesh, self.local.device)


class Snapshot(ShardedStorage):
    """A copy on the CPU that `async_save` writes out later, perhaps in another process."""


@functools.lru_cache(maxsize=1 << 12)
def _plan_view(root: Geometry, view: Geometry, layout: Layout, mesh: Mesh, device: torch.device) -> tuple[_Stage, ...]:
    stages, model = [], root.empty("meta")
    for op, args in view_steps(root, view):
        before, model = model, op(model, *args)
        source, result = (Value(tuple(tensor.shape), tensor.dtype, device) for tensor in (before, model))
        call = Call(op, (source, *args), {}, (result,))
        analysis = analyse(call)
        strategy = cheapest_strategy(call, analysis, [layout], mesh, device.type)
        assert strategy is not None
        stages.append(_Stage(call, analysis, strategy))
        layout = strategy.outputs[0]
    return tuple(stages)


class Wrapper(torch.Tensor):
    """A tensor with no data of its own: a geometry over a store. `ShardedTensor` adds the behaviour."""

    _store: ShardedStorage
    _is_made_as_root = False  # Spares `is_root` its questions. Whatever changes the store or the geometry clears it.

    @classmethod
    def _over(cls, store: ShardedStorage, geometry: Geometry | None = None) -> Wrapper:
        shape, strides, offset, dtype = geometry or store.geometry
        tensor = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=store.local.device)
        refuse_data_pointer(tensor)
        tensor.__dict__.update(_store=store, _is_made_as_root=geometry in (None, store.geometry))
        return tensor

    def _alias(self, geometry: Geometry, signs: tuple[bool, bool] = NO_SIGNS) -> Wrapper:
        """Returns another tensor over the same store, which torch too sees as sharing this one's storage."""
        with torch.inference_mode(self.is_inference()):
            alias = self._over(self._store, geometry)
            set_geometry(alias, self, *geometry[:3])
        if signs != NO_SIGNS:
            set_lazy_signs(alias, signs)
            alias._is_made_as_root = False
        return alias

    @classmethod
    def _holding(cls, shard: LocalShard, strides: tuple[int, ...], world: World, history: int = 0) -> Wrapper:
        """Returns a new tensor whose dims are in the order of `strides`."""
        geometry = Geometry.dense(shard.layout.shape, shard.local.dtype, like=strides)
        local = in_order(shard.local, geometry.strides)
        return cls._over(ShardedStorage(local, shard.layout, geometry, world, history=history, is_result=True))


def store_of(tensor: Wrapper) -> ShardedStorage:
    return tensor._store


def is_root(tensor: Wrapper) -> bool:
    """Returns whether the tensor is all of its store, as stored."""
    if tensor._is_made_as_root:
        return True
    shape, strides, _, dtype = tensor._store.geometry
    is_all = tensor.stride() == strides and tensor.shape == shape and not tensor.storage_offset()
    return is_all and tensor.dtype is dtype and lazy_signs(tensor) == NO_SIGNS


def layout_of(tensor: Wrapper) -> Layout:
    return tensor._store.layout if is_root(tensor) else tensor._store.layout_of(Geometry.of(tensor))


def shard_of(tensor: torch.Tensor, world: World) -> LocalShard:
    """Returns any tensor as a shard in `world`. One from another mesh is gathered."""
    if isinstance(tensor, Wrapper) and tensor._store.world.matches(world):
        shard = tensor._store.read(Geometry.of(tensor))
        if tensor._is_made_as_root or (signs := lazy_signs(tensor)) == NO_SIGNS:
            return shard
        local = shard.local.conj_physical() if signs[0] else shard.local
        return LocalShard(local.neg() if signs[1] else local, shard.layout)
    return LocalShard(whole(tensor), world.replicated(tuple(tensor.shape)))


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Returns all of a tensor's values, as a plain tensor that may share its memory."""
    if not isinstance(tensor, Wrapper):
        return tensor
    world = tensor._store.world
    return shard_of(tensor, world).to(world.replicated(tuple(tensor.shape)), world)
