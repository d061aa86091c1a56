"""Output folders that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from fxshard.errors import ShardingError, UsageError
from fxshard.weights.presharded import MANIFEST


class Draft:
    """A hidden folder beside `out` that takes its place once it is finished.

    `out` may be empty, or an earlier folder of ranks' files if this is one too. Nothing else is ever replaced.
    """

    def __init__(self, out: str | os.PathLike[str], names: frozenset[str]) -> None:
        """`names` are those of the files that it will have, apart from the ranks'."""
        self.out, self._names = Path(out).expanduser().resolve(), names
        self._check()
        self.path = self._hidden("tmp")
        self.path.mkdir(parents=True)

    def _hidden(self, suffix: str) -> Path:
        return self.out.with_name(f".{self.out.name}.{uuid.uuid4().hex}.{suffix}")

    def _check(self) -> None:
        present_names = {entry.name for entry in self.out.iterdir()} if self.out.is_dir() else set()
        if MANIFEST in present_names & self._names:
            present_names = {
                name for name in present_names - self._names if not re.fullmatch(r"rank-\d+\.(safetensors|pt2)", name)
            }
        if present_names or self.out.is_file():
            what = f"already holds {min(present_names)}" if present_names else "is a file"
            raise UsageError(f"{self.out} {what}, which would be lost. Name a new folder, or an empty one.")

    def finish(self) -> None:
        for path in (*self.path.iterdir(), self.path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        self._check()
        earlier = self.out.rename(self._hidden("old")) if self.out.exists() and any(self.out.iterdir()) else None
        try:
            self.path.replace(self.out)
        except BaseException:
            if earlier:
                earlier.rename(self.out)
            raise
        if earlier:
            shutil.rmtree(earlier)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


@contextlib.contextmanager
def writing(out: str | os.PathLike[str]) -> Iterator[None]:
    """Gives a failure of the disk its place and its remedy."""
    try:
        yield
    except OSError as error:
        raise ShardingError(
            f"cannot write {os.fspath(out)}: {error.strerror or error}. Nothing there has changed. Make room, or name "
            "another folder."
        ) from error


@contextlib.contextmanager
def new_folder(out: str | os.PathLike[str], names: frozenset[str]) -> Iterator[Path]:
    with writing(out):
        draft = Draft(out, names)
        try:
            yield draft.path
            draft.finish()
        finally:
            draft.discard()
