"""Asks Linux for huge pages behind the large buffers of generated code and of collectives, as NumPy does.

The allocator gives such memory back to the system between steps, and the faults of small pages can take longer than the
kernel that fills them.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable, Sequence

import torch

from fxshard._torch.inductor import empty_strided_cpu

_HUGE_PAGE_BYTES = 2 << 20


def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return in_huge_pages(empty_strided_cpu(shape, strides, dtype))


def in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Asks for huge pages behind a new tensor that nothing has written to, and returns it."""
    if tensor.nbytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        length = max(0, tensor.untyped_storage().nbytes() - skipped)
        _madvise()(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)  # It is advice, so a refusal is no fault.
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function
