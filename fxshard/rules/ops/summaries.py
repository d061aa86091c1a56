"""Ops along a dim for which ranks need only a summary of each other's parts: scans, products and the best elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, ranges
from fxshard.layout.local import index_tensor
from fxshard.rules.factors import Along, Factor
from fxshard.rules.index_maps import FEW_RUNS
from fxshard.rules.linearity import linear_in
from fxshard.rules.ops.reductions import along_whole_dims
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten

_JOINS: dict[Any, Any] = {
    aten.cumsum.default: torch.add,
    aten.cumprod.default: torch.mul,
    aten.logcumsumexp.default: torch.logaddexp,
}
_PAIR_BYTES = 16  # A value and its index.


def _split_dim(call: LocalCall) -> int | None:
    dim, ndim = call.arg("dim"), call.arg("self").ndim
    return dim % ndim if dim is not None and ndim and call.layout("self").splits(dim % ndim) else None


def _has_no_lanes(tensor: torch.Tensor, dim: int) -> bool:
    """Returns whether a shard has no lanes. That holds for all ranks that share them, so none waits for the others."""
    return 0 in (*tensor.shape[:dim], *tensor.shape[dim + 1 :])


def _widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Widens a tensor to the dtype in which the kernels accumulate."""
    return tensor.to(dtype).to(torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64))


def _pairs(values: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Packs values and indices into one tensor, of a dtype that holds both exactly."""
    dtype = torch.float64 if values.is_floating_point() else torch.int64
    return torch.stack([values.to(dtype), indices.to(dtype)])


def _padded(parts: Sequence[torch.Tensor], like: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    missing = length - sum(part.shape[dim] for part in parts)
    return torch.cat([*parts, like.new_zeros([*like.shape[:dim], missing, *like.shape[dim + 1 :]])], dim)


def _local_scan(call: LocalCall) -> Any:
    if (dim := _split_dim(call)) is None:
        return call.run()
    tensor, op, dtype = call.arg("self"), call.whole.op, call.whole.outputs[0].dtype
    if _has_no_lanes(tensor, dim):
        return call.all_filled()
    held, wide, has_indices = call.held("self", dim), _widened(tensor, dtype), op not in _JOINS
    scans = [op(wide.narrow(dim, ranges.count_below(held, a), b - a), dim) for a, b in held]
    scans = [(s[0], s[1] + run[0]) if has_indices else (s,) for s, run in zip(scans, held, strict=True)]

    def stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return _pairs(parts[0], parts[-1]) if has_indices else parts[0].unsqueeze(0)

    ends = [stacked([part.narrow(dim, -1, 1) for part in scan]) for scan in scans]
    most = max(map(len, call.all_held(dim)))
    shared = call.from_peers(_padded(ends, stacked([wide.narrow(dim, 0, 0)]), dim + 1, most), dim)
    totals = {run: part.narrow(dim + 1, index, 1) for runs, part in shared for index, run in enumerate(runs)}
    order = sorted(totals)
    joined = torch.cat([totals[run] for run in order], dim + 1)
    prefixes = op(joined[0], dim)

    results = []
    for run, scan in zip(held, scans, strict=True):
        if (previous := order.index(run) - 1) < 0:
            results.append(scan)
        elif has_indices:
            best, best_index = (part.narrow(dim, previous, 1) for part in prefixes)
            best, index = best.to(wide.dtype), joined[1].gather(dim, best_index).long()
            is_new = (scan[0] >= best if op == aten.cummax.default else scan[0] <= best) | scan[0].isnan()
            results.append((torch.where(is_new, scan[0], best), torch.where(is_new, scan[1], index)))
        else:
            results.append((_JOINS[op](prefixes.narrow(dim, previous, 1), scan[0]),))
    if not results:
        return call.all_filled()
    values, *indices = (torch.cat(parts, dim) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True))
    return (values.to(dtype) if call.local.op == op else tensor.copy_(values)), *indices


def _local_product(call: LocalCall) -> Any:
    if (dim := _split_dim(call)) is None:
        return call.run()
    tensor, dtype = call.arg("self"), call.whole.outputs[0].dtype
    if _has_no_lanes(tensor, dim):
        return call.all_filled()
    shared = call.from_peers(_widened(tensor, dtype).prod(dim, keepdim=True), dim)
    return torch.cat([part for _, part in shared], dim).prod(dim, call.arg("keepdim")).to(dtype)


def _local_best(call: LocalCall) -> Any:
    if (dim := _split_dim(call)) is None:
        return call.run()
    tensor, op, held = call.arg("self"), call.whole.op, call.held("self", dim)
    if _has_no_lanes(tensor, dim):
        return call.all_filled()
    is_top = op == aten.topk.default
    count, is_largest = (call.arg("k"), call.arg("largest")) if is_top else (1, "max" in op.__name__)
    pairs = []
    if held:
        if is_top:
            values, places = tensor.topk(min(count, tensor.shape[dim]), dim, is_largest)
        else:
            values, places = (torch.max if is_largest else torch.min)(tensor, dim, keepdim=True)
        indices = places + held[0][0] if len(held) == 1 else aten.index(index_tensor(held, tensor.device), [places])
        pairs = [_pairs(values, indices)]
    nothing = tensor.narrow(dim, 0, 0)
    shared = call.from_peers(_padded(pairs, _pairs(nothing, nothing), dim + 1, count), dim)
    values, indices = torch.cat([p.narrow(dim + 1, 0, min(count, ranges.count(runs))) for runs, p in shared], dim + 1)

    if is_top:
        places = values.topk(count, dim, is_largest)[1]
    else:  # The first of the best, where NaN beats everything.
        is_best = (values == (torch.amax if is_largest else torch.amin)(values, dim, keepdim=True)) | values.isnan()
        places = torch.where(is_best, indices, call.layout("self").shape[dim]).argmin(dim, keepdim=True)
    results = values.gather(dim, places).to(tensor.dtype), indices.gather(dim, places).long()
    return [result.reshape(call.output_shape()) for result in results[-len(call.whole.outputs) :]]


def _summarised(call: Call, summary_bytes: int, is_scan: bool = False) -> list[Factor]:
    tensor, factors = call.inputs[0], along_whole_dims(call)
    if not tensor.ndim or call.arg("dim") is None or not summary_bytes:
        return factors
    dim = call.arg("dim") % tensor.ndim
    made = (Along(dim) if is_scan else REPLICATE,) * len(call.outputs)
    factor = Factor(tensor.shape[dim], (Along(dim),), made, summary_bytes=summary_bytes)
    return [*factors, dataclasses.replace(factor, most_runs=FEW_RUNS) if is_scan else factor]


@rule(*_JOINS, aten.cummax.default, aten.cummin.default, local=_local_scan)
def scan(call: Call) -> list[Factor]:
    return _summarised(call, max(4, call.outputs[0].dtype.itemsize) if call.op in _JOINS else _PAIR_BYTES, is_scan=True)


@rule(aten.prod.dim_int, local=_local_product)
def product(call: Call) -> list[Factor]:
    return _summarised(call, max(4, call.outputs[0].dtype.itemsize))


@rule(aten.argmax, aten.argmin, aten.max.dim, aten.min.dim, aten.topk.default, local=_local_best)
def best(call: Call) -> list[Factor]:
    if call.op != aten.topk.default:
        return _summarised(call, _PAIR_BYTES)
    # Unsorted, its order would differ from eager's.
    return _summarised(call, _PAIR_BYTES * call.arg("k")) if call.arg("sorted") else along_whole_dims(call)


linear_in("self", aten.cumsum.default)
