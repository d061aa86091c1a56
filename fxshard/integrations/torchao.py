"""What torchao needs besides its quantized weights, which are tensor subclasses like any other.

The update of its Adam, with 8-bit, 4-bit or float8 state, runs on each rank's own blocks of a weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.optim import adam

from fxshard._torch.dynamo import never_compiled, without_dynamo
from fxshard._torch.subclasses import Blueprint, inner_tensors, is_made_of_parts
from fxshard._torch.tensors import module_tables, swap_tensors
from fxshard.distributed.storage import Wrapper
from fxshard.hooks.patching import replace
from fxshard.job import per_job
from fxshard.tensor.blockwise import BlockUpdate, State


def unwrap_weight(layer: torch.nn.Module) -> None:
    """Takes a weight out of the wrapper that makes FSDP gather it in float8, which a plan does by itself."""
    if isinstance(weight := module_tables(layer)[0].get("weight"), WeightWithDynamicFloat8CastTensor):
        values = inner_tensors(weight)["_tensor"]
        swap_tensors(weight, torch.nn.Parameter(values, weight.requires_grad))  # An optimizer may hold it already.


def _states(moment: Any) -> list[State]:
    if not is_made_of_parts(moment):
        return [(moment, 1)]
    return [(moment.codes, moment.numel() // moment.codes.numel()), (moment.scale, moment.block_size)]


def _local_moment(moment: Any, weight: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
    if not is_made_of_parts(moment):
        return parts[0]
    inner = inner_tensors(moment) | dict(zip(("codes", "scale"), parts, strict=True))
    # The 4-bit state, whose codes are flat, keeps the weight's shape among its settings.
    context = [weight.shape if item == moment.shape else item for item in Blueprint.of(moment).context or ()]
    return type(moment).__tensor_unflatten__(inner, context, weight.shape, weight.stride())


@without_dynamo
def _on_this_rank(weight: Any, gradient: Any, step: Any, *rest: Any) -> tuple[tuple[Any, ...], Callable[[], None]]:
    """Returns the arguments of this rank's update, and what to call after it."""
    moments, settings = [moment for moment in rest[:3] if moment is not None], rest[3:]
    states = [state for moment in moments for state in _states(moment)]
    if not any(isinstance(tensor, Wrapper) for tensor in (weight, gradient, *dict(states))):
        return (weight, gradient, step, *rest), without_dynamo(lambda: None)
    named = dict(zip(("step", "lr", "beta1", "beta2", "weight_decay", "eps"), (step, *settings), strict=False))
    update, count = BlockUpdate(weight, gradient, states, named), len(states) // len(moments)
    if update.weight.numel():
        parts = (update.states[start : start + count] for start in range(0, len(states), count))
        local = [update.weight, update.gradient]
        local += [_local_moment(moment, update.weight, *own) for moment, own in zip(moments, parts, strict=True)]
    else:  # It still runs, so that stochastic rounding leaves the ranks' generators alike.
        local = [update.weight.new_zeros(1) for _ in range(2 + len(moments))]
    return (*local[:2], step, *[*local[2:], None][:3], *settings), without_dynamo(update.finish)


@per_job
def hook_optimizers() -> None:
    original = adam.single_param_adam

    @never_compiled  # The optimizer compiles this, and so the original, which gets plain tensors.
    def update(*args: Any) -> None:
        local, finish = _on_this_rank(*args)
        original(*local)
        finish()

    replace(adam, "single_param_adam", update)
