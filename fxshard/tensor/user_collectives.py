"""A program's own collectives, such as `all_reduce(p.grad)`. Like any other op, they see the whole tensor."""

from __future__ import annotations

import logging
from typing import Any

import torch
import torch.distributed as dist

from fxshard._torch.operators import OpOverload, collectives, schema
from fxshard._torch.training import wait_for_work
from fxshard.checks.consistency import require_same
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import Wrapper, store_of, whole
from fxshard.errors import ShardingError
from fxshard.ir.graph import leaves, map_leaves
from fxshard.job import per_job

_log = logging.getLogger("fxshard")
_BETWEEN_TWO = ("send", "recv_", "recv_any_source_")
_LIKE_RESULTS = ("allreduce", "all_reduce", "broadcast", "allgather", "all_gather")


def writes_by_collective(op: OpOverload) -> bool:
    return op.namespace == "c10d" or (op.namespace == collectives.name and schema(op).is_mutable)


@per_job
def _warn_once(name: str) -> None:
    _log.warning(
        "%s: %s gathers a sharded tensor whole on every rank. Its value already covers all ranks, as a gradient "
        "does, so the call can probably go. For a rank's own part, pass to_local().",
        *(user_line(), name),
    )


def run_collective(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs a user's collective on gathered tensors. It is complete on return, even if it was asked not to be."""
    name = op.overloadpacket.__name__
    if name in _BETWEEN_TWO:
        raise ShardingError(
            f"{name.strip('_')} cannot take a sharded tensor, since all ranks hold a part of it. Pass its to_local(), "
            "or call full_tensor() on every rank."
        )
    if not dist.get_rank():
        _warn_once(name.strip("_"))
    originals: dict[int, Wrapper] = {}

    def gathered(tensor: Wrapper) -> torch.Tensor:
        copy = whole(tensor).clone(memory_format=torch.contiguous_format)
        originals[id(copy)] = tensor
        return copy

    args, kwargs = map_leaves(Wrapper, gathered, (args, kwargs))
    result = op(*args, **kwargs)
    wait_for_work(result)
    for copy in leaves(torch.Tensor, kwargs.get("out", args[0])):
        if (target := originals.get(id(copy))) is not None:
            if not any(word in name for word in _LIKE_RESULTS):
                remedy = "A sharded tensor has one value for all ranks. Receive into a plain tensor."
                require_same([(f"the result of {name.strip('_')}", copy)], store_of(target).world, remedy)
            target.copy_(copy)
    return map_leaves(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
