"""Ops stated in terms of ops that have rules.

Norms, softmax and cross-entropy are sums, maxima, gathers and pointwise ops, so each can be split along the very dim
that it normalises: only the statistics cross ranks. A function returns `NotImplemented` to leave a call as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard.kernels.cross_entropy import wide as _wide
from fxshard.rules.registry import overloads, rule_for
from fxshard.torch_internals import OpOverload, core_aten_decompositions, get_decompositions, is_composite, schema

aten = torch.ops.aten
Dims = Sequence[int] | None

_BEYOND_CORE = (
    aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm,
    aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update, aten._batch_norm_with_update_functional, aten._batch_norm_no_update,
    aten.batch_norm_backward, aten._fused_rms_norm, aten.arange, aten.addmv,
)  # fmt: skip
# Capture restates these itself, in fewer ops.
_KEPT = (
    aten.detach, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.t, aten.transpose, aten.split, aten.unbind,
    aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros,
)  # fmt: skip
_OWN: dict[OpOverload, Callable[..., Any]] = {}


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OWN.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


@functools.cache
def decomposition_table() -> dict[OpOverload, Callable[..., Any]]:
    kept = set(overloads(*_KEPT))
    table = {**core_aten_decompositions(), **get_decompositions(_BEYOND_CORE)}
    stock = {
        op: function
        for op, function in table.items()
        if isinstance(op, OpOverload)
        and rule_for(op) is None
        and op not in kept
        and torch.Tag.nondeterministic_seeded not in op.tags
    }
    lists = [getattr(aten, name) for name in dir(torch) if name.startswith("_foreach_") and hasattr(aten, name)]
    each = {op: functools.partial(for_each, op) for op in overloads(*lists) if not is_composite(op)}
    return {**stock, **each, **_OWN}


def _count(tensor: torch.Tensor, dim: Dims) -> int:
    return math.prod(tensor.shape[d] for d in dim) if dim and tensor.ndim else tensor.numel()


@_decomposes(aten.mean.default, aten.mean.dim)
def mean(tensor: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or tensor.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        return NotImplemented
    return (aten.sum.dim_IntList(tensor, dim, keepdim, dtype=_wide(dtype)) / _count(tensor, dim)).to(dtype)


@_decomposes(aten.var_mean.correction)
def var_mean(tensor: torch.Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if not tensor.is_floating_point():
        return NotImplemented
    wide = tensor.to(_wide(tensor.dtype))
    centre = mean(wide, dim, keepdim=True)
    deviation = wide - centre
    freedom = max(0, _count(tensor, dim) - (1 if correction is None else correction))
    variance = aten.sum.dim_IntList(deviation * deviation, dim, keepdim) / freedom
    return variance.to(tensor.dtype), centre.reshape(variance.shape).to(tensor.dtype)


@_decomposes(aten.var.correction)
def var(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return var_mean(tensor, *args, **kwargs)[0] if tensor.is_floating_point() else NotImplemented


@_decomposes(aten.linalg_vector_norm.default)
def vector_norm(
    tensor: torch.Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if not tensor.is_floating_point() or not tensor.numel():
        return NotImplemented
    dtype = dtype or tensor.dtype
    wide = tensor.to(_wide(dtype))
    if math.isinf(order):
        return (aten.amax if order > 0 else aten.amin)(wide.abs(), dim or [], keepdim).to(dtype)
    terms = wide * wide if order == 2 else (wide != 0).to(wide.dtype) if order == 0 else wide.abs() ** order
    total = aten.sum.dim_IntList(terms, dim, keepdim)
    return (total if order in (0, 1) else total ** (1 / order)).to(dtype)


@_decomposes(aten.select_scatter.default)
def select_scatter(tensor: torch.Tensor, source: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    index %= tensor.shape[dim]
    return aten.slice_scatter(tensor, source.unsqueeze(dim % tensor.ndim), dim, index, index + 1)


@_decomposes(aten._unsafe_index.Tensor)
def unsafe_index(*args: Any) -> torch.Tensor:
    return aten.index.Tensor(*args)


@_decomposes(aten.index_put.default)
def masked_put(tensor: torch.Tensor, indices: list[Any], values: torch.Tensor, accumulate: bool = False) -> Any:
    """`tensor[mask] = number` has a fixed shape, unlike other writes through a mask."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) > 1 or mask.dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    mask = mask.to(tensor.device).reshape([*mask.shape, *[1] * (tensor.ndim - dim - mask.ndim)])
    value = values.reshape(()).to(tensor.device)
    return torch.where(mask, tensor + value if accumulate else value, tensor)


@_decomposes(aten._unsafe_index_put.default)
def unsafe_index_put(*args: Any, **kwargs: Any) -> torch.Tensor:
    return aten.index_put.default(*args, **kwargs)


@_decomposes(aten.convolution_backward.default)
def convolution_backward(gradient: torch.Tensor, *args: Any) -> Any:
    """The bias's gradient does not depend on the input channels, so it cannot share a rule with the others."""
    *settings, (for_input, for_weight, for_bias) = args
    if not for_bias:
        return NotImplemented
    others = (None, None)
    if for_input or for_weight:
        others = aten.convolution_backward(gradient, *settings, [for_input, for_weight, False])[:2]
    return *others, gradient.sum([0, *range(2, gradient.ndim)])


_SINGLE_NAMES = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def for_each(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """A `_foreach_` op, in place or not, as one op for each tensor."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    stem = name.removesuffix("_")
    single = getattr(aten, _SINGLE_NAMES.get(stem, stem) + name[len(stem) :], None)
    named = {**dict(zip((arg.name for arg in schema(op).arguments), args, strict=False)), **kwargs}
    if single is None or isinstance(named.get("scalars"), torch.Tensor):
        return NotImplemented
    results = []
    for i in range(max(len(arg) for arg in args if isinstance(arg, list | tuple))):
        own = {key: arg[i] if isinstance(arg, list | tuple) else arg for key, arg in named.items()}
        keywords = {key: own.pop(key) for key in ("alpha", "value", "dtype") if key in own}
        if stem in ("addcmul", "addcdiv") and "scalars" in own:
            keywords["value"] = own.pop("scalars")
        results.append(single(*own.values(), **keywords))
    return results if schema(op).returns else None
