"""Sorts the results of a run into fresh tensors, which the graph returns, and views, which are made after it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.autograd import CustomFunctionNode
from fxshard._torch.numbers import hint
from fxshard._torch.tensors import storage_id, view_base
from fxshard.capture.signature import Constant, View, tracking_of
from fxshard.errors import Uncapturable
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import PLAIN_BYTES, Graph

INTERNAL = "fxshard_internal"  # In the meta of a result that only fxshard sees, and so need not be a plain tensor.


@dataclass(frozen=True)
class Argument:
    """The result is this very argument."""

    position: int


# The roots of views are numbered through the graph's inputs, then its fresh outputs.
Result = View | Argument | Constant


@dataclass
class SortedResults:
    results: list[Result]
    fresh: list[torch.Tensor]
    visible_bytes: list[int]


def sort_results(
    values: Sequence[Any], arguments: Sequence[Any], inputs: Sequence[torch.Tensor], owners: dict[int, torch.Tensor]
) -> SortedResults:
    """Sorts results into fresh tensors and views. `owners` has the first tensor seen over each piece of memory."""
    positions = {id(arg): position for position, arg in enumerate(arguments) if isinstance(arg, torch.Tensor)}
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for value in values:
        if isinstance(value, torch.Tensor) and id(value) not in positions:
            if value.layout != torch.strided or value.is_conj() or value.is_neg():
                raise Uncapturable("it returns a sparse or lazily conjugated tensor")
            groups.setdefault(storage_id(value), {})[id(value)] = value

    roots, numbers = list(inputs), {storage_id(root): number for number, root in enumerate(inputs)}
    views: dict[int, View] = {}
    visible_bytes = []
    for storage, group in groups.items():
        if storage not in numbers:
            numbers[storage] = len(roots)
            roots.append(_fresh_root(list(group.values()), owners[storage]))
            visible_bytes.append(min((tensor.numel() * tensor.element_size() for tensor in group.values()), key=hint))
        views.update(
            {key: _as_view(tensor, numbers[storage], roots[numbers[storage]]) for key, tensor in group.items()}
        )

    def result(value: Any) -> Result:
        if isinstance(value, torch.Tensor):
            return Argument(positions[id(value)]) if id(value) in positions else views[id(value)]
        if isinstance(value, list | tuple | dict):
            raise Uncapturable("it returns a container")
        return Constant(value)

    return SortedResults([result(value) for value in values], roots[len(inputs) :], visible_bytes)


def _fresh_root(group: list[torch.Tensor], owner: torch.Tensor) -> torch.Tensor:
    """Returns the tensor to return so that all of `group` can be made from it."""
    tracked = [tensor for tensor in group if tensor.grad_fn is not None]
    bases = [tensor if (base := view_base(tensor)) is None else base for tensor in tracked]
    if len(group) == 1:
        # Keeping the gaps of a lone view is worth a small base, but not a large one.
        is_compact = Geometry.of(group[0]).is_dense or hint(owner.numel()) * owner.element_size() > PLAIN_BYTES
        if is_compact or not _leads_to(bases[0] if bases else owner, group):
            return group[0]
    for candidate in (*bases, *group, owner):
        if _leads_to(candidate, group):
            return candidate
    raise Uncapturable("its results share memory in a way that no views of one tensor reproduce")


def _leads_to(root: torch.Tensor, group: list[torch.Tensor]) -> bool:
    return all(Geometry.of(root).covers(Geometry.of(tensor)) and _has_history_of_view(tensor, root) for tensor in group)


def _has_history_of_view(tensor: torch.Tensor, root: torch.Tensor) -> bool:
    """Returns whether a plain view of `root` has the gradient that `tensor` has."""
    node = tensor.grad_fn
    if node is None or tensor is root:
        return True
    if view_base(tensor) is not root:
        return False
    while node is not None and node is not root.grad_fn and node.next_functions:
        if isinstance(node, CustomFunctionNode):
            return False
        node = node.next_functions[0][0]
    return True


def _as_view(tensor: torch.Tensor, number: int, root: torch.Tensor) -> View:
    if tensor is root:
        return View(number)
    if not _has_history_of_view(tensor, root):
        raise Uncapturable("it returns a view of an argument that has a gradient of its own")
    return View(number, Geometry.of(tensor).shifted(Geometry.of(root).byte_range[0]), tracking_of(tensor, root))


def rebuild_results(
    graph: Graph,
    described: Sequence[Result],
    args: Sequence[Any],
    roots: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
) -> list[Any]:
    """Returns what the Dynamo graph returns, from the outputs of its global graph."""
    tensors = list(roots)
    for output, tensor in zip(graph.outputs, outputs, strict=True):
        if output.replaces is None:
            tensors.append(tensor)
        else:
            with torch.enable_grad():
                roots[output.replaces].copy_(tensor)
    made: dict[int, torch.Tensor] = {}  # One tensor that is returned twice stays one object.
    results = []
    for result in described:
        if isinstance(result, View):
            if id(result) not in made:
                made[id(result)] = result.of(tensors[result.root])
            results.append(made[id(result)])
        else:
            results.append(args[result.position] if isinstance(result, Argument) else result.value)
    return results
