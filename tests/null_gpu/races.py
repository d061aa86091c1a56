"""Checks each kernel's memory against the collectives in flight, which races.cpp follows.

Until a collective is awaited, no kernel may write what it reads, or touch what it writes. Memory that is freed too
early shows in the same way, as soon as the allocator hands it out again.
"""

import ctypes

import torch
from torch.utils._pytree import tree_leaves

from tests.null_gpu.stubs import LIBRARY

_race_with = LIBRARY.null_gpu_race_with
_race_with.restype = ctypes.c_char_p
_race_with.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool)
in_flight = LIBRARY.null_gpu_flights


class Race(RuntimeError):
    pass


def check(kernel, tensors, is_write):
    for tensor in tree_leaves(tensors):
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.layout == torch.strided and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            start = torch._C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize
            stream = torch._C._cuda_getCurrentRawStream(tensor.device.index)
            if other := _race_with(stream, start, (last + 1) * tensor.itemsize, is_write):
                verb = "writes" if is_write else "reads"
                raise Race(f"null GPU: race: {kernel} {verb} {list(tensor.shape)}, which a(n) {other.decode()}.")


def check_arguments(op, args, kwargs):
    formals = op._schema.arguments
    for formal, given in [*zip(formals, args, strict=False), *((each, kwargs.get(each.name)) for each in formals)]:
        check(op, given, formal.is_write)
