"""One rank's part of a mixture of experts.

Graphs have fixed shapes, and the number of tokens that arrive is not fixed. So where tokens travel, forward hands
backward a *carrier*: one element in the shape that even routing would give. The real rows live as long as it does.
"""

from __future__ import annotations

import itertools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fxshard._torch.operators import grouped_product
from fxshard._torch.tensors import storage_id
from fxshard.distributed.dispatch import Wave, in_turns, waves_for
from fxshard.errors import ShardingError
from fxshard.ir.ops import empty_gradients_of_experts
from fxshard.ir.recipes import recipe_function


class _Kept(NamedTuple):
    """What backward needs of one wave."""

    wave: Wave
    received: torch.Tensor
    hidden: torch.Tensor


_CARRIED: dict[int, list[_Kept]] = {}  # By the id of a carrier's storage.


def _carriers(kept: list[_Kept], choices: torch.Tensor) -> list[torch.Tensor]:
    carriers = [rows.new_zeros(1).as_strided((*choices.shape, rows.shape[1]), (0, 0, 0)) for rows in kept[0][1:]]
    _CARRIED[key := storage_id(carriers[-1])] = kept
    weakref.finalize(carriers[-1].untyped_storage(), _CARRIED.pop, key, None).atexit = False
    return carriers


def _carried(hidden: torch.Tensor) -> list[_Kept]:
    if (kept := _CARRIED.get(storage_id(hidden))) is None:
        raise ShardingError(
            "a hook has copied what the experts saved for backward, which loses rows. Remove the saved-tensor hook, "
            "such as save_on_cpu, from around this compiled call."
        )
    return kept


def _product(wave: Wave, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Rows after the last expert's are left uninitialised."""
    weight = weight[wave.experts]
    if (result := grouped_product(rows, weight, wave.ends)) is None:
        result = rows.new_empty((len(rows), weight.shape[2]))
        for matrix, stretch in zip(weight, wave.stretches, strict=True):
            torch.mm(rows[stretch], matrix, out=result[stretch])
    return result if bias is None else result.add_(F.pad(bias[wave.experts], (0, 0, 0, 1))[wave.ids])


def _weight_gradient(wave: Wave, rows: torch.Tensor, gradient: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if weight.stride(1) < weight.stride(2):
        return _weight_gradient(wave, gradient, rows, weight.mT).mT
    if (result := grouped_product(rows.mT, gradient, wave.ends)) is None:
        result = rows.new_empty((wave.count, *weight.shape[1:]))
        for matrix, stretch in zip(result, wave.stretches, strict=True):
            torch.mm(rows[stretch].mT, gradient[stretch], out=matrix)
    return result


def _bias_gradient(wave: Wave, gradient: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    sums = gradient.new_zeros((wave.count + 1, gradient.shape[1]), dtype=dtype)
    return sums.index_add_(0, wave.ids, gradient.to(dtype))[:-1].to(gradient.dtype, copy=True)


class _Activation:
    def __init__(self, text: str) -> None:
        self._segments, self._is_interleaved, forward, backward = json.loads(text)
        self._forward, self._backward = recipe_function(forward), recipe_function(backward)

    def _cut(self, hidden: torch.Tensor) -> Sequence[torch.Tensor]:
        width = hidden.shape[1] // self._segments
        shape = (width, self._segments) if self._is_interleaved else (self._segments, width)
        return hidden.unflatten(1, shape).unbind(1 + self._is_interleaved)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._forward(self._cut(hidden))[0].contiguous()

    def gradient(self, of_result: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._backward([of_result, *self._cut(hidden)]), 1 + self._is_interleaved).flatten(1)


def _blank_pairs(waves: Sequence[Wave], choices: torch.Tensor, like: torch.Tensor, width: int) -> torch.Tensor:
    """Returns a row for each pair of a token and a choice, with zeros for those that no rank here computes."""
    is_filled = sum(wave.pairs for wave in waves) == choices.numel()
    return (like.new_empty if is_filled else like.new_zeros)((*choices.shape, width))


def _forward(
    tokens: torch.Tensor,
    choices: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: str,
    *way: Any,
) -> tuple[torch.Tensor, ...]:
    waves, activate, kept = waves_for(choices, len(up), *way), _Activation(activation), list[_Kept]()
    of_pairs = _blank_pairs(waves, choices, tokens, down.shape[2])

    def run(wave: Wave) -> Iterator[None]:
        received = yield from wave.there(tokens, repeats=choices.shape[1])
        kept.append(_Kept(wave, received, hidden := _product(wave, received, up, up_bias)))
        yield from wave.back(_product(wave, activate(hidden), down, down_bias), of_pairs.flatten(0, 1))

    in_turns(map(run, waves))
    if way[-1]:
        return of_pairs, *_carriers(kept, choices)
    return of_pairs, *(rows.unflatten(0, choices.shape) for rows in kept[0][1:])


def _backward(
    gradient: torch.Tensor,
    choices: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    received: torch.Tensor,
    hidden: torch.Tensor,
    activation: str,
    wanted: Sequence[bool],
    *way: Any,
) -> list[torch.Tensor]:
    if way[-1]:
        kept = _carried(hidden)
    else:
        kept = [_Kept(waves_for(choices, len(up), *way)[0], received.flatten(0, 1), hidden.flatten(0, 1))]
    activate = _Activation(activation)
    of_pairs = _blank_pairs([each.wave for each in kept], choices, gradient, up.shape[1])
    of_weights = empty_gradients_of_experts(up, down, wanted) if len(kept) > 1 else []

    def compute(wave: Wave, received: torch.Tensor, hidden: torch.Tensor, of_rows: torch.Tensor) -> Iterator[None]:
        """Returns the way back of the tokens' gradients, which begins before the weights' are computed."""
        of_hidden = activate.gradient(_product(wave, of_rows, down.mT), hidden)
        next(returning := wave.back(_product(wave, of_hidden, up.mT), of_pairs.flatten(0, 1)), None)
        gradients = (
            lambda: _weight_gradient(wave, received, of_hidden, up),
            lambda: _weight_gradient(wave, activate(hidden), of_rows, down),
            lambda: _bias_gradient(wave, of_hidden),
            lambda: _bias_gradient(wave, of_rows),
        )
        for number, find in enumerate(itertools.compress(gradients, wanted)):
            of_weights[number][wave.experts].copy_(find()) if len(kept) > 1 else of_weights.append(find())
        return returning

    def run(each: _Kept) -> Iterator[None]:
        returning = compute(*each, (yield from each.wave.there(gradient.flatten(0, 1))))
        yield
        yield from returning

    in_turns(map(run, kept))
    return [of_pairs, *of_weights]


_library = torch.library.Library("fxshard", "IMPL")
_library.impl("experts_of_shard", _forward, "CompositeExplicitAutograd")
_library.impl("experts_of_shard_backward", _backward, "CompositeExplicitAutograd")
_library.impl("experts", lambda *args: _forward(*args, [], [], []), "CompositeExplicitAutograd")
_library.impl("experts_backward", lambda *args: _backward(*args, [], [], []), "CompositeExplicitAutograd")
