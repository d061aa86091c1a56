"""Ops that work on whole matrices, signals or images, and treat all of a batch alike."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from fxshard.ir.geometry import dense_strides, same_strides
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, SUM
from fxshard.rules.factors import Along, Factor, NoRule, all_but, labelled
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten

# For each input and for each result, how many of its last dims belong to one problem.
_OWN_DIMS = {
    aten._cdist_backward.default: ("2222", "2"),
    aten._cdist_forward.default: ("22", "2"),
    aten._linalg_det.default: ("2", "021"),
    aten._linalg_eigh.default: ("2", "12"),
    aten._linalg_slogdet.default: ("2", "0021"),
    aten._linalg_solve_ex.default: ("22", "2210"),
    aten._linalg_svd.default: ("2", "212"),
    aten.cholesky_inverse.default: ("2", "2"),
    aten.cholesky_solve.default: ("22", "2"),
    aten.geqrf.default: ("2", "21"),
    aten.linalg_cholesky_ex.default: ("2", "20"),
    aten.linalg_eig.default: ("2", "12"),
    aten.linalg_householder_product.default: ("21", "2"),
    aten.linalg_inv_ex.default: ("2", "20"),
    aten.linalg_ldl_factor_ex.default: ("2", "210"),
    aten.linalg_ldl_solve.default: ("212", "2"),
    aten.linalg_lu.default: ("2", "222"),
    aten.linalg_lu_factor_ex.default: ("2", "210"),
    aten.linalg_lu_solve.default: ("212", "2"),
    aten.linalg_matrix_exp.default: ("2", "2"),
    aten.linalg_pinv.atol_rtol_tensor: ("200", "2"),
    aten.linalg_qr.default: ("2", "22"),
    aten.linalg_solve_triangular.default: ("22", "2"),
    aten.lu_unpack.default: ("21", "222"),
    aten.ormqr.default: ("212", "2"),
    aten.triangular_solve.default: ("22", "22"),
}
_MAY_TRANSPOSE = (aten._linalg_det.default, aten._linalg_slogdet.default, aten._linalg_solve_ex.default)


def _local_matrices(call: LocalCall) -> Any:
    """Runs the op in eager's memory order. Some factor a transpose, and their gradients count on that."""
    if call.whole.op not in _MAY_TRANSPOSE:
        return call.run()
    shape, matrices = call.whole.inputs[0].shape, call.arg("A")
    is_contiguous = same_strides(shape, call.whole.input_strides[0], dense_strides(shape))
    return call.run(A=matrices.contiguous() if is_contiguous else matrices.mT.contiguous().mT)


@rule(*_OWN_DIMS, local=_local_matrices)
def matrices(call: Call) -> list[Factor]:
    if call.has("check_errors") and call.arg("check_errors"):
        raise NoRule("every rank has to see its error")
    of_inputs, of_results = _OWN_DIMS[call.overload]
    if call.op == aten._linalg_solve_ex.default and call.inputs[0].ndim != call.inputs[1].ndim:
        if call.inputs[1].shape != call.inputs[0].shape[:-1]:
            raise NoRule("a shard's shape could turn its matrices into vectors")
        of_inputs, of_results = "21", "1210"

    def labels(value: Value, role: str) -> list[Hashable]:
        return [*range(int(role) - value.ndim, 0), *[None] * int(role)] if value.nbytes else []

    inputs = [labels(value, role) for value, role in zip(call.inputs, of_inputs, strict=False)]
    outputs = [labels(value, of_results[slot]) for value, slot in zip(call.outputs, call.slots, strict=True)]
    return labelled(call, inputs, outputs, REPLICATE)


@rule(aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default)
def signals(call: Call) -> list[Factor]:
    labels = all_but(call.inputs[0].ndim, call.arg("dim"))
    return labelled(call, [labels], [labels])


@rule(
    aten.grid_sampler_2d.default, aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d.default,
    aten.grid_sampler_3d_backward.default,
)  # fmt: skip
def samples(call: Call) -> list[Factor]:
    labels = ["batch", *[None] * (call.inputs[0].ndim - 1)]
    return labelled(call, [labels] * len(call.inputs), [labels] * len(call.outputs))


@rule(aten.bucketize.Tensor, aten.searchsorted.Tensor)
def search(call: Call) -> list[Factor]:
    dims = range(call.outputs[0].ndim)
    factors = labelled(call, [dims if name == "self" else [*dims[:-1], None] for name in call.input_names], [dims])
    if call.op == aten.bucketize.Tensor:  # A bucket's number is a count of boundaries.
        factors.append(Factor(call.inputs[1].shape[0], (REPLICATE, Along(0)), (SUM,)))
    return factors


linear_in("grad", aten._cdist_backward.default)
linear_in("grad_output", aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
