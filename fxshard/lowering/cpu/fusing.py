"""The decompositions under which a rank's graph is traced for Inductor: its own, and a few that are faster on CPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.inductor import inductor_decompositions, materialised
from fxshard.lowering.cpu.halo_cat import join_in_place

aten = torch.ops.aten
_SMALLEST_MATRIX_BYTES = 1 << 16
_LARGEST_HEAD_BYTES = 256 << 10  # Of values. The generated loop passes over them several times.
# A core keeps more reads in flight if one loop follows several stretches of memory. Each adds to the time to compile.
_STRETCHES, _SMALLEST_STRETCH_BYTES = 4, 1 << 20


def fusing_decompositions() -> dict[Any, Callable[..., Any]]:
    table = inductor_decompositions()

    def ahead_of(stock: Callable[..., Any] | None, custom: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = custom(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented and stock else result

        return decompose

    ours = {
        aten.cat.default: join_in_place,
        aten.mm.default: _row_product,
        aten.addmm.default: _biased_row_product,
        aten._scaled_dot_product_flash_attention_for_cpu.default: _attention_of_one_query,
    }
    return {**table, **{op: ahead_of(table.get(op), custom) for op, custom in ours.items()}}  # type: ignore[arg-type]


def _row_product(row: torch.Tensor, matrix: torch.Tensor) -> Any:
    """One row times a matrix, as in decoding. A generated reduction fuses with its neighbours, unlike a BLAS call."""
    sizes = (row.shape[0], *matrix.shape, matrix.stride(0))
    if not all(isinstance(size, int) for size in sizes):
        return NotImplemented  # Where sizes change, the tests below would become guards.
    is_streamed = row.shape[0] == 1 and matrix.stride(0) == 1 and matrix.nbytes >= _SMALLEST_MATRIX_BYTES
    if not is_streamed or row.device.type != "cpu" or row.dtype != torch.float32:
        return NotImplemented
    row = materialised(row)  # Fusion would otherwise compute it again for each column.
    stretches = _STRETCHES if matrix.nbytes >= _STRETCHES * _SMALLEST_STRETCH_BYTES else 1
    return torch.cat([(row * stretch).sum(1) for stretch in matrix.t().chunk(stretches)]).unsqueeze(0)


def _biased_row_product(bias: torch.Tensor, row: torch.Tensor, matrix: torch.Tensor, **scales: Any) -> Any:
    product = _row_product(row, matrix) if all(scale == 1 for scale in scales.values()) else NotImplemented
    return product if product is NotImplemented else product + bias


def _attention_of_one_query(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """As in decoding. It fuses with its neighbours, so keys and values that several heads share are not copied."""
    if not all(isinstance(size, int) for size in (*query.shape, *value.shape)) or query.dtype != torch.float32:
        return NotImplemented
    (batch, heads, queries, width), (_, groups, keys, _) = query.shape, value.shape
    if queries != 1 or dropout_p or is_causal or not 0 < keys * width * value.itemsize <= _LARGEST_HEAD_BYTES:
        return NotImplemented
    if not batch * heads * groups or len(value) != batch:
        return NotImplemented
    scores = (
        (materialised(query).view(batch, groups, -1, 1, width) * key[:, :, None]).sum(-1).view(batch, heads, 1, keys)
    )
    scores = scores * (width**-0.5 if scale is None else scale)
    scores = scores if attn_mask is None else scores + attn_mask
    # Where all keys are masked, the result and its log-sum-exp are zero.
    peak = scores.amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0.0)
    weights = materialised((scores - peak).exp())
    mass = weights.sum(-1, keepdim=True)
    mass = mass.masked_fill(mass == 0, 1.0)
    total = (weights.view(batch, groups, -1, keys, 1) * value[:, :, None]).sum(-2).view(batch, heads, 1, -1)
    return total / mass, (peak + mass.log()).squeeze(-1)
