"""Refuses any request for the gradient of a result from which the same graph has computed another.

A compiled graph is one autograd node, so the gradient that passes between two of its results would never show.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge
from torch.fx import GraphModule, Node

from fxshard._torch.autograd import lasting_hooks
from fxshard._torch.tensors import view_base
from fxshard.errors import ShardingError
from fxshard.hooks.autograd import track_requested_inputs
from fxshard.job import per_job


def feeding_results(module: GraphModule) -> dict[int, list[int]]:
    """Returns for the position of each result those of the results that its gradient passes through."""
    returned: Any = module.graph.output_node().args[0]
    positions = {node: at for at, node in enumerate(returned or ()) if _is_tracked(node)}
    behind: dict[Node, frozenset[int]] = {}
    for node in filter(_is_tracked, module.graph.nodes):
        sources = [source for source in node.all_input_nodes if source in behind]
        own = [positions[source] for source in sources if source in positions and source.op != "placeholder"]
        behind[node] = frozenset(own).union(*map(behind.__getitem__, sources))
    return {at: sorted(behind[node]) for node, at in positions.items() if behind[node]}


def _is_tracked(node: Any) -> bool:
    example = node.meta.get("example_value") if isinstance(node, Node) else None
    return any(
        getattr(item, "requires_grad", False) for item in (example if isinstance(example, tuple | list) else [example])
    )


class _Guard:
    __torch_unserializable__ = True

    def __init__(self, watched: Sequence[tuple[weakref.ref[torch.Tensor], dict[int, Any]]]) -> None:
        self._watched = watched

    def __call__(self, gradient: torch.Tensor | None) -> None:
        for reference, hooks in self._watched if gradient is not None else ():
            is_wanted = (tensor := reference()) is not None and (tensor.retains_grad or _is_requested(tensor))
            if is_wanted or any(not isinstance(hook, _Guard) for hook in hooks.values()):
                raise ShardingError(
                    "a result of a compiled call has a hook or retains its gradient, or is among the inputs of "
                    "autograd.grad, but the call has also computed another result from it, whose share of that "
                    "gradient cannot be seen. Compile the parts before and after that tensor separately, or call "
                    "torch._dynamo.graph_break() right after it is made."
                )


_requests = per_job(track_requested_inputs)


def _is_requested(tensor: torch.Tensor) -> bool:
    """Returns whether a running backward has the tensor, or its `GradientEdge`, among its inputs."""
    return any(
        each is tensor or (isinstance(each, GradientEdge) and each[:2] == (tensor.grad_fn, tensor.output_nr))
        for each in itertools.chain(*_requests())
    )


def guard_results(results: Sequence[Any], feeding: dict[int, list[int]]) -> None:
    def has_history(position: int) -> bool:
        return isinstance(results[position], torch.Tensor) and results[position].grad_fn is not None

    for position in filter(has_history, feeding):
        result = results[position]
        # A view of a result is made after the call, so autograd does see what passes between those two.
        fed = (results[at] for at in filter(has_history, feeding[position]))
        hidden = [tensor for tensor in fed if tensor is not result and tensor is not view_base(result)]
        if hidden:
            _requests()
            result.register_hook(_Guard([(weakref.ref(tensor), lasting_hooks(tensor)) for tensor in hidden]))
