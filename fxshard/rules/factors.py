"""Factors: the index spaces along which an op's work can be divided.

In `m k, k n -> m n` there are three. Restricting the op to part of a factor restricts each tensor that has it, needs
each input that lacks it whole, and leaves each output that lacks it a partial sum.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fxshard._torch.numbers import same
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, SUM, Partial, Replicate
from fxshard.rules.bands import Band
from fxshard.rules.index_maps import MOST_RUNS, Digit, IndexMap, Window


@dataclass(frozen=True)
class Along:
    """The factor runs along `dim`: as all of it, or `through` a part of it."""

    dim: int
    through: IndexMap | None = None


Use = Along | Replicate | Partial
Sends = Literal["summary", "ring", "dispatch"]


@dataclass(frozen=True)
class Factor:
    size: int
    inputs: tuple[Use, ...]
    outputs: tuple[Use, ...]
    most_runs: int = MOST_RUNS  # In one rank's part.
    # What the ranks that split the factor tell each other within the call, for each lane of its first input.
    summary_bytes: int = 0
    sends: Sends | None = None  # Or they pass shards to each other, as the rule's `sendings` says.
    most_parts: float = math.inf
    band: Band | None = None  # Its indices are the queries of this, and so differ in their work.

    @property
    def first_dim(self) -> tuple[int, int] | None:
        """The first input that has it as a dim of its own, and that dim."""
        uses = enumerate(self.inputs)
        return next(((at, use.dim) for at, use in uses if isinstance(use, Along) and use.through is None), None)

    @property
    def passes_partial(self) -> bool:
        """Whether this splits no dim, and only says that the op is linear."""
        return not any(isinstance(use, Along) for use in self.inputs + self.outputs)


class NoRule(Exception):
    """A rule does not cover these arguments. The message completes "ran replicated because ..."."""


def digit(dim: int, outer: int, size: int, inner: int) -> Along:
    return Along(dim, None if outer == inner == 1 else Digit(outer, size, inner))


def window(dim: int, size: int, start: int, length: int, step: int = 1) -> Along:
    return Along(dim, None if same([length], [size]) else Window(start, step, length))


def is_float8(value: Value) -> bool:
    """Returns whether a value is float8. Torch has no arithmetic in those, so they are never a partial sum."""
    return value.dtype.is_floating_point and value.dtype.itemsize == 1


def linear(call: Call) -> list[Factor]:
    """Returns the factor of an op that can be applied to each rank's share of a partial sum."""
    if all(value.dtype.is_floating_point and not is_float8(value) for value in call.inputs + call.outputs):
        return [Factor(0, (SUM,) * len(call.inputs), (SUM,) * len(call.outputs))]
    return []


Labels = Sequence[Hashable]


def labelled(
    call: Call,
    inputs: Iterable[Labels],
    outputs: Iterable[Labels | None],
    reduction: Partial | Replicate = SUM,
    added: Iterable[int] = (),
) -> list[Factor]:
    """Returns one factor for each label. Labels name a tensor's last dims, and a dim of size 1 is broadcast.

    `None` labels a dim that is never split, and in place of an output's labels, an output that no split affects.
    The inputs at the positions `added` are terms of the result, like a bias, so they are partial wherever it is.
    """
    in_dims = [_dims(value, labels) for value, labels in zip(call.inputs, inputs, strict=True)]
    outputs = list(outputs)
    out_dims = [_dims(value, labels or ()) for value, labels in zip(call.outputs, outputs, strict=True)]
    sizes: dict[Hashable, int] = {}
    for value, dims in zip(call.inputs + call.outputs, in_dims + out_dims, strict=True):
        for label, dim in dims.items():
            if sizes.get(label, 1) == 1:
                sizes[label] = value.shape[dim]

    def use(value: Value, dims: Mapping[Hashable, int], label: Hashable, otherwise: Use) -> Use:
        return Along(dims[label]) if label in dims and value.shape[dims[label]] == sizes[label] else otherwise

    factors = []
    for label, size in sizes.items():
        made = tuple(
            use(value, dims, label, REPLICATE if labels is None else reduction)
            for value, dims, labels in zip(call.outputs, out_dims, outputs, strict=True)
        )
        read = tuple(
            use(value, dims, label, reduction if position in added and reduction in made else REPLICATE)
            for position, (value, dims) in enumerate(zip(call.inputs, in_dims, strict=True))
        )
        factors.append(Factor(size, read, made))
    return factors


def _dims(value: Value, labels: Labels) -> dict[Hashable, int]:
    pairs = zip(reversed(labels), reversed(range(value.ndim)), strict=False)
    return {label: dim for label, dim in reversed(list(pairs)) if label is not None}


def einsum(call: Call, equation: str, added: Iterable[int] = ()) -> list[Factor]:
    """Factors from an equation such as `"m k, k n -> m n"`."""
    inputs, outputs = ([term.split() for term in side.split(",")] for side in equation.split("->"))
    return labelled(call, inputs, outputs, added=added)


def all_but(ndim: int, excluded: Iterable[int]) -> list[int | None]:
    """Labels for dims that are split freely, except for those `excluded`."""
    whole = {dim % max(ndim, 1) for dim in excluded}
    return [None if dim in whole else dim for dim in range(ndim)]
