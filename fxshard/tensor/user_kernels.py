"""Runs a user's Triton kernel on sharded tensors outside a plan: whole, on every rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.dynamo import without_dynamo
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.ir.geometry import Geometry, copy_in_order
from fxshard.ir.graph import leaves, map_leaves
from fxshard.tensor.eager import gathered_for


@without_dynamo
def launch_whole(launch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs a kernel on gathered tensors with eager's strides and aliasing, and stores all of them again."""
    roots = {store_of(tensor): tensor._over(store_of(tensor)) for tensor in leaves(Wrapper, (args, kwargs))}
    if not roots:
        return launch(*args, **kwargs)
    wholes = {
        store: copy_in_order(gathered_for("a Triton kernel", root), root.stride()) for store, root in roots.items()
    }

    def view(tensor: Wrapper) -> torch.Tensor:
        (shape, strides, offset, dtype), whole = Geometry.of(tensor), wholes[store_of(tensor)]
        return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), offset, shape, strides)

    args, kwargs = map_leaves(Wrapper, view, (args, kwargs))
    result = launch(*args, **kwargs)
    for store, root in roots.items():
        with torch.inference_mode(store.local.is_inference()):
            root.copy_(wholes[store])
    return result
