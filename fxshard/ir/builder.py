"""Appends calls to a global graph, folding those that repeat or undo each other."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fxshard._torch.numbers import same, window_of
from fxshard._torch.operators import Operator
from fxshard.ir.geometry import reshape_stops
from fxshard.ir.graph import Call, Graph, Value, freeze

aten, prims = torch.ops.aten, torch.ops.prims


class Builder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.is_backward = False
        self.source = ""
        self._known: dict[Hashable, Call] = {}
        self._makers: dict[Value, Call] = {}

    def add(self, call: Call) -> tuple[Value, ...]:
        call.is_backward, call.source = self.is_backward, self.source
        # Backward may repeat forward's work on purpose, to save memory.
        key = (call.op, freeze((call.args, call.kwargs), id), call.is_backward)
        if call.is_random or not call.outputs or call.op not in _FOLDED:
            key = (id(call),)  # type: ignore[assignment]
        if key not in self._known:
            self._known[key] = call
            self.graph.calls.append(call)
            self._makers.update(dict.fromkeys(call.outputs, call))
        return self._known[key].outputs

    def emit(
        self,
        op: Operator,
        *args: Any,
        like: Value,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Value:
        """Adds one call and returns its result, which is as `like` but for what is given."""
        result = Value(like.shape if shape is None else tuple(shape), dtype or like.dtype, like.device)
        return self.add(Call(op, args, {}, (result,)))[0]

    def _made_by(self, value: Value, op: Any) -> Call | None:
        maker = self._makers.get(value)
        return maker if maker is not None and maker.op == op else None

    def before_widening(self, value: Value) -> Value:
        """Returns the half-precision tensor that `value` is a cast and reshaped copy of, or else `value`."""
        reshaped = self._made_by(value, aten.view.default)
        wide = value if reshaped is None else reshaped.inputs[0]
        cast = self._made_by(wide, aten._to_copy.default) or self._made_by(wide, prims.convert_element_type.default)
        narrow = value if cast is None else cast.inputs[0]
        return narrow if narrow.dtype in (torch.float16, torch.bfloat16) and narrow.device == value.device else value

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        while not same(shape, value.shape) and (earlier := self._made_by(value, aten.view.default)):
            value = earlier.inputs[0]
        for stop in reshape_stops(value.shape, shape):
            value = self.emit(aten.view.default, value, stop, like=value, shape=stop)
        return value

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        order = [dim % value.ndim for dim in order]
        if earlier := self._made_by(value, aten.permute.default):
            value, order = earlier.inputs[0], [earlier.args[1][dim] for dim in order]
        if order == sorted(order):
            return value
        return self.emit(aten.permute.default, value, order, like=value, shape=[value.shape[dim] for dim in order])

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        if same(shape, value.shape):
            return value
        return self.emit(aten.expand.default, value, list(shape), like=value, shape=shape)

    def slice(self, value: Value, dim: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        dim %= value.ndim
        first, length = window_of(value.shape[dim], start, stop, step)
        if same([length], [value.shape[dim]]):
            return value
        shape = [*value.shape[:dim], length, *value.shape[dim + 1 :]]
        return self.emit(aten.slice.Tensor, value, dim, *_bounds(first, length, step), like=value, shape=shape)

    def slice_scatter(
        self, value: Value, source: Value, dim: int, start: int | None, stop: int | None, step: int = 1
    ) -> Value:
        dim %= value.ndim
        (first, length), source = window_of(value.shape[dim], start, stop, step), self.convert(source, value)
        if not length or same([length], [value.shape[dim]]):
            return source if length else value
        return self.emit(aten.slice_scatter.default, value, source, dim, *_bounds(first, length, step), like=value)

    def convert(self, value: Value, like: Value) -> Value:
        """Returns `value` with the dtype and on the device of `like`."""
        if (value.dtype, value.device) == (like.dtype, like.device):
            return value
        settings = {"dtype": like.dtype} | ({} if value.device == like.device else {"device": like.device})
        return self.add(
            Call(aten._to_copy.default, (value,), settings, (Value(value.shape, like.dtype, like.device),))
        )[0]

    def full(self, like: Value, fill: complex) -> Value:
        settings = {"dtype": like.dtype, "device": like.device}
        result = Value(like.shape, like.dtype, like.device)
        return self.add(Call(aten.full.default, (list(like.shape), fill), settings, (result,)))[0]

    def iota(self, length: int, step: int, device: torch.device) -> Value:
        settings = {"start": 0, "step": step, "dtype": torch.int64, "device": device, "requires_grad": False}
        return self.add(Call(prims.iota.default, (length,), settings, (Value((length,), torch.int64, device),)))[0]


def _bounds(first: int, length: int, step: int) -> tuple[int, int, int]:
    return (first, first + (length - 1) * step + 1, step) if length else (0, 0, 1)


_FOLDED = (aten.view.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.view.dtype)
