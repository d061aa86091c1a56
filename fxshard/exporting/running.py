"""`load_exported`, and the callable that it gives."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass

from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.operators import collectives, graph_modules
from fxshard._torch.symbols import guards_hold
from fxshard.checks.calls import CallCheck
from fxshard.checks.consistency import require_same
from fxshard.compiler.binding import bind
from fxshard.distributed import transport
from fxshard.distributed.launch import own_device
from fxshard.distributed.storage import LocalShard, Wrapper, shard_of, store_of, whole
from fxshard.distributed.world import World, world_for
from fxshard.errors import UsageError
from fxshard.exporting import interface
from fxshard.exporting.interface import placed
from fxshard.formats.documents import parse_json
from fxshard.formats.export import NAME, VERSION, Interface
from fxshard.formats.layout_table import layouts_in, pick
from fxshard.formats.schema import validating
from fxshard.ir.geometry import Geometry, copy_in_order, in_order, same_strides, with_strides
from fxshard.ir.graph import PLAIN_BYTES, leaves
from fxshard.ir.ops import dispatches
from fxshard.layout import Layout
from fxshard.options import MeshLike, parse_mesh
from fxshard.rules.ops.attention_dropout import attention_of_shard
from fxshard.runtime.program import Half
from fxshard.tensor.sharded import wrapped
from fxshard.tensor.swap import obstacles, shard_in_place
from fxshard.weights.presharded import Manifest, rank_file

_CHECKED_CALLS, _KEPT_SIZES = 2, 256
_REMEDY = "Export it again."


@dataclass(frozen=True)
class ProgramInput:
    """One input of a rank's program."""

    name: str
    rank: int
    layout: str  # As a plan prints it.
    local_shape: tuple[int, ...]
    is_written: bool
    is_stored: bool  # If so, it came with the export. Otherwise the caller passes it.


@without_dynamo
def load_exported(
    path: str | os.PathLike[str], *, mesh: MeshLike | None = None, device: torch.device | str | None = None
) -> Exported:
    """Loads this rank's program and weights. Every rank must call it. An export is code: load only a trusted one."""
    folder, target = Path(path).expanduser(), own_device(device)
    world = world_for(None if mesh is None else parse_mesh(mesh), target)
    manifest, _ = world.together("load_exported", lambda: Manifest.read(folder))
    world.require_alike(manifest.id, "load_exported: the export", "Give every rank a copy of the same one.")
    if mesh is None and manifest.mesh.size == world.mesh.size:
        world = world_for(manifest.mesh, target)
    with torch.inference_mode(False), torch.no_grad():
        return world.together("load_exported", lambda: Exported(folder, manifest, world, target))[0]


def _default_dtype_of(nodes: Sequence[torch.fx.Node]) -> torch.dtype:
    """Returns the default dtype that a graph was traced under, from an op that is given no floats or dtype."""
    for node in nodes:
        given = [source.meta.get("val") for source in node.all_input_nodes]
        is_told = leaves(torch.dtype, (node.args, node.kwargs)) or any(
            tensor.is_floating_point() or tensor.is_complex() for tensor in leaves(torch.Tensor, given)
        )
        if getattr(node.target, "namespace", "") == "aten" and not is_told:
            for made in leaves(torch.Tensor, node.meta.get("val")):
                if made.is_floating_point():
                    return made.dtype
    return torch.float32


class Exported:
    """Call it as the exported model was called, with the same shapes but for dynamic dims. Its writes reach them."""

    def __init__(self, folder: Path, manifest: Manifest, world: World, device: torch.device) -> None:
        rank, self._world, self._calls = manifest.rank_in(world, folder), world, 0
        weights, path = manifest.open(folder, rank).tensors, rank_file(folder, rank, ".pt2")
        program, text = _read(path)
        stored = parse_json(text, str(path), VERSION, _REMEDY)
        with validating(str(path), "export", _REMEDY):
            self._interface = described = Interface.decode(stored)
            if described.stamp != manifest.stamp(rank):
                raise ValueError("it was written for another rank or plan than the weights beside it")
            self._layouts = layouts_in(described.layouts, described.placements, world.mesh)
            planned = [pick(self._layouts, row.layout, "layout") for row in described.inputs]
            self._placed = functools.lru_cache(_KEPT_SIZES)(self._placed_at)
            sizes = tuple(pick(pick(planned, row.input, "input").shape, row.dim, "dim") for row in described.symbols)
            self._inputs, self._outputs = self._placed(sizes)  # As in the last call.
        self._state, self._viewed = {}, set(interface.viewed_roots(described.result))
        for row, (geometry, layout) in zip(described.inputs, self._inputs, strict=True):
            if row.is_stored:
                local = weights[row.name].read(layout.region(world.rank.coordinate)).to(device)
                self._state[row.name] = wrapped(LocalShard(local, layout), geometry.strides, world)
        for inner in graph_modules(program.graph_module):
            rename_groups(inner, dict(zip(described.groups, world.rank.group_names, strict=False)))
        # What is on the CPU in a program for GPUs, such as a scalar, stays there.
        examples = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        devices = {str(example.device) for example in leaves(torch.Tensor, examples)}
        moves = {name: str(device) for name in (devices - {"cpu"} or devices) if name != str(device)}
        self.program: torch.export.ExportedProgram = move_to_device_pass(program, moves) if moves else program
        module, *_ = modules = list(map(transport.carry_graph, graph_modules(self.program.module())))
        nodes = [node for inner in modules for node in inner.graph.nodes]
        self._name, draws_on = (
            f"the export {manifest.id[:8]}",
            frozenset(("cpu", world.device_type) * described.is_random),
        )
        self._check: CallCheck | None = None
        by_shard = any(node.target is attention_of_shard for node in nodes)
        settings: dict[str, Any] = {"draws_by_shard": by_shard, "default_dtype": _default_dtype_of(nodes)}
        self._run = Half(lambda inputs: module(*inputs), draws_on, world, f"runs {self._name}", **settings)

    def _placed_at(self, sizes: tuple[int, ...]) -> list[list[tuple[Geometry, Layout]]]:
        """Returns the geometry and the layout of each input, and those of each output."""
        sides = [(row.place, row.layout) for row in self._interface.inputs], self._interface.outputs
        return [[placed(row, pick(self._layouts, at, "layout"), sizes) for row, at in side] for side in sides]

    def _sizes(self, named: Mapping[str, Any]) -> tuple[int, ...]:
        """Returns the sizes that change, unless the program does not hold for them."""
        sizes, names = [], []
        for symbol in self._interface.symbols:
            row = self._interface.inputs[symbol.input]
            if not isinstance(given := named.get(row.name), torch.Tensor) or given.ndim != len(row.place.shape):
                raise UsageError(f"{row.name} had {len(row.place.shape)} dims at the export. Pass such a tensor.")
            sizes.append(given.shape[symbol.dim])
            names.append(f"{row.name}.shape[{symbol.dim}]")
        least = (f"L['t{number}'] >= {symbol.least}" for number, symbol in enumerate(self._interface.symbols))
        if not guards_hold(guards := (*least, *self._interface.guards), sizes):
            broken = next(guard for guard in guards if not guards_hold([guard], sizes))
            for number, (name, size) in enumerate(zip(names, sizes, strict=True)):
                broken = broken.replace(f"L['t{number}']", f"{name} ({size})")
            raise UsageError(f"the export holds only if {broken}. Pass other sizes, or export for these too.")
        return tuple(sizes)

    @property
    def signature(self) -> list[ProgramInput]:
        """The tensors that `program` takes, in order. Sizes that change follow them, and are shown as last called."""
        rank = self._world.rank
        return [
            ProgramInput(
                row.name,
                self._interface.rank,
                layout.describe(rank.mesh, geometry.dtype),
                layout.local_shape(rank.coordinate),
                row.is_written,
                row.is_stored,
            )
            for row, (geometry, layout) in zip(self._interface.inputs, self._inputs, strict=True)
        ]

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Returns the parameters, buffers and other tensors that came with the export, as its calls have left them."""
        return {
            row.name: self._state[row.name]
            for row in self._interface.inputs[self._interface.constants :]
            if row.is_stored
        }

    @without_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named, world = interface.named_arguments(self._interface.positional, args, kwargs), self._world
        if self._calls < _CHECKED_CALLS:
            (roots, sizes), _ = world.together("calling the export", lambda: self._roots(named))
            self._prepare(roots)
        else:
            roots, sizes = self._roots(named)
        self._calls += 1
        check = self._check = self._check or self._call_check(roots)
        identity = check.before(roots)
        with torch.no_grad():
            local = [
                self._local(root, *planned, row.is_written)
                for row, root, planned in zip(self._interface.inputs, roots, self._inputs, strict=True)
            ]
            what = f"{self._run.what} at the sizes {list(sizes)}"
            results = (dataclasses.replace(self._run, what=what, sizes=sizes) if sizes else self._run)(list(local))
            for row, root, local_tensor, (geometry, layout) in zip(
                self._interface.inputs, roots, local, self._inputs, strict=True
            ):
                if row.is_written and local_tensor is not (store_of(root).local if isinstance(root, Wrapper) else root):
                    root.copy_(wrapped(LocalShard(local_tensor, layout), geometry.strides, world))
                elif row.is_written and not root.is_inference():
                    torch.autograd.graph.increment_version(root)
            outputs = [
                wrapped(LocalShard(result, layout), geometry.strides, world, identity + index)
                for index, (result, (geometry, layout)) in enumerate(zip(results, self._outputs, strict=False))
            ]
            check.after(identity, roots, outputs)
            if sizes:  # Small results are plain, as a compiled call's are.
                outputs = [whole(output) if output.nbytes <= PLAIN_BYTES else output for output in outputs]
            return interface.build_result(
                self._interface.result, [*roots[self._interface.constants :], *outputs], named, sizes
            )

    def _call_check(self, roots: Sequence[torch.Tensor]) -> CallCheck:
        rows = self._interface.inputs
        stored = [index for index, row in enumerate(rows) if row.is_stored]
        written = [index for index, row in enumerate(rows) if row.is_written]
        return CallCheck(self._name, roots, [row.name for row in rows], self._world, state=stored, written=written)

    def _roots(self, named: Mapping[str, Any]) -> tuple[list[torch.Tensor], tuple[int, ...]]:
        values, inputs, sizes = interface.plain_values(named), self._interface.inputs, self._sizes(named)
        self._inputs, self._outputs = self._placed(sizes)
        for name in sorted({*values, *self._interface.values}.difference(self._interface.unread)):
            if (now := values.get(name, "not such a value")) != (then := self._interface.values.get(name, "not given")):
                raise UsageError(f"{name} is {now}, but was {then} at the export. Pass the same, or export again.")
        if extra := {name for name, value in named.items() if isinstance(value, torch.Tensor)} - {
            *self._interface.tensors
        }:
            raise UsageError(f"{min(extra)} was not given at the export. Leave it out, or export again.")
        roots = [self._state[row.name] if row.is_stored else named.get(row.name) for row in inputs]
        for index, (row, root, (geometry, _)) in enumerate(zip(inputs, roots, self._inputs, strict=True)):
            if not isinstance(root, torch.Tensor) or (root.shape, root.dtype) != (geometry.shape, geometry.dtype):
                described = f"{root.dtype}{list(root.shape)}" if isinstance(root, torch.Tensor) else "not given"
                raise UsageError(
                    f"{row.name} is {described}, but {'must be' if sizes else 'was'} "
                    f"{geometry.dtype}{list(geometry.shape)}{' to go with the others' if sizes else ' at the export'}. "
                    "Pass the same, or export again."
                )
            if index - self._interface.constants in self._viewed and not same_strides(
                root.shape, root.stride(), geometry.strides
            ):
                raise UsageError(
                    f"{row.name} has the strides {root.stride()}, but had {geometry.strides} at the export, and a "
                    "view of it is returned. Pass the same, or export again."
                )
        written = [index for index, row in enumerate(inputs) if row.is_written]
        with torch.no_grad():
            shared = [members for _, members in bind(roots, range(len(roots)), written).pattern if len(members) > 1]
        if shared:
            first, second = (inputs[member[0]].name for member in shared[0][:2])
            raise UsageError(
                f"{first} and {second} share memory that the export writes to. Pass a clone as one of them."
            )
        return roots, sizes  # type: ignore[return-value]

    def _prepare(self, roots: Sequence[torch.Tensor]) -> None:
        """Compares plain arguments, and shards large ones that the program updates, as compiled code does."""
        plain = [
            (row, root, layout)
            for row, root, (_, layout) in zip(self._interface.inputs, roots, self._inputs, strict=True)
            if not row.is_stored and not isinstance(root, Wrapper)
        ]
        require_same([(f"input {row.name}", root) for row, root, _ in plain], self._world)
        for row, root, layout in plain:
            is_due = row.is_written and root.nbytes > PLAIN_BYTES and not layout.is_replicated
            if is_due and not any(self._world.gather(obstacles({0: root}), "shards an argument of an export")):
                shard_in_place(root, layout, self._world)

    def _local(self, root: torch.Tensor, geometry: Geometry, layout: Layout, is_written: bool) -> torch.Tensor:
        shard = shard_of(root, self._world)
        local = (with_strides if layout.is_replicated else in_order)(shard.to(layout, self._world), geometry.strides)
        is_callers = local is (store_of(root).local if isinstance(root, Wrapper) else root)
        return copy_in_order(local, geometry.strides) if is_written and not is_callers else local


def _read(path: Path) -> tuple[torch.export.ExportedProgram, str]:
    extra = {NAME: ""}
    try:
        with path.open("rb") as file:
            return torch.export.load(file, extra_files=extra), extra[NAME]
    except Exception as error:
        raise UsageError(f"{path} is missing or damaged ({type(error).__name__}). {_REMEDY}") from error


def rename_groups(module: torch.fx.GraphModule, names: Mapping[str, str]) -> None:
    """Renames the groups in a graph's collectives. A name depends on which groups the job has made before."""
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", None) == collectives.name and isinstance(node.args[-1], str):
            node.args = (*node.args[:-1], names[node.args[-1]])
        elif dispatches(node):
            node.args = (*node.args[:-1], [names[name] for name in node.args[-1]])
    module.recompile()
