"""Ops that rearrange or repeat dims."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from fxshard._torch.numbers import gcd, hint, lcm, quotient, same
from fxshard.ir.graph import Call
from fxshard.rules.factors import Along, Factor, NoRule, all_but, digit, labelled, linear
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten


@rule(aten.permute.default, is_view=True)
def permute(call: Call) -> list[Factor]:
    ndim = call.inputs[0].ndim
    return labelled(call, [range(ndim)], [[dim % ndim for dim in call.arg("dims")]]) + linear(call)


@rule(aten.expand.default, local=lambda call: call.run(size=call.output_shape()), is_view=True)
def expand(call: Call) -> list[Factor]:
    dims = range(call.outputs[0].ndim)
    return labelled(call, [dims], [dims]) + linear(call)


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Returns for each dim the row-major strides at which it begins and ends."""
    return [(math.prod(shape[dim + 1 :]), math.prod(shape[dim:])) for dim in range(len(shape))]


@rule(aten.view.default, local=lambda call: call.arg("self").reshape(call.output_shape()), is_view=True)
def reshape(call: Call) -> list[Factor]:
    """Returns a factor for each digit of the flat index that lies within one dim on each side."""
    before, after = call.inputs[0].shape, call.outputs[0].shape
    if 0 in before:
        return []
    factors = []
    for i, (in_low, in_high) in enumerate(_spans(before)):
        for j, (out_low, out_high) in enumerate(_spans(after)):
            low, high = lcm(in_low, out_low), gcd(in_high, out_high)
            if hint(high) > hint(low) and same([gcd(high, low)], [low]):
                size = quotient(high, low)
                source = digit(i, quotient(in_high, high), size, quotient(low, in_low))
                factors.append(
                    Factor(size, (source,), (digit(j, quotient(out_high, high), size, quotient(low, out_low)),))
                )
    factors += [Factor(1, (one,), (other,)) for one, other in _unit_dims(before, after)]
    factors += [Factor(1, (other,), (one,)) for one, other in _unit_dims(after, before)]
    return list({repr(factor): factor for factor in factors}.values()) + linear(call)


def _unit_dims(shape: Sequence[int], other: Sequence[int]) -> Iterator[tuple[Along, Along]]:
    """Pairs a dim of size 1, whose split leaves one rank everything, with each dim on the other side.

    This is what keeps `x[row]` with the owner of that row.
    """
    for dim, size in enumerate(shape):
        if size == 1 and other:
            for target in {0, other.index(1) if 1 in other else 0}:
                yield Along(dim), digit(target, 1, 1, other[target])


def _local_retype(call: LocalCall) -> torch.Tensor:
    tensor, dtype = call.arg("self"), call.arg("dtype")
    if tensor.dtype.itemsize == dtype.itemsize:
        return call.run()
    if tensor.numel() == 0:
        return call.filled()
    aligned = tensor.is_contiguous() and tensor.storage_offset() * tensor.dtype.itemsize % dtype.itemsize == 0
    flat = (tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)).view(-1)
    return flat.view(dtype).view(call.output_shape())


@rule(aten.view.dtype, local=_local_retype, is_view=True)
def retype(call: Call) -> list[Factor]:
    (before,), (after,) = call.inputs, call.outputs
    if before.shape == after.shape:
        return labelled(call, [range(before.ndim)], [range(after.ndim)])
    if before.ndim != after.ndim:
        raise NoRule("it changes the number of dims")
    last, size = before.ndim - 1, min(before.shape[-1], after.shape[-1])
    leading = all_but(before.ndim, [last])
    uses = [digit(last, 1, size, value.shape[-1] // size) for value in (before, after)] if size else []
    return labelled(call, [leading], [leading]) + ([Factor(size, (uses[0],), (uses[1],))] if uses else [])


@rule(aten.view_as_real.default, is_view=True)
def view_as_real(call: Call) -> list[Factor]:
    dims = range(call.inputs[0].ndim)
    return labelled(call, [dims], [[*dims, None]])


@rule(
    aten.view_as_complex.default,
    local=lambda call: call.run(self=call.arg("self").clone(memory_format=torch.contiguous_format)),
)
def view_as_complex(call: Call) -> list[Factor]:
    dims = range(call.outputs[0].ndim)
    return labelled(call, [[*dims, None]], [dims])


linear_in("self", aten.permute.default, aten.expand.default, aten.view.default)
linear_in("self", aten.view_as_real.default, aten.view_as_complex.default)
