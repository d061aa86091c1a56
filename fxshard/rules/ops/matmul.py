"""Matrix products."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from fxshard.ir.graph import Call, map_leaves
from fxshard.layout import REPLICATE, SUM
from fxshard.rules.factors import Along, Factor, NoRule, digit, einsum, labelled
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten
SCALED = [getattr(aten, name).default for name in ("_scaled_mm", "_scaled_mm_v2") if hasattr(aten, name)]
_SCALED_LABELS = {"self": "mk", "mat2": "kn", "bias": "n"}
_SCALED_ALIGNMENT = 16  # cuBLAS needs it of k and n.
_INT4_TILE = 64  # The most columns that any kernel packs together.


def _flops(call: Call) -> float:
    return 2.0 * math.prod(call.outputs[0].shape) * call.inputs[-2].shape[-1]


@rule(aten.mm.default, flops=_flops)
def mm(call: Call) -> list[Factor]:
    return einsum(call, "m k, k n -> m n")


@rule(aten.bmm.default, flops=_flops)
def bmm(call: Call) -> list[Factor]:
    return einsum(call, "b m k, b k n -> b m n")


@rule(aten.addmm.default, flops=_flops)
def addmm(call: Call) -> list[Factor]:
    return einsum(call, "m n, m k, k n -> m n", added=[0])


def _unless_empty(call: LocalCall) -> Any:
    is_empty = 0 in call.output_shape() or not call.arg("self").numel()
    return (
        call.filled()
        if is_empty
        else call.run(**{name: call.arg(name).contiguous() for name in call.whole.input_names})
    )


def _scaled_flops(call: Call) -> float:
    return 2.0 * math.prod(call.outputs[0].shape) * call.inputs[0].shape[1]


def _local_scaled(call: LocalCall) -> Any:
    """Runs the scaled matmul, whose kernels take the first matrix by rows and the second by columns."""
    if not call.arg("self").numel():
        return (
            call.filled()
            if call.arg("bias") is None
            else call.filled().add(call.arg("bias")).to(call.whole.outputs[0].dtype)
        )
    scales = {
        name: map_leaves(torch.Tensor, torch.Tensor.contiguous, call.arg(name)) for name in ("scale_a", "scale_b")
    }
    return call.run(self=call.arg("self").contiguous(), mat2=call.arg("mat2").t().contiguous().t(), **scales)


@rule(*SCALED, local=_local_scaled, flops=_scaled_flops)
def scaled_mm(call: Call) -> list[Factor]:
    """Splits a float8 matmul with one scale for each matrix, or for each row of the first and column of the second."""
    (rows, _), (_, columns) = call.inputs[0].shape, call.inputs[1].shape
    by_lines = {"scale_a": ((rows, 1), "m"), "scale_b": ((1, columns), "n")}
    labels: list[Any] = []
    for name, value in zip(call.input_names, call.inputs, strict=True):
        if name in _SCALED_LABELS or math.prod(value.shape) == 1:
            labels.append(_SCALED_LABELS.get(name, ""))
        elif name in by_lines and value.shape == by_lines[name][0] and value.dtype == torch.float32:
            labels.append([by_lines[name][1] if size > 1 else None for size in value.shape])
        else:
            raise NoRule("its scales are for blocks")
    if call.inputs[0].shape[1] != call.inputs[1].shape[0] or call.inputs[0].dtype == torch.float4_e2m1fn_x2:
        raise NoRule("its elements are packed")
    added = [position for position, name in enumerate(call.input_names) if name == "bias"]
    factors = labelled(call, labels, ["mn"], added=added)
    factors = [factor for factor in factors if SUM not in factor.outputs or "scale_result" not in call.input_names]
    return [factor if factor.outputs == (Along(0),) else _in_aligned_blocks(factor) for factor in factors]


def _in_aligned_blocks(factor: Factor) -> Factor:
    if factor.size % _SCALED_ALIGNMENT:
        return factor
    blocks = factor.size // _SCALED_ALIGNMENT
    inputs, outputs = (
        tuple(digit(use.dim, 1, blocks, _SCALED_ALIGNMENT) if isinstance(use, Along) else use for use in uses)
        for uses in (factor.inputs, factor.outputs)
    )
    return dataclasses.replace(factor, size=blocks, inputs=inputs, outputs=outputs)


@rule(aten._int_mm.default, local=lambda call: call.filled() if 0 in call.output_shape() else call.run(), flops=_flops)
def int_mm(call: Call) -> list[Factor]:
    """Splits a product of bytes by columns alone, since CUDA's kernel needs more than 16 rows."""
    return [_in_aligned_blocks(factor) for factor in labelled(call, [(), "n"], ["n"])]


@rule(
    aten._weight_int4pack_mm.default, aten._weight_int4pack_mm_for_cpu.default, local=_unless_empty, flops=_scaled_flops
)
def int4_mm(call: Call) -> list[Factor]:
    """Splits a product with packed 4-bit weights by rows, or between the tiles in which its columns are interleaved."""
    columns, packed = call.outputs[0].shape[1], call.inputs[1].shape[0]
    factors, tiles = labelled(call, [("m", None), (), ()], [("m", None)]), columns // _INT4_TILE
    if not columns % _INT4_TILE:
        uses = (digit(0, 1, tiles, packed // tiles), along := digit(1, 1, tiles, _INT4_TILE))
        factors.append(Factor(tiles, (REPLICATE, *uses), (along,)))
    return factors


linear_in("self | mat2", aten.mm.default, aten.bmm.default)
linear_in("self mat1 | self mat2", aten.addmm.default)
