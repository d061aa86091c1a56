"""Compiles shared_memory.cpp, once for each machine, and declares its functions."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch

from fxshard.formats.cache import cache_folder, is_private, write_entry

_SOURCE = Path(__file__).with_name("shared_memory.cpp")
_COLLECTIVE = c_int, (c_void_p, c_void_p, c_void_p, c_int64, c_int)
_FUNCTIONS = {
    "segment_bytes": (c_int64, (c_int,)),
    "join": (c_void_p, (c_void_p, c_int, c_int)),
    "leave": (None, (c_void_p,)),
    "abandon": (None, (c_void_p,)),
    "resume": (c_int, (c_void_p,)),
    "sent_bytes": (c_int64, (c_void_p,)),
    "all_reduce": _COLLECTIVE,
    "reduce_scatter": _COLLECTIVE,
    "all_gather": _COLLECTIVE,
    "all_to_all": (c_int, (c_void_p, c_void_p, c_void_p, c_void_p, c_int)),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Raises `OSError` if there is no compiler that can build it."""
    flags = ["-O3", "-std=c++20", "-fopenmp-simd", "-shared", "-fPIC", f"-I{Path(torch.__file__).parent / 'include'}"]
    flags += ["-mavx2"] * torch.backends.cpu.get_cpu_capability().startswith("AVX")
    key = repr((_SOURCE.read_text(), flags, torch.__version__, platform.machine(), platform.libc_ver()))
    cached = cache_folder() / "libraries" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    loaded = None
    with contextlib.suppress(OSError):  # It may be damaged.
        loaded = ctypes.CDLL(str(cached)) if is_private(cached) else None
    loaded = loaded or _build(flags, cached)
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _build(flags: list[str], cached: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        command = [os.environ.get("CXX", "c++"), *flags, str(_SOURCE), "-o", str(built)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise OSError(f"{command[0]} failed: {done.stderr[:300]}")
        with contextlib.suppress(OSError):  # A cache may be read-only.
            write_entry(cached, built.read_bytes())
        return ctypes.CDLL(str(built))
