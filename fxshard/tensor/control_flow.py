"""Torch's `cond`, `while_loop`, `scan` and `map` as Python runs them, on tensors that may be sharded.

Each takes the arguments of its higher-order op. A condition is a value of the whole tensors, so all ranks branch alike.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.operators import higher_order
from fxshard.distributed.storage import Wrapper, layout_of

Body = Callable[..., Any]


class _NoEffect(torch.autograd.Function):
    """A zero whose inputs get zeros as their gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.tensors = tensors
        return torch.full((), -0.0, device="cpu")  # Adding it changes no value, not even -0.0.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return tuple(map(torch.zeros_like, ctx.tensors))


def _depending_on(results: Sequence[Any], unused: Sequence[Any]) -> tuple[Any, ...]:
    """Gives operands that the code did not use a gradient of zeros, as torch does, which an optimizer acts on."""
    trained = [operand for operand in unused if isinstance(operand, torch.Tensor) and operand.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return tuple(results)
    zero = _NoEffect.apply(*trained)
    return tuple(r + zero if isinstance(r, torch.Tensor) and r.is_floating_point() else r for r in results)


def cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    branch = if_true if predicate else if_false
    results = branch(*operands)
    if not isinstance(graph := getattr(branch, "graph", None), torch.fx.Graph) or isinstance(results, torch.Tensor):
        return results
    placeholders = graph.find_nodes(op="placeholder")
    return _depending_on(results, [arg for arg, node in zip(operands, placeholders, strict=True) if not node.users])


def while_loop(goes_on: Body, body: Body, carried: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, ...]:
    def is_going(values: Sequence[Any]) -> bool:
        answer = goes_on(*values, *constants)
        return bool(answer[0] if isinstance(answer, list | tuple) else answer)

    if not is_going(carried):
        return _depending_on([item.clone() if isinstance(item, torch.Tensor) else item for item in carried], constants)
    while is_going(carried := body(*carried, *constants)):
        pass
    return tuple(carried)


def scan(body: Body, carried: Sequence[Any], sequences: Sequence[torch.Tensor], constants: Sequence[Any]) -> list[Any]:
    made = []
    for rows in zip(*map(_rows, sequences), strict=True):
        results = body(*carried, *rows, *constants)
        carried = results[: len(carried)]
        made.append(results[len(carried) :])
    return [*carried, *(None if column[0] is None else torch.stack(column) for column in zip(*made, strict=True))]


def map_rows(body: Body, sequences: Sequence[torch.Tensor], constants: Sequence[Any]) -> list[Any]:
    return scan(body, (), sequences, constants)


def _rows(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """Returns a tensor's rows. Every rank needs every step's row, and one gather is cheaper than one for each."""
    is_split = isinstance(tensor, Wrapper) and layout_of(tensor).splits(0)
    return (tensor.full_tensor() if is_split else tensor).unbind()  # type: ignore[attr-defined]


CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    higher_order("cond"): cond,
    higher_order("while_loop"): while_loop,
    higher_order("scan"): scan,
    higher_order("map_impl"): map_rows,
}
