"""Where fxshard keeps what it can make again, and what tells its versions apart."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path


@functools.cache
def source_digest() -> str:
    """Stands for fxshard's version, in a checkout that is being edited too."""
    folder = Path(__file__).parent.parent
    paths = sorted({*folder.rglob("*.py"), *folder.glob("kernels/*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fxshard"
