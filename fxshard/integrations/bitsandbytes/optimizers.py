"""Runs the library's updates on each rank's own blocks of a sharded weight."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import bitsandbytes.functional as library
import torch
from bitsandbytes.optim.optimizer import Optimizer8bit

from fxshard.distributed.storage import Wrapper
from fxshard.hooks.patching import wrap
from fxshard.job import per_job, warn_once
from fxshard.tensor.blockwise import BlockUpdate

_BLOCK = 256
_STATES = {"state1": 1, "state2": 1, "absmax1": _BLOCK, "absmax2": _BLOCK}


def _update(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    named = inspect.signature(original).bind(*args, **kwargs).arguments
    # A limit on the update's norm needs all of it, so that op gathers its arguments.
    if not any(isinstance(value, Wrapper) for value in named.values()) or named.get("max_unorm"):
        return original(*args, **kwargs)
    states = {name: (named[name], elements) for name, elements in _STATES.items() if named.get(name) is not None}
    settings = {name: value for name, value in named.items() if isinstance(value, int | float)}
    update = BlockUpdate(named["p"], named["g"], list(states.values()), settings)
    if update.weight.numel():
        original(**named | {"p": update.weight, "g": update.gradient} | dict(zip(states, update.states, strict=True)))
    update.finish()


def _state_buffer(original: Callable[..., Any], optimizer: Any, p: torch.Tensor, dtype: Any = torch.float32) -> Any:
    if not (isinstance(p, Wrapper) and optimizer.is_paged and p.is_cuda):
        return original(optimizer, p, dtype)
    warn_once("A paged optimizer's state is sharded, and so not paged. It stays in the memory of the GPUs.")
    return torch.zeros_like(p, dtype=dtype)


@per_job
def hook_optimizers() -> None:
    wrap(library, "optimizer_update_8bit_blockwise", _update)
    wrap(library, "optimizer_update_32bit", _update)
    wrap(Optimizer8bit, "get_state_buffer", _state_buffer)
