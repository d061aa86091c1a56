"""Gives long attention, if it is causal or masked, the form that splits along its sequence and holds no dense mask."""

from __future__ import annotations

import collections
import dataclasses
import functools

import torch

from fxshard._torch.operators import Operator
from fxshard.capture.mask_samples import Lineages, mask_difference
from fxshard.capture.masks import Mask, MaskReader, Placed
from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Value, freeze
from fxshard.ir.samples import objection
from fxshard.rules.attention_tiles import ADDITIVE
from fxshard.rules.ops import attention

aten = torch.ops.aten
_TILED = "attention in tiles, which needs no dense mask"
LEAST_PAIRS = 2048**2  # Of queries and keys. Below this, attention is a small part of a layer, and its mask is small.


def tile_long_attention(graph: Graph) -> None:
    """Changes `graph` in place, and leaves the calls that made the masks for the caller to drop."""
    if not (forward := [call for call in graph.calls if call.op in attention.FORWARD and _is_long(call)]):
        return
    rewriter = _Rewriter(graph)
    for call in forward:
        rewriter.rewrite(call)
    graph.calls = [
        *rewriter.following[None],
        *(new for call in graph.calls for new in (rewriter.replaced.get(call, call), *rewriter.following[call])),
    ]


def _is_long(call: Call) -> bool:
    """Returns whether attention is long enough to be tiled. With symbolic sizes, the comparison becomes a guard."""
    query, key = call.arg("query"), call.arg("key")
    is_plain = query.ndim == 4 and 1 in call.slots and not call.arg("dropout_p") and query.dtype != torch.float64
    is_masked = call.arg("is_causal") or any(name in attention.MASKS for name in call.input_names)
    return bool(is_plain and is_masked and query.shape[2] * key.shape[2] >= LEAST_PAIRS)


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._makers = {value: call for call in graph.calls for value in call.outputs}
        self._readers: dict[Value, list[Call | None]] = collections.defaultdict(list)
        for call in graph.calls:
            for value in call.inputs:
                self._readers[value].append(call)
        for _, value, _ in (*graph.results(backward=False), *graph.results(backward=True)):
            self._readers[value].append(None)
        self._lineages = Lineages(self._makers)
        self.replaced: dict[Call, Call] = {}
        self.following: dict[Call | None, list[Call]] = collections.defaultdict(list)
        self._read, self._operand = functools.cache(MaskReader(self._makers).read), functools.cache(self._in_four_dims)

    def rewrite(self, call: Call) -> None:
        backward = dict.fromkeys(reader for value in call.outputs[1:] for reader in self._readers[value])
        twins = [reader for reader in backward if reader is not None and self._is_plain_backward(reader)]
        dense = next((call.arg(name) for name in call.input_names if name in attention.MASKS), None)
        mask = Mask(None, None, "", (), False) if dense is None else self._read(dense)
        if mask is None or len(twins) < len(backward):
            cause = (
                "its mask is not made elementwise from smaller tensors" if mask is None else "its mask has a gradient"
            )
            call.missed = f"{_TILED}, but {cause}"
            return
        highest = min(mask.highest or 0, 0) if call.arg("is_causal") else mask.highest
        query, result = call.arg("query"), call.outputs[0]
        tensors = (query, call.arg("key"), call.arg("value"), list(map(self._operand, mask.operands)))
        args = (*tensors, ADDITIVE * mask.is_additive + mask.recipe, [mask.lowest, highest], call.arg("scale"))
        logsumexp = Value(query.shape[:3], torch.float32, query.device)
        tiled = _as(call, ops.tiled_attention, args, (result, logsumexp))
        key = freeze((dense, call.arg("is_causal"), query.shape, call.arg("key").shape, args[3:]), self._lineages.of)
        if cause := objection("long attention", key, lambda: mask_difference(self._makers, call, dense, tiled)):
            call.missed = f"{_TILED}, but {cause}"
            return
        self.replaced[call] = tiled
        for twin in twins:
            own = (*map(twin.arg, ("query", "key", "value")), *args[3:], twin.args[0], twin.arg("out"), logsumexp)
            self.replaced[twin] = _as(twin, ops.tiled_attention_backward, own, twin.outputs[:3])

    def _is_plain_backward(self, call: Call) -> bool:
        """Returns whether a call is attention's backward with no gradient for the mask."""
        is_twin = call.op in attention.BACKWARD and call.slots[:3] == (0, 1, 2)
        return is_twin and not any(self._readers[value] for value in call.outputs[3:])

    def _in_four_dims(self, operand: Placed) -> Value:
        value, maker = operand.value, self._makers.get(operand.value)
        if not value.ndim or (value.ndim == 4 and all(role in (None, dim) for dim, role in enumerate(operand.roles))):
            return value
        view = Call(
            aten.view.default, (value, operand.shape), {}, (Value(tuple(operand.shape), value.dtype, value.device),)
        )
        view.is_backward, view.block = (maker.is_backward, maker.block) if maker else (False, None)
        self.following[maker].append(view)
        self._makers[view.outputs[0]] = view
        return view.outputs[0]


def _as(call: Call, op: Operator, args: tuple[object, ...], outputs: tuple[Value, ...]) -> Call:
    return dataclasses.replace(
        call, op=op, args=args, kwargs={}, outputs=outputs, slots=tuple(range(len(outputs))), input_strides=()
    )
