"""Pinned host memory that a GPU addresses as its own, and copies to and from the host on streams of their own.

A tensor in such memory is a CUDA tensor like any other, so every op gives the same result on it. Its kernels just read
and write across the link to the host. Copying it to the device ahead of its use only saves time.
"""

from __future__ import annotations

import functools
import mmap
import weakref
from collections.abc import Sequence

import torch

from fxshard._torch.tensors import storage_id

BLOCK_BYTES = 16 << 20  # Of a weight whose update is offloaded, the GPU updates this much at a time.
_PORTABLE_AND_MAPPED = 3  # The flags of `cudaHostRegister`.
_MAPPED: dict[int, torch.Tensor] = {}  # By the id of a CUDA storage: the same bytes, as a CPU tensor.
_IN_FLIGHT: dict[int, tuple[torch.cuda.Event, torch.device, tuple[torch.Tensor, ...]]] = {}  # By the target's address.


def empty_on_host(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Returns a tensor of the GPU `device` whose memory is the host's.

    Torch's own pinned allocator is not used, since it rounds each size up to a power of two.
    """
    if not (nbytes := torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage().nbytes()):
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)
    memory = torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)
    tensor = torch.empty(0, dtype=dtype, device=device)
    with torch.cuda.device(device):
        torch.cuda.check_error(
            int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), nbytes, _PORTABLE_AND_MAPPED))
        )
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, nbytes)
    tensor.set_(storage, 0, shape, strides)
    _MAPPED[storage_id(tensor)] = memory
    weakref.finalize(storage, _release, storage_id(tensor), tensor.device).atexit = False
    return tensor


def _release(key: int, device: torch.device) -> None:
    memory = _MAPPED.pop(key)
    torch.cuda.synchronize(device)  # Queued kernels may still use it.
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def is_on_host(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor's memory is from `empty_on_host`."""
    return storage_id(tensor) in _MAPPED


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the memory from a tensor's first element to its last, as a CPU tensor if it is the host's."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = _MAPPED.get(storage_id(tensor))
    whole = tensor if memory is None else memory.view(tensor.dtype)
    return whole.as_strided((length,), (1,), tensor.storage_offset())


@functools.cache
def _stream(device: torch.device, is_to_host: bool) -> torch.cuda.Stream:
    """Returns the stream for one direction, since the link carries both at once."""
    return torch.cuda.Stream(device)


def start_copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Starts a copy between tensors with equal strides, after all work queued so far, and returns `target`."""
    if target.numel():
        device = target.device if target.is_cuda else source.device
        stream = _stream(device, target.is_cpu or is_on_host(target))
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            _span(target).copy_(_span(source), non_blocking=True)
        # Both stay alive until the copy is awaited, or else the allocator could hand their memory out meanwhile.
        _IN_FLIGHT[target.data_ptr()] = stream.record_event(), device, (target, source)
    return target


def await_copy(target: torch.Tensor) -> torch.Tensor:
    """Makes later work of the GPU wait for the copy into `target`, and returns that. The host does not wait."""
    if target.numel():
        event, device, _ = _IN_FLIGHT.pop(target.data_ptr())
        torch.cuda.current_stream(device).wait_event(event)
    return target
