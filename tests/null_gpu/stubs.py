"""The stubs, as Python sees them."""

import ctypes
import dataclasses
import os
import traceback

import torch

LIBRARY = ctypes.CDLL("libcuda.so.1")
_CAPTURED = []  # Keeps the callbacks alive that CUDA graphs refer to.


@dataclasses.dataclass(frozen=True)
class Counts:
    """What was asked of the device. The fields are in the order of `Counter` in stubs.h."""

    aten_launches: int
    triton_launches: int
    products: int
    nccl_calls: int
    graph_launches: int
    captures: int
    syncs: int
    copies_to_host: int
    copies_to_device: int
    mallocs: int


_COUNTERS = (ctypes.c_long * len(dataclasses.fields(Counts))).in_dll(LIBRARY, "null_gpu_counters")


def counted(function, *args, **kwargs):
    before = list(_COUNTERS)
    function(*args, **kwargs)
    return Counts(*(end - start for start, end in zip(before, _COUNTERS, strict=True)))


def devices_used():
    """Those on which this process has allocated, and so would hold a context."""
    return [device for device in range(torch.cuda.device_count()) if LIBRARY.null_gpu_has_context(device)]


def is_capturing():
    return bool(LIBRARY.null_gpu_is_capturing())


def enqueue(work):
    """Does `work` now, or during a capture at each launch of the graph. It may refer to memory only by address."""
    if not is_capturing():
        work()
        return

    def replay():
        try:
            with torch.inference_mode():
                work()
        except BaseException:  # ctypes would print it and go on.
            traceback.print_exc()
            os._exit(1)

    _CAPTURED.append(ctypes.CFUNCTYPE(None)(replay))
    LIBRARY.null_gpu_enqueue(_CAPTURED[-1])


def memory_at(address, nbytes, dtype):
    """A flat CPU tensor over device memory, which it does not keep alive."""
    storage = torch._C._construct_storage_from_data_pointer(address or 0, torch.device("cpu"), nbytes)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


def on_host(tensor):
    """A CPU tensor over the memory of a CUDA tensor. Any other is returned as it is."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    flat = memory_at(storage.data_ptr(), storage.nbytes(), tensor.dtype)
    view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view
