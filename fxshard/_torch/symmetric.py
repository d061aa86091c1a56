"""Symmetric memory: buffers on GPUs that their peers read directly. Its ops exist once its module is imported."""

from __future__ import annotations

import ctypes
import importlib
from typing import Any

import torch


def _module() -> Any:
    return importlib.import_module("torch.distributed._symmetric_memory")


def symmetric_ops() -> Any:
    _module()
    return torch.ops.symm_mem


def is_symmetric_op(op: object) -> bool:
    return getattr(op, "namespace", "") == "symm_mem"


def nvlink_peers() -> set[int]:
    """Returns the GPUs that the current one has a link to. Raises `RuntimeError` if the driver cannot say."""
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # Torch would call into it unchecked, and some containers lack it.
    except OSError as error:
        raise RuntimeError("NVML is not installed") from error
    native: Any = torch._C
    links = native._distributed_c10d._detect_dma_connectivity(native._autograd.DeviceType.CUDA, "nvlink").matrix
    return {peer for peer, count in enumerate(links[torch.cuda.current_device()]) if count}


def symmetric_buffer(nbytes: int) -> torch.Tensor:
    return _module().empty(nbytes, dtype=torch.uint8, device=torch.device("cuda", torch.cuda.current_device()))


def rendezvous(buffer: torch.Tensor, group_name: str) -> None:
    """Connects the ranks' symmetric buffers. All ranks of the group must call it, each with its own buffer."""
    _module().rendezvous(buffer, group_name)
