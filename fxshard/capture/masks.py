"""Restates an attention's dense mask as a band of positions, and a recipe for the rest from smaller tensors.

Libraries build a mask of queries by keys from positions, padding and document numbers. Stated in those, any tile of it
can be made when it is needed, and the tiles outside the band are never visited.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxshard._torch.numbers import hint, same
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.ir.recipes import NotARecipe, RecipeWriter
from fxshard.rules.kinds import is_elementwise, is_view

aten, prims = torch.ops.aten, torch.ops.prims
QUERY, KEY = 2, 3
Roles = tuple[int | None, ...]  # For each dim of a value, the dim of the mask that it runs along. None for size 1.

_CASTS = (aten._to_copy.default, prims.convert_element_type.default)
_ANDS, _ORS = (aten.bitwise_and.Tensor, aten.logical_and.default), (aten.bitwise_or.Tensor, aten.logical_or.default)
_NOTS = (aten.bitwise_not.default, aten.logical_not.default)
# As `sign * (first - second) <= bound`.
_COMPARISONS: dict[Any, tuple[int, int]] = {aten.le: (1, 0), aten.lt: (1, -1), aten.ge: (-1, 0), aten.gt: (-1, -1)}
_MOST_EVALUATED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Placed:
    """A value, with its place in the mask."""

    value: Value
    roles: Roles

    @property
    def is_square(self) -> bool:
        return QUERY in self.roles and KEY in self.roles

    @property
    def shape(self) -> list[int]:
        """The shape, with the mask's four dims."""
        return [self.value.shape[self.roles.index(dim)] if dim in self.roles else 1 for dim in range(4)]


class Mask(NamedTuple):
    lowest: int | None
    highest: int | None
    recipe: str  # It gives which keys are visible, or else what to add to the scores. Empty if the band is all.
    operands: tuple[Placed, ...]
    is_additive: bool


class _Line(NamedTuple):
    """An integer that is `slopes[dim]` times the index along each dim of the mask, plus `offset`.

    A fifth slope is for the unknown start of the document that the query and the key are both in.
    """

    slopes: tuple[int, ...]
    offset: Any

    def plus(self, other: _Line, sign: int) -> _Line:
        slopes = tuple(first + sign * second for first, second in zip(self.slopes, other.slopes, strict=True))
        return _Line(slopes, self.offset + sign * other.offset)


class MaskReader:
    def __init__(self, makers: Mapping[Value, Call]) -> None:
        self._makers = makers
        self._in_document: set[tuple[Value, ...]] = set()  # Lookups of positions that count up within it.

    def read(self, mask: Value) -> Mask | None:
        """Reads how a mask is computed. Returns None unless its square tensors are made elementwise."""
        top = self._behind_views(_placed(mask, tuple(range(4 - mask.ndim, 4))), through_casts=True)
        writer = RecipeWriter(Placed)
        try:
            if (condition := self._condition(top)) is None:
                self._write(top, writer)
                return Mask(None, None, writer.text([top]), tuple(writer.operands), is_additive=True)
            return self._banded(condition, writer)
        except NotARecipe:
            return None

    def _banded(self, condition: tuple[Placed, bool], writer: RecipeWriter) -> Mask:
        lows, highs, visible = list[int](), list[int](), None
        terms = list(self._terms(*condition))
        self._in_document = {lookup for term, wanted in terms if wanted for lookup in self._positions_behind(term)}
        for term, wanted in terms:
            if (bound := self._bound(term, wanted)) is not None:
                (highs if bound[0] > 0 else lows).append(bound[0] * bound[1])
            elif self._uniform(term.value) != wanted and not (wanted and self._compares_equals(term)):
                self._write(term, writer)
                if not wanted:
                    writer.add(negated := _unnamed(term), aten.logical_not.default, (term,), {})
                    term = negated
                if visible is not None:
                    writer.add(both := _unnamed(term), aten.logical_and.default, (visible, term), {})
                    term = both
                visible = term
        recipe = "" if visible is None else writer.text([visible])
        return Mask(max(lows, default=None), min(highs, default=None), recipe, tuple(writer.operands), False)

    def _arguments(self, placed: Placed) -> tuple[Any, Any]:
        """Returns the args and kwargs of the elementwise call that makes a value."""
        call = self._makers[placed.value]

        def place(value: Value) -> Placed:
            return self._behind_views(_placed(value, placed.roles[len(placed.roles) - value.ndim :]))

        return map_leaves(Value, place, (call.args, call.kwargs))

    def _op(self, placed: Placed) -> Any:
        return maker.op if (maker := self._makers.get(placed.value)) else None

    def _behind_views(self, placed: Placed, through_casts: bool = False) -> Placed:
        while (call := self._makers.get(placed.value)) is not None and call.inputs:
            source, roles = call.inputs[0], [role for role in placed.roles if role is not None]
            sizes = [[size for size in value.shape if hint(size) != 1] for value in (source, placed.value)]
            is_cast = through_casts and call.op in _CASTS and source.dtype.is_floating_point
            if call.op == aten.expand.default or (is_cast and source.dtype.itemsize <= placed.value.dtype.itemsize):
                placed = _placed(source, placed.roles[len(placed.roles) - source.ndim :])
            elif call.op == aten.view.default and same(*sizes):
                placed = Placed(source, tuple(None if hint(size) == 1 else roles.pop(0) for size in source.shape))
            elif (unpadded := self._before_padding(call)) is not None:
                placed = Placed(unpadded, placed.roles)
            else:
                break
        return placed

    def _before_padding(self, call: Call) -> Value | None:
        """Returns the mask before padding. CUDA's kernels get a slice of a padded one, for aligned rows."""
        padding = self._makers.get(call.inputs[0]) if call.op == aten.slice.Tensor else None
        if padding is None or padding.op != aten.constant_pad_nd.default or hint(call.arg("start")):
            return None
        is_undone = same(padding.inputs[0].shape, call.outputs[0].shape) and hint(call.arg("step")) == 1
        return padding.inputs[0] if is_undone and not any(map(hint, padding.arg("pad")[::2])) else None

    def _condition(self, top: Placed) -> tuple[Placed, bool] | None:
        """Returns the condition behind a mask of zeros and minus infinity, and its value where a key is visible."""
        if self._op(top) == aten.where.self:
            condition, *branches = self._arguments(top)[0]
            values = [self._uniform(branch.value) for branch in branches]
            return (condition, values[0] == 0) if values in ([0, -math.inf], [-math.inf, 0]) else None
        return None

    def _terms(self, placed: Placed, wanted: bool) -> Iterator[tuple[Placed, bool]]:
        """Conditions that must all have the values given."""
        op = self._op(placed)
        if op not in (*_NOTS, *(_ANDS if wanted else _ORS)) or self._makers[placed.value].inputs[0].dtype != torch.bool:
            yield placed, wanted
            return
        for argument in self._arguments(placed)[0]:
            yield from self._terms(argument, wanted != (op in _NOTS))

    def _bound(self, term: Placed, wanted: bool) -> tuple[int, int] | None:
        """Returns a sign and a number, if the term says that `sign * (key - query) <= number`."""
        if (comparison := _COMPARISONS.get(getattr(self._op(term), "overloadpacket", None))) is None:
            return None
        (sign, bound), (first, second) = comparison, map(self._line, self._arguments(term)[0])
        if first is None or second is None:
            return None
        sign, bound = (sign, bound) if wanted else (-sign, -bound - 1)
        slopes, offset = first.plus(second, -1)
        is_diagonal = slopes in ((0, 0, -1, 1, 0), (0, 0, 1, -1, 0))
        return (sign * slopes[KEY], bound - sign * offset) if is_diagonal else None

    def _line(self, placed: Any) -> _Line | None:
        if not isinstance(placed, Placed):
            return _Line((0,) * 5, placed) if isinstance(placed, int | torch.SymInt) else None
        if (call := self._makers.get(placed.value)) is None or placed.value.dtype not in (torch.int32, torch.int64):
            return None
        if call.op == prims.iota.default and call.arg("step") == 1:
            return _Line(tuple(int(dim == placed.roles[0]) for dim in range(5)), call.arg("start"))
        if call.op in (aten.add.Tensor, aten.sub.Tensor) and call.arg("alpha") == 1:
            first, second = map(self._line, self._arguments(placed)[0][:2])
            return first.plus(second, 1 if call.op == aten.add.Tensor else -1) if first and second else None
        if call.op == aten.index.Tensor and call.inputs in self._in_document:
            index = self._line(self._behind_views(self._index_of(placed, 1)))
            return (
                index.plus(_Line((0, 0, 0, 0, 1), 0), 1)
                if index and not index.slopes[4] and index.offset >= 0
                else None
            )
        if call.op == aten.index.Tensor and len(call.inputs) == 1 + call.inputs[0].ndim <= 5:
            table = self._line(self._behind_views(_placed(call.inputs[0], tuple(range(call.inputs[0].ndim)))))
            used = [dim for dim, slope in enumerate(table.slopes if table else ()) if slope]
            index = (
                self._line(self._behind_views(self._index_of(placed, used[0])))
                if used in ([0], [1], [2], [3])
                else None
            )
            if (
                table
                and index
                and table.slopes[used[0]] == 1
                and min(index.slopes) >= 0 == index.slopes[4]
                and index.offset >= 0
            ):
                return _Line(index.slopes, index.offset + table.offset)
        return None

    def _index_of(self, looked_up: Placed, dim: int) -> Placed:
        index = self._makers[looked_up.value].inputs[1 + dim]
        return _placed(index, looked_up.roles[len(looked_up.roles) - index.ndim :])

    def _made_by(self, value: Value | None, op: Any) -> Call | None:
        return call if value and (call := self._makers.get(value)) and call.op == op else None

    def _positions_behind(self, term: Placed) -> list[tuple[Value, ...]]:
        """Returns the positions of the query and the key, if the term compares their documents."""
        equality = self._made_by(term.value, aten.eq.Tensor)
        lookups = [self._made_by(side, aten.index.Tensor) for side in (equality.inputs if equality else ())]
        first, second = (lookup.inputs if lookup else () for lookup in lookups or (None, None))
        is_alike = len(first) == len(second) == 3 and first[:2] == second[:2] and first[0].ndim == 2
        positions = self._numbered_by(first[0]) if is_alike else None
        return [(positions, *first[1:]), (positions, *second[1:])] if positions else []

    def _numbered_by(self, documents: Value) -> Value | None:
        """Returns the positions, if `documents` is `(diff(positions, prepend=anything) != 1).cumsum(-1)`."""
        total = self._made_by(documents, aten.cumsum.default)
        starts = self._made_by(total.inputs[0] if total else None, aten.ne.Scalar)
        steps = self._made_by(starts.inputs[0] if starts else None, aten.sub.Tensor)
        if not (total and starts and steps) or (total.args[1] % 2, starts.args[1], steps.arg("alpha")) != (1, 1, 1):
            return None
        later, earlier = (self._made_by(side, aten.slice.Tensor) for side in (steps.inputs[0], steps.inputs[-1]))
        joined = self._made_by(later.inputs[0] if later else None, aten.cat.default)
        if not (later and earlier and joined) or earlier.inputs != later.inputs or documents.dtype != torch.int64:
            return None
        is_shifted = [(call.args[1], hint(call.args[2]), call.args[4]) for call in (later, earlier)] == [
            (1, 1, 1),
            (1, 0, 1),
        ]
        is_prepended = len(joined.inputs) == 2 and same(
            [joined.inputs[0].shape[1], *joined.inputs[1].shape], [1, *documents.shape]
        )
        return joined.inputs[1] if is_shifted and is_prepended and joined.arg("dim") % 2 else None

    def _compares_equals(self, term: Placed) -> bool:
        """Returns whether a term compares equal values, such as document numbers from default positions."""
        if self._op(term) != aten.eq.Tensor:
            return False
        first, second = map(self._uniform, self._makers[term.value].inputs)
        return first is not None and first == second

    def _uniform(self, value: Value) -> Any:
        """Returns the number that all of a value's elements are, if that is known."""
        while (call := self._makers.get(value)) and call.op in (
            aten.view.default,
            aten.expand.default,
            aten.index.Tensor,
        ):
            value = call.inputs[0]
        if call and call.op in (aten.full.default, aten.scalar_tensor.default):
            return fill if isinstance(fill := call.args[call.op == aten.full.default], int | float) else None
        known = self._evaluated(value)
        return known.max().item() if known is not None and known.numel() and known.min() == known.max() else None

    def _evaluated(self, value: Value) -> torch.Tensor | None:
        """Computes a value that depends on no input or symbolic size. A dim that is only broadcast keeps the size 1."""
        call, is_fixed = self._makers.get(value), all(isinstance(size, int) for size in value.shape)
        runs_along = call is not None and call.op in (aten.slice.Tensor, aten.cat.default, aten.cumsum.default)
        if call is None or not is_fixed or not (runs_along or is_elementwise(call) or call.op == prims.iota.default):
            return None
        known = {source: self._evaluated(source) for source in call.inputs}
        tensors = [tensor for tensor in known.values() if tensor is not None]
        if len(tensors) < len(known) or any(isinstance(argument, torch.SymInt) for argument in call.args):
            return None
        if call.op == aten.expand.default:
            return tensors[0][(None,) * (value.ndim - tensors[0].ndim)]
        dims = [call.arg("dim")] if runs_along else range(call.inputs[0].ndim) if is_view(call) else ()
        pairs = zip(known, tensors, strict=True)
        if any(source.shape[dim] != tensor.shape[dim] for source, tensor in pairs for dim in dims):
            return None
        if not runs_along and math.prod(torch.broadcast_shapes(*(t.shape for t in tensors))) > _MOST_EVALUATED_ELEMENTS:
            return None
        args, kwargs = map_leaves(Value, known.get, (call.args, call.kwargs))
        args, kwargs = map_leaves(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        try:
            return call.op(*args, **kwargs)
        except RuntimeError:  # Such as a `cat` of which only one piece is broadcast.
            return None

    def _write(self, placed: Placed, writer: RecipeWriter) -> None:
        if not placed.is_square or writer.has(placed):
            return
        call = self._makers.get(placed.value)
        if call is None or is_view(call) or not is_elementwise(call) or len(call.outputs) != 1:
            raise NotARecipe
        args, kwargs = self._arguments(placed)
        map_leaves(Placed, lambda argument: self._write(argument, writer), (args, kwargs))
        writer.add(placed, call.op, args, kwargs)


def _placed(value: Value, roles: Roles) -> Placed:
    return Placed(
        value, tuple(None if hint(size) == 1 else role for size, role in zip(value.shape, roles, strict=True))
    )


def _unnamed(like: Placed) -> Placed:
    return Placed(Value((), torch.bool, like.value.device), ())
