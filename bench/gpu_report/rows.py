"""What the processes of the report share: their flags, and the file to which each appends its rows."""

from __future__ import annotations

import argparse
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fxshard.backend import compile_graph

HAS_VALUES = os.environ.get("NULL_GPU") != "null"


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser()
    flags.add_argument("--rows", type=Path, required=True)
    flags.add_argument("--small", action="store_true")
    if "fxshard" not in torch.compiler.list_backends():  # It runs from a checkout, where no entry point names it.
        torch._dynamo.register_backend(compile_graph, "fxshard")
    return flags


def append(path: Path, *cells: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        with path.open("a") as file:
            print("|", " | ".join(" ".join(str(cell).replace("|", "/").split()) for cell in cells), "|", file=file)


def verdict(difference: float, most: float) -> tuple[str, str]:
    return ("ok" if difference <= most else "FAILED", f"{difference:.2g}") if HAS_VALUES else ("no values", "")


def attempt(path: Path, leading: Sequence[object], measure: Callable[[], Sequence[object]]) -> None:
    """Appends a row whatever happens, so that the later ones are still tried."""
    try:
        append(path, *leading, *measure())
    except Exception as error:
        traceback.print_exc()
        append(path, *leading, "FAILED", f"{type(error).__name__}: {str(error)[:200]}")
