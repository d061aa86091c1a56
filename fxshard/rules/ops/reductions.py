"""Ops that reduce dims, or work along some dims and treat the others alike."""

from __future__ import annotations

import math
from typing import Any

import torch

from fxshard.ir.graph import Call
from fxshard.layout import SUM, Partial
from fxshard.rules.factors import Factor, NoRule, all_but, labelled, linear
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten, prims = torch.ops.aten, torch.ops.prims


def _named_dims(call: Call) -> list[int]:
    """Returns the dims that a call works along. Naming none means all."""
    ndim = call.inputs[0].ndim
    dims = next((call.arg(name) for name in ("dim", "dims") if call.has(name)), None)
    if dims is None or (dims == [] and call.op not in (aten.any.dims, prims.sum.default)):
        return list(range(ndim))
    return [dim % max(ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def _kept(call: Call) -> list[int | None]:
    labels = all_but(call.inputs[0].ndim, _named_dims(call))
    return labels if call.outputs[0].ndim == len(labels) else [label for label in labels if label is not None]


def _reduction(call: Call, kind: Partial) -> list[Factor]:
    return labelled(call, [range(call.inputs[0].ndim)], [_kept(call)], kind)


@rule(aten.sum.default, aten.sum.dim_IntList, prims.sum)
def total(call: Call) -> list[Factor]:
    return _reduction(call, SUM) + (linear(call) if call.inputs[0].dtype == call.outputs[0].dtype else [])


def _local_histogram(call: LocalCall) -> torch.Tensor:
    return call.run() if call.arg("self").numel() else call.filled()


@rule(aten.histc.default, local=_local_histogram)
def histogram(call: Call) -> list[Factor]:
    if call.arg("min") == call.arg("max"):
        raise NoRule("its bins depend on the smallest and the largest element")
    return labelled(call, [range(call.inputs[0].ndim)], [[None]])


def _local_extremum(call: LocalCall) -> torch.Tensor:
    if call.arg("self").numel() or 0 in call.whole.inputs[0].shape:
        return call.run()
    dtype, highest = call.whole.outputs[0].dtype, call.whole.op in (aten.amin.default, aten.min.default)
    neutral: Any = highest
    if dtype.is_floating_point:
        neutral = math.inf if highest else -math.inf
    elif dtype != torch.bool:
        neutral = torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min
    return call.filled(neutral)


@rule(aten.any.default, aten.any.dim, aten.any.dims)
@rule(aten.amax.default, aten.max.default, local=_local_extremum)
def maximum(call: Call) -> list[Factor]:
    return _reduction(call, Partial("max"))


@rule(aten.amin.default, aten.min.default, local=_local_extremum)
def minimum(call: Call) -> list[Factor]:
    return _reduction(call, Partial("min"))


@rule(
    aten.median.dim, aten.nanmedian.dim, aten.mode.default, aten.kthvalue.default, aten.sort.default, aten.sort.stable
)
def along_whole_dims(call: Call) -> list[Factor]:
    return labelled(call, [all_but(call.inputs[0].ndim, _named_dims(call))], [_kept(call)] * len(call.outputs))


linear_in("self", aten.sum.default, aten.sum.dim_IntList)
linear_in("inp", prims.sum.default)
