"""The transport for CPU ranks on one host. The calling thread does all the work, and leaves none to wait for."""

from __future__ import annotations

import ctypes
import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.operators import is_profiling, unobserved
from fxshard._torch.pages import in_huge_pages
from fxshard._torch.tensors import in_memory
from fxshard._torch.training import timeout_seconds_of
from fxshard.distributed.transport.base import Transport
from fxshard.distributed.transport.native import library
from fxshard.distributed.transport.segments import SEVERAL_HOSTS, Segment, is_wanted
from fxshard.distributed.watchdog import known_fault
from fxshard.errors import ShardingError
from fxshard.layout.route import WIRE_DTYPES

_log = logging.getLogger("fxshard")
_CODES = {dtype: code for code, dtype in enumerate(WIRE_DTYPES)}
_MISMATCH, _ABANDONED, _LATE = 1, 2, 3
_UNWANTED = "it is switched off"


def connect(group: dist.ProcessGroup) -> Transport:
    """Returns shared memory if every rank can map it, and otherwise gloo. All ranks of `group` must call it."""

    def from_all(mine: Any) -> list[Any]:
        reports = [None] * group.size()
        with unobserved(), torch.inference_mode(False):
            dist.all_gather_object(reports, mine, group=group)
        return reports

    segment, problem = None, None if is_wanted() else _UNWANTED
    if problem is None:
        try:
            if not (nbytes := library().segment_bytes(group.size())):
                raise OSError("there are too many ranks")
            segment = None if group.rank() else Segment.create(nbytes)
        except OSError as error:
            problem = str(error)
    address = from_all(segment and segment.address)[0]
    if problem is None and address is not None and segment is None:
        try:
            segment = Segment.open(address, group.rank())
        except OSError as error:
            problem = str(error)
    if (problem := next(filter(None, from_all(problem)), None)) is None:
        assert segment is not None
        return SharedMemory(group, segment)
    if segment is not None:
        segment.close()
    if not group.rank():
        level = logging.INFO if problem in (_UNWANTED, SEVERAL_HOSTS) else logging.WARNING
        ranks = dist.get_process_group_ranks(group)
        _log.log(level, "Ranks %s use gloo, which is slower than shared memory: %s.", ranks, problem)
    return Transport(group.group_name)


class SharedMemory(Transport):
    """A complex or boolean sum can only be the user's own, and is left to gloo."""

    name = "shared memory"

    def __init__(self, group: dist.ProcessGroup, segment: Segment) -> None:
        super().__init__(group.group_name)
        self._segment, self._native = segment, library()
        self._ranks, self._timeout_seconds = dist.get_process_group_ranks(group), timeout_seconds_of(group)
        address = ctypes.addressof(ctypes.c_char.from_buffer(segment.memory))
        self._group = self._native.join(address, group.rank(), group.size())
        weakref.finalize(self, _leave, self._group, segment).atexit = False  # Other exit handlers may still send.

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in _CODES:
            return super().all_reduce(tensor)
        return self._run(self._native.all_reduce, tensor, tensor.new_empty(tensor.shape), tensor.nbytes)

    def all_reduce_(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in _CODES or not tensor.is_contiguous():
            return tensor.copy_(self.all_reduce(tensor)) if tensor.dtype in _CODES else super().all_reduce_(tensor)
        return self._run(self._native.all_reduce, tensor, tensor, tensor.nbytes)

    def reduce_scatter(self, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
        if tensor.dtype not in _CODES:
            return super().reduce_scatter(tensor, ranks)
        total = tensor.new_empty((len(tensor) // len(self._ranks), *tensor.shape[1:]))
        return self._run(self._native.reduce_scatter, tensor, total, total.nbytes)

    def all_gather(self, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
        gathered = tensor.new_empty((len(self._ranks) * len(tensor), *tensor.shape[1:]))
        return self._run(self._native.all_gather, tensor, gathered, tensor.nbytes)

    def all_to_all(self, tensor: torch.Tensor, received: Sequence[int], sent: Sequence[int]) -> torch.Tensor:
        rows, *others = tensor.shape
        if sum(sent) != rows or not len(sent) == len(received) == len(self._ranks):
            raise ValueError(f"the sizes {sent} and {received} do not suit {rows} rows and {len(self._ranks)} ranks")
        row_bytes = math.prod(others) * tensor.itemsize
        sizes = (ctypes.c_int64 * (2 * len(sent)))(*[count * row_bytes for count in (*sent, *received)])
        return self._run(self._native.all_to_all, tensor, tensor.new_empty((sum(received), *others)), sizes)

    def sent_bytes(self) -> int:
        return self._native.sent_bytes(self._group)

    def _run(
        self, collective: Callable[..., int], source: torch.Tensor, result: torch.Tensor, size: Any
    ) -> torch.Tensor:
        if source is not result:
            source, result = in_memory(source), in_huge_pages(result)
        arguments = self._group, source.data_ptr(), result.data_ptr(), size, _CODES.get(source.dtype, 0)
        if is_profiling():
            with torch.profiler.record_function(f"shm:{collective.__name__}"):
                self._finish(collective(*arguments))
        elif status := collective(*arguments):
            self._finish(status)
        return result

    def _finish(self, status: int) -> None:
        """Waits for a collective to end. A long one pauses now and then, which also lets Python handle signals."""
        deadline = time.monotonic() + self._timeout_seconds
        try:
            while status >= _LATE:
                # It may also have left after doing its part, so this looks once more.
                peer, has_left = status - _LATE, self._segment.has_left(status - _LATE)
                if (status := self._native.resume(self._group)) == _LATE + peer and has_left:
                    raise dist.DistNetworkError(f"Connection closed by rank {self._ranks[peer]}, in shared memory.")
                if status >= _LATE and (fault := known_fault()):
                    raise ShardingError(fault)
                if status >= _LATE and time.monotonic() > deadline:
                    waited = f"{self._timeout_seconds:g} s for rank {self._ranks[status - _LATE]}"
                    raise dist.DistNetworkError(f"Timed out after waiting {waited}, in shared memory.")
            if status == _MISMATCH:
                raise ShardingError(
                    f"ranks disagree: {self._ranks} have started different collectives. Every rank must make the same "
                    "compiled calls, and run the same ops on sharded tensors."
                )
            if status == _ABANDONED:
                raise dist.DistNetworkError("Connection closed: a rank has given up a collective in shared memory.")
        except BaseException:
            self._native.abandon(self._group)
            raise


def _leave(group: int, segment: Segment) -> None:
    library().leave(group)
    segment.close()
