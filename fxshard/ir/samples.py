"""Compares a rewrite with what it replaces, on small tensors on the CPU. A rewrite is made only if they agree."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.numbers import hint
from fxshard._torch.tensors import tree_leaves
from fxshard.ir.geometry import Geometry

_log = logging.getLogger("fxshard")
_LARGEST_KEPT_SIZE, _MOST_VERDICTS = 8, 4096
_VERDICTS: dict[Hashable, str] = {}


def tolerance(dtypes: Collection[torch.dtype]) -> float:
    """Returns the relative error that rounding explains where these dtypes are involved."""
    bits = min((torch.finfo(dtype).bits for dtype in dtypes if dtype.is_floating_point or dtype.is_complex), default=64)
    return {8: 0.25, 16: 0.05, 32: 1e-3}.get(bits, 1e-7)


def error_of(actual: torch.Tensor, expected: torch.Tensor, floor: float = 0.0) -> float:
    """Returns the error as a share of the expected norm. `floor` is the size below which an element is only noise."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    wide = torch.complex128 if actual.is_complex() else torch.float64
    actual, expected = actual.detach().to(wide), expected.detach().to(wide)
    is_same, is_finite = (actual == expected) | (actual.isnan() & expected.isnan()), expected.isfinite()
    if is_same.all():
        return 0.0
    distance = torch.where(is_same, 0, actual - expected).norm().item()
    length = max(torch.where(is_finite, expected, 0).norm().item(), floor * expected.numel() ** 0.5)
    return distance / length if length and distance < torch.inf else torch.inf


def objection(what: str, key: Hashable, find: Callable[[], str]) -> str:
    """Returns and logs why the rewrite `what` must not be made, or "". `find` runs once for each `key`."""
    if (what, key) not in _VERDICTS:
        if len(_VERDICTS) > _MOST_VERDICTS:
            _VERDICTS.clear()
        # A new thread has none of the modes of a trace in progress, and no autocast.
        with ThreadPoolExecutor(1) as thread:
            error = (found := thread.submit(find)).exception()
        reason = f"it cannot be checked ({type(error).__name__}: {str(error)[:200]})" if error else found.result()
        _VERDICTS[what, key] = reason
        if reason and not (dist.is_initialized() and dist.get_rank()):
            _log.warning("fxshard does not rewrite %s, since %s. The result is right, but slower.", what, reason)
    return _VERDICTS[what, key]


def difference(
    original: Callable[..., Any], replacement: Callable[..., Any], inputs: Sequence[Any], with_gradients: bool = True
) -> str:
    """Describes how two functions differ in their results, their writes or their gradients, or returns ""."""
    expected, actual = (_observed(function, inputs, with_gradients) for function in (original, replacement))
    most = tolerance([tensor.dtype for tensor in tree_leaves([inputs, expected]) if isinstance(tensor, torch.Tensor)])
    for kind in expected:
        if len(actual[kind]) != len(expected[kind]):
            return f"it gives other {kind} on a sample"
        for ours, theirs in zip(actual[kind], expected[kind], strict=True):
            if (ours is None) != (theirs is None) or (ours is not None and not error_of(ours, theirs) <= most):
                return f"it gives other {kind} on a sample"
    return ""


def _observed(function: Callable[..., Any], inputs: Sequence[Any], with_gradients: bool) -> dict[str, list[Any]]:
    def copied(given: Any) -> Any:
        is_tensor = isinstance(given, torch.Tensor)
        return given.clone().requires_grad_(with_gradients and given.is_floating_point()) if is_tensor else given

    copies = list(map(copied, inputs))
    results = [result for result in tree_leaves(function(*copies)) if result is not None]
    seen = {"values": results, "writes": [copy for copy in copies if isinstance(copy, torch.Tensor)], "gradients": []}
    if ends := [result for result in results if result.requires_grad]:
        tangents = [sample(end.shape, end.dtype, seed=number + 100) for number, end in enumerate(ends)]
        wanted = [tensor for tensor in seen["writes"] if tensor.requires_grad]
        seen["gradients"] = list(torch.autograd.grad(ends, wanted, tangents, allow_unused=True))
    return seen


def sample(shape: Sequence[int], dtype: torch.dtype, seed: int = 0, below: int = 2) -> torch.Tensor:
    """Returns normal floats, or integers from 0 to `below`. It leaves torch's generator as it is."""
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        wide = dtype if dtype.itemsize >= 4 else torch.float32
        return torch.randn(tuple(shape), dtype=wide, generator=generator, device="cpu").to(dtype)
    return torch.randint(2 if dtype == torch.bool else below, tuple(shape), generator=generator, device="cpu").to(dtype)


class Shrunk:
    """Small stand-ins for some tensors. Equal sizes stay equal, different ones stay different, and so do strides."""

    def __init__(self, tensors: Sequence[torch.Tensor], kept: Collection[int] = ()) -> None:
        large = {hint(size) for tensor in tensors for size in tensor.shape} - {*range(_LARGEST_KEPT_SIZE + 1), *kept}
        self._sizes = {size: _LARGEST_KEPT_SIZE + 1 + 2 * place for place, size in enumerate(sorted(large))}
        self.geometries = tuple(
            Geometry.dense(self.shape(tensor.shape), tensor.dtype, like=list(map(hint, tensor.stride())))
            for tensor in tensors
        )

    def shape(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(self._sizes.get(size, size) for size in map(hint, sizes))

    @functools.cached_property
    def samples(self) -> list[torch.Tensor]:
        """Integers are valid indices along any dim of the floats."""
        floats = [geometry for geometry in self.geometries if geometry.dtype.is_floating_point]
        below = max(1, min((size for geometry in floats for size in geometry.shape), default=2))
        return [
            geometry.empty("cpu").copy_(sample(geometry.shape, geometry.dtype, seed, below))
            for seed, geometry in enumerate(self.geometries)
        ]
