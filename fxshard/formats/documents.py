"""Reading and writing the JSON files that users keep, and the quantities in them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import types
import typing
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxshard.errors import UsageError

_PREFIXES = {"": 1} | {p + i: (1024 if i else 1000) ** n for n, p in enumerate("kmgtp", start=1) for i in ("", "i")}
_UNITS: dict[str, dict[str, float]] = {
    "bytes": {f"{prefix}b": scale for prefix, scale in _PREFIXES.items()},
    "bytes_per_second": {f"{p}b/s": n for p, n in _PREFIXES.items()}
    | {f"{p}bit/s": n / 8 for p, n in _PREFIXES.items()},
    "flops_per_second": {f"{p}flop{end}": n for p, n in _PREFIXES.items() for end in ("s", "/s", "s/s")},
    "seconds": {"s": 1, "ms": 1e-3, "us": 1e-6, "\N{GREEK SMALL LETTER MU}s": 1e-6, "ns": 1e-9},
}
_EXAMPLES = {"bytes": "60GiB", "bytes_per_second": "450 GB/s", "flops_per_second": "67 TFLOPS", "seconds": "20 us"}


def quantity(given: Any, name: str, where: str, may_be_zero: bool = False) -> float:
    """A positive number, or text with a unit that suits the end of `name`."""
    kind, number = next((kind for kind in _UNITS if name.endswith(kind)), None), given
    if kind and isinstance(given, str) and (match := re.fullmatch(r"\s*([\d._]+(?:[eE][-+]?\d+)?)\s*(\S*)\s*", given)):
        if re.fullmatch(r"[KMGTP]b/s", match[2]):
            raise UsageError(
                f"{where} is {given!r}, which may mean bits. Write {match[2][0]}B/s or {match[2][0]}bit/s."
            )
        with contextlib.suppress(KeyError, ValueError):
            number = float(match[1]) * (_UNITS[kind][match[2].casefold()] if match[2] else 1)
    if type(number) not in (int, float) or not 0 <= number < 1e300 or not (number or may_be_zero):
        example = f", or text such as {_EXAMPLES[kind]!r}" if kind else ""
        raise UsageError(f"{where} is {_brief(given)}. Use a positive number{example}.")
    return float(number)


def _brief(value: Any) -> str:
    return type(value).__name__ if isinstance(value, list | dict) else repr(value)[:60]


def read_json(
    path: str | os.PathLike[str], where: str, version: int | None, most_bytes: int, remedy: str
) -> dict[str, Any]:
    """The object in a file of format `version`, without that key. Other people's formats have no `version`."""
    try:
        with open(path, "rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"{where}: {error.strerror}. {remedy}") from None
    if len(data) > most_bytes:
        raise UsageError(f"{where} is larger than {most_bytes >> 20} MiB. {remedy}")
    return parse_json(data, where, version, remedy)


def parse_json(data: bytes | str, where: str, version: int | None, remedy: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError(f"the key {next(k for k, _ in pairs if found.pop(k, found) is found)!r} appears twice")
        return found

    try:
        stored = json.loads(data, object_pairs_hook=without_repeats)
    except RecursionError:
        raise UsageError(f"{where} is nested too deeply. {remedy}") from None
    except ValueError as error:
        raise UsageError(f"{where} is not JSON: {error}. It may have been cut short. {remedy}") from None
    stored = stored if isinstance(stored, dict) else {}
    found = stored.pop("version", None)
    if version is not None and (found != version or isinstance(found, bool)):
        raise UsageError(
            f"{where} has version {_brief(found)}, but this fxshard reads version {version}. If a newer fxshard wrote "
            f"it, upgrade. {remedy}"
        )
    return stored


def encode(document: Any, version: int) -> bytes:
    """A dataclass as JSON, with a line for each field."""
    fields = {"version": version, **vars(document)}
    lines = (f"{json.dumps(key)}: {json.dumps(value, default=vars)}" for key, value in fields.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


@contextlib.contextmanager
def validating(where: str, kind: str, remedy: str) -> Iterator[None]:
    """Gives a ValueError from inside its place and its remedy."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not a valid {kind}: {str(error).rstrip('.')}. {remedy}") from None


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old file or the new one, even if this process dies or the disk fills up."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


_hints: Any = functools.cache(typing.get_type_hints)


def decode(kind: Any, stored: Any, path: str) -> Any:
    """`stored` as `kind`: nested dataclasses, tuples, dicts and optional values. Raises ValueError if it is not one."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if stored is None else decode(parts[0], stored, path)
    if dataclasses.is_dataclass(kind) and isinstance(stored, dict):
        hints = _hints(kind)
        if stored.keys() != hints.keys():
            raise ValueError(f"{path or 'it'} lacks or should not have {min(stored.keys() ^ hints.keys())[:60]!r}")
        return kind(**{key: decode(hints[key], item, f"{path}.{key}".lstrip(".")) for key, item in stored.items()})  # type: ignore[operator]
    if origin is dict and isinstance(stored, dict):
        return {key: decode(parts[1], item, f"{path}[{key[:60]!r}]") for key, item in stored.items()}
    if origin is tuple and isinstance(stored, list) and (parts[-1] is ... or len(parts) == len(stored)):
        return tuple(decode(parts[0 if parts[-1] is ... else at], v, f"{path}[{at}]") for at, v in enumerate(stored))
    if kind in (int, float) and type(stored) in (int, float) and abs(stored) < 2**100 and math.isfinite(stored):
        if kind(stored) == stored or kind is float:
            return kind(stored)
    elif kind in (str, bool) and type(stored) is kind:
        return stored
    raise ValueError(f"{path or 'it'} cannot be {_brief(stored)}")
