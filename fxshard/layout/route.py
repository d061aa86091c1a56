"""The steps that turn one layout into another, each confined to one mesh axis."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Literal

import torch

from fxshard._torch.numbers import cached
from fxshard.layout import ranges
from fxshard.layout.layout import REPLICATE, SOFTMAX, SUM, Layout, Partial, Placement, Replicate, Split
from fxshard.layout.mesh import Mesh
from fxshard.layout.ranges import Parts, Runs

Collective = Literal["all_gather", "all_reduce", "reduce_scatter", "all_to_all"]
Kind = Collective | Literal["local"]
# What both gloo and NCCL can send and add up. Anything else travels as bytes.
WIRE_DTYPES = (
    torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int8, torch.int32, torch.int64,
)  # fmt: skip


@dataclass(frozen=True)
class Step:
    kind: Kind  # What it achieves. Another collective may be the faster way to do that.
    axis: int
    ranks: int
    source: Layout
    target: Layout
    sent_elements: float  # By the rank that sends most.
    received_elements: float

    @property
    def is_shift(self) -> bool:
        """Whether it only moves the borders between shards."""
        return self.kind == "all_to_all" and self.source.splits_like(self.target)

    def ways(self, dtype: torch.dtype) -> dict[Collective, float]:
        """The collectives that can carry out this step, each with the most elements that a rank sends or receives."""
        # The backends' max and min do not propagate NaN, so only sums are left to them.
        can_add = self.source.placements[self.axis] == SUM and dtype in WIRE_DTYPES
        named: list[Collective] = []
        if self.kind == "all_reduce":
            named = ["all_reduce" if can_add else "all_gather"]
        elif self.kind == "all_gather" and _is_even(self.source, self.axis):
            named = ["all_gather"]
        elif self.kind == "reduce_scatter" and can_add and _is_even(self.target, self.axis):
            named = ["reduce_scatter"]
        return {way: max(self.sent_by(way), self.received_elements) for way in (*named, "all_to_all")}

    def sent_by(self, collective: Collective) -> float:
        """In any other way than by name, an all-reduce sends each rank's whole term to every peer."""
        is_direct = self.kind == "all_reduce" != collective
        return self.sent_elements * self.ranks / 2 if is_direct else self.sent_elements


@functools.lru_cache(maxsize=1 << 14)
def _is_even(layout: Layout, axis: int) -> bool:
    """Whether the shards of each group along `axis` have one shape and no overlaps, as named collectives need."""
    split = layout.placements[axis]
    assert isinstance(split, Split)
    others = [parts for other, parts in layout.splits(split.dim).items() if other != axis]
    return ranges.is_partition(split.parts, layout.shape[split.dim]) and all(
        len({ranges.count(functools.reduce(ranges.intersect, sets, part)) for part in split.parts}) == 1
        for sets in itertools.product(*others)
    )


@functools.lru_cache(maxsize=1 << 16)
def route(source: Layout, target: Layout, mesh: Mesh) -> tuple[Step, ...]:
    """Steps that shrink the local tensor come first and those that grow it last, so that the least is sent."""
    if SOFTMAX in source.placements and target.splits(len(target.shape) - 1):  # Merging needs all of that dim.
        return route(source, source.reduced(), mesh) + route(source.reduced(), target, mesh)
    reshards: list[tuple[int, int, Placement]] = []
    for axis, (before, after) in enumerate(zip(source.placements, target.placements, strict=True)):
        if before == after:
            continue
        if isinstance(after, Partial):
            if not isinstance(before, Replicate):
                reshards.append((_urgency(before, REPLICATE), axis, REPLICATE))
            reshards.append((5, axis, after))
        else:
            reshards.append((_urgency(before, after), axis, after))
    steps = []
    for _, axis, placement in sorted(reshards, key=lambda move: move[:2]):
        steps.append(_step(source, axis, placement, mesh.shape[axis]))
        source = steps[-1].target
    return tuple(steps)


def _urgency(before: Placement, after: Placement) -> int:
    order = [(Replicate, Split), (Partial, Split), (Split, Split), (Partial, Replicate), (Split, Replicate)]
    return order.index((type(before), type(after)))


def _step(source: Layout, axis: int, after: Placement, ranks: int) -> Step:
    before, target = source.placements[axis], source.with_placement(axis, after)
    kind: Kind
    if isinstance(before, Replicate) or 0 in source.shape or ranks == 1:
        kind, sent, received = "local", 0.0, 0.0
    elif isinstance(before, Split):
        sent, received = _exchanged_shares(source.shape, before, after)
        kind = "local" if not sent else "all_to_all" if isinstance(after, Split) else "all_gather"
    elif isinstance(after, Split):
        shares = [ranges.count(part) / source.shape[after.dim] for part in after.parts]
        kind, sent, received = "reduce_scatter", sum(shares) - min(shares), max(shares) * (ranks - 1)
    else:
        kind, sent, received = "all_reduce", 2 * (ranks - 1) / ranks, 2 * (ranks - 1) / ranks
    elements = source.with_placement(axis, REPLICATE).largest_numel
    return Step(kind, axis, ranks, source, target, sent * elements, received * elements)


@cached(1 << 12)
def suppliers(parts: Parts, receiver: int, wanted: Runs) -> Parts:
    """Which of the `wanted` indices each coordinate supplies. The receiver's own copy comes first."""
    supplied: list[Runs] = [()] * len(parts)
    for sender in (receiver, *range(receiver), *range(receiver + 1, len(parts))):
        supplied[sender] = ranges.intersect(wanted, parts[sender])
        wanted = ranges.subtract(wanted, supplied[sender])
    return tuple(supplied)


def wanted_by(receiver: int, placement: Placement, dim: int, size: int) -> Runs:
    """The indices of `dim` that `placement` alone leaves with a coordinate."""
    return placement.parts[receiver] if isinstance(placement, Split) and placement.dim == dim else ranges.span(0, size)


@functools.lru_cache(maxsize=1 << 14)
def _exchanged_shares(shape: tuple[int, ...], before: Split, after: Placement) -> tuple[float, float]:
    """The largest shares of the tensor that one coordinate sends and receives."""
    size, ranks = shape[before.dim], len(before.parts)
    sent, received = [0.0] * ranks, [0.0] * ranks
    for receiver in range(ranks):
        across = 1.0
        if isinstance(after, Split) and after.dim != before.dim:
            across = ranges.count(after.parts[receiver]) / shape[after.dim]
        wanted = wanted_by(receiver, after, before.dim, size)
        for sender, runs in enumerate(suppliers(before.parts, receiver, wanted)):
            if sender != receiver:
                share = across * ranges.count(runs) / size
                sent[sender] += share
                received[receiver] += share
    return max(sent), max(received)
