"""One number for each of many sharded tensors, in one reduction, as `clip_grad_norm_` needs their norms."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard.distributed.storage import LocalShard, Wrapper, layout_of, shard_of, store_of
from fxshard.distributed.world import World
from fxshard.layout import REPLICATE, SUM, Layout, Partial, Split, ranges

aten = torch.ops.aten
Tensors = Sequence[torch.Tensor]


def foreach_norm(tensors: Tensors, order: float = 2, dtype: torch.dtype | None = None, *, root: bool = True) -> Any:
    """Returns the norms, or `NotImplemented` to go tensor by tensor. Without `root` they are sums of powers."""
    is_widened = dtype is None or all(torch.promote_types(tensor.dtype, dtype) == dtype for tensor in tensors)
    if not order > 0 or not is_widened or (order == math.inf and not root):
        return NotImplemented
    power = 1 if order == math.inf else order

    def terms(parts: Tensors) -> torch.Tensor:
        wide = torch.promote_types(dtype or parts[0].dtype, torch.float32)
        return torch.stack(
            aten._foreach_norm([part if part.numel() else part.new_zeros(1) for part in parts], order, wide)
        )

    return _reduced(
        tensors,
        lambda parts: terms(parts) ** power,
        Partial("max") if order == math.inf else SUM,
        lambda totals, narrow: (totals ** (1 / power) if root else totals).to(dtype or narrow),
        lambda plain: (aten._foreach_norm if root else aten._foreach_powsum)(plain, order, dtype),
    )


def foreach_max(tensors: Tensors) -> Any:
    def terms(parts: Tensors) -> torch.Tensor:
        return torch.stack(
            aten._foreach_max([part if part.numel() else part.new_full([1], -math.inf) for part in parts])
        )

    return _reduced(tensors, terms, Partial("max"), lambda totals, _: totals, aten._foreach_max)


def _reduced(
    tensors: Tensors,
    terms: Callable[[Tensors], torch.Tensor],
    partial: Partial,
    finish: Callable[[torch.Tensor, torch.dtype], torch.Tensor],
    of_plain: Callable[[Tensors], Tensors],
) -> Any:
    if not all(tensor.is_floating_point() and tensor.numel() for tensor in tensors):
        return NotImplemented
    groups: dict[tuple[World, tuple[bool, ...], torch.dtype], list[int]] = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, Wrapper):
            layout = layout_of(tensor)
            splits = [placement for placement in layout.placements if isinstance(placement, Split)]
            if layout.is_partial or not all(ranges.is_partition(s.parts, layout.shape[s.dim]) for s in splits):
                return NotImplemented
            axes = tuple(isinstance(placement, Split) for placement in layout.placements)
            groups[store_of(tensor).world, axes, tensor.dtype].append(index)

    plain = {index: tensor for index, tensor in enumerate(tensors) if not isinstance(tensor, Wrapper)}
    results = dict(zip(plain, of_plain(list(plain.values())) if plain else (), strict=True))
    for (world, axes, dtype), members in groups.items():
        layout = Layout((len(members),), tuple(partial if is_split else REPLICATE for is_split in axes))
        local = terms([shard_of(tensors[index], world).local for index in members])
        totals = LocalShard(local, layout).to(layout.reduced(), world)
        results.update(zip(members, aten.unbind_copy(finish(totals, dtype)), strict=True))
    return [results[index] for index in range(len(tensors))]
