"""Long causal or masked attention, which also splits along its sequence: context parallelism.

A rank with some of the queries either gathers all keys, or is passed each rank's in turn round a ring. The third way,
an all-to-all that trades the sequence for heads, is a reshard like any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fxshard._torch.operators import collectives
from fxshard.ir import ops
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, SUM, ranges
from fxshard.rules.attention_tiles import ADDITIVE, attend, attend_backward, merged
from fxshard.rules.bands import Band
from fxshard.rules.factors import Along, Factor, Use, digit
from fxshard.rules.index_maps import FEW_RUNS
from fxshard.rules.linearity import linear_in
from fxshard.rules.ops.attention import attention_flops
from fxshard.rules.registry import LocalCall, rule
from fxshard.rules.strategies import Sending, Strategy

_LARGEST_RING = 16  # Each step has code of its own.
_MOST_RUNS = 8 * FEW_RUNS  # Along one axis, of which other axes leave a rank only a few.
_POSITIONS = 2
Tensors = Sequence[torch.Tensor]


def _band(call: Call) -> Band:
    return Band(call.arg("query").shape[_POSITIONS], call.arg("key").shape[_POSITIONS], *call.arg("band"))


def _flops(call: Call) -> float:
    return attention_flops(call, _band(call), call.op == ops.tiled_attention_backward)


def _sendings(call: Call, strategy: Strategy) -> Iterator[Sending]:
    _, key, value, *_ = strategy.inputs
    for axis, parts in key.splits(_POSITIONS).items():
        steps, elements = len(parts) - 1, key.largest_numel + value.largest_numel
        yield Sending("ring", axis, steps * elements * call.arg("key").dtype.itemsize, steps)
        if call.op == ops.tiled_attention_backward and steps:
            yield Sending("ring", axis, (steps + 1) * elements * torch.float32.itemsize, steps + 1)


class _Ring:
    """With whole keys it has one member, and sends nothing."""

    def __init__(self, call: LocalCall) -> None:
        self._call, splits = call, call.layout("key").splits(_POSITIONS)
        self._axis = min(splits, default=None)
        self._parts = (call.held("key", _POSITIONS),) if self._axis is None else splits[self._axis]
        self._me, self.size = 0 if self._axis is None else call.coordinate[self._axis], len(self._parts)

    def visits(self) -> Iterator[tuple[Tensors, tuple[Any, ...]]]:
        """Yields each member's keys and values, with the last arguments of `attend`. The next ones travel meanwhile."""
        call, tensors = self._call, [self._call.arg("key"), self._call.arg("value")]
        for step in range(self.size):
            arrival = self.pass_on(tensors, step) if step + 1 < self.size else None
            held = (call.held("query", _POSITIONS), self._parts[(self._me - step) % self.size])
            settings = map(call.arg, ("scale", "operands", "mask", "band"))
            yield tensors, (*settings, *(list(itertools.chain(*runs)) for runs in held))
            tensors = list(arrival()) if arrival else tensors

    def pass_on(self, tensors: Tensors, step: int) -> Callable[[], Tensors]:
        """Sends the next member what belongs to the keys of this step, and gets the like for those of the next."""
        assert self._axis is not None
        outgoing = torch.cat(list(tensors), -1).permute(2, 0, 1, 3).contiguous()
        sent, received = [0] * self.size, [0] * self.size
        sent[(self._me + 1) % self.size] = len(outgoing)
        received[self._me - 1] = ranges.count(self._parts[(self._me - step - 1) % self.size])
        wire = collectives.all_to_all_single(outgoing, received, sent, self._call.group_names[self._axis])
        widths = [tensor.shape[-1] for tensor in tensors]
        return lambda: collectives.wait_tensor(wire).permute(1, 2, 0, 3).split(widths, -1)


def _local(call: LocalCall) -> Any:
    if not call.arg("query").numel() or not call.arg("key").numel():
        return call.all_filled()
    query, ring = call.arg("query"), _Ring(call)
    if call.whole.op == ops.tiled_attention_backward:
        return _gradients(call, ring)
    total = None
    for tensors, settings in ring.visits():
        part = attend(query, *tensors, *settings)
        total = part if total is None else merged(total, part)
    assert total is not None
    return total[0].to(query.dtype), total[1]


def _gradients(call: LocalCall, ring: _Ring) -> Tensors:
    """Returns the gradients. Those of the keys follow them round the ring, and take one more step to get home."""
    query, saved = call.arg("query"), list(map(call.arg, ("grad_out", "out", "logsumexp")))
    of_query, arrival = None, None
    for step, (tensors, settings) in enumerate(ring.visits()):
        terms = attend_backward(query, *tensors, *saved, *settings)
        if ring.size == 1:
            return terms
        term, *of_keys = (term.float() for term in terms)
        of_query = term if of_query is None else of_query + term
        arrival = ring.pass_on(list(map(torch.add, of_keys, arrival())) if arrival else of_keys, step)
    assert of_query is not None and arrival is not None
    return [total.to(query.dtype) for total in (of_query, *arrival())]


@rule(ops.tiled_attention, ops.tiled_attention_backward, local=_local, flops=_flops, sendings=_sendings)
def tiled_attention(call: Call) -> list[Factor]:
    query, key = call.arg("query"), call.arg("key")
    results = ("out", "logsumexp") if call.op == ops.tiled_attention else ("query", "key", "value")

    def factor(size: int, of_query: Along, of_key: Along | None, **settings: Any) -> Factor:
        def use(value: Value, name: str, lacking: Use) -> Use:
            if name == "operands":
                is_shared = not value.ndim or of_query.dim == _POSITIONS or value.shape[of_query.dim] == 1
                return REPLICATE if is_shared else of_query
            return (of_key or lacking) if name in ("key", "value") else of_query

        reads = tuple(use(value, name, REPLICATE) for value, name in zip(call.inputs, call.input_names, strict=True))
        makes = tuple(use(value, name, SUM) for value, name in zip(call.outputs, results, strict=True))
        return Factor(size, reads, makes, **settings)

    key_heads, group, along = key.shape[1], query.shape[1] // key.shape[1], Along(_POSITIONS)
    factors = [factor(query.shape[0], Along(0), Along(0)), factor(key_heads, digit(1, 1, key_heads, group), Along(1))]
    if group > 1:
        factors.append(factor(group, digit(1, key_heads, group, 1), None))
    in_sequence = {"most_runs": _MOST_RUNS, "band": _band(call)}
    factors.append(factor(query.shape[_POSITIONS], along, None, **in_sequence))
    if query.shape[_POSITIONS] == key.shape[_POSITIONS] and not call.arg("mask").startswith(ADDITIVE):
        factors.append(
            factor(query.shape[_POSITIONS], along, along, sends="ring", most_parts=_LARGEST_RING, **in_sequence)
        )
    return factors


linear_in("grad_out", ops.tiled_attention_backward)
