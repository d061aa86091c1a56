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
from collections.abc import Mapping
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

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
    flags = ["-fopenmp-simd", f"-I{Path(torch.__file__).parent / 'include'}"]
    return built(_SOURCE, flags + ["-mavx2"] * torch.backends.cpu.get_cpu_capability().startswith("AVX"), _FUNCTIONS)


def built(source: Path, flags: list[str], functions: Mapping[str, tuple[Any, Any]]) -> ctypes.CDLL:
    """Compiles a C++ file, once for each kind of machine. `functions` have the types of a result and its arguments."""
    flags, machine = ["-O3", "-std=c++20", "-shared", "-fPIC", *flags], (platform.machine(), platform.libc_ver())
    key = repr((source.read_text(), flags, torch.__version__, machine, sorted(torch.cpu.get_capabilities().items())))
    cached = cache_folder() / "libraries" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    loaded = None
    with contextlib.suppress(OSError):  # It may be damaged.
        loaded = ctypes.CDLL(str(cached)) if is_private(cached) else None
    loaded = loaded or _build(source, flags, cached)
    for name, (result, arguments) in functions.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _build(source: Path, flags: list[str], cached: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        made = Path(folder, cached.name)
        command = [os.environ.get("CXX", "c++"), *flags, str(source), "-o", str(made)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise OSError(f"{command[0]} failed: {done.stderr[:300]}")
        with contextlib.suppress(OSError):  # A cache may be read-only.
            write_entry(cached, made.read_bytes())
        return ctypes.CDLL(str(made))
