"""The decompositions under which a rank's graph is traced for Inductor: its own, and a few that are faster on CPUs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.inductor import inductor_decompositions, materialised
from fxshard.lowering.cpu.halo_cat import join_in_place

aten = torch.ops.aten
_SMALLEST_MATRIX_BYTES = 1 << 16
# A core keeps more reads in flight if one loop follows several stretches of memory. Each adds to the time to compile.
_STRETCHES, _SMALLEST_STRETCH_BYTES = 4, 1 << 20


def fusing_decompositions() -> dict[Any, Callable[..., Any]]:
    table = inductor_decompositions()

    def ahead_of(stock: Callable[..., Any] | None, custom: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = custom(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented and stock else result

        return decompose

    ours = {aten.cat.default: join_in_place, aten.mm.default: _row_product, aten.addmm.default: _biased_row_product}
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
