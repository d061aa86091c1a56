"""One rank's part of one call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from fxshard._torch.tensors import tree_leaves
from fxshard._torch.triton import functional_launch
from fxshard.errors import Uncapturable
from fxshard.ir import ops
from fxshard.ir.geometry import Geometry, in_order
from fxshard.ir.graph import Call, Value, leaves, map_leaves
from fxshard.ir.sizes import hinted
from fxshard.layout import Coordinate
from fxshard.rules import Analysis, LocalCall, Strategy
from fxshard.rules.registry import Gather


def execute(
    call: Call,
    analysis: Analysis,
    strategy: Strategy,
    inputs: Sequence[torch.Tensor],
    coordinate: Coordinate,
    gather: Gather | None = None,
    op: Any = None,
    group_names: tuple[str, ...] = (),
) -> list[torch.Tensor]:
    """Computes a rank's outputs from inputs that are laid out as `strategy` says. `op` may name the in-place form."""
    if analysis.rule is None and len(call.input_strides) == len(inputs):
        arrange = _with_exact_strides if call.op is functional_launch else in_order
        inputs = [arrange(tensor, strides) for tensor, strides in zip(inputs, call.input_strides, strict=True)]
    remaining = iter(inputs)
    args, kwargs = map_leaves(Value, lambda _: next(remaining), (call.args, call.kwargs))
    with_locals = dataclasses.replace(call, op=op or call.op, args=args, kwargs=kwargs)
    local = LocalCall(call, with_locals, strategy.inputs, strategy.outputs, coordinate, gather, group_names)
    shapes = [layout.local_shape(coordinate) for layout in strategy.outputs]

    is_needless = all(0 in shape for shape in shapes) and not (call.borders or analysis.sendings(call, strategy))
    if analysis.rule is None:
        result = local.run()
    elif is_needless and not analysis.rule.is_view:
        result = local.all_filled()  # Many kernels reject empty tensors.
    else:
        result = analysis.rule.local(local)
    flat = tree_leaves(result)
    outputs = [flat[slot] for slot in call.slots]
    for tensor, value, layout, shape in zip(outputs, call.outputs, strategy.outputs, shapes, strict=True):
        if not layout.is_replicated and (tensor.shape, tensor.dtype) != (shape, value.dtype):
            raise AssertionError(
                f"the rule for {call.op} made {tensor.dtype}{list(tensor.shape)}, not {value.dtype}{list(shape)}"
            )
    return outputs


def _with_exact_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Returns a tensor with just these strides, which a Triton kernel has been told as plain numbers."""
    if Geometry(hinted(tuple(tensor.shape)), tuple(strides), 0, tensor.dtype).is_dense:
        return in_order(tensor, strides)
    if leaves(torch.SymInt, tuple(tensor.shape)):
        raise Uncapturable("a Triton kernel reads a view with gaps, whose strides must be known")
    return ops.restrided(tensor, list(strides))
