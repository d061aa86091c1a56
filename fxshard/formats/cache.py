"""Where fxshard keeps what it can make again, and what tells its versions apart."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs

MOST_BYTES = 1 << 30  # In each of the cache's folders.


@functools.cache
def source_digest() -> str:
    """Stands for fxshard's version, in a checkout that is being edited too."""
    folder = Path(__file__).parent.parent
    paths = sorted({*folder.rglob("*.py"), *folder.glob("kernels/*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cache_folder() -> Path:
    return platformdirs.user_cache_path("fxshard")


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
