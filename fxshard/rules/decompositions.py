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

from fxshard._torch.operators import OpOverload, core_aten_decompositions, get_decompositions, is_composite, schema
from fxshard.kernels.cross_entropy import wide as _wide
from fxshard.rules.registry import overloads, rule_for
from fxshard.rules.tiles import per_dim

aten = torch.ops.aten
Dims = Sequence[int] | None

_BEYOND_CORE = (
    aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.native_group_norm, aten.native_batch_norm,
    aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update, aten._batch_norm_with_update_functional, aten._batch_norm_no_update,
    aten.batch_norm_backward, aten._fused_rms_norm, aten.arange, aten.addmv, aten.dist, aten.take, aten.narrow_copy,
    aten.permute_copy, aten.unbind_copy,
)  # fmt: skip
# Capture restates these itself, in fewer ops.
_KEPT = (
    aten.detach, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.t, aten.transpose, aten.split, aten.unbind,
    aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros, aten.unfold,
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


@_decomposes(aten.sum.default, aten.sum.dim_IntList)
def total(tensor: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """Sums float16 in float32, as eager does. A rank's share could overflow where the whole sum does not."""
    if tensor.dtype != torch.float16 or dtype not in (None, torch.float16):
        return NotImplemented
    return aten.sum.dim_IntList(tensor, dim, keepdim, dtype=torch.float32).to(torch.float16)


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
    """Decomposes `tensor[mask] = number`, which has a fixed shape, unlike other writes through a mask."""
    indexed = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = indexed[0]
    if len(indexed) > 1 or mask.dtype != torch.bool or values.numel() != 1:
        return NotImplemented
    mask = mask.to(tensor.device).reshape([*mask.shape, *[1] * (tensor.ndim - dim - mask.ndim)])
    value = values.reshape(()).to(tensor.device)
    return torch.where(mask, tensor + value if accumulate else value, tensor)


@_decomposes(aten.embedding_renorm.default)
def renormalised(table: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float) -> torch.Tensor:
    """Rescales the rows that a lookup names. An index that repeats writes the same values again."""
    rows = table[indices := indices.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return table.index_put([indices], torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@_decomposes(aten._unsafe_index_put.default)
def unsafe_index_put(*args: Any, **kwargs: Any) -> torch.Tensor:
    return aten.index_put.default(*args, **kwargs)


@_decomposes(aten.convolution_backward.default)
def convolution_backward(gradient: torch.Tensor, tensor: torch.Tensor, weight: torch.Tensor, *args: Any) -> Any:
    """Makes a call of each of the three gradients, since each is split along other dims."""
    _, *settings, transposed, _, groups, (for_input, for_weight, for_bias) = args
    if not (for_input or for_bias or transposed) or not (gradient.numel() and tensor.numel()):
        return NotImplemented
    space = tensor.ndim - 2
    stride, padding, dilation = settings = [per_dim(setting, space) for setting in settings]
    dense, sparse = (gradient, tensor) if transposed else (tensor, gradient)
    rows = zip(dense.shape[2:], sparse.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unread = [size + 2 * p - (count - 1) * s - (k - 1) * d - 1 for size, count, k, s, p, d in rows]
    # A transposed convolution's output padding may leave room for more steps than it has inputs.
    spare = [n for rest, s in reversed(list(zip(unread, stride, strict=True))) for n in (0, rest // s)]

    of_input = of_weight = None
    if for_input and transposed:
        of_input = aten.convolution(gradient, weight, None, *settings, False, [0] * space, groups)
        of_input = torch.constant_pad_nd(of_input, [-n for n in spare]) if any(spare) else of_input
    elif for_input:
        of_input = aten.convolution(gradient, weight, None, *settings, True, unread, groups)
    if for_weight:
        sparse = torch.constant_pad_nd(sparse, spare) if any(spare) else sparse
        rest = (None, *settings, False, [0] * space, groups, [False, True, False])
        of_weight = aten.convolution_backward(sparse, dense, weight, *rest)[1]
    return of_input, of_weight, gradient.sum([0, *range(2, gradient.ndim)]) if for_bias else None


@_decomposes(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_average(tensor: torch.Tensor, sizes: Sequence[int]) -> Any:
    """Decomposes adaptive pooling with windows of one size into plain pooling, which splits in space."""
    if (kernel := _even_windows(tensor, sizes)) is None:
        return NotImplemented
    return (aten.avg_pool2d if len(sizes) == 2 else aten.avg_pool3d)(tensor, kernel)


def _adaptive_average_gradient(space: int, gradient: torch.Tensor, tensor: torch.Tensor) -> Any:
    if (kernel := _even_windows(tensor, gradient.shape[-space:])) is None:
        return NotImplemented
    op = aten.avg_pool2d_backward if space == 2 else aten.avg_pool3d_backward
    return op(gradient, tensor, kernel, kernel, [0] * space, False, True, None)


_OWN[aten._adaptive_avg_pool2d_backward.default] = functools.partial(_adaptive_average_gradient, 2)
_OWN[aten._adaptive_avg_pool3d_backward.default] = functools.partial(_adaptive_average_gradient, 3)


def _even_windows(tensor: torch.Tensor, counts: Sequence[int]) -> list[int] | None:
    pairs = list(zip(tensor.shape[-len(counts) :], counts, strict=True))
    return (
        [size // count for size, count in pairs] if all(count and not size % count for size, count in pairs) else None
    )


@_decomposes(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_gradient(gradient: torch.Tensor, tensor: torch.Tensor, padding: Sequence[int]) -> torch.Tensor:
    for dim, before in zip(reversed(range(tensor.ndim)), padding[::2], strict=False):
        index = torch.arange(-before, gradient.shape[dim] - before, device=tensor.device).clamp(
            0, tensor.shape[dim] - 1
        )
        gradient = gradient.new_zeros(gradient.shape[:dim] + tensor.shape[dim:]).index_add(dim, index, gradient)
    return gradient


@_decomposes(aten.addbmm.default)
def addbmm(tensor: torch.Tensor, first: torch.Tensor, second: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(tensor, first.transpose(0, 1).flatten(1), second.flatten(0, 1), beta=beta, alpha=alpha)


@_decomposes(aten.view_copy.default)
def view_copy(tensor: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return tensor.reshape(size).clone(memory_format=torch.contiguous_format)


@_decomposes(aten.roll.default)
def roll(tensor: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    if not tensor.numel() or not tensor.ndim or len(shifts) != (len(dims) or 1):
        return NotImplemented
    if not dims:
        return roll(tensor.reshape(-1), shifts, [0]).view(tensor.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        head, tail = tensor.split([-shift % tensor.shape[dim], tensor.shape[dim] - -shift % tensor.shape[dim]], dim)
        tensor = torch.cat([tail, head], dim)
    return tensor


@_decomposes(aten.prod.default)
def product(tensor: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    return aten.prod.dim_int(tensor.reshape(-1), 0, dtype=dtype)


def _of_all_elements(op: OpOverload, tensor: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is not None or not tensor.numel():
        return NotImplemented
    return op(tensor.reshape(-1), 0).reshape([1] * tensor.ndim * keepdim)


_OWN |= {op: functools.partial(_of_all_elements, op) for op in (aten.argmax.default, aten.argmin.default)}

_SINGLE_NAMES = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def for_each(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Decomposes a `_foreach_` op, in place or not, into one op for each tensor."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    stem = name.removesuffix("_")
    single = getattr(aten, _SINGLE_NAMES.get(stem, stem) + name[len(stem) :], None)
    named = {**dict(zip((arg.name for arg in schema(op).arguments), args, strict=False)), **kwargs}
    if single is None or isinstance(named.get("scalars"), torch.Tensor):
        return NotImplemented
    results = []
    for i in range(max(len(arg) for arg in args if isinstance(arg, list | tuple))):
        row_arguments = {key: arg[i] if isinstance(arg, list | tuple) else arg for key, arg in named.items()}
        keywords = {key: row_arguments.pop(key) for key in ("alpha", "value", "dtype") if key in row_arguments}
        if stem in ("addcmul", "addcdiv") and "scalars" in row_arguments:
            keywords["value"] = row_arguments.pop("scalars")
        results.append(single(*row_arguments.values(), **keywords))
    return results if schema(op).returns else None
