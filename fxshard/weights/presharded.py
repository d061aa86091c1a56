"""A folder with one safetensors file for each rank, and a manifest."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.formats.documents import read_json
from fxshard.formats.layout_table import (
    Numbering,
    dtype_name,
    dtype_named,
    layouts_in,
    pick,
    rows_of,
)
from fxshard.formats.manifest import MOST_BYTES, VERSION, ManifestFile
from fxshard.formats.schema import validating
from fxshard.layout import Layout, Mesh
from fxshard.weights.source import Checkpoint, Piece, Source
from fxshard.weights.tensor_files import TensorWriter, opened, read_header

MANIFEST = "fxshard.json"
_REMEDY = "Copy or write the whole folder again."


def rank_file(folder: Path, rank: int, suffix: str = ".safetensors") -> Path:
    return folder / f"rank-{rank:05}{suffix}"


@dataclass(frozen=True)
class Manifest:
    id: str
    mesh: Mesh
    tensors: Mapping[str, tuple[torch.dtype, Layout]]

    @staticmethod
    def read(folder: Path) -> Manifest:
        where = str(folder / MANIFEST)
        stored = read_json(folder / MANIFEST, where, VERSION, MOST_BYTES, _REMEDY)
        with validating(where, "manifest", _REMEDY):
            file = ManifestFile.decode(stored)
            layouts = layouts_in(file.layouts, file.placements, mesh := Mesh.from_dict(dict(file.mesh)))
            if any(layout.is_partial or not layout.is_complete for layout in layouts):
                raise ValueError("a layout leaves out elements")
            tensors = {name: (dtype_named(d), pick(layouts, n, "layout")) for name, (d, n) in file.tensors.items()}
        return Manifest(file.id, mesh, tensors)

    def write(self, folder: Path) -> None:
        layouts = Numbering()
        tensors = {name: (dtype_name(dtype), layouts[layout]) for name, (dtype, layout) in self.tensors.items()}
        file = ManifestFile(id=self.id, mesh=tuple(self.mesh.axes.items()), tensors=tensors, **rows_of(layouts))
        (folder / MANIFEST).write_bytes(file.encode(VERSION))

    def rank_in(self, world: World, folder: Path) -> int:
        """Returns the number of the file that belongs to this process."""
        if world.mesh.shape != self.mesh.shape:
            name = next((name for name, (_, layout) in self.tensors.items() if not layout.is_replicated), "everything")
            raise UsageError(
                f"{folder / MANIFEST}: {name} was sharded for another plan, on the mesh {self.mesh} and not "
                f"{world.mesh}. Start {self.mesh.size} ranks, or make the folder again for these."
            )
        return world.number

    def stamp(self, rank: int) -> str:
        return f"{self.id}/{rank}"

    def _parts(self, rank: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        coordinate = self.mesh.coordinate_of(rank)
        return {name: (layout.local_shape(coordinate), dtype) for name, (dtype, layout) in self.tensors.items()}

    def writer(self, folder: Path, rank: int) -> TensorWriter:
        return TensorWriter(rank_file(folder, rank), self._parts(rank), {"fxshard": self.stamp(rank)})

    def check(self, folder: Path, rank: int) -> None:
        path = rank_file(folder, rank)
        header, metadata = read_header(path)
        for name, (shape, dtype) in self._parts(rank).items():
            if (stored := header.get(name)) is None or (stored.shape, stored.dtype) != (shape, dtype):
                described = f"{stored.dtype}{list(stored.shape)}" if stored else "missing"
                raise UsageError(
                    f"{path}: {name} is {described}, but the manifest needs {dtype}{list(shape)}. "
                    f"The file may have been made for another plan. {_REMEDY}"
                )
        if metadata.get("fxshard") != self.stamp(rank):
            raise UsageError(
                f"{path}: {next(iter(header), 'nothing')} and the rest were written for another rank, plan or "
                f"checkpoint than {MANIFEST} beside it. {_REMEDY}"
            )

    def open(self, folder: Path, rank: int | None = None) -> Checkpoint:
        """Opens the checkpoint. With a `rank`, only that one's file need exist, and only its parts can be read."""
        ranks = range(self.mesh.size) if rank is None else [rank]
        for each in ranks:
            self.check(folder, each)

        def pieces(name: str, layout: Layout) -> list[Piece]:
            holders = {layout.region(self.mesh.coordinate_of(each)): each for each in reversed(ranks)}
            files = {region: rank_file(folder, holder) for region, holder in holders.items()}
            return [
                Piece(region, functools.partial(opened, file, name), is_mapped=True) for region, file in files.items()
            ]

        file = rank_file(folder, ranks[0])
        tensors = {
            name: Source(name, file, layout.shape, dtype, functools.partial(pieces, name, layout), layout)
            for name, (dtype, layout) in self.tensors.items()
        }
        return Checkpoint(folder, tensors, self.mesh)
