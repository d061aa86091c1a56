"""Runs the kernels of decoding.cpp where they apply, and torch's own elsewhere."""

from __future__ import annotations

import ctypes
import functools
import logging
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

import torch

from fxshard._torch.operators import onednn_linear
from fxshard.distributed.transport.native import built
from fxshard.kernels import paged_attention as reference
from fxshard.lowering.cpu.products import is_onednn_faster

Tensor = torch.Tensor
DTYPES = (torch.float32, torch.bfloat16)
MOST_ROWS = 24  # Beyond these, it pays to pack the weight, as BLAS does.
_MOST_TOKENS = 16  # Of one request. Beyond these, it pays to gather its keys, and to attend by matrix products.
_FUNCTIONS = {
    "lanes": (c_int, ()),
    "product": (None, (*[c_void_p] * 4, *[c_int64] * 3, c_int)),
    "attention": (c_int, (c_void_p, c_float, c_int64, c_int)),
}
_Numbers = c_int64 * 15

_library = torch.library.Library("fxshard", "FRAGMENT")
_library.define("thin_product(Tensor left, Tensor weight, Tensor? bias) -> Tensor")


@functools.cache
def _kernels() -> ctypes.CDLL | None:
    try:
        return built(Path(__file__).with_name("decoding.cpp"), ["-march=native", "-ffp-contract=fast"], _FUNCTIONS)
    except OSError as error:
        logging.getLogger("fxshard").warning("Decoding is slower without fxshard's C++ kernels: %s", error)
        return None


def _thin_product(left: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`, for a number of rows that changes and is often small."""
    (rows, depth), columns, left = left.shape, weight.shape[0], left.contiguous()
    is_dense = rows > 0 and weight.is_contiguous() and (bias is None or bias.is_contiguous())
    if is_dense and rows <= MOST_ROWS and torch.get_num_threads() == 1 and (kernels := _kernels()) is not None:
        result, added = left.new_empty(rows, columns), None if bias is None else bias.data_ptr()
        kernels.product(
            left.data_ptr(), weight.data_ptr(), added, result.data_ptr(), rows, columns, depth, left.itemsize
        )
        return result
    # oneDNN generates code for each new shape, so it gets only the few that padding leaves.
    if is_dense and rows // (rows & -rows) < 16 and left.dtype == torch.float32 and is_onednn_faster():
        return onednn_linear(left, weight, bias)
    return torch.nn.functional.linear(left, weight, bias)


def _paged_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, rows: Tensor, spans: Tensor, scale: float
) -> Tensor:
    (tokens, heads, width), (slots, key_heads, value_width), dtype = query.shape, values.shape, query.dtype
    suits = dtype in DTYPES and dtype == key.dtype == value.dtype == keys.dtype == values.dtype and heads > 0
    suits = suits and rows.dtype == spans.dtype == torch.int32 and keys.is_contiguous() and values.is_contiguous()
    if not suits or (kernels := _kernels()) is None or (width | value_width) % kernels.lanes():
        return reference.paged_attention(query, key, value, keys, values, rows, spans, scale)
    tensors = query.contiguous(), key.contiguous(), value.contiguous(), keys, values, rows.contiguous()
    result, spans = query.new_empty(tokens, heads, value_width), spans.contiguous()
    sizes = tokens, heads, key_heads, width, value_width, slots, rows.shape[0]
    numbers = _Numbers(*map(Tensor.data_ptr, (*tensors, spans, result)), *sizes)
    if (skipped := kernels.attention(numbers, scale, _MOST_TOKENS, query.itemsize)) < 0:
        raise IndexError("paged_attention: a span or a row is out of bounds")
    for own in reference.requests(spans) if skipped else ():
        if own.stop - own.start > _MOST_TOKENS:
            result[own] = reference.attend_for_request(own, *tensors, spans, scale)
    return result


_library.impl("thin_product", _thin_product, "CPU")
_library.impl("paged_attention", _paged_attention, "CPU")
torch.library.register_fake(
    "fxshard::thin_product", lambda left, weight, _: left.new_empty(left.shape[0], weight.shape[0]), lib=_library
)
thin_product = torch.ops.fxshard.thin_product.default
