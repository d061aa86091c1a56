"""A mixture of experts as one operator, and expert parallelism.

An axis may split the tokens, the experts or their inner width. Or it splits tokens and experts both, and each token is
*dispatched* to its experts' ranks and back. `distributed/experts.py` has what a rank then runs.

`activation` is JSON: how many segments the inner width has, such as gate and up, whether those alternate, and a recipe
each for the activation and its gradients.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call
from fxshard.layout import REPLICATE, SUM, Layout, ranges
from fxshard.layout.local import locate
from fxshard.rules.factors import Along, Factor, Use, digit
from fxshard.rules.index_maps import Dealt
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule
from fxshard.rules.strategies import Sending, Strategy

WEIGHTS = ("up", "down", "up_bias", "down_bias")
_OF_TOKENS = ("tokens", "choices", "gradient", "rows", "received", "hidden")
_MOST_BLOCKS = 64


def _result_names(call: Call) -> list[str]:
    if call.op == ops.experts:
        return ["rows", "received", "hidden"]
    return ["rows", *itertools.compress(WEIGHTS, call.arg("wanted"))]


def _flops(call: Call) -> float:
    products = 1 if call.op == ops.experts else 1 + any(call.arg("wanted")[:2])
    per_pair = sum(math.prod(call.arg(name).shape[1:]) for name in ("up", "down"))
    return 2.0 * products * math.prod(call.arg("choices").shape) * per_pair


def _dispatching_axes(choices: Layout, up: Layout) -> list[int]:
    return [axis for axis, parts in choices.splits(0).items() if axis in up.splits(0) and len(parts) > 1]


def _sendings(call: Call, strategy: Strategy) -> Iterator[Sending]:
    """Yields what is sent if the experts are chosen evenly: the tokens there and back, and in forward their counts."""
    (choices, up), is_forward = strategy.inputs[1:3], call.op == ops.experts
    width = call.arg("up").shape[1] + call.arg("down").shape[2]
    for axis in _dispatching_axes(choices, up):
        ranks = len(up.splits(0)[axis])
        nbytes = choices.largest_numel * width * call.arg("up").dtype.itemsize * (ranks - 1) // ranks
        counts = (ranks - 1) * up.shape[0] * torch.int32.itemsize * is_forward
        yield Sending("dispatch", axis, nbytes + counts, 2 + is_forward)


def _local(call: LocalCall) -> Any:
    if not all(call.arg(name).numel() for name in ("choices", "up", "down")):
        return _without_products(call)
    layout, choices = call.layout("up"), call.arg("choices")
    axes, experts, owners = _dispatching_axes(call.layout("choices"), layout), layout.shape[0], list[int]()
    kept = layout
    for axis in axes:
        kept = kept.with_placement(axis, REPLICATE)
        owner = {expert: rank for rank, part in enumerate(layout.splits(0)[axis]) for expert in ranges.indices(part)}
        owners += [owner[expert] for expert in range(experts)]
    # What other ranks along the remaining axes compute is given to an expert that is not there.
    position, is_kept = locate(choices, kept.held(0, call.coordinate))
    choices = torch.where(is_kept, choices, experts) if axes else torch.where(is_kept, position, len(call.arg("up")))
    held = ranges.indices(call.held("up", 0)) if axes else []
    args, _ = call.local.replace_args(choices=choices)
    local_op = ops.experts_of_shard if call.whole.op == ops.experts else ops.experts_of_shard_backward
    return local_op(*args, held, owners, [call.group_names[axis] for axis in axes])


def _without_products(call: LocalCall) -> list[torch.Tensor | None]:
    """Returns the results of a rank with none of the inner width, which still has its part in the second bias."""
    results, names = call.all_filled(), _result_names(call.whole)
    if not call.arg("choices").numel() or not len(call.arg("up")):
        return results
    position, is_held = locate(call.arg("choices"), call.held("up", 0))
    if "down_bias" in call.whole.input_names:
        results[0] = torch.where(is_held[..., None], call.arg("down_bias")[position], 0)
    elif "down_bias" in names:
        terms = torch.where(is_held[..., None], call.arg("gradient"), 0)
        results[-1] = call.filled(0, -1).index_put([position], terms, accumulate=True)
    return results


@rule(ops.experts, ops.experts_backward, local=_local, flops=_flops, sendings=_sendings)
def experts(call: Call) -> list[Factor]:
    """Returns the factors, which forward and backward list in the same order."""
    (count, inner, _), (tokens, _) = call.arg("down").shape, call.arg("choices").shape
    segments, is_interleaved, *_ = json.loads(call.arg("activation"))

    def factor(size: int, uses: dict[str, Use], summed: tuple[str, ...]) -> Factor:
        reads = tuple(uses.get(name, REPLICATE) for name in call.input_names)
        makes = (SUM if name in summed else uses.get(name, REPLICATE) for name in _result_names(call))
        return Factor(size, reads, tuple(makes))

    def in_segments(dim: int) -> Along:
        return digit(dim, 1, inner, segments) if is_interleaved else digit(dim, segments, inner, 1)

    by_token: dict[str, Use] = dict.fromkeys(_OF_TOKENS, Along(0))
    by_width: dict[str, Use] = {
        "up": in_segments(2),
        "hidden": in_segments(2),
        "up_bias": in_segments(1),
        "down": Along(1),
    }
    factors = [
        factor(tokens, by_token, WEIGHTS),
        factor(count, dict.fromkeys(WEIGHTS, Along(0)), ("rows",)),
        factor(inner, by_width | ({"down_bias": SUM} if call.op == ops.experts else {}), ("rows",)),
    ]
    for blocks in (size for size in range(1, min(count // 2, _MOST_BLOCKS) + 1) if not count % size):
        dealt = dict.fromkeys(WEIGHTS, Along(0, Dealt(count, blocks)))
        factors.append(dataclasses.replace(factor(tokens, by_token | dealt, ()), sends="dispatch"))
    return factors


linear_in("gradient", ops.experts_backward)
