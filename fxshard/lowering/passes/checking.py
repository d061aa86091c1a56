"""Tries what a pass would put in place of some calls against those calls, on small tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxshard.ir.graph import freeze, leaves, map_leaves
from fxshard.ir.samples import Shrunk, difference, objection


class Faster(NamedTuple):
    """Another way to compute an op. `function` takes the `settings` first."""

    function: Callable[..., Any]
    settings: tuple[Any, ...] = ()
    kept: tuple[int, ...] = ()  # Sizes that a sample must keep, since one has to divide another.

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*self.settings, *args, **kwargs)


def is_same_op(op: Any, faster: Faster, args: Any, kwargs: Any) -> bool:
    small = Shrunk(leaves(torch.Tensor, (args, kwargs)), faster.kept)
    form = map_leaves(torch.Tensor, lambda _: Ellipsis, (args, kwargs))

    def with_samples(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*samples: torch.Tensor) -> Any:
            remaining = iter(samples)
            its_args, its_kwargs = map_leaves(type(Ellipsis), lambda _: next(remaining), form)
            return function(*its_args, **its_kwargs)

        return run

    def find() -> str:
        return difference(with_samples(op), with_samples(faster.run), small.samples, with_gradients=False)

    return not objection(str(op), (faster, freeze(form, id), small.geometries), find)


def is_same_as(nodes: Sequence[Node], op: Any, args: Any) -> bool:
    """Returns whether one call of `op` gives what the last of `nodes` does. `args` may hold nodes."""
    inputs = [*dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in nodes)]
    tensors = [node for node in inputs if isinstance(node.meta["val"], torch.Tensor)]
    small = Shrunk([node.meta["val"] for node in tensors])
    numbers = {node: number for number, node in enumerate((*inputs, *nodes))}
    if len(tensors) < len(inputs) or not numbers.keys() >= set(leaves(Node, args)):
        return False

    def shrunk(argument: Any) -> Any:
        is_shape = isinstance(argument, list | tuple) and all(type(size) is int for size in argument)
        return list(small.shape(argument)) if is_shape else "cpu" if isinstance(argument, torch.device) else argument

    def described(target: Any, its_args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        plain = list(map(shrunk, its_args)), {name: shrunk(setting) for name, setting in kwargs.items()}
        return target, *map_leaves(Node, lambda node: _Slot(numbers[node]), plain)

    original, replacement = (
        [described(node.target, node.args, node.kwargs) for node in nodes],
        [described(op, args, {})],
    )

    def running(calls: Sequence[Any]) -> Callable[..., Any]:
        def run(*samples: torch.Tensor) -> Any:
            values = list(samples)
            for target, *arguments in calls:
                its_args, kwargs = map_leaves(_Slot, lambda slot: values[slot], arguments)
                values.append(target(*its_args, **kwargs))
            return None if any(values[-1] is sample for sample in samples) else values[-1]

        return run

    def find() -> str:
        return difference(running(original), running(replacement), small.samples, with_gradients=False)

    return not objection(str(nodes[-1].target), (repr((original, replacement)), small.geometries), find)


class _Slot(int):
    def __repr__(self) -> str:
        return f"%{int(self)}"
