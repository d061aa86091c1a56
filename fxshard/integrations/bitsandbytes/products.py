"""What the 4-bit and 8-bit layers compute, as functions of plain tensors, and the rules that split their kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import bitsandbytes.functional as library
import torch
import torch.nn.functional as F

from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, SUM, Layout
from fxshard.layout.local import take
from fxshard.rules.factors import Along, Factor, NoRule, Use, digit, labelled
from fxshard.rules.registry import LocalCall, Scratch, rule

kernels = torch.ops.bitsandbytes
_REPACKED_ROWS = 32  # The library's kernel for CPUs with bfloat16 works on so many at a time.


def dequantized_4bit(codes: torch.Tensor, scales: torch.Tensor, form: Sequence[Any], dtype: torch.dtype) -> Any:
    """`form` is the weight's shape, its block size and its kind of codes."""
    return kernels.dequantize_4bit.default(codes, scales, form[1], form[2], form[0], dtype)


@torch.library.custom_op("fxshard::repacked_4bit", mutates_args=())
def _repacked_4bit(
    A: torch.Tensor, B: torch.Tensor, shapeB: Sequence[int], absmax: torch.Tensor, blocksize: int, quant_type: str
) -> torch.Tensor:
    """Runs the kernel for CPUs with bfloat16. The library repacks a weight for good, and this only for the call."""
    code = library.get_4bit_type(quant_type, device=A.device)
    state = library.QuantState(absmax.contiguous(), torch.Size(shapeB), code, blocksize, quant_type, A.dtype)
    packed, state = library._convert_weight_packed_for_cpu(B, state)
    return library.gemv_4bit(A.contiguous(), packed, state=state)


_repacked_4bit.register_fake(lambda A, B, shapeB, *_: A.new_empty(*A.shape[:-1], shapeB[0]))


class _Linear4bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, codes: Any, scales: Any, bias: Any, form: Any, dtype: torch.dtype) -> torch.Tensor:
        ctx.form, ctx.dtype, device = form, dtype, x.device.type
        ctx.save_for_backward(codes, scales)
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype:
            return F.linear(x, dequantized_4bit(codes, scales, form, x.dtype), bias)  # The kernel would hide the casts.
        return kernels.gemm_4bit.default(x, codes, form[0], scales, form[1], form[2], bias=bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        weight = dequantized_4bit(*ctx.saved_tensors, ctx.form, ctx.dtype).to(gradient.dtype)  # type: ignore[call-arg]
        of_x = gradient @ weight if ctx.needs_input_grad[0] else None
        return of_x, None, None, gradient if ctx.needs_input_grad[3] else None, None, None


@torch.compiler.allow_in_graph
def linear_4bit(x: Any, codes: Any, scales: Any, bias: Any, form: Any, dtype: torch.dtype, is_repacked: bool) -> Any:
    """Returns the product with a 4-bit weight that was quantized from `dtype`."""
    if not is_repacked:
        return _Linear4bit.apply(x, codes, scales, bias, form, dtype)
    product = _repacked_4bit(x, codes, form[0], scales, form[1], form[2])
    return product if bias is None else product + bias


def dequantized_8bit(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (codes.to(dtype) * (scales.unsqueeze(1) * (1 / 127))).to(dtype)


@torch.library.custom_op("fxshard::int8_product", mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
def _int8_product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    is_outlier: torch.Tensor,
    bias: torch.Tensor | None,
    threshold: float,
) -> torch.Tensor:
    """Runs LLM.int8() on some rows of a batch. `is_outlier` marks the columns that have an outlier in any row."""
    x, codes, scales = x.contiguous(), codes.contiguous(), scales.contiguous()
    x_codes, x_scales, _ = library.int8_vectorwise_quant(x.to(torch.float16, copy=True), threshold=threshold)
    if not threshold:
        return kernels.int8_scaled_mm.default(x_codes, codes, x_scales, scales, bias=bias, dtype=x.dtype)
    x_codes, columns = x_codes.masked_fill(is_outlier, 0), is_outlier.nonzero().view(-1)
    with torch.autocast(x.device.type, enabled=False):
        return kernels.int8_mixed_scaled_mm(x, x_codes, codes, x_scales, scales, columns, bias)[0]


_int8_product.register_fake(lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[0]))


class _Linear8bit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, codes: Any, scales: Any, bias: Any, threshold: float | None) -> torch.Tensor:
        ctx.dtype = x.dtype
        ctx.save_for_backward(codes, scales)
        if threshold is None:
            return F.linear(x, dequantized_8bit(codes, scales, x.dtype), bias)
        rows = x.reshape(-1, x.shape[-1])
        is_outlier = (rows.to(torch.float16).abs() >= threshold).any(0)
        return _int8_product(rows, codes, scales, is_outlier, bias, threshold).view(*x.shape[:-1], codes.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        weight = dequantized_8bit(*ctx.saved_tensors, ctx.dtype)  # type: ignore[call-arg]
        of_x = gradient.to(ctx.dtype) @ weight if ctx.needs_input_grad[0] else None
        return of_x, None, None, gradient if ctx.needs_input_grad[3] else None, None


@torch.compiler.allow_in_graph
def linear_8bit(x: Any, codes: Any, scales: Any, bias: Any, threshold: float | None) -> Any:
    """Returns the product with an 8-bit weight. Without a `threshold` for outliers, `x` is not quantized."""
    return _Linear8bit.apply(x, codes, scales, bias, threshold)


def _flat_factors(call: Call, codes: str, shape: Sequence[int], rows: int = 1) -> list[tuple[int, int, dict[str, Use]]]:
    """Lists the ways to cut flat codes and scales between blocks: a matrix's dim, the step along it, and their uses.

    The step along the first dim is a multiple of `rows`.
    """
    block, packed = call.arg("blocksize"), call.arg(codes)
    per_code = 2 * packed.dtype.itemsize
    if len(shape) != 2 or packed.shape[0] * per_code != math.prod(shape) or math.prod(shape) % block:
        return []
    (height, width), ways = shape, []

    def uses(outer: int, size: int, elements: int) -> dict[str, Use]:
        return {codes: digit(0, outer, size, elements // per_code), "absmax": digit(0, outer, size, elements // block)}

    if not height % (step := math.lcm(block // math.gcd(block, width), rows)):
        ways.append((0, step, uses(1, height // step, step * width)))
    if not width % block and rows == 1:
        ways.append((1, block, uses(height, width // block, block)))
    return ways


def _contiguous(call: LocalCall) -> dict[str, torch.Tensor]:
    return {name: call.arg(name).contiguous() for name in call.whole.input_names}


def _local_dequantized(call: LocalCall) -> torch.Tensor:
    shape = call.output_shape()
    return call.filled() if 0 in shape else call.run(**_contiguous(call), shape=shape)


@rule(kernels.dequantize_4bit.default, local=_local_dequantized)
def _dequantize_4bit(call: Call) -> list[Factor]:
    factors = []
    for dim, step, uses in _flat_factors(call, "A", shape := call.outputs[0].shape):
        size = shape[dim] // step
        factors.append(Factor(size, (uses["A"], uses["absmax"]), (digit(dim, 1, size, step),)))
    return factors


def _local_product(call: LocalCall) -> torch.Tensor:
    shape, bias = call.output_shape(), call.arg("bias") if "bias" in call.whole.input_names else 0
    if 0 in shape or not call.arg("A").numel():
        return call.filled() + bias
    return call.run(**_contiguous(call), shapeB=[shape[-1], call.arg("A").shape[-1]])


def _flops(call: Call) -> float:
    return 2.0 * math.prod(call.outputs[0].shape) * call.inputs[0].shape[-1]


def _dequantizing(call: Call, layouts: Sequence[Layout]) -> Scratch:
    """Returns the room for a rank's part of the weight, which the kernels dequantize unless there are few rows."""
    nbytes = layouts[1].largest_numel * 2 * call.inputs[1].dtype.itemsize * call.inputs[0].dtype.itemsize
    return Scratch(nbytes, 2 * nbytes, 1)


@rule(
    kernels.gemm_4bit.default,
    torch.ops.fxshard.repacked_4bit.default,
    local=_local_product,
    flops=_flops,
    scratch=_dequantizing,
)
def _product_4bit(call: Call) -> list[Factor]:
    if "absmax_8bit" in (names := call.input_names):
        raise NoRule("its scales are quantized too")
    last, shape = call.inputs[0].ndim - 1, call.arg("shapeB")
    factors = labelled(call, [[*range(last), None], *[()] * (len(names) - 1)], [[*range(last), None]])
    for dim, step, uses in _flat_factors(call, "B", shape, 1 if call.has("bias") else _REPACKED_ROWS):
        size = shape[dim] // step
        along = digit(last, 1, size, step)
        uses |= {"A": along, "bias": SUM} if dim else {"A": REPLICATE, "bias": digit(0, 1, size, step)}
        factors.append(Factor(size, tuple(uses[name] for name in names), (SUM if dim else along,)))
    return factors


def _local_blockwise(call: LocalCall) -> torch.Tensor:
    if not call.layout("A").splits(0):
        return call.run(**_contiguous(call))
    scales = call.arg("absmax")[:, None].expand(-1, call.arg("blocksize")).reshape(-1)
    return (call.arg("code")[call.arg("A").long()] * take(scales, 0, call.held("A", 0))).to(call.arg("dtype"))


@rule(kernels.dequantize_blockwise.default, local=_local_blockwise)
def _dequantize_blockwise(call: Call) -> list[Factor]:
    """Cuts a vector anywhere, since the scales of scales are few enough to stay whole."""
    if call.inputs[0].ndim != 1:
        raise NoRule("its codes are not flat")
    return [Factor(call.inputs[0].shape[0], (Along(0), REPLICATE, REPLICATE), (Along(0),))]


@rule(
    torch.ops.fxshard.int8_product.default,
    local=lambda call: call.filled() if 0 in call.output_shape() else call.run(),
    flops=_flops,
)
def _product_8bit(call: Call) -> list[Factor]:
    labels = [("m", None), ("n", None), "n", (), "n"]
    return labelled(call, labels[: len(call.inputs)], ["mn"])
