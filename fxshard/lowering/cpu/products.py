"""Hands float32 products to oneDNN on AMD's CPUs with AVX-512, where it is faster than MKL, which torch would call."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from fxshard._torch.operators import onednn_linear
from fxshard.cost.model import FRESH_BYTES
from fxshard.lowering.passes.checking import is_same_as

aten = torch.ops.aten
_SMALLEST_SIDE, _LEAST_FLOPS = 16, 1 << 25  # Below these, the call costs more than it saves.

_library = torch.library.Library("fxshard", "FRAGMENT")
_library.define(
    "product(Tensor left, Tensor right, Tensor? bias) -> Tensor", tags=(torch.Tag.needs_fixed_stride_order,)
)


@torch.library.impl(_library, "product", "CPU")
def _product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if _needs_no_copy(left, right, bias):  # Inductor promises only the order of the strides.
        return onednn_linear(left, right.t(), bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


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


def _gains(node: Node, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> bool:
    tensors = [tensor for tensor in (left, right, bias, node.meta["val"]) if tensor is not None]
    # oneDNN generates code for each new shape.
    if not all(isinstance(n, int) for tensor in tensors for n in (*tensor.shape, *tensor.stride())):
        return False
    is_large = min(*left.shape, *right.shape) >= _SMALLEST_SIDE and 2 * len(left) * right.numel() >= _LEAST_FLOPS
    # It allocates the result itself, so a very large one would miss its huge pages.
    is_sized = is_large and node.meta["val"].nbytes < FRESH_BYTES
    return left.is_cpu and left.dtype == torch.float32 and is_sized and _needs_no_copy(left, right, bias)


def _needs_no_copy(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> bool:
    is_row = bias is None or (bias.shape == right.shape[1:] and bias.is_contiguous())
    return is_row and left.is_contiguous() and right.stride() in ((right.shape[1], 1), (1, right.shape[0]))
