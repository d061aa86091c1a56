"""torchmetrics adds up the ranks' states. Where each rank has seen all rows, it would count them once for each rank."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from fxshard.checks.digests import Digest, digests
from fxshard.checks.ledger import live_ledgers
from fxshard.integrations.models import plain
from fxshard.ir.graph import leaves
from fxshard.job import per_job

_global_batches = per_job(threading.Event)


def count_rows_once() -> None:
    """Turns off the syncing of metrics, for a job whose loaders give every rank all rows."""
    _global_batches().set()


def sync_unless_alike(sync: Callable[..., None], metric: Any, *args: Any, **kwargs: Any) -> None:
    """Adds up the ranks' states, unless they are the same on every rank and so stand for one value."""
    if _global_batches().is_set():
        return None
    if live_ledgers() and kwargs.get("should_sync", True) and metric.distributed_available_fn():
        group = kwargs.get("process_group") or metric.process_group
        reports: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(reports, digests(leaves(torch.Tensor, plain(metric.metric_state))), group)
        first = reports[0]
        if all(len(theirs) == len(first) and all(map(Digest.is_close_to, first, theirs)) for theirs in reports):
            return None
    return sync(metric, *args, **kwargs)
