"""`fxshard shard` and `fxshard merge`. Both hold one tensor at a time."""

from __future__ import annotations

import collections
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from fxshard.capture.stand_ins import model_from_config, read_config
from fxshard.errors import UsageError
from fxshard.layout import Layout
from fxshard.plan.contents import Contents
from fxshard.weights import naming
from fxshard.weights.finding import COMPANIONS, locate, open_checkpoint
from fxshard.weights.folders import new_folder
from fxshard.weights.presharded import MANIFEST, Manifest
from fxshard.weights.slots import slots_of
from fxshard.weights.source import Checkpoint, Source
from fxshard.weights.tensor_files import TensorWriter

_MERGED = "model.safetensors"


def shard_checkpoint(name: str, plan: Contents, out: Path, shows_progress: bool = True) -> None:
    checkpoint, mesh = open_checkpoint(locate(name)), plan.mesh
    laid_out = _layouts(checkpoint, plan)
    manifest = Manifest(uuid.uuid4().hex, mesh, {source.name: (source.dtype, layout) for source, layout in laid_out})
    layouts, companions = {source.name: layout for source, layout in laid_out}, _companions(checkpoint)
    with new_folder(out, frozenset([MANIFEST, *(file.name for file in companions)])) as folder:
        writers = [manifest.writer(folder, rank) for rank in range(mesh.size)]
        for source in _with_progress([source for source, _ in laid_out], "sharding", shows_progress):
            holders = collections.defaultdict(list)
            for writer, coordinate in zip(writers, mesh.coordinates(), strict=True):
                holders[layouts[source.name].region(coordinate)].append(writer)
            for region, holder_ranks in holders.items():
                _write(holder_ranks, source.name, source.read(region))
        _copy(companions, folder)
        manifest.write(folder)


def merge_checkpoint(name: str, out: Path, shows_progress: bool = True) -> None:
    checkpoint = open_checkpoint(locate(name))
    with new_folder(out, frozenset()) as folder:
        # Until it is complete, the file has a name that no loader looks for.
        described = {name: (source.shape, source.dtype) for name, source in checkpoint.tensors.items()}
        writer = TensorWriter(folder / "partial", described, {})
        for source in _with_progress(list(checkpoint.tensors.values()), "merging", shows_progress):
            writer.write(source.name, source.read())
        _copy(_companions(checkpoint), folder)
        (folder / "partial").rename(folder / _MERGED)


def _write(writers: Sequence[TensorWriter], name: str, tensor: torch.Tensor) -> None:
    for writer in writers:
        writer.write(name, tensor)


def _with_progress(sources: Sequence[Source], what: str, is_shown: bool) -> Iterator[Source]:
    total = sum(source.nbytes for source in sources)
    with tqdm(desc=what, total=total, unit="B", unit_scale=True, disable=not is_shown) as bar:
        for source in sources:
            yield source
            bar.update(source.nbytes)


def _companions(checkpoint: Checkpoint) -> list[Path]:
    files = [file for pattern in COMPANIONS for file in checkpoint.path.glob(pattern) if file.is_file()]
    return [file for file in files if file.name != MANIFEST and not file.name.endswith(".index.json")]


def _copy(files: Sequence[Path], folder: Path) -> None:
    for file in files:
        shutil.copyfile(file, folder / file.name)


def _layouts(checkpoint: Checkpoint, plan: Contents) -> list[tuple[Source, Layout]]:
    """Returns each tensor of the checkpoint with its layout. One that the plan does not store is replicated."""
    wanted = {*plan.stored, *plan.parameters}
    tensors, tied = naming.renamed(checkpoint, wanted), {}
    if not plan.parameters.keys() <= tensors.keys() and (model := _model_beside(checkpoint)) is not None:
        tensors = naming.renamed(checkpoint, wanted, model)
        tied = {slot.names[0]: slot.names for slot in slots_of(model)}
    planned = {
        naming.find(tied.get(name, [name]), stored.layout.shape, tensors, checkpoint).name: stored.layout
        for name, stored in plan.stored.items()
        if (name in tensors or name in plan.parameters) and not stored.layout.is_partial
    }
    if not planned:
        raise UsageError(f"the plan stores no tensor of {checkpoint.path}. Use a plan for this model.")
    return [
        (source, planned.get(source.name) or Layout.replicated(source.shape, plan.mesh.ndim))
        for source in tensors.values()
    ]


def _model_beside(checkpoint: Checkpoint) -> torch.nn.Module | None:
    """Returns the model that a Hugging Face folder describes, which knows the other names of its tensors."""
    if not (checkpoint.path / "config.json").is_file():
        return None
    try:
        return model_from_config(read_config(checkpoint.path), torch.float32)
    except (ImportError, OSError, ValueError):
        return None
