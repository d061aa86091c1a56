"""Restates ATen calls in the few forms that have rules, and in which neither strides nor storage matter."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.inductor import inductor_config
from fxshard.ir import ops
from fxshard.ir.builder import Builder
from fxshard.ir.geometry import Geometry, ViewStep, inverse, view_steps
from fxshard.ir.graph import Call, Value
from fxshard.kernels.cross_entropy import statistics_op
from fxshard.rules.ops import attention
from fxshard.rules.registry import overloads

aten, prims = torch.ops.aten, torch.ops.prims
# Each returns the call's outputs, or None to leave the call as it is.
Rewrite = Callable[[Builder, Call], "Value | Sequence[Value] | None"]
REWRITES: dict[Any, Rewrite] = {}


def _rewrites(*targets: Any) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(overloads(*targets), function))
        return function

    return register


@_rewrites(
    aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach,
    aten.lift_fresh, aten.lift_fresh_copy, prims.view_of, prims.squeeze, prims.split_dim, prims.collapse_view,
)  # fmt: skip
def _reshape(build: Builder, call: Call) -> Value:
    return build.reshape(call.inputs[0], call.outputs[0].shape)


@_rewrites(aten.clone)
def _clone(build: Builder, call: Call) -> Value | None:
    """Drops a clone, as values are never written to and lowering makes fresh copies. A hint for convolutions stays."""
    return None if call.arg("memory_format") in (torch.channels_last, torch.channels_last_3d) else call.inputs[0]


@_rewrites(aten.permute)
def _permute(build: Builder, call: Call) -> Value:
    return build.permute(*call.args)


@_rewrites(aten.t, aten.transpose.int)
def _transpose(build: Builder, call: Call) -> Value:
    order = list(range(call.inputs[0].ndim))
    if order:
        first, second = call.args[1:] or (0, -1)
        order[first], order[second] = order[second], order[first]
    return build.permute(call.inputs[0], order)


@_rewrites(aten.expand)
def _expand(build: Builder, call: Call) -> Value:
    return build.expand(call.inputs[0], call.outputs[0].shape)


@_rewrites(prims.broadcast_in_dim)
def _broadcast(build: Builder, call: Call) -> Value:
    value, shape, dims = call.args
    sizes = dict(zip(dims, value.shape, strict=True))
    return build.expand(build.reshape(value, [sizes.get(dim, 1) for dim in range(len(shape))]), shape)


@_rewrites(aten.repeat)
def _repeat(build: Builder, call: Call) -> Value:
    value, repeats = call.args
    shape = (1,) * (len(repeats) - value.ndim) + value.shape
    spaced = build.reshape(value, [size for old in shape for size in (1, old)])
    tiled = build.expand(spaced, [size for pair in zip(repeats, shape, strict=True) for size in pair])
    return build.reshape(tiled, call.outputs[0].shape)


@_rewrites(aten.slice.Tensor)
def _slice(build: Builder, call: Call) -> Value:
    return build.slice(*map(call.arg, ("self", "dim", "start", "end", "step")))


@_rewrites(aten.slice_scatter)
def _slice_scatter(build: Builder, call: Call) -> Value:
    return build.slice_scatter(*map(call.arg, ("self", "src", "dim", "start", "end", "step")))


@_rewrites(aten.select.int)
def _select(build: Builder, call: Call) -> Value:
    value, dim, index = call.args
    index %= value.shape[dim]
    return build.reshape(build.slice(value, dim, index, index + 1), call.outputs[0].shape)


@_rewrites(aten.split.Tensor, aten.split_with_sizes, aten.unbind.int)
def _split(build: Builder, call: Call) -> list[Value]:
    value, dim = call.inputs[0], call.arg("dim")
    lengths = [piece.shape[dim] if piece.ndim == value.ndim else 1 for piece in call.outputs]
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [
        build.reshape(build.slice(value, dim, *b), piece.shape) for b, piece in zip(bounds, call.outputs, strict=True)
    ]


@_rewrites(aten.unfold.default)
def _unfold(build: Builder, call: Call) -> Value:
    (value, dim, size, step), (result,) = call.args, call.outputs
    if not value.ndim:
        return build.slice(build.reshape(value, [1]), 0, 0, size)
    dim %= value.ndim
    index = _offsets(build, value.device, [result.shape[dim], size], [step, 1])
    shape = [*value.shape[:dim], *index.shape, *value.shape[dim + 1 :]]
    windows = build.emit(aten.index.Tensor, value, [*[None] * dim, index], like=value, shape=shape)
    return build.permute(windows, [*range(dim + 1), *range(dim + 2, result.ndim), dim + 1])


def _diagonal_of(build: Builder, call: Call, length: int) -> tuple[Value, list[int], list[Value | None]]:
    """Returns the tensor with the diagonal's dims last, the order that puts them there, and its indices."""
    value, offset = call.inputs[0], call.arg("offset")
    pair = [call.arg(name) % value.ndim for name in ("dim1", "dim2")]
    order, steps = [dim for dim in range(value.ndim) if dim not in pair] + pair, build.iota(length, 1, value.device)
    indices = [build.emit(aten.add.Tensor, steps, max(0, start), like=steps) for start in (-offset, offset)]
    return build.permute(value, order), order, [*[None] * (value.ndim - 2), *indices]


@_rewrites(aten.diagonal.default)
def _diagonal(build: Builder, call: Call) -> Value:
    (result,) = call.outputs
    matrices, _, indices = _diagonal_of(build, call, result.shape[-1])
    return build.emit(aten.index.Tensor, matrices, indices, like=result) if result.nbytes else build.full(result, 0)


@_rewrites(aten.diagonal_scatter.default)
def _diagonal_scatter(build: Builder, call: Call) -> Value:
    source = build.convert(call.inputs[1], call.inputs[0])
    matrices, order, indices = _diagonal_of(build, call, source.shape[-1])
    return build.permute(build.emit(aten.index_put.default, matrices, indices, source, like=matrices), inverse(order))


@_rewrites(aten._conj.default, aten._neg_view.default)
def _resolved(build: Builder, call: Call) -> Value:
    if not call.inputs:  # A Python number.
        number = call.args[0]
        return build.full(call.outputs[0], number.conjugate() if call.op == aten._conj.default else -number)
    op = aten._conj_physical.default if call.op == aten._conj.default else aten.neg.default
    return build.emit(op, call.inputs[0], like=call.outputs[0])


@_rewrites(aten.constant_pad_nd)
def _pad(build: Builder, call: Call) -> Value:
    """Rewrites padding. Negative padding becomes a slice."""
    value, pad, (result,) = call.inputs[0], call.arg("pad"), call.outputs
    for i, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        value = build.slice(value, -1 - i, max(0, -before), value.shape[-1 - i] + min(0, after))
    if value.shape == result.shape:
        return value
    return build.emit(call.op, value, [max(0, amount) for amount in pad], call.arg("value"), like=result)


@_rewrites(aten.copy.default, aten.fill.Tensor)
def _copy(build: Builder, call: Call) -> Value:
    target, source = call.inputs
    source = build.reshape(source, source.shape[max(0, source.ndim - target.ndim) :])
    return build.expand(build.convert(source, target), target.shape)


@_rewrites(aten.full_like, aten.new_full, aten.fill.Scalar)
def _fill(build: Builder, call: Call) -> Value:
    return build.full(call.outputs[0], call.arg("fill_value" if call.has("fill_value") else "value"))


@_rewrites(aten.ones_like, aten.new_ones)
def _ones(build: Builder, call: Call) -> Value:
    return build.full(call.outputs[0], 1)


@_rewrites(
    aten.zeros_like, aten.new_zeros, aten.zero, aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted,
    aten.new_empty, aten.new_empty_strided, prims.empty_strided,
)  # fmt: skip
def _zeros(build: Builder, call: Call) -> Value:
    """Rewrites a factory as zeros, also one of uninitialised memory, which would differ between ranks."""
    return build.full(call.outputs[0], 0)


@_rewrites(*attention.FORWARD)
def _attention(build: Builder, call: Call) -> list[Value] | None:
    """Goes by way of the softmax's terms wherever the solver might want to split the keys."""
    if not attention.can_split_keys(call):
        return None
    result, stored, *rest = call.outputs
    logsumexp = Value(result.shape[:3], torch.promote_types(result.dtype, torch.float32), result.device)
    terms = Value((*logsumexp.shape, result.shape[3] + 2), logsumexp.dtype, result.device)
    build.add(Call(call.op, call.args, call.kwargs, (terms, *rest), (0, *call.slots[2:])))
    build.add(Call(ops.attention_results, (terms, result.dtype), {}, (result, logsumexp), (0, 1)))
    if stored.nbytes < logsumexp.nbytes:  # The call did not ask for it.
        return [result, build.full(stored, 0), *rest]
    if stored.nbytes > logsumexp.nbytes:  # The memory-efficient kernel pads it.
        padding = [0, stored.shape[2] - logsumexp.shape[2]]
        logsumexp = build.emit(aten.constant_pad_nd.default, logsumexp, padding, math.inf, like=stored)
    return [result, build.reshape(logsumexp, stored.shape), *rest]


@_rewrites(statistics_op)
def _statistics(build: Builder, call: Call) -> Sequence[Value]:
    """Passes the narrow logits to the kernel, which widens them as it reads, so that no wide copy is made."""
    logits = call.inputs[0]
    if logits.dtype == torch.float32:
        logits = build.reshape(build.before_widening(logits), logits.shape)
    return build.add(Call(call.op, (logits, *call.args[1:]), {}, call.outputs, call.slots))


def _uniform(build: Builder, like: Value) -> Value:
    """Returns uniform numbers. One draw from torch's generator seeds all of those in a graph."""
    graph, seed = build.graph, Value((), torch.int64, like.device)
    if graph.seed is None:
        (graph.seed,) = build.add(Call(aten.randint.low, (0, 2**62, []), {"device": like.device}, (seed,)))
    seed, stream = build.convert(graph.seed, seed), graph.streams
    graph.streams += 1
    return build.emit(ops.uniform, seed, stream, list(like.shape), like=like, dtype=torch.float32)


def _is_keyed(call: Call) -> bool:
    return not inductor_config.fallback_random and not (call.has("generator") and call.arg("generator") is not None)


@_rewrites(
    aten.randn_like, aten.randint_like, aten.uniform, aten.normal_functional, aten.cauchy, aten.exponential,
    aten.geometric, aten.log_normal,
)  # fmt: skip
def _draw_alike(build: Builder, call: Call) -> Sequence[Value] | None:
    """Rewrites a draw that needs only the shape of its argument, so that the argument is not gathered."""
    if not call.inputs:
        return None
    return build.add(dataclasses.replace(call, args=(build.full(call.inputs[0], 1), *call.args[1:])))


@_rewrites(aten.rand.default, aten.rand_like.default)
def _rand(build: Builder, call: Call) -> Value | Sequence[Value] | None:
    is_keyed = _is_keyed(call) and call.outputs[0].dtype == torch.float32
    return [_uniform(build, call.outputs[0])] if is_keyed else _draw_alike(build, call)


@_rewrites(aten.bernoulli.p, aten.bernoulli.default)
def _bernoulli(build: Builder, call: Call) -> Value | None:
    if not _is_keyed(call):
        return None
    (result,) = call.outputs
    op, chance = (aten.lt.Scalar, call.arg("p")) if call.has("p") else (aten.lt.Tensor, call.inputs[0])
    return build.convert(build.emit(op, _uniform(build, result), chance, like=result, dtype=torch.bool), result)


@_rewrites(aten.native_dropout)
def _dropout(build: Builder, call: Call) -> tuple[Value, Value]:
    value, chance, mask = call.inputs[0], call.arg("p"), call.outputs[1]
    if call.arg("train") is False:
        return value, build.full(mask, True)
    if _is_keyed(call):
        mask = build.emit(aten.ge.Scalar, _uniform(build, value), chance, like=mask)
    else:
        # Eager's mask does not depend on the input, so the input need not be gathered to draw it.
        draw = Call(
            call.op,
            (build.full(value, 1), chance, True),
            {},
            call.outputs,
            call.slots,
            input_strides=call.input_strides,
        )
        mask = build.add(draw)[1]
    kept = build.emit(aten.mul.Tensor, value, mask, like=value)
    return build.emit(aten.mul.Tensor, kept, 0.0 if chance == 1 else 1 / (1 - chance), like=value), mask


def read_view(build: Builder, base: Value, stored_as: Geometry, view: Geometry) -> Value:
    """Returns the elements of `base` that lie at `view` when it is stored as given."""
    for step in view_steps(stored_as, view):
        base = _apply(build, base, step)
    return base


def write_view(build: Builder, base: Value, stored_as: Geometry, view: Geometry, source: Value) -> Value:
    """Returns `base` with `source` in place of what `read_view` reads."""
    steps = view_steps(stored_as, view)
    stages = list(itertools.accumulate(steps[:-1], lambda value, step: _apply(build, value, step), initial=base))
    for value, (op, args) in reversed(list(zip(stages, steps, strict=False))):
        if op == aten.view.default:
            source = build.reshape(source, value.shape)
        elif op == aten.permute.default:
            source = build.permute(source, inverse(args[0]))
        elif op == aten.slice.Tensor:
            source = build.slice_scatter(value, source, *args)
        elif op == aten.view.dtype:
            source = build.emit(op, source, value.dtype, like=value)
        elif op == aten.expand.default:
            for dim, size in enumerate(value.shape):
                source = build.slice(source, dim, 0, size)
        else:
            source = build.emit(
                aten.index_put.default, value, [_offsets(build, value.device, *args)], source, like=value
            )
    return source


def _apply(build: Builder, value: Value, step: ViewStep) -> Value:
    op, args = step
    if op == aten.as_strided.default:
        return build.emit(aten.index.Tensor, value, [_offsets(build, value.device, *args)], like=value, shape=args[0])
    if op == aten.view.dtype:
        last = [size * value.dtype.itemsize // args[0].itemsize for size in value.shape[-1:]]
        return build.emit(op, value, *args, like=value, shape=[*value.shape[:-1], *last], dtype=args[0])
    methods: dict[Any, Callable[..., Value]] = {
        aten.view.default: build.reshape,
        aten.permute.default: build.permute,
        aten.slice.Tensor: build.slice,
        aten.expand.default: build.expand,
    }
    return methods[op](value, *args)


def _offsets(build: Builder, device: torch.device, shape: list[int], strides: list[int]) -> Value:
    """Returns the position in storage of each element of a view."""
    total = build.full(Value((), torch.int64, device), 0)
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        along = build.iota(size, stride, device) if stride else build.full(Value((size,), torch.int64, device), 0)
        total = build.emit(
            aten.add.Tensor, build.reshape(total, [*total.shape, 1]), along, like=total, shape=shape[: dim + 1]
        )
    return total
