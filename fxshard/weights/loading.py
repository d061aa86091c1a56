"""`materialize` and `full_state_dict`."""

from __future__ import annotations

import collections
import logging
import os
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.subclasses import LARGEST_TABLE, is_made_of_parts, is_quantized, map_parts, note_parts
from fxshard._torch.tensors import storage_id
from fxshard.capture.names import describe_parameters, plain_name
from fxshard.capture.quantizing import quantize_as_configured
from fxshard.capture.subclasses import prepare
from fxshard.checks.digests import checksum
from fxshard.checks.history import settle_before_saving
from fxshard.checks.ledger import live_ledgers, new_identity, settle_among
from fxshard.distributed.launch import own_device
from fxshard.distributed.storage import ShardedStorage, Wrapper, shard_of, store_of, whole
from fxshard.distributed.world import world_for
from fxshard.errors import UsageError
from fxshard.formats.units import listed
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import PLAIN_BYTES
from fxshard.layout import Layout, Mesh
from fxshard.layout.spec import spread
from fxshard.options import MeshLike, parse_mesh
from fxshard.plan.contents import Contents, refuse_if_for_another
from fxshard.plan.plan import Plan, contents_of
from fxshard.tensor.saving import sharded_among
from fxshard.tensor.sharded import ShardedTensor
from fxshard.tensor.swap import replace_in_place
from fxshard.weights import naming
from fxshard.weights.finding import is_presharded, locate, open_checkpoint
from fxshard.weights.initialising import initial_values
from fxshard.weights.presharded import Manifest
from fxshard.weights.quantized import SAME_QUANTIZATION, QuantizedWeight, follow_parts
from fxshard.weights.room import Room
from fxshard.weights.scaled import with_scales_applied
from fxshard.weights.slots import Slot, slots_of
from fxshard.weights.source import Checkpoint, Source

_log = logging.getLogger("fxshard")
_Model = TypeVar("_Model", bound=torch.nn.Module)


@without_dynamo
def materialize(
    model: _Model,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    mesh: MeshLike | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
) -> _Model:
    """Gives a model on the meta device storage for this rank's shards, in place, and returns it.

    Values come from `checkpoint`, or else from the model's own initialisation. Unless `plan` or the checkpoint fixes
    the layouts, the first compiled call moves each weight to the one that it plans. On any error no tensor has values.
    A Hugging Face model whose config has a `quantization_config` first goes through `quantize_on_meta`.
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"materialize: expected a module, but got {type(model).__name__}.")
    wanted = None if mesh is None else parse_mesh(mesh)
    rank_device = own_device(device or (wanted.device_type if isinstance(wanted, DeviceMesh) else None))
    with torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        _Loading(getattr(model, "_orig_mod", model), rank_device).run(checkpoint, wanted, plan)
    return model


class _Loading:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        for module in quantize_as_configured(model).modules():
            prepare(module)
        self.model, self.device, slots = model, device, slots_of(model)
        self.slots = [slot for slot in slots if not is_made_of_parts(slot.tensor)]
        self.quantized = [slot for slot in slots if slot.parts]
        self.finders: dict[Slot, QuantizedWeight] = {}  # Each under the last of its slots.
        self.sources: dict[Slot, Source] = {}
        self.tied: dict[Slot, list[Source]] = {}  # What the checkpoint holds under a tensor's further names.
        self.saved: Contents | None = None

    def run(self, checkpoint: Any, mesh: DeviceMesh | Mesh | None, plan: Any) -> None:
        self.world = world = world_for(mesh, self.device)
        path, manifest = world.together("materialize", lambda: self._locate(checkpoint, plan))[0]
        planned = manifest.mesh if manifest else self.saved.mesh if self.saved else None
        if mesh is None and planned is not None and planned.size == world.mesh.size:
            self.world = world = world_for(planned, self.device)
        described = repr([(slot.names[0], slot.tensor.shape, slot.tensor.dtype) for slot in self.slots]).encode()
        job = (zlib.crc32(described), path is None, manifest and manifest.id)
        world.require_alike(job, "materialize: the model or the checkpoint", "Pass the same on every rank.")
        self.room = Room(world, self.saved)
        world.together("materialize", lambda: self._prepare(path, manifest))
        if manifest is None and self.sources:
            self._require_one_checkpoint()
        unsaved = [slot for slot in self.slots if slot.tensor.is_meta and slot not in self.sources]
        placed = [slot for slot in self.slots if slot.places]
        values = initial_values(self.model, placed, unsaved, self._allocate, world)
        values |= world.together("materialize", lambda: {slot: self._read(slot) for slot in self.sources})[0]
        for slot in self.slots:
            if slot in values:
                self._install(slot, values.pop(slot))
            elif not isinstance(slot.tensor, Wrapper) and slot.tensor.device != self.device:
                slot.tensor.data = slot.tensor.data.to(self.device)
        for weight in self.quantized:
            follow_parts(weight.tensor, self.device)
            note_parts(weight.tensor)

    def _locate(self, checkpoint: Any, plan: Any) -> tuple[Path | None, Manifest | None]:
        self.saved, path = contents_of(plan), None if checkpoint is None else locate(checkpoint)
        return path, Manifest.read(path) if path and is_presharded(path) else None

    def _prepare(self, path: Path | None, manifest: Manifest | None) -> None:
        """Finds all that can be wrong without reading a tensor."""
        _refuse_unswappable([slot for slot in self.slots if slot.tensor.is_meta])
        if self.saved is not None:
            parameters = describe_parameters(self.model.named_parameters())
            refuse_if_for_another(self.saved, self.world.mesh, parameters, is_whole_model=True)
        if path is None:
            for weight in (weight for weight in self.quantized if weight.tensor.is_meta):
                raise UsageError(
                    f"materialize: {weight.names[0]} is quantized, so it cannot be initialised. Name a checkpoint."
                )
            return
        checkpoint = manifest.open(path, manifest.rank_in(self.world, path)) if manifest else open_checkpoint(path)
        known = {name for slot in (*self.slots, *self.quantized) if slot.is_saved for name in slot.names}
        tensors = naming.renamed(with_scales_applied(checkpoint, known), known, self.model)
        for weight in self.quantized:
            finder = QuantizedWeight(weight, tensors, checkpoint, self.device)
            self.sources |= finder.sources()
            self.finders[next(reversed(self.sources))] = finder
            known.update(finder.used_names())
        saved = [slot for slot in self.slots if slot.is_saved and slot not in self.sources]
        # Checkpoints of `transformers` often lack a buffer, which its models can set themselves.
        sets_buffers = naming.is_pretrained(self.model)
        new = []
        for slot in saved:
            is_parameter = isinstance(slot.tensor, torch.nn.Parameter)
            if (
                tensors.keys() & slot.names
                or not sets_buffers
                or (is_parameter and not naming.is_in_head(slot.names, self.model))
            ):
                self.sources[slot] = self._source(slot, tensors, checkpoint)
                self.tied[slot] = [tensors[name] for name in slot.names if name in tensors][1:]
            elif is_parameter:
                new.append(slot.names[0])
        unused = {tensors[name].name for name in tensors.keys() - known}
        _refuse_unscaled((self.sources[slot] for slot in saved if slot in self.sources), unused)
        if new and not self.world.number:
            _log.warning("%s lacks %s. These are newly initialised, so train them before use.", path, listed(new, 8))
        if (mentioned := naming.worth_mentioning(unused, self.model)) and not self.world.number:
            _log.warning("%s: the model has no use for %s.", path, listed(mentioned))

    def _require_one_checkpoint(self) -> None:
        """Raises if ranks read different checkpoints. Unless the files are the very same, their values are sampled."""

        def files() -> list[Any]:
            paths = sorted({source.file.resolve() for source in self.sources.values()})
            return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

        def samples() -> list[int]:
            return [source.sample() for source in self.sources.values()]

        if len(set(self.world.together("materialize", files, share=checksum)[1])) > 1:
            remedy = "Choose one on rank 0, and broadcast its path."
            self.world.require_alike(
                self.world.together("materialize", samples)[0], "materialize: the checkpoint", remedy
            )

    def _source(self, slot: Slot, tensors: dict[str, Source], checkpoint: Checkpoint) -> Source:
        source, dtype = naming.find(slot.names, slot.tensor.shape, tensors, checkpoint), slot.tensor.dtype
        if isinstance(slot.tensor, torch.nn.Parameter) and source.dtype.is_floating_point != dtype.is_floating_point:
            raise UsageError(
                f"{source.file}: {source.name} is {source.dtype}, but the model needs {dtype}. {SAME_QUANTIZATION}"
            )
        planned = self.saved and self.saved.layout_of(slot.names[0], source.shape)
        if source.layout and planned and source.layout != planned:
            ours, theirs = (layout.describe(self.world.mesh, dtype) for layout in (planned, source.layout))
            raise UsageError(
                f"{source.file}: {source.name} was sharded for another plan, as {theirs} and not {ours}. Run "
                "`fxshard shard` on this folder with the plan that you use."
            )
        return source

    def _fixed_layout(self, slot: Slot) -> Layout | None:
        source, shape = self.sources.get(slot), tuple(slot.tensor.shape)
        return (source and source.layout) or (self.saved and self.saved.layout_of(slot.names[0], shape)) or None

    def _allocate(self, slot: Slot) -> torch.Tensor:
        tensor, world, fixed = slot.tensor, self.world, self._fixed_layout(slot)
        is_large = tensor.nbytes > PLAIN_BYTES or (tensor.ndim > 1 and isinstance(tensor, torch.nn.Parameter))
        is_large |= is_quantized(tensor) and tensor.numel() > LARGEST_TABLE
        shape = tuple(tensor.shape)
        layout = fixed or (spread(shape, world.mesh) if is_large else world.replicated(shape))
        local = Geometry.dense(layout.local_shape(world.rank.coordinate), tensor.dtype, tensor.stride())
        if (store := self.room.offloaded(slot.names[0], tensor, layout)) is None:
            if layout.is_replicated or world.mesh.size == 1:
                return local.empty(self.device)
            geometry = Geometry.dense(shape, tensor.dtype, tensor.stride())
            store = ShardedStorage(local.empty(self.device), layout, geometry, world)
        store.is_provisional = not fixed
        store.history, store.is_state = new_identity(world), True
        return ShardedTensor._over(store)

    def _read(self, slot: Slot) -> torch.Tensor:
        tensor = self._allocate(slot)
        local, layout = shard_of(tensor, self.world)
        source, region = self.sources[slot], layout.region(self.world.rank.coordinate)
        source.read_into(local, region)
        if slot in self.finders:
            self.finders[slot].forget()
        for other in self.tied.get(slot, ()):
            is_readable = other.layout is None or other.layout.is_replicated or other.layout == layout
            if other.shape != source.shape or (is_readable and not other.equals(source, region)):
                raise UsageError(
                    f"{other.file}: {other.name} differs from {source.name}, but the model ties the two, so one would "
                    "be lost. Build the model untied, as with tie_word_embeddings=False."
                )
        return tensor

    def _install(self, slot: Slot, value: torch.Tensor) -> None:
        if slot.tensor.is_meta:
            replace_in_place(slot.tensor, value.to(self.device, slot.tensor.dtype))
            return
        if not isinstance(slot.tensor, Wrapper):
            slot.tensor.data = slot.tensor.data.to(self.device)
        slot.tensor.copy_(value)


def _refuse_unscaled(sources: Iterable[Source], unused: Collection[str]) -> None:
    """Refuses float8 values whose scales have no place in the model, since they mean nothing without those."""
    for source in (source for source in sources if source.dtype.is_floating_point and source.dtype.itemsize == 1):
        beside = [name for name in unused if name.rpartition(".")[0] == source.name.rpartition(".")[0]]
        if scales := sorted(beside) or sorted(name for name in unused if "scale" in name):
            raise UsageError(
                f"{source.file}: {source.name} is {source.dtype}, and the model has no place for {scales[0]}, which "
                "may scale it. Build the model with the quantization that the checkpoint has, or load one that is "
                "not quantized."
            )


def _refuse_unswappable(slots: Sequence[Slot]) -> None:
    starts: dict[tuple[int, int], Slot] = {}
    for slot in slots:
        tensor, name = slot.tensor, slot.names[0]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UsageError(f"materialize: {name} is a {type(tensor).__name__}. Use a plain Tensor or Parameter.")
        first = starts.setdefault((storage_id(tensor), int(tensor.storage_offset())), slot)
        if first is not slot and tensor.numel():
            raise UsageError(
                f"materialize: {first.names[0]} and {name} are two tensors over one memory, which loading would "
                "separate. To tie them, assign the same Parameter to both."
            )


@without_dynamo
def full_state_dict(model: torch.nn.Module, *, only_rank: int | None = None) -> dict[str, Any]:
    """Returns the state dict with whole, plain tensors on the CPU, gathered one at a time. Tied ones stay one tensor.

    Every rank must call it. With `only_rank`, the others get an empty dict, and never hold more than one tensor.
    """
    is_kept = only_rank in (None, torch.distributed.get_rank() if torch.distributed.is_initialized() else 0)
    gathered: dict[Any, Any] = {}
    state = collections.OrderedDict()
    values = model.state_dict()
    if sharded := sharded_among(values):
        settle_before_saving(sharded)
    elif len(ledgers := live_ledgers()) == 1:  # Under data parallelism whole weights too hold all ranks' gradients.
        settle_among(*ledgers)

    def gather(tensor: torch.Tensor) -> Any:
        key = (id(store_of(tensor)) if isinstance(tensor, Wrapper) else storage_id(tensor), Geometry.of(tensor))
        if key not in gathered:
            full = whole(tensor)
            gathered[key] = full.to("cpu", memory_format=torch.contiguous_format, copy=True) if is_kept else None
        return gathered[key] if is_kept else tensor

    for name, value in values.items():
        state[plain_name(name)] = map_parts(gather, value) if isinstance(value, torch.Tensor) else value
    return state if is_kept else {}
