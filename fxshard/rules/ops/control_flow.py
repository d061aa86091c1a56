"""`cond`, `while_loop`, `scan` and `map` as calls whose bodies have plans of their own.

Such a call has no factors. It has `borders`, the layouts in which its bodies take and return their tensors.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.operators import higher_order
from fxshard._torch.tensors import tree_leaves
from fxshard.ir.graph import Call, leaves, map_leaves
from fxshard.layout import Coordinate
from fxshard.rules.factors import Factor, NoRule
from fxshard.rules.registry import RULES, LocalCall, Rule, Scratch

COND, WHILE_LOOP, SCAN, MAP = map(higher_order, ("cond", "while_loop", "scan", "map_impl"))


class PlannedBody(abc.ABC):
    """Takes the place of a body among a call's arguments."""

    peak_bytes: int  # Beside its inputs.
    is_random: bool

    @abc.abstractmethod
    def lower(self, coordinate: Coordinate) -> Callable[..., Sequence[torch.Tensor]]:
        """Returns the function that one rank runs on its parts, which are contiguous."""


def control_flow(call: Call) -> list[Factor]:
    if not call.borders:
        raise NoRule("its bodies have no plan")
    return []


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous tensor. Torch compares the strides of what is carried, even for dims of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _local(call: LocalCall) -> Any:
    def lowered(body: PlannedBody) -> Callable[..., Any]:
        run, is_test = body.lower(call.coordinate), call.whole.op is WHILE_LOOP and body is call.whole.args[0]
        return lambda *parts: run(*parts)[0] if is_test else tuple(map(_dense, run(*parts)))

    results = call.whole.op(*map_leaves(PlannedBody, lowered, map_leaves(torch.Tensor, _dense, call.local.args)))
    # This keeps the call on a rank that needs none of its results, since the others wait for its collectives.
    torch.ops.aten._assert_tensor_metadata(first := tree_leaves(results)[0], dtype=first.dtype)
    return results


def _scratch(call: Call, layouts: Any) -> Scratch:
    return Scratch(max((body.peak_bytes for body in leaves(PlannedBody, call.args)), default=0))


RULES.update(
    dict.fromkeys((COND, WHILE_LOOP, SCAN, MAP), Rule(control_flow, _local, lambda _: 0.0, False, scratch=_scratch))
)
