"""Ops that take or fill windows of a dim. A window stays on the ranks that hold that part of the larger tensor."""

from __future__ import annotations

import itertools

import torch

from fxshard._torch.numbers import window_of
from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, ranges
from fxshard.layout.local import put, take
from fxshard.rules.factors import Along, Factor, NoRule, Use, all_but, labelled, linear, window
from fxshard.rules.index_maps import Mirror, Reach, Window
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten, prims = torch.ops.aten, torch.ops.prims


def sliced_window(call: Call) -> tuple[int, Window]:
    whole = call.inputs[0]
    dim = call.arg("dim") % whole.ndim
    start, length = window_of(whole.shape[dim], call.arg("start"), call.arg("end"), call.arg("step"))
    return dim, Window(start, call.arg("step"), length)


def _local_slice(call: LocalCall) -> torch.Tensor:
    dim, chosen = sliced_window(call.whole)
    if not call.layout("self").splits(dim):
        return call.run()
    return take(call.arg("self"), dim, chosen.positions(call.held("self", dim)))


@rule(aten.slice.Tensor, local=_local_slice, is_view=True)
def slice_(call: Call) -> list[Factor]:
    dim, chosen = sliced_window(call)
    size, others = call.inputs[0].shape[dim], all_but(call.inputs[0].ndim, [dim])
    part = window(dim, size, chosen.start, chosen.length, chosen.step)
    return [*labelled(call, [others], [others]), Factor(size, (Along(dim),), (part,)), *linear(call)]


def _local_slice_scatter(call: LocalCall) -> torch.Tensor:
    dim, chosen = sliced_window(call.whole)
    if not call.layout("self").splits(dim):
        return call.run()
    return put(call.arg("self"), dim, chosen.positions(call.held("self", dim)), call.arg("src"))


@rule(aten.slice_scatter.default, local=_local_slice_scatter)
def slice_scatter(call: Call) -> list[Factor]:
    dim, chosen = sliced_window(call)
    size, others = call.inputs[0].shape[dim], all_but(call.inputs[0].ndim, [dim])
    part = window(dim, size, chosen.start, chosen.length, chosen.step)
    return [*labelled(call, [others, others], [others]), Factor(size, (Along(dim), part), (Along(dim),)), *linear(call)]


@rule(aten.cat.default)
def cat(call: Call) -> list[Factor]:
    (joined,) = call.outputs
    dim = call.arg("dim") % joined.ndim
    others = all_but(joined.ndim, [dim])
    # A 1-D empty tensor may be joined to anything.
    fits = [value.ndim == joined.ndim for value in call.inputs]
    lengths = [value.shape[dim] if fit else 0 for value, fit in zip(call.inputs, fits, strict=True)]
    starts = itertools.accumulate(lengths, initial=0)
    pieces: list[Use] = [
        window(dim, joined.shape[dim], start, length) if length else REPLICATE
        for start, length in zip(starts, lengths, strict=False)
    ]
    shared = labelled(call, [others if fit else () for fit in fits], [others])
    same_type = all(value.dtype == joined.dtype for value in call.inputs)
    return [*shared, Factor(joined.shape[dim], tuple(pieces), (Along(dim),)), *(linear(call) if same_type else [])]


def _padding(call: Call) -> dict[int, tuple[int, int]]:
    pad, ndim = call.arg("pad"), call.inputs[0].ndim
    return {ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}


def _local_pad(call: LocalCall) -> torch.Tensor:
    pad = []
    for dim, (before, after) in _padding(call.whole).items():
        if call.output_layouts[0].splits(dim):
            held = call.output_held(dim)
            before = ranges.count_below(held, before)
            after = ranges.count(held) - before - call.arg("self").shape[dim]
        pad += [before, after]
    return call.run(pad=pad) if call.arg("self").numel() else call.filled(call.arg("value"))


@rule(aten.constant_pad_nd.default, local=_local_pad)
def constant_pad(call: Call) -> list[Factor]:
    (inner,), (outer,) = call.inputs, call.outputs
    padding, factors = _padding(call), []
    for dim, size in enumerate(outer.shape):
        before, after = padding.get(dim, (0, 0))
        if min(before, after) >= 0:
            reach = Reach(size, inner.shape[dim], -before, -before) if before or after else None
            factors.append(Factor(size, (Along(dim, reach) if inner.shape[dim] else REPLICATE,), (Along(dim),)))
    if outer.ndim and not factors:
        raise NoRule("it crops every dim")
    return factors


@rule(aten.flip.default, prims.rev.default)
def flip(call: Call) -> list[Factor]:
    shape = call.inputs[0].shape
    flipped = {dim % max(len(shape), 1) for dim in call.arg("dims")}
    return [
        Factor(size, (Along(dim),), (Along(dim, Mirror(size) if dim in flipped else None),))
        for dim, size in enumerate(shape)
    ]


linear_in("self", aten.slice.Tensor, aten.flip.default)
linear_in("a", prims.rev.default)
linear_in("self src", aten.slice_scatter.default)
linear_in("self value", aten.constant_pad_nd.default)
linear_in("tensors", aten.cat.default)
