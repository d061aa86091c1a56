"""Peak tensor memory and bytes sent, measured in the same way for every contender."""

from __future__ import annotations

import ctypes
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fxshard.checks.calls import CallCheck
from fxshard.distributed import transport
from fxshard.runtime import program
from fxshard.tensor import optimizers

_CHECKS = (
    (CallCheck, "before"),
    (CallCheck, "after"),
    (program, "record_backward"),
    (optimizers, "record_settings"),
    (optimizers, "checksum"),
)


def build_allocator(folder: Path) -> Path:
    root, library = Path(torch.__file__).parent, folder / "counting_allocator.so"
    source = Path(__file__).with_name("counting_allocator.cpp")
    flags = ["-O2", "-std=c++20", "-shared", "-fPIC", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
    subprocess.run(["c++", source, *flags, "-lc10", "-o", library], check=True)
    return library


def peak_meter(device: torch.device, allocator: Path) -> Callable[[], int]:
    """A function that gives the most bytes that tensors have taken since its last call."""

    def take_cuda_peak() -> int:
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    if device.type == "cuda":
        return take_cuda_peak
    library = ctypes.CDLL(str(allocator))
    library.install()
    library.take_peak.restype = ctypes.c_longlong
    return library.take_peak


def bytes_written() -> int:
    """To shared memory and, as Linux counts them, to gloo's sockets. NCCL's transfers do not show."""
    lines = Path("/proc/self/io").read_text().splitlines()
    return int(dict(line.split(": ") for line in lines)["wchar"]) + transport.sent_bytes()


def checking_meter() -> Callable[[], float]:
    """Gives a function for the seconds that `check_inputs` has taken since its last call.

    The difference between two runs, with the check and without, would be lost in their noise.
    """
    seconds: list[float] = []

    def timing(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            started = time.perf_counter()
            result = function(*args)
            seconds.append(time.perf_counter() - started)
            return result

        return timed

    for owner, name in _CHECKS:
        setattr(owner, name, timing(getattr(owner, name)))

    def take() -> float:
        total, seconds[:] = sum(seconds), []
        return total

    return take
