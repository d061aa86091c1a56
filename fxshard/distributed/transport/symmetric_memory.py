"""The transport for GPUs that NVLink joins. What it has not been measured to do faster goes to NCCL."""

from __future__ import annotations

import torch

from fxshard._torch.symmetric import symmetric_ops
from fxshard.distributed.transport.base import Thresholds, Transport

DTYPES = (torch.float32, torch.bfloat16)
BUFFER_BYTES = 1 << 20
_VECTOR_BYTES = 16


class SymmetricMemory(Transport):
    """In a one-shot all-reduce, each rank reads all the terms and adds them itself, in one kernel."""

    name = "symmetric memory"

    def __init__(self, group_name: str, buffer: torch.Tensor, thresholds: Thresholds) -> None:
        """The group's ranks must have had their rendezvous over `buffer`."""
        super().__init__(group_name)
        self.buffer, self.thresholds, self._ops = buffer, thresholds, symmetric_ops()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_one_shot(tensor):
            return super().all_reduce(tensor)
        return self._sum(tensor, tensor.new_empty(tensor.shape))

    def all_reduce_(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_one_shot(tensor):
            return super().all_reduce_(tensor)
        is_aligned = tensor.is_contiguous() and not tensor.storage_offset()
        return self._sum(tensor, tensor) if is_aligned else tensor.copy_(self.all_reduce(tensor))

    def _is_one_shot(self, tensor: torch.Tensor) -> bool:
        is_small = 0 < tensor.nbytes <= self.thresholds.most_one_shot_bytes
        return is_small and tensor.is_cuda and tensor.dtype in DTYPES and not tensor.nbytes % _VECTOR_BYTES

    def _sum(self, tensor: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
        term = self.buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        self._ops.one_shot_all_reduce_out(term, "sum", self.group_name, total)
        return total
