"""The norms of many sharded tensors in one reduction, as `clip_grad_norm_` needs them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from fxshard.layout import REPLICATE, SUM, Layout, Partial, Split, ranges
from fxshard.runtime.store import Shard, Wrapper, layout_of, shard_of, store_of
from fxshard.runtime.world import World


def foreach_norm(tensors: Sequence[torch.Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Any:
    """Or `NotImplemented`, for what has to go tensor by tensor."""
    if dtype is not None or not order > 0 or not all(t.is_floating_point() and t.numel() for t in tensors):
        return NotImplemented
    partial = Partial("max") if order == math.inf else SUM
    groups: dict[tuple[World, tuple[bool, ...], torch.dtype], list[int]] = {}
    for at, tensor in enumerate(tensors):
        if isinstance(tensor, Wrapper):
            layout = layout_of(tensor)
            splits = [placement for placement in layout.placements if isinstance(placement, Split)]
            if layout.is_partial or not all(ranges.is_partition(s.parts, layout.shape[s.dim]) for s in splits):
                return NotImplemented
            axes = tuple(isinstance(placement, Split) for placement in layout.placements)
            groups.setdefault((store_of(tensor).world, axes, tensor.dtype), []).append(at)

    norms = {at: torch.linalg.vector_norm(t, order) for at, t in enumerate(tensors) if not isinstance(t, Wrapper)}
    for (world, axes, narrow), members in groups.items():
        parts = [shard_of(tensors[at], world).local for at in members]
        parts = [part if part.numel() else part.new_zeros(1) for part in parts]
        own = torch.stack(torch.ops.aten._foreach_norm(parts, order, torch.promote_types(narrow, torch.float32)))
        power = 1 if order == math.inf else order
        terms = Shard(own**power, Layout((len(members),), tuple(partial if split else REPLICATE for split in axes)))
        whole = (terms.to(terms.layout.reduced(), world) ** (1 / power)).to(narrow)
        norms.update(zip(members, torch.ops.aten.unbind_copy(whole), strict=True))
    return [norms[at] for at in range(len(tensors))]
