"""Hands float32 products to oneDNN on AMD's CPUs with AVX-512, where it is faster than MKL, which torch would call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard._torch.operators import onednn_convolution, onednn_linear
from fxshard._torch.pages import in_huge_pages
from fxshard.cost.model import FRESH_BYTES
from fxshard.lowering.passes.checking import is_same_as

aten = torch.ops.aten
_SMALLEST_SIDE, _LEAST_FLOPS = 16, 1 << 25  # Below these, the call costs more than it saves.
_COLUMNS_FOR_A_COPY = 256  # With fewer, transposing the left factor takes longer than oneDNN saves.
_BLOCK_BYTES, _LEAST_ROWS = 4 << 20, 128

_library = torch.library.Library("fxshard", "FRAGMENT")
_library.define(
    "product(Tensor left, Tensor right, Tensor? bias) -> Tensor", tags=(torch.Tag.needs_fixed_stride_order,)
)


@torch.library.impl(_library, "product", "CPU")
def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return (_way(left, right, bias) or _by_torch)(left, right, bias)  # Inductor promises only the order of the strides.


def _way(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> Callable[..., torch.Tensor] | None:
    """Returns how oneDNN can compute a product, if that pays.

    It wants dense rows on the left. A weight's gradient has dense columns there, so the smaller side is transposed.
    """
    (rows, depth), columns = left.shape, right.shape[1]
    is_row = bias is None or (bias.shape == right.shape[1:] and bias.is_contiguous())
    if not is_row or right.stride() not in ((columns, 1), (1, depth)):
        return None
    # It allocates the result itself, so a very large one would miss its huge pages.
    is_whole = rows * columns * left.itemsize < FRESH_BYTES and (left.is_contiguous() or left.nbytes <= _BLOCK_BYTES)
    by_rows, moved = _directly if is_whole else _in_blocks, (depth + rows) * columns
    if left.is_contiguous() or left.stride() != (1, rows):
        return by_rows if left.is_contiguous() else None
    if moved >= rows * depth:
        return by_rows if columns >= _COLUMNS_FOR_A_COPY else None
    if moved * left.itemsize <= 2 * _BLOCK_BYTES and bias is None:
        return _transposed
    return by_rows if columns >= 2 * _COLUMNS_FOR_A_COPY else None  # Blocks of a large matrix are slower to copy.


def _by_torch(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return left @ right if bias is None else torch.addmm(bias, left, right)


def _directly(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return onednn_linear(left.contiguous(), right.t(), bias)


def _transposed(left: torch.Tensor, right: torch.Tensor, bias: None) -> torch.Tensor:
    return _directly(right.t(), left.t(), bias).t().contiguous()


def _in_blocks(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Takes some rows at a time, since the plan has no room for a copy of them all."""
    rows = max(_LEAST_ROWS, _BLOCK_BYTES // left.itemsize // max(right.shape))
    result = in_huge_pages(left.new_empty((len(left), right.shape[1])))
    for block, target in zip(left.split(rows), result.split(rows), strict=True):
        target.copy_(_directly(block, right, bias))
    return result


@torch.library.register_fake("fxshard::product", lib=_library)
def _fake_product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


product = torch.ops.fxshard.product.default


def is_onednn_faster() -> bool:
    """Returns whether to use oneDNN. It goes by the kind of CPU and not by a timing, so that all ranks round alike."""
    has_both = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    return bool(has_both and torch.backends.mkldnn.enabled) and _is_amd_with_avx512()


@functools.cache
def _is_amd_with_avx512() -> bool:
    has_sse4a = bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD's CPUs have it.
    return has_sse4a and torch.backends.cpu.get_cpu_capability() == "AVX512"


def use_onednn(graph: Graph) -> None:
    for target in (aten.mm.default, aten.addmm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            operands: Any = (*node.args[1:], node.args[0]) if target == aten.addmm.default else (*node.args, None)
            if not node.kwargs and _gains(node, *(operand and operand.meta["val"] for operand in operands)):
                is_same = is_same_as([node], product, operands)
                node.target, node.args = (product, operands) if is_same else (node.target, node.args)
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        image, weight, bias, strides, padding, dilation, is_transposed, _, groups = list[Any](node.args)
        if not is_transposed and groups == 1 and _is_a_product(image.meta["val"], weight.meta["val"], node.meta["val"]):
            operands = (image, weight, bias, padding, strides, dilation, groups, "none", [], "")
            is_same = is_same_as([node], convolution := onednn_convolution(), operands)
            node.target, node.args = (convolution, operands) if is_same else (node.target, node.args)


def _is_a_product(image: torch.Tensor, weight: torch.Tensor, result: torch.Tensor) -> bool:
    """Returns whether a convolution is large and has a window of one pixel. On one thread torch gives those to MKL."""
    if not all(isinstance(n, int) for tensor in (image, weight) for n in (*tensor.shape, *tensor.stride())):
        return False
    is_large = min(weight.shape[:2]) >= _SMALLEST_SIDE and 2 * result.numel() * weight.shape[1] >= _LEAST_FLOPS
    has_order = min(image.shape[1:]) > 1  # Otherwise its strides would not tell the kernel that channels come last.
    return image.is_cpu and image.dtype == torch.float32 and weight.shape[2:] == (1, 1) and is_large and has_order


def _gains(node: Node, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> bool:
    tensors = [tensor for tensor in (left, right, bias, node.meta["val"]) if tensor is not None]
    # oneDNN generates code for each new shape.
    if not all(isinstance(n, int) for tensor in tensors for n in (*tensor.shape, *tensor.stride())):
        return False
    is_large = min(*left.shape, *right.shape) >= _SMALLEST_SIDE and 2 * len(left) * right.numel() >= _LEAST_FLOPS
    return left.is_cpu and left.dtype == torch.float32 and is_large and _way(left, right, bias) is not None
