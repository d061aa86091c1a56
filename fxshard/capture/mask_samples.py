"""Compares a band and a recipe with the dense mask that they replace, on sample rows.

The dense mask may be too large to make. So its calls are evaluated only at the elements of those rows.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxshard.ir.graph import Call, Value, freeze, map_leaves
from fxshard.ir.samples import error_of
from fxshard.ir.sizes import hinted
from fxshard.rules.attention_tiles import mask_of_rows
from fxshard.rules.kinds import is_elementwise, is_view

aten = torch.ops.aten
Index = Sequence[torch.Tensor]  # For each dim. They broadcast against each other.
_ROWS = 3
# What integers that come from outside hold, by their index along the last dim and a scrambled one.
_INTEGERS: tuple[Callable[[torch.Tensor, torch.Tensor], torch.Tensor], ...] = (
    lambda place, _: place % 997 % 613,  # Positions that start again in each document.
    lambda place, _: place // 331,  # Document numbers.
    lambda _, scrambled: (scrambled % 4 > 0).long(),  # Padding.
)


def _shape(value: Value) -> tuple[int, ...]:
    return hinted(value.shape)


def _flat(index: Index, shape: Sequence[int]) -> torch.Tensor:
    terms = (along * math.prod(shape[dim + 1 :]) for dim, along in enumerate(index) if shape[dim] > 1)
    return sum(terms, torch.zeros((), dtype=torch.int64))


def _grid(along: Sequence[torch.Tensor]) -> Index:
    return [places.view([-1] + [1] * (len(along) - 1 - dim)) for dim, places in enumerate(along)]


class _Evaluator:
    def __init__(self, makers: Mapping[Value, Call], operands: Collection[Value], integers: Callable[..., Any]) -> None:
        self._makers, self._operands, self._integers = makers, operands, integers
        self._wholes, self._seeds = dict[Value, torch.Tensor](), dict[Value, int]()

    def whole(self, value: Value) -> torch.Tensor:
        if value not in self._wholes:
            shape = _shape(value)
            self._wholes[value] = self.at(value, _grid(list(map(torch.arange, shape)))).expand(shape)
        return self._wholes[value]

    def at(self, value: Value, index: Index) -> torch.Tensor:
        call, shape = self._makers.get(value), _shape(value)
        if call is None or self._comes_from_outside(value, call):
            return self._invented(value, index)
        if (moved := self._through_view(call, index)) is not None:
            return moved
        if call.op == aten.full.default:
            return torch.full((), hinted(call.args[1]), dtype=value.dtype)
        if is_elementwise(call) and not is_view(call):
            return self._applied(call, value, lambda source: self.at(source, _broadcast(index, _shape(source))))
        if value not in self._wholes:
            self._wholes[value] = self._applied(call, value, self.whole)
        return self._wholes[value][tuple(index)] if shape else self._wholes[value]

    def _comes_from_outside(self, value: Value, call: Call) -> bool:
        """Returns whether a value is a free input of the sample. A float that both sides only read can be anything."""
        has_floats = any(each.dtype.is_floating_point for each in call.inputs)
        is_shared = value in self._operands or not (is_elementwise(call) or call.op == aten.constant_pad_nd.default)
        return call.is_random or (has_floats and is_shared and not is_view(call))

    def _invented(self, value: Value, index: Index) -> torch.Tensor:
        flat = _flat(index, _shape(value)) + 7919 * self._seeds.setdefault(value, len(self._seeds))
        scrambled = (flat * flat * 31 + flat * 17) % 10007
        if value.dtype.is_floating_point:
            return (scrambled / 2500 - 2).to(value.dtype)
        numbers = self._integers(index[-1] + 211 * sum(index[:-1]) if index else flat + 1, scrambled)
        return numbers.to(value.dtype)

    def _through_view(self, call: Call, index: Index) -> torch.Tensor | None:
        if call.op not in (aten.view.default, aten.expand.default, aten.permute.default, aten.slice.Tensor):
            return self._before_padding(call, index) if call.op == aten.constant_pad_nd.default else None
        source, shape = call.inputs[0], _shape(call.inputs[0])
        if call.op == aten.view.default:
            flat = _flat(index, _shape(call.outputs[0]))
            return self.at(source, [flat // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape)])
        if call.op == aten.permute.default:
            return self.at(source, [index[list(call.args[1]).index(dim)] for dim in range(len(shape))])
        if call.op == aten.slice.Tensor:
            dim, start, step = hinted((call.arg("dim") % len(shape), call.arg("start"), call.arg("step")))
            return self.at(source, [*index[:dim], start + step * index[dim], *index[dim + 1 :]])
        return self.at(source, _broadcast(index, shape))

    def _before_padding(self, call: Call, index: Index) -> torch.Tensor:
        source, shifted = call.inputs[0], list(index)
        for back, before in enumerate(hinted(tuple(call.arg("pad")[::2])), start=1):
            shifted[-back] = shifted[-back] - before
        inside = [along.clamp(0, size - 1) for along, size in zip(shifted, _shape(source), strict=True)]
        is_outside = sum(map(torch.ne, shifted, inside), torch.zeros(()))
        return torch.where(is_outside > 0, call.arg("value"), self.at(source, inside)).to(source.dtype)

    def _applied(self, call: Call, value: Value, read: Callable[[Value], torch.Tensor]) -> torch.Tensor:
        def argument(source: Value) -> torch.Tensor:
            tensor = read(source)
            return tensor if tensor.ndim or not source.ndim else tensor[None]  # A 0-d one promotes differently.

        args, kwargs = map_leaves(torch.SymInt, hinted, (call.args, call.kwargs))
        args, kwargs = map_leaves(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        args, kwargs = map_leaves(Value, argument, (args, kwargs))
        made = call.op(*args, **kwargs)
        return made if isinstance(made, torch.Tensor) else made[call.slots[call.outputs.index(value)]]


def _broadcast(index: Index, shape: Sequence[int]) -> Index:
    own = index[len(index) - len(shape) :]
    return [along if size != 1 else along.new_zeros(()) for along, size in zip(own, shape, strict=True)]


def mask_difference(makers: Mapping[Value, Call], attention: Call, dense: Value | None, tiled: Call) -> str:
    """Returns how the call `tiled` differs from the call `attention` with its `dense` mask, or "" if they agree."""
    shape = (*_shape(attention.arg("query"))[:3], _shape(attention.arg("key"))[2])
    bases = {_base(makers, operand) for operand in tiled.arg("operands")}
    starts = sorted({0, shape[2] * 3 // 7, max(0, shape[2] - _ROWS)})
    band, errors = [bound if bound is None else hinted(bound) for bound in tiled.arg("band")], []
    for integers in _INTEGERS if dense is not None else _INTEGERS[:1]:
        evaluator = _Evaluator(makers, bases, integers)
        try:
            operands = list(map(evaluator.whole, tiled.arg("operands")))
            leading = [
                min(size, max([2, *(t.shape[d] for t in operands if t.ndim)])) for d, size in enumerate(shape[:2])
            ]
            spans = [(start, min(start + _ROWS, shape[2])) for start in starts]
            rows = torch.cat([torch.arange(*span) for span in spans])
            index = _grid([*map(torch.arange, leading), rows, torch.arange(shape[3])])
            expected = _added(evaluator, dense, index, attention.arg("is_causal"))
        except IndexError as error:  # These integers are no valid input.
            errors.append(error)
            continue
        actual = torch.cat(
            [mask_of_rows(operands, tiled.arg("mask"), band, span, (*leading, *shape[2:])) for span in spans], 2
        )
        if error_of(actual, expected.expand(actual.shape)):
            return "its tiles differ from the mask on sample rows"
    if len(errors) == len(_INTEGERS):
        raise errors[0]
    return ""


def _added(evaluator: _Evaluator, dense: Value | None, index: Index, is_causal: bool) -> torch.Tensor:
    added = torch.zeros(()) if dense is None else evaluator.at(dense, _broadcast(index, _shape(dense)))
    added = torch.where(added, 0.0, -math.inf) if added.dtype == torch.bool else added
    return torch.where((index[3] > index[2]) & is_causal, -math.inf, added.double())


def _base(makers: Mapping[Value, Call], value: Value) -> Value:
    while (call := makers.get(value)) is not None and is_view(call):
        value = call.inputs[0]
    return value


class Lineages:
    """Gives one number to the values that the same calls make from the same inputs, as each layer's mask is."""

    def __init__(self, makers: Mapping[Value, Call]) -> None:
        self._makers, self._of_values, self._of_keys = makers, dict[Value, int](), dict[Hashable, int]()

    def of(self, value: Value) -> int:
        if value not in self._of_values:
            call = self._makers.get(value)
            is_traced = call is not None and len(call.outputs) == 1 and (is_elementwise(call) or not call.inputs)
            key = (call.op, freeze((call.args, call.kwargs), self.of)) if call and is_traced else value
            self._of_values[value] = self._of_keys.setdefault((key, value.dtype), next(_NUMBERS))
        return self._of_values[value]


_NUMBERS = itertools.count()
