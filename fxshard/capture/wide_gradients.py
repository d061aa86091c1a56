"""Gives a weight whose `grad_dtype` is wider than itself a gradient of that dtype. AOTAutograd would not."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import torch

from fxshard.capture.signature import Root
from fxshard.ir.graph import Call, Graph, Value

aten = torch.ops.aten


def widen_gradients(graph: Graph, roots: Sequence[Root]) -> None:
    """Casts each use's gradient to the root's `grad_dtype` before summing, as eager does. Old sums become unused."""
    wanted = [(edge, root.gradient_dtype) for edge, root in zip(graph.inputs, roots, strict=True)]
    if not (
        wanted := [(edge, dtype) for edge, dtype in wanted if dtype and dtype.itemsize > edge.value.dtype.itemsize]
    ):
        return
    makers = {value: call for call in graph.calls if call.is_backward for value in call.outputs}
    following: dict[Call | None, list[Call]] = collections.defaultdict(list)

    def widened(value: Value, dtype: torch.dtype) -> Value:
        maker, wide = makers.get(value), Value(value.shape, dtype, value.device)
        if maker and maker.op == aten.add.Tensor and len(maker.inputs) == 2 and not maker.kwargs:
            terms = tuple(widened(term, dtype) for term in maker.inputs)
            following[maker].append(dataclasses.replace(maker, args=terms, outputs=(wide,)))
        else:
            cast = Call(aten._to_copy.default, (value,), {"dtype": dtype}, (wide,), is_backward=True)
            cast.block, cast.source = (maker.block, maker.source) if maker else (None, "")
            following[maker].append(cast)
        return wide

    for edge, dtype in wanted:
        if edge.gradient is not None and dtype is not None:
            edge.gradient = widened(edge.gradient, dtype)
    forward = [call for call in graph.calls if not call.is_backward]
    backward = (new for call in graph.calls[len(forward) :] for new in (call, *following[call]))
    graph.calls = [*forward, *following[None], *backward]
