"""Checks rules against the whole op, with one process playing every rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.tensors import tree_leaves
from fxshard.errors import ShardingError, UsageError
from fxshard.ir.graph import Call, Value, leaves, map_leaves
from fxshard.kernels.softmax_merge import softmax_merge
from fxshard.layout import SOFTMAX, SUM, Coordinate, Layout, Mesh, Partial, ranges
from fxshard.layout.ranges import Parts
from fxshard.rules import AxisChoice, Strategy, analyse
from fxshard.rules.custom import as_overload
from fxshard.rules.execute import execute
from fxshard.rules.strategies import choose, combine

MESHES = (Mesh((3,), ("x",)), Mesh((2, 2), ("x", "y")))


def check_rule(op: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raises unless every way in which the rule for `op` splits these arguments gives what `op` itself does."""
    op = as_overload(op, "check_rule")
    call, inputs, expected = call_on(op, *map_leaves(torch.Tensor, torch.Tensor.detach, (args, kwargs)))
    if (analysis := analyse(call)).rule is None:
        raise UsageError(f"check_rule({op}): nothing to check, as {analysis.reason}. Call register_rule first.")
    if not any(factor.size > 1 for factor in analysis.factors):
        raise UsageError(f"check_rule({op}): the rule splits no dim of these arguments. Pass larger ones.")
    for mesh in MESHES:
        for strategy in strategies_of(call, mesh):
            check_strategy(call, strategy, mesh, inputs, expected)


def call_on(op: Any, args: Any, kwargs: Any) -> tuple[Call, list[torch.Tensor], list[torch.Tensor]]:
    """Runs an op on whole tensors. Returns its call, its input tensors and its results."""
    results = tree_leaves(op(*args, **kwargs))
    slots = tuple(slot for slot, result in enumerate(results) if isinstance(result, torch.Tensor))
    expected, inputs = [results[slot] for slot in slots], leaves(torch.Tensor, (args, kwargs))
    args, kwargs = map_leaves(torch.Tensor, Value.like, (args, kwargs))
    call = Call(op, args, kwargs, tuple(map(Value.like, expected)), slots)
    call.input_strides = tuple(tensor.stride() for tensor in inputs)
    return call, inputs, expected


def _splits(size: int, mesh: Mesh, axis: int) -> list[Parts]:
    ranks = mesh.shape[axis]
    if mesh.ndim > 1:
        return [ranges.chunk(size, ranks), ranges.nested_chunks(size, mesh.shape[: axis + 1])[-1]]
    dealt = ranges.chunk(size, 2 * ranks)
    return [
        ranges.chunk(size, ranks),
        (ranges.span(0, min(1, size)), *[()] * (ranks - 2), ranges.span(1, size)),
        ((), *ranges.chunk(size, ranks - 1)[::-1]),
        tuple(ranges.normalize(dealt[index] + dealt[index + ranks]) for index in range(ranks)),
    ]


def strategies_of(call: Call, mesh: Mesh) -> Iterator[Strategy]:
    """Yields a strategy for each factor and axis. On one axis, also uneven, empty, reversed and interleaved ones."""
    factors, device_type = analyse(call).factors, (call.inputs + call.outputs)[0].device.type

    def choices(axis: int) -> list[AxisChoice]:
        splits = (
            choose(call, factor, parts, device_type)
            for factor in factors
            for parts in ([()] if factor.passes_partial else _splits(factor.size, mesh, axis) if factor.size else [])
        )
        return list(dict.fromkeys(filter(None, splits)))

    return filter(None, (combine(call, picked) for picked in itertools.product(*map(choices, range(mesh.ndim)))))


def check_strategy(
    call: Call,
    strategy: Strategy,
    mesh: Mesh,
    inputs: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    tolerance: float | None = None,
) -> None:
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, equal_nan=True)
    try:
        results = _run_everywhere(call, strategy, mesh, inputs)
        for position, (whole, layout) in enumerate(zip(expected, strategy.outputs, strict=True)):
            for coordinate in mesh.coordinates():
                part = completed({peer: made[position] for peer, made in results.items()}, layout, coordinate)
                wanted = part_of(whole, layout.reduced(), coordinate, mesh)
                close(_comparable(part, layout), _comparable(wanted, layout))
    except Exception as error:
        sides = (zip(call.inputs, strategy.inputs, strict=True), zip(call.outputs, strategy.outputs, strict=True))
        layouts = " -> ".join(", ".join(layout.describe(mesh, v.dtype) for v, layout in side) for side in sides)
        raise ShardingError(
            f"the rule for {call.op} is wrong for {layouts} on the mesh {mesh}. A dim that the op does not treat index "
            f"by index must stay whole, and one that a result lacks must be summed over.\n{error}"
        ) from error


def _run_everywhere(
    call: Call, strategy: Strategy, mesh: Mesh, inputs: Sequence[torch.Tensor]
) -> dict[Coordinate, list[torch.Tensor]]:
    """Runs a call on every rank. Where ranks gather summaries, all run again for each, with what the others offered."""
    offered: dict[tuple[Coordinate, int], torch.Tensor] = {}

    def run(coordinate: Coordinate) -> list[torch.Tensor]:
        def gather(summary: torch.Tensor, axis: int) -> torch.Tensor:
            offered[coordinate, axis] = summary
            peers = ((*coordinate[:axis], peer, *coordinate[axis + 1 :]) for peer in range(mesh.shape[axis]))
            return torch.stack([offered.get((peer, axis), summary) for peer in peers])

        parts = [
            part_of(tensor, layout, coordinate, mesh) for tensor, layout in zip(inputs, strategy.inputs, strict=True)
        ]
        return execute(call, analyse(call), strategy, parts, coordinate, gather)

    results = {coordinate: run(coordinate) for coordinate in mesh.coordinates()}
    for _ in {axis for _, axis in offered}:
        results = {coordinate: run(coordinate) for coordinate in mesh.coordinates()}
    return results


def _index(layout: Layout, coordinate: Coordinate) -> tuple[torch.Tensor, ...]:
    held = (ranges.indices(layout.held(dim, coordinate)) for dim in range(len(layout.shape)))
    along = [torch.tensor(indices, dtype=torch.int64) for indices in held]
    return tuple(index.view([-1] + [1] * (len(along) - 1 - dim)) for dim, index in enumerate(along))


def part_of(tensor: torch.Tensor, layout: Layout, coordinate: Coordinate, mesh: Mesh) -> torch.Tensor:
    """Returns what one rank holds, element by element. Each rank's share of a partial value differs from the whole."""
    part = tensor[_index(layout, coordinate)].clone()
    for placement, along_axis, size in zip(layout.placements, coordinate, mesh.shape, strict=True):
        if placement == SUM:
            part = part * 2 if along_axis else part * (3 - 2 * size)
        elif isinstance(placement, Partial) and along_axis:
            part = part - 1 if placement.op == "max" else part + 1
    return part


def completed(parts: Mapping[Coordinate, torch.Tensor], layout: Layout, coordinate: Coordinate) -> torch.Tensor:
    """Returns one rank's part, once the ranks' shares of a partial value are combined."""
    kinds = {axis: placement.op for axis, placement in enumerate(layout.placements) if isinstance(placement, Partial)}
    terms = [
        p
        for peer, p in parts.items()
        if all(i in kinds or peer[i] == own_index for i, own_index in enumerate(coordinate))
    ]
    if SOFTMAX in layout.placements:
        return softmax_merge(terms)
    kind = next(iter(kinds.values()), "sum")
    return functools.reduce(torch.add if kind == "sum" else torch.maximum if kind == "max" else torch.minimum, terms)


def _comparable(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Returns a form for comparing. Softmax statistics of the same result may differ in their peak."""
    if SOFTMAX not in layout.placements:
        return tensor
    mass = tensor[..., 1:2]
    return torch.where(mass == 0, 0.0, torch.cat([tensor[..., :1] + mass.log(), tensor[..., 2:] / mass], -1))
