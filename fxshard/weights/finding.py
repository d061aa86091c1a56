"""From what a user calls a checkpoint to the tensors in it."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path
from typing import Any

from fxshard.errors import UsageError
from fxshard.weights import pickles
from fxshard.weights.distributed import INDEX, read_distributed
from fxshard.weights.presharded import MANIFEST, Manifest
from fxshard.weights.source import Checkpoint, Source
from fxshard.weights.tensor_files import read_header, read_index

COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja")  # A Hugging Face folder's configuration and tokenizer.
_IN_FOLDERS = (
    "model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_KINDS = "Name a file of weights or its index, a folder of them, a distributed checkpoint, or a model on the hub."


def locate(name: Any) -> Path:
    """Returns a path that exists. A hub name is downloaded, or found in the hub's cache."""
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"the checkpoint is a {type(name).__name__}. {_KINDS} For a dict, use load_state_dict.")
    path = Path(name).expanduser()
    if path.exists():
        return path
    is_hub_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if (
        not is_hub_name
        or path.suffix in (".safetensors", ".json", *pickles.SUFFIXES)
        or (path.parent.name and path.parent.is_dir())
    ):
        raise UsageError(f"{path} does not exist. {_KINDS}")
    try:
        download = importlib.import_module("huggingface_hub").snapshot_download
        folder = Path(download(name, allow_patterns=["model*.safetensors", *COMPANIONS], ignore_patterns="*/*"))
        if not any(folder.glob("model*.safetensors")):
            download(name, allow_patterns=["pytorch_model*.bin"], ignore_patterns="*/*")
        return folder
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise UsageError(f"{name} is no path, and the hub did not supply it ({reason}). {_KINDS}") from error


def is_presharded(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def open_checkpoint(path: Path) -> Checkpoint:
    if is_presharded(path):
        return Manifest.read(path).open(path)
    return Checkpoint(path, _in_folder(path) if path.is_dir() else _in_file(path))


def _in_file(path: Path) -> dict[str, Source]:
    return read_index(path, _tensors_in) if path.suffix == ".json" else _tensors_in(path)


def _tensors_in(path: Path) -> dict[str, Source]:
    return pickles.read_pickle(path) if path.suffix in pickles.SUFFIXES else read_header(path)[0]


def _in_folder(folder: Path) -> dict[str, Source]:
    if (folder / INDEX).is_file():
        return read_distributed(folder)
    for pattern in _IN_FOLDERS:
        if matches := sorted(folder.glob(pattern)):
            if any(re.fullmatch(r"rank-\d+", file.stem) for file in matches):
                raise UsageError(f"{folder} has ranks' files but no {MANIFEST}, so it is not complete. Write it again.")
            return _joined(matches)
    raise UsageError(f"{folder} has no safetensors file, no pytorch_model.bin and no {INDEX}. {_KINDS}")


def _joined(files: list[Path]) -> dict[str, Source]:
    tensors: dict[str, Source] = {}
    for file in files:
        for name, source in _in_file(file).items():
            if tensors.setdefault(name, source) is not source:
                raise UsageError(f"{name} is in both {tensors[name].file} and {source.file}. Name one file or index.")
    return tensors
