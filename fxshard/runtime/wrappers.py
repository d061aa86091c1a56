"""Refuses models that DDP or FSDP manage. Both hold on to the weights, so none could be sharded."""

from __future__ import annotations

import sys

import torch

from fxshard._torch.compiling import active_ddp_module
from fxshard.distributed.launch import job_size
from fxshard.errors import UsageError


def _wrapper_types() -> dict[str, type]:
    types: dict[str, type] = {"DistributedDataParallel": torch.nn.parallel.DistributedDataParallel}
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        types |= {"FullyShardedDataParallel": fsdp.FullyShardedDataParallel, "fully_shard": fsdp.FSDPModule}
    return types


def refuse_wrappers(model: torch.nn.Module | None) -> None:
    """Looks within `model`, and at the DDP wrapper that is being called."""
    modules = [active_ddp_module(), *(() if model is None else model.modules())]
    for name, cls in _wrapper_types().items():
        if job_size() > 1 and any(isinstance(module, cls) for module in modules):
            raise UsageError(
                f"the model is under {name}, which keeps fxshard from sharding it. Compile the plain model. If "
                "transformers, accelerate or Lightning has wrapped it, use the Trainer, Accelerator or Strategy of "
                "fxshard.integrations."
            )
