"""The decompositions under which a rank's graph is traced for Inductor: its own, and a few that are faster on CPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.inductor import inductor_decompositions, materialised
from fxshard._torch.numbers import hint
from fxshard.lowering.cpu import decoding
from fxshard.lowering.cpu.halo_cat import for_thin_rim
from fxshard.lowering.passes.checking import Faster, is_same_op

aten = torch.ops.aten
_SMALLEST_MATRIX_BYTES = 1 << 16
_LARGEST_HEAD_BYTES = 256 << 10  # Of values. The generated loop passes over them several times.
# A core keeps more reads in flight if one loop follows several stretches of memory. Each adds to the time to compile.
_STRETCHES, _SMALLEST_STRETCH_BYTES = 8, 32 << 10


def fusing_decompositions() -> dict[Any, Callable[..., Any]]:
    table = inductor_decompositions()

    def ahead_of(op: Any, find: Callable[..., Faster | None]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            if (faster := find(*args, **kwargs)) is not None and is_same_op(op, faster, args, kwargs):
                return faster.run(*args, **kwargs)
            return table[op](*args, **kwargs) if op in table else NotImplemented

        return decompose

    ours = {
        aten.cat.default: for_thin_rim,
        aten.mm.default: _for_one_row,
        aten.addmm.default: _for_one_biased_row,
        aten._scaled_dot_product_flash_attention_for_cpu.default: _for_one_query,
    }
    return {**table, **{op: ahead_of(op, find) for op, find in ours.items()}}  # type: ignore[arg-type]


def _for_one_row(row: torch.Tensor, matrix: torch.Tensor) -> Faster | None:
    if not all(isinstance(size, int) for size in (*matrix.shape, matrix.stride(0))):
        return None  # Where sizes change, the tests below would become guards.
    if matrix.stride(0) != 1 or matrix.nbytes < _SMALLEST_MATRIX_BYTES or row.device.type != "cpu":
        return None
    if not isinstance(rows := row.shape[0], int):
        return Faster(_thin_product) if hint(rows) <= decoding.MOST_ROWS and row.dtype in decoding.DTYPES else None
    if rows != 1 or row.dtype != torch.float32:
        return None
    return Faster(_row_product, (_STRETCHES if matrix.nbytes >= _STRETCHES * _SMALLEST_STRETCH_BYTES else 1,))


def _row_product(stretches: int, row: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Multiplies one row by a matrix, as in decoding. A generated reduction fuses with its neighbours, unlike BLAS."""
    row = materialised(row)  # Fusion would otherwise compute it again for each column.
    return torch.cat([(row * stretch).sum(1) for stretch in matrix.t().chunk(stretches)]).unsqueeze(0)


def _for_one_biased_row(bias: torch.Tensor, row: torch.Tensor, matrix: torch.Tensor, **scales: Any) -> Faster | None:
    product = _for_one_row(row, matrix) if all(scale == 1 for scale in scales.values()) else None
    if product is not None and product.function is _thin_product:
        is_row = bias.ndim == 1 and isinstance(bias.shape[0], int) and bias.shape[0] == matrix.shape[1]
        return Faster(_biased_thin_product) if is_row else None
    return product and product._replace(function=_biased_row_product)


def _thin_product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Multiplies a changing number of rows that was small when the graph was planned, as in batched decoding."""
    return decoding.thin_product(rows, matrix.t(), None)


def _biased_thin_product(bias: torch.Tensor, rows: torch.Tensor, matrix: torch.Tensor, **_: Any) -> torch.Tensor:
    return decoding.thin_product(rows, matrix.t(), bias)


def _biased_row_product(stretches: int, bias: torch.Tensor, *factors: torch.Tensor, **_: Any) -> torch.Tensor:
    return _row_product(stretches, *factors) + bias


def _for_one_query(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Faster | None:
    if not all(isinstance(size, int) for size in (*query.shape, *value.shape)) or query.dtype != torch.float32:
        return None
    (batch, heads, queries, width), (_, groups, keys, _) = query.shape, value.shape  # type: ignore[assignment]
    if queries != 1 or dropout_p or is_causal or not 0 < keys * width * value.itemsize <= _LARGEST_HEAD_BYTES:
        return None
    is_plain = batch * heads * groups and len(value) == batch
    return Faster(_attention_of_one_query, kept=(heads, groups)) if is_plain else None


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
    """Computes attention for one query, as in decoding. It fuses, so shared keys and values are not copied."""
    (batch, heads, _, width), (_, groups, keys, _) = query.shape, value.shape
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
