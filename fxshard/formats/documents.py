"""Reading and writing the JSON files that users keep."""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any

from fxshard.errors import UsageError
from fxshard.formats.units import brief


def read_json(
    path: str | os.PathLike[str], where: str, version: int | None, most_bytes: int, remedy: str
) -> dict[str, Any]:
    """Reads the object in a file whose format is at most `version`. Other people's formats have no `version`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{where}: {error.strerror}. {remedy}") from None
    if len(data) > most_bytes:
        raise UsageError(f"{where} is larger than {most_bytes >> 20} MiB. {remedy}")
    return parse_json(data, where, version, remedy)


def parse_json(data: bytes | str, where: str, version: int | None, remedy: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError(
                f"the key {next(k for k, _ in pairs if members.pop(k, members) is members)!r} appears twice"
            )
        return members

    try:
        stored = json.loads(data, object_pairs_hook=without_repeats)
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise UsageError(f"{where} is not JSON: {error}. It may have been cut short. {remedy}") from None
    stored = stored if isinstance(stored, dict) else {}
    written = stored.get("version")
    if version is not None and (written not in range(1, version + 1) or isinstance(written, bool)):
        known = "version 1" if version == 1 else f"versions 1 to {version}"
        raise UsageError(
            f"{where} has version {brief(written)}, but this fxshard reads {known}. If a newer fxshard wrote it, "
            f"upgrade. {remedy}"
        )
    return stored


def write_whole(path: str | os.PathLike[str], data: bytes, permissions: int = 0o666) -> None:
    """Readers see the old file or the new one, even if this process dies or the disk fills up."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            file.write(data)
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
