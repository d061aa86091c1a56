"""Weights that a hook computes before each forward, as under `weight_norm`, `spectral_norm` and `prune`.

The module keeps the last one, whose autograd graph would for ever stop those parameters from being sharded in place.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from fxshard._torch.tensors import forward_pre_hooks, pruned_name, view_base


def _derived(module: torch.nn.Module) -> Iterator[tuple[str, Callable[[Any], torch.Tensor]]]:
    for hook in forward_pre_hooks(module):
        if isinstance(hook, WeightNorm):
            yield hook.name, hook.compute_weight
        elif isinstance(hook, SpectralNorm):
            yield hook.name, functools.partial(hook.compute_weight, do_power_iteration=False)
        elif isinstance(hook, BasePruningMethod):
            yield pruned_name(hook), hook.apply_mask


def release_derived_weights(parameters: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Detaches those that come from `parameters`. Returns a function that computes them again, as a forward does."""
    wanted, released = set(map(id, parameters)), []
    for module in (candidate for candidate in gc.get_objects() if issubclass(type(candidate), torch.nn.Module)):
        for name, compute in _derived(module):
            weight = vars(module).get(name)
            is_ours = any(id(parameter) in wanted for parameter in module.parameters(recurse=False))
            if (
                is_ours
                and isinstance(weight, torch.Tensor)
                and weight.grad_fn is not None
                and view_base(weight) is None
            ):
                weight.detach_()  # In place, since Dynamo holds it too.
                released.append((module, name, compute))
            elif is_ours and isinstance(weight, torch.Tensor) and not weight.requires_grad:
                weight.data = weight.clone()  # Before the first forward, `spectral_norm` leaves an alias here.

    @torch.enable_grad()
    def restore() -> None:
        for module, name, compute in released:
            setattr(module, name, compute(module))

    return restore
