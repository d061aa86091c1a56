"""Where fxshard keeps what it can make again, and what tells its versions apart."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import stat
from pathlib import Path

import platformdirs

from fxshard.formats.documents import write_whole

_log = logging.getLogger("fxshard")
MOST_BYTES = 1 << 30  # In each of the cache's folders.


@functools.cache
def source_digest() -> str:
    """Stands for fxshard's version, in a checkout that is being edited too."""
    folder = Path(__file__).parent.parent
    paths = sorted({*folder.rglob("*.py"), *folder.glob("kernels/*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fxshard")


def is_private(entry: Path) -> bool:
    """Returns whether no other user can have written a file in one of the cache's folders. Some entries are code."""
    for path in (entry.parent.parent, entry.parent, entry):
        try:
            status = path.stat()
        except OSError:
            return False
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
            _warn_of_open(path)
            return False
    return True


@functools.cache
def _warn_of_open(path: Path) -> None:
    _log.warning("%s is not read, since another user can write to it. Delete it, and the cache starts anew.", path)


def write_entry(entry: Path, data: bytes) -> None:
    """Writes a cache entry that only its user can read or write, whatever the umask."""
    for folder in (entry.parent.parent, entry.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_whole(entry, data, permissions=0o600)


def note_use(entry: Path) -> None:
    """Makes it the last to be pruned."""
    with contextlib.suppress(OSError):  # A cache may be read-only.
        os.utime(entry)


def prune(folder: Path) -> None:
    """Deletes the entries that were used longest ago, until the rest fit."""
    entries = []
    for path in folder.glob("[!.]*"):
        with contextlib.suppress(FileNotFoundError):  # Other ranks prune too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    kept_bytes = 0
    for _, nbytes, path in sorted(entries, reverse=True):
        if (kept_bytes := kept_bytes + nbytes) > MOST_BYTES:
            path.unlink(missing_ok=True)
