"""Eager ops on sharded tensors. They use the rules and the collectives that compiled graphs use."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fxshard._torch.operators import OpOverload, is_composite, schema
from fxshard._torch.tensors import lazy_signs, set_geometry, set_lazy_signs, storage_id, tree_flatten, tree_unflatten
from fxshard._torch.tracing import quiet_fake_mode
from fxshard.capture.writes import check_write, written_tensors
from fxshard.checks.history import settle_before_saving
from fxshard.checks.plain_ops import uses_rules
from fxshard.distributed.collectives import gathering
from fxshard.distributed.eager_strategies import cheapest_strategy
from fxshard.distributed.generators import first_ranks_generators
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import (
    NO_SIGNS,
    LocalShard,
    ShardedStorage,
    Wrapper,
    is_root,
    shard_of,
    store_of,
    whole,
)
from fxshard.distributed.world import World
from fxshard.errors import ShardingError
from fxshard.formats.units import format_bytes
from fxshard.ir.geometry import Geometry, copy_in_order, in_order, replay, view_steps
from fxshard.ir.graph import SMALL_BYTES, Call, Value, freeze, leaves, map_leaves
from fxshard.job import per_job
from fxshard.layout import Layout
from fxshard.layout.spec import spread
from fxshard.rules import analyse, decomposition_table
from fxshard.rules.decompositions import for_each
from fxshard.rules.execute import execute
from fxshard.rules.registry import any_rule_for
from fxshard.tensor import like_layouts
from fxshard.tensor.borrowing import borrowing
from fxshard.tensor.followers import note_update
from fxshard.tensor.selection import SELECTIONS
from fxshard.tensor.sparse import SPARSE_OPS
from fxshard.tensor.user_collectives import run_collective, writes_by_collective

aten = torch.ops.aten
_log = logging.getLogger("fxshard")
_NEW_TENSORS = (aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros)
_SPECIAL = SELECTIONS | SPARSE_OPS
_FRESH_DRAWS = (aten.uniform_, aten.normal_)  # They read nothing of their destination.


@per_job
def _warned() -> set[OpOverload]:
    """Returns the ops that have gathered a large tensor."""
    return set()


def dispatch(cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten._to_copy.default and (copy := _Op(cls, op, args, kwargs)).leaves_mesh():
        return copy.to_other_device()
    if uses_rules() and (result := like_layouts.run(cls, op, args, kwargs)) is not NotImplemented:
        return result
    if is_composite(op):  # Only where autograd has not already taken it apart, as under `inference_mode`.
        return op.decompose(*args, **kwargs)
    if writes_by_collective(op):
        return run_collective(op, args, kwargs)
    return _Op(cls, op, args, kwargs).run()


def gathered_for(op: Any, tensor: Wrapper) -> torch.Tensor:
    world = store_of(tensor).world
    return in_order(_moved(op, shard_of(tensor, world), world.replicated(tuple(tensor.shape)), world), tensor.stride())


def _moved(op: Any, shard: LocalShard, layout: Layout, world: World) -> torch.Tensor:
    nbytes = layout.largest_numel * shard.local.dtype.itemsize
    is_gathered = layout.is_replicated and shard.layout.largest_numel < layout.largest_numel
    if is_gathered and nbytes > SMALL_BYTES and op not in _warned() and uses_rules():
        _warned().add(op)
        if not world.number:
            _log.warning(
                "%s: %s gathers %s whole on every rank, which takes %s that no plan counts. Compile that code, "
                "or lay its other tensors out alike, as `clone` and `deepcopy` do.",
                *(user_line(), op, shard.layout.describe(world.mesh, shard.local.dtype), format_bytes(nbytes)),
            )
    return shard.to(layout, world)


class _Op:
    def __init__(self, cls: type[Wrapper], op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.cls, self.op, self.args, self.kwargs = cls, op, args, kwargs
        self.tensors: list[torch.Tensor] = leaves(torch.Tensor, (args, kwargs))
        self.world = next(store_of(tensor).world for tensor in self.tensors if isinstance(tensor, Wrapper))

    def run(self) -> Any:
        op = self.op
        if torch.Tag.inplace_view in op.tags or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            return self._change_geometry()
        if op.is_view and isinstance(self.args[0], Wrapper):
            return self._view()
        if op.overloadpacket in _NEW_TENSORS:
            return self._new_tensor()
        if op == aten.is_same_size.default:
            return self.args[0].shape == self.args[1].shape
        special = _SPECIAL.get(op) if uses_rules() else None
        if special is not None and (result := special(*self.args, **self.kwargs)) is not NotImplemented:
            return result
        if any(tensor.layout != torch.strided or tensor.is_nested for tensor in self.tensors):
            return self._with_sparse()
        if targets := written_tensors(op, self.args, self.kwargs):
            if signed := [target for target in leaves(Wrapper, targets) if lazy_signs(target) != NO_SIGNS]:
                return self._write_through_signs(signed)
            if not uses_rules():
                return self._write_gathered(targets)
            note_update(op, self.args)
            return self._write(targets)
        for attempt in (self._decomposed, self._by_rule) if uses_rules() else ():
            if (result := attempt()) is not NotImplemented:
                return result
        with self._generator():
            args, kwargs = map_leaves(Wrapper, lambda t: gathered_for(self.op, t), (self.args, self.kwargs))
            result = op(*args, **kwargs)
        return result if uses_rules() else map_leaves(torch.Tensor, self._spread, result)

    def _spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """Keeps only this rank's part of a large result."""
        if tensor.nbytes <= SMALL_BYTES or tensor.device.type != self.world.device_type:
            return tensor
        layout = spread(tuple(tensor.shape), self.world.mesh)
        local = copy_in_order(shard_of(tensor, self.world).to(layout, self.world), tensor.stride())
        return self.cls._holding(LocalShard(local, layout), tensor.stride(), self.world)

    def leaves_mesh(self) -> bool:
        """Returns whether the op is a mere copy to the CPU, as for saving, which is whole on any mesh."""
        tensor, device = self.args[0], self.kwargs.get("device")
        is_mere_copy = self.kwargs.get("dtype") in (None, tensor.dtype)
        is_mere_copy &= self.kwargs.get("memory_format") in (None, torch.preserve_format)
        return device is not None and (device.type != self.world.device_type or (device.type == "cpu" and is_mere_copy))

    def _write_through_signs(self, targets: list[Wrapper]) -> Any:
        """Writes to conjugate or negative views. The op writes to copies of their values, which are then stored."""
        copies = {id(target): aten.clone.default(target) for target in targets}
        args, kwargs = map_leaves(Wrapper, lambda t: copies.get(id(t), t), (self.args, self.kwargs))
        result, originals = self.op(*args, **kwargs), {id(copies[id(target)]): target for target in targets}
        for target in targets:
            values, (is_conjugate, is_negative) = copies[id(target)], lazy_signs(target)
            values = values.conj_physical() if is_conjugate else values
            target._alias(Geometry.of(target)).copy_(values.neg() if is_negative else values)
        return map_leaves(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def to_other_device(self) -> torch.Tensor:
        """Copies to another device, whole. The meta device needs no values."""
        tensor = self.args[0]
        if self.kwargs["device"].type == "meta":
            return self.op(self._model(), **self.kwargs)
        if store_of(tensor).is_state and not store_of(tensor).layout.is_replicated:
            settle_before_saving({"a parameter or buffer": tensor})
        return self.op(in_order(whole(tensor), tensor.stride()), **self.kwargs)

    def _with_sparse(self) -> Any:
        """Runs an op with a sparse operand as with a dense one, since a sharded result is dense."""
        op, targets = self.op, written_tensors(self.op, self.args, self.kwargs)
        if leaves(Wrapper, targets) or (
            op.overloadpacket in (aten.add, aten.sub) and isinstance(self.args[0], Wrapper)
        ):
            args, kwargs = map_leaves(
                torch.Tensor, lambda t: t.to_dense() if t.layout != torch.strided else t, (self.args, self.kwargs)
            )
        else:
            args, kwargs = map_leaves(Wrapper, lambda tensor: gathered_for(op, tensor), (self.args, self.kwargs))
        return op(*args, **kwargs)

    def _generator(self) -> contextlib.AbstractContextManager[None]:
        is_random = Call(self.op, self.args, self.kwargs, ()).is_random
        return first_ranks_generators(self.world) if is_random else contextlib.nullcontext()

    def _gather_summary(self, summary: torch.Tensor, axis: int) -> torch.Tensor:
        with self.world.watchdog.step(f"exchanges a summary for {self.op}", user_line()):
            return gathering(self.world.rank)(summary, axis)

    def _model(self) -> torch.Tensor:
        """Returns the first argument on the meta device, over a storage as large as its store."""
        tensor = self.args[0]
        nbytes = store_of(tensor).geometry.byte_range[1]
        flat = torch.empty(nbytes // tensor.element_size(), dtype=tensor.dtype, device="meta")
        set_lazy_signs(
            model := flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), lazy_signs(tensor)
        )
        return model

    def _checked(self, model: torch.Tensor) -> Geometry:
        geometry = Geometry.of(model)
        if not store_of(self.args[0]).geometry.covers(geometry):
            raise RuntimeError(f"{self.op}: the result is out of bounds for the storage of the sharded tensor.")
        return geometry

    def _view(self) -> Any:
        models = self.op(self._model(), *self.args[1:], **self.kwargs)
        return map_leaves(
            torch.Tensor, lambda model: self.args[0]._alias(self._checked(model), lazy_signs(model)), models
        )

    def _change_geometry(self) -> torch.Tensor:
        tensor = self.args[0]
        if self.op == aten.set_.source_Tensor and isinstance(tensor, Wrapper):
            source = (
                self.args[1] if isinstance(self.args[1], Wrapper) else borrowing(self.cls, self.args[1], self.world)
            )
            store_of(source).is_state |= store_of(tensor).is_state
            tensor._store = store_of(source)
            set_geometry(tensor, source, *Geometry.of(source)[:3])
            return tensor
        if self.op.overloadpacket == aten.set_ or not isinstance(tensor, Wrapper):
            if self.op == aten.resize_as_.default:
                return tensor.resize_(self.args[1].shape, **self.kwargs)
            raise ShardingError(f"{self.op}: a plain and a sharded tensor cannot share memory. Use copy_ instead.")
        others = map_leaves(torch.Tensor, lambda other: Geometry.of(other).empty("meta"), self.args[1:])
        tensor._is_made_as_root = False
        set_geometry(tensor, tensor, *self._checked(self.op(self._model(), *others, **self.kwargs))[:3])
        return tensor

    def _new_tensor(self) -> torch.Tensor:
        """Returns a new tensor, in the same layout if it has the same shape, so gradients stay split."""
        tensor, size = self.args[:2]
        store = store_of(tensor)
        model, layout = store.local.new_empty(0, dtype=tensor.dtype), store.layout_of(Geometry.of(tensor)).reduced()
        strides = self.args[2] if self.op.overloadpacket == aten.new_empty_strided else None
        is_dense = strides is None or Geometry(tuple(size), tuple(strides), 0, tensor.dtype).is_dense
        is_staging = self.op == aten.new_empty.default and self.kwargs.get("device") == torch.device("cpu")
        is_elsewhere = layout.is_replicated or self.kwargs.get("device") not in (None, tensor.device)
        if tuple(size) != layout.shape or not is_dense or (is_elsewhere and not is_staging):
            return self.op(model, *self.args[1:], **self.kwargs)
        shape = layout.local_shape(self.world.rank.coordinate)
        local = (
            self.op(model, shape, *self.args[2:], **self.kwargs)
            if strides is None
            else aten.new_empty(model, shape, **self.kwargs)
        )
        made = self.cls._holding(
            LocalShard(local, layout), Geometry.dense(size, local.dtype, strides).strides, self.world
        )
        if is_staging:  # This is how `async_save` begins to copy a tensor.
            made.__dict__["_made_like"] = Geometry.of(tensor)
        return made

    def _decomposed(self) -> Any:
        function = decomposition_table().get(self.op)
        # A decomposition may accept what the op rejects.
        if function is None or (expected := self._infer()) is None:
            return NotImplemented
        result = function(*self.args, **self.kwargs)
        if result is NotImplemented or schema(self.op).is_mutable:
            return result
        flat, structure = tree_flatten(result)
        return tree_unflatten(
            [self._as_eager(item, like) for item, like in zip(flat, expected[0], strict=True)], structure
        )

    def _as_eager(self, item: Any, like: Any) -> Any:
        """Returns a result of a decomposition, fresh and with the strides that the op itself gives."""
        if not isinstance(item, torch.Tensor) or not isinstance(like, _Result):
            return item
        is_alias = any(storage_id(item) == storage_id(tensor) for tensor in self.tensors)
        return (copy_in_order if is_alias else in_order)(item, like.strides)

    def _infer(self) -> tuple[list[Any], Any] | None:
        return _infer(_Inference(self.op, self.args, self.kwargs))

    def _call(self, op: OpOverload, outputs: Sequence[Value], slots: Sequence[int]) -> Call:
        args, kwargs = map_leaves(torch.Tensor, Value.like, (self.args, self.kwargs))
        strides = tuple(tensor.stride() for tensor in self.tensors)
        return Call(op, args, kwargs, tuple(outputs), tuple(slots), input_strides=strides)

    def _by_rule(self) -> Any:
        if any_rule_for(self.op) is None or (expected := self._infer()) is None:
            return NotImplemented
        flat, structure = list(expected[0]), expected[1]
        slots = [slot for slot, item in enumerate(flat) if isinstance(item, _Result)]
        call, world = self._call(self.op, [flat[slot].value for slot in slots], slots), self.world
        if (analysis := analyse(call)).rule is None:
            return NotImplemented
        shards = [shard_of(tensor, world) for tensor in self.tensors]
        strategy = cheapest_strategy(call, analysis, [shard.layout for shard in shards], world.mesh, world.device_type)
        assert strategy is not None
        inputs = [_moved(self.op, shard, layout, world) for shard, layout in zip(shards, strategy.inputs, strict=True)]
        with self._generator():
            outputs = execute(call, analysis, strategy, inputs, world.rank.coordinate, self._gather_summary)
        for slot, local, layout in zip(slots, outputs, strategy.outputs, strict=True):
            local, strides = LocalShard(local, layout).to(layout.reduced(), world), flat[slot].strides
            is_alias = any(storage_id(local) == storage_id(shard.local) for shard in shards)
            local = (copy_in_order if is_alias else in_order)(local, strides)
            is_whole = layout.reduced().is_replicated
            flat[slot] = local if is_whole else self.cls._holding(LocalShard(local, layout.reduced()), strides, world)
        return tree_unflatten(flat, structure)

    def _write(self, targets: list[torch.Tensor]) -> Any:
        op, name = self.op, self.op.overloadpacket.__name__
        for target in targets:
            check_write(op, target, self.tensors if len(targets) == 1 else ())
        if name.startswith("_foreach_") and for_each(op, *self.args, **self.kwargs) is not NotImplemented:
            return None
        is_ordinary = torch.Tag.nondeterministic_seeded not in op.tags and not any(
            Geometry.of(t).repeats_elements for t in targets
        )
        if is_ordinary and (outs := [arg.name for arg in schema(op).arguments if arg.is_out]):
            return self._write_out(outs)
        if is_ordinary and (result := self._decomposed()) is not NotImplemented:
            return result
        functional = _functional_form(op)
        if is_ordinary and functional is not None and isinstance(targets[0], Wrapper) and self._infer() is not None:
            return self._write_in_place(functional, targets[0])
        return self._write_gathered(targets)

    def _write_out(self, names: list[str]) -> Any:
        kwargs = dict(self.kwargs)
        outs = [kwargs.pop(name) for name in names]
        if not self.tensors[: -len(outs)] or not all(isinstance(out, torch.Tensor) for out in outs):
            return self._write_gathered(leaves(torch.Tensor, outs))
        if any(arg.name == "dtype" for arg in schema(self.op).arguments) and kwargs.get("dtype") is None:
            kwargs["dtype"] = outs[0].dtype
        for out, result in zip(outs, tree_flatten(self.op.overloadpacket(*self.args, **kwargs))[0], strict=True):
            if not torch.can_cast(result.dtype, out.dtype):
                raise RuntimeError(
                    f"{self.op}: result type {result.dtype} can't be cast to the desired output type {out.dtype}"
                )
            (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _write_in_place(self, functional: OpOverload, target: Wrapper) -> Wrapper:
        store, geometry = store_of(target), Geometry.of(target)
        world, call = store.world, self._call(functional, [Value.like(target)], [0])
        analysis, others = analyse(call), []
        strategy = None
        if analysis.rule is not None:
            others = [shard_of(tensor, world) for tensor in self.tensors[1:]]
            layouts = [store.layout_of(geometry), *(shard.layout for shard in others)]
            strategy = cheapest_strategy(call, analysis, layouts, world.mesh, world.device_type, in_place=True)
        if strategy is None:
            result = (
                self.args[1].expand(target.shape)
                if self.op == aten.copy_.default
                else functional(*self.args, **self.kwargs)
            )
            _assign(store, geometry, shard_of(result, world))
            return target
        inputs = [
            _apart(_moved(self.op, shard, layout, world), store)
            for shard, layout in zip(others, strategy.inputs[1:], strict=True)
        ]
        store.update(
            geometry,
            lambda part: execute(
                call, analysis, strategy, [part.local, *inputs], world.rank.coordinate, self._gather_summary, self.op
            ),
        )
        return target

    def _write_gathered(self, targets: list[torch.Tensor]) -> Any:
        """Gathers whole stores, so that arguments still alias each other, and then keeps this rank's part."""
        written = {store_of(target): None for target in targets if isinstance(target, Wrapper)}
        if self.op.overloadpacket in _FRESH_DRAWS and all(map(is_root, leaves(Wrapper, targets))):
            roots = {store: store.geometry.empty(store.local.device) for store in written}
        else:
            roots = {
                store: copy_in_order(gathered_for(self.op, self.cls._over(store)), store.geometry.strides)
                for store in written
            }
        originals = {}

        def plain(tensor: Wrapper) -> torch.Tensor:
            if (store := store_of(tensor)) not in roots or lazy_signs(tensor) != NO_SIGNS:
                return gathered_for(self.op, tensor)
            view = replay(roots[store], view_steps(store.geometry, Geometry.of(tensor)))
            originals[id(view)] = tensor
            return view

        args, kwargs = map_leaves(Wrapper, plain, (self.args, self.kwargs))
        with self._generator():
            result = self.op(*args, **kwargs)
        for store, root in roots.items():
            _assign(store, store.geometry, shard_of(root, store.world))
        return map_leaves(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _apart(operand: torch.Tensor, store: ShardedStorage) -> torch.Tensor:
    """Keeps an operand apart from `store`. Views that eager accepts may overlap once they are local."""
    return operand.clone() if storage_id(operand) == storage_id(store.local) else operand


def _assign(store: ShardedStorage, view: Geometry, source: LocalShard) -> None:
    local = _apart(source.to(store.layout_of(view), store.world), store)
    store.update(view, lambda part: part.local.copy_(local))


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """Returns the op that returns the new value, for one that writes to its first argument only."""
    name, arguments = op.overloadpacket.__name__, schema(op).arguments
    packet = getattr(getattr(torch.ops, op.namespace), name.removesuffix("_"), None)
    if (
        not name.endswith("_")
        or packet is None
        or str(arguments[0].type) != "Tensor"
        or any(a.is_write for a in arguments[1:])
    ):
        return None
    wanted = [(arg.name, str(arg.type)) for arg in arguments]
    candidates = (getattr(packet, overload) for overload in packet.overloads())
    return next((c for c in candidates if [(a.name, str(a.type)) for a in schema(c).arguments] == wanted), None)


class _Result:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.value, self.strides = Value.like(tensor), tensor.stride()


class _Inference:
    """An op on tensors of which only the metadata is kept, as a key for the cache."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.tree = op, map_leaves(torch.Tensor, _Result, (args, kwargs))
        described = map_leaves(
            _Result, lambda t: (t.value.shape, t.strides, t.value.dtype, str(t.value.device)), self.tree
        )
        self.key: Hashable = op, freeze(described, id), torch.get_default_dtype()

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Inference) and self.key == other.key


@functools.lru_cache(maxsize=1 << 12)
def _infer(inference: _Inference) -> tuple[list[Any], Any] | None:
    """Returns the flattened result on whole tensors, or None if it depends on data or the arguments are wrong.

    The op then runs on gathered tensors, where it gives its own result or its own error on every rank.
    """

    def fake(like: _Result) -> torch.Tensor:
        return torch.empty_strided(like.value.shape, like.strides, dtype=like.value.dtype, device=like.value.device)

    try:
        with quiet_fake_mode():
            args, kwargs = map_leaves(_Result, fake, inference.tree)
            flat, structure = tree_flatten(inference.op(*args, **kwargs))
    except Exception:
        return None
    return [_Result(item) if isinstance(item, torch.Tensor) else item for item in flat], structure
