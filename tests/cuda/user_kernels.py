"""Triton kernels as users write and call them."""

import torch
import triton
import triton.language as tl

import fxshard


@triton.JITFunction  # Under the interpreter, `triton.jit` would make something that Dynamo does not trace.
def scale_rows(source, target, row_stride, factor, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    # It depends on the row's number, and so is wrong on a shard.
    tl.store(target + row * WIDTH + columns, tl.load(source + row * row_stride + columns) * factor + row)


@triton.JITFunction
def triple(source, target, elements, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 3 * tl.load(source + places, places < elements), places < elements)


def scaled(x, factor=2.0):
    result = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    scale_rows[(len(x),)](x, result, x.stride(0), factor, WIDTH=x.shape[1])
    return result


def tripled(x, wrap=lambda kernel: kernel):
    x = x.contiguous()
    result = torch.empty_like(x)
    wrap(triple)[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, result, x.numel(), BLOCK=64)
    return result


def triple_in_place(x):
    triple[(triton.cdiv(x.numel(), 64),)](x, x, x.numel(), BLOCK=64)


class Triple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return tripled(x)

    @staticmethod
    def backward(ctx, gradient):
        return tripled(gradient)


def _define(name):
    @torch.library.triton_op(f"tests::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return tripled(x, torch.library.wrap_triton)

    op.register_autograd(lambda ctx, gradient: op(gradient))
    return op


triple_op, triple_op_with_rule = _define("triple"), _define("triple_with_rule")
fxshard.register_rule(triple_op_with_rule, "... -> ...")
