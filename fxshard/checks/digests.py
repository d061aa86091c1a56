"""A few numbers that stand for a tensor's values, so that ranks can compare them up to rounding.

A digest is a random projection: the distance between two digests is about that between their tensors. It is made on
the tensor's own device, and the host waits for it only when its numbers are read.
"""

from __future__ import annotations

import collections
import functools
import itertools
import marshal
import math
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxshard._torch.operators import is_observed, unobserved
from fxshard._torch.subclasses import inner_tensors
from fxshard._torch.tensors import has_storage, sparse_entries
from fxshard.distributed.storage import whole

WIDTH = 32  # The numbers in a digest. A tensor that has no more is its own digest.
_SLAB_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 21}  # Projected at once, in float64.
_SCALE = 2.0**-24  # No sum overflows, not even over a mask that holds the most negative float.
_NOT_FINITE = (1.25, 2.5, -2.5)  # What NaN and the infinities count as.
_LEAST_TOLERANCE = 1e-12  # The projection rounds too.


def checksum(tree: Any) -> int:
    """Hashes nested tuples and lists of numbers, text and None. Unlike `hash`, it is the same in every process."""
    return zlib.crc32(marshal.dumps(tree, 2))


class Digest:
    """`tolerance` is the relative distance that rounding explains."""

    __slots__ = ("_checksum", "_numbers", "_pending", "tolerance")

    def __init__(self, numbers: Sequence[float], tolerance: float, pending: tuple[_Copy, slice] | None = None) -> None:
        self._numbers, self.tolerance, self._pending, self._checksum = numbers, tolerance, pending, -1

    @staticmethod
    def of_floats(numbers: Sequence[float]) -> Digest:
        """Returns a digest of Python floats, which often come from `item` and may differ by rounding."""
        return Digest(numbers, tolerance_of(torch.float32))

    @property
    def numbers(self) -> Sequence[float]:
        if self._pending is not None:
            self._numbers, self._pending = self._pending[0].numbers[self._pending[1]], None
        return self._numbers

    @property
    def checksum(self) -> int:
        if self._checksum < 0:
            self._checksum = checksum(self.numbers)
        return self._checksum

    def __reduce__(self) -> Any:
        return Digest, (self.numbers, self.tolerance)

    def is_close_to(self, other: Digest) -> bool:
        ours, theirs = (list(map(finite, digest.numbers)) for digest in (self, other))
        if len(ours) != len(theirs) or not self.tolerance:
            return ours == theirs
        return math.dist(ours, theirs) <= self.tolerance * math.hypot(*ours)


def finite(number: float) -> float:
    return number if math.isfinite(number) else _NOT_FINITE[0 if math.isnan(number) else 1 if number > 0 else 2]


@functools.cache
def tolerance_of(dtype: torch.dtype, is_gradient: bool = False) -> float:
    """Returns the tolerance for a dtype. A gradient's is wider, as it is often a small difference of large numbers."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    limits = torch.finfo(dtype)
    steps = (8192 if is_gradient else 256) if limits.bits >= 32 else 2 if limits.bits == 16 else 0.25
    return max(steps * limits.eps, _LEAST_TOLERANCE)


def digests(tensors: Sequence[torch.Tensor], are_gradients: bool = False) -> list[Digest]:
    if all(map(_is_few_integers, tensors)) and not is_observed():
        return list(map(_of_integers, tensors))
    strided, made = list(map(stored_values, tensors)), dict[int, Digest]()
    on_gpus: dict[torch.device, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    with unobserved():
        for index, tensor in enumerate(tensors):
            tolerance, real = tolerance_of(tensor.dtype, are_gradients), _real(strided[index])
            if real.is_meta or not real.numel():
                made[index] = Digest((), 0.0)
            elif real.is_cuda:
                on_gpus[real.device][index] = real
            elif real.numel() <= WIDTH:
                made[index] = Digest(real.reshape(-1).tolist(), tolerance)
            else:
                made[index] = Digest(_projection(real).tolist(), tolerance or _LEAST_TOLERANCE)
        for reals in on_gpus.values():
            for index, pending in _start_copy(reals).items():
                tolerance = tolerance_of(tensors[index].dtype, are_gradients)
                made[index] = Digest((), tolerance or _LEAST_TOLERANCE * (reals[index].numel() > WIDTH), pending)
    return [made[index] for index in range(len(tensors))]


def _is_few_integers(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is a few integers, such as a decoding step's tokens. Those are read directly."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and has_storage(tensor) and not tensor.is_nested
    return is_plain and tensor.dtype is torch.int64 and 0 < tensor.numel() <= WIDTH


def _of_integers(tensor: torch.Tensor) -> Digest:
    numbers: list[Any] = [tensor.tolist()]
    for _ in range(tensor.ndim):
        numbers = list(itertools.chain(*numbers))
    return Digest(numbers, 0.0)


def stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a strided tensor that stands for a subclass, or a nested or sparse one that may be huge if dense."""
    if inner := inner_tensors(tensor):
        return torch.cat([whole(part.detach()).reshape(-1).float() for part in inner.values()])
    if tensor.is_nested:
        return whole(tensor.detach().values())
    if tensor.layout == torch.strided:
        return tensor
    indices, values = sparse_entries(tensor.detach().to_sparse_coo())
    sums = values.flatten(1).sum(1) if values.ndim > 1 else values  # Rows of a table's gradient are many and long.
    return torch.cat([_real(part).reshape(-1).double() for part in (indices, sums)])


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a strided tensor of real numbers that float64 holds exactly."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.dtype is torch.int64 and (tensor.is_cuda or tensor.numel() > WIDTH) and tensor.numel():
        return tensor.unsqueeze(-1).as_strided((*tensor.shape, 1), (*tensor.stride(), 1)).view(torch.int32)
    return tensor


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """Returns the projection's weights, of size about 1 and random sign. The first n sum to about sqrt(n), not to 0."""
    count = _SLAB_ELEMENTS.get(device.type, _SLAB_ELEMENTS["cpu"]) // WIDTH
    generator = torch.Generator().manual_seed(0)
    signs, sizes = torch.rand(2, count, generator=generator, dtype=torch.float64, device="cpu")
    sums = (signs - 0.5).sign().cumsum(0).abs() + torch.arange(1.0, count + 1, device="cpu").sqrt()
    weights = sums.diff(prepend=sums.new_zeros(1)) * (0.75 + sizes / 2) * _SCALE
    return weights.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else weights.to(device)


def _slabs(tensor: torch.Tensor, most: int) -> Iterator[torch.Tensor]:
    """Cuts a tensor into slabs by its shape alone, since ranks may hold the same values with other strides."""
    if tensor.numel() <= most:
        yield tensor
    elif (row := tensor.numel() // len(tensor)) <= most:
        yield from tensor.split(most // row)
    else:
        for part in tensor:
            yield from _slabs(part, most)


def _projection(tensor: torch.Tensor) -> torch.Tensor:
    weights, total = _weights(tensor.device), None
    for number, slab in enumerate(_slabs(tensor, len(weights) * WIDTH)):
        wide = slab.to(torch.float64, memory_format=torch.contiguous_format, copy=True).view(-1)
        wide = torch.constant_pad_nd(wide, (0, -len(wide) % WIDTH)) if len(wide) % WIDTH else wide
        columns = wide.nan_to_num_(*_NOT_FINITE).view(-1, WIDTH).t()
        if total is None:
            total = columns.mv(weights[: columns.shape[1]])
        else:  # Each slab has a weight of its own, so that their order counts.
            total.addmv_(columns, weights[: columns.shape[1]], alpha=1 + math.sin(number) / 2)
    assert total is not None
    return total


class _Copy:
    """Numbers on their way from a GPU to the host."""

    def __init__(self, source: torch.Tensor) -> None:
        self._host = torch.zeros(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
        # Where copies work and kernels compute nothing, as on the null GPU, all ranks get these zeros back.
        staged = self._host.to(source.device, non_blocking=True)
        self._host.copy_(torch.nan_to_num(source, *_NOT_FINITE, out=staged), non_blocking=True)
        self._done = torch.cuda.current_stream(source.device).record_event()

    @functools.cached_property
    def numbers(self) -> list[float]:
        while not self._done.query():
            time.sleep(1e-4)
        return self._host.tolist()


def _start_copy(tensors: dict[int, torch.Tensor]) -> dict[int, tuple[_Copy, slice]]:
    """Starts one copy to the host for all digests. Small tensors of one dtype share their launches too."""
    by_dtype: dict[torch.dtype, dict[int, torch.Tensor]] = collections.defaultdict(dict)
    for index, tensor in tensors.items():
        part = tensor.reshape(-1) if tensor.numel() <= WIDTH else _projection(tensor)
        by_dtype[part.dtype][index] = part
    joined = torch.cat([torch.cat(list(parts.values())).double() for parts in by_dtype.values()])
    copy, places, end = _Copy(joined), {}, 0
    for index, part in (item for parts in by_dtype.values() for item in parts.items()):
        places[index], end = (copy, slice(end, end + len(part))), end + len(part)
    return places
