"""`no_sync`: each rank adds up its own terms of a gradient, and the ranks sum them once.

Meanwhile `.grad` is a `ShardedTensor` that is a partial sum, so whoever reads it still gets the whole gradient.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterator, Sequence

import torch

from fxshard._torch.autograd import after_backward
from fxshard._torch.dynamo import without_dynamo
from fxshard.distributed.collectives import sum_together
from fxshard.distributed.storage import LocalShard, Wrapper, is_root, shard_of, store_of
from fxshard.distributed.world import World
from fxshard.job import per_job
from fxshard.layout import SUM, Layout
from fxshard.tensor.sharded import BEFORE_STEPS, wrapped

_depth = 0  # Not for each thread, since CUDA's backward has a thread of its own.


@per_job
def _pending() -> dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor | None]]:
    """Returns each weight whose gradient awaits its sum, with the tensor that was its `.grad` before."""
    return {}


@contextlib.contextmanager
def no_sync() -> Iterator[None]:
    """Leaves the gradients of replicated weights unsummed over the ranks, until a backward outside this context."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def is_accumulating() -> bool:
    return _depth > 0


def expect_terms(weights: Sequence[tuple[torch.Tensor, Layout]], world: World) -> None:
    """Prepares weights for a backward that is about to give each a partial gradient in the given layout."""
    for weight, layout in weights:
        if not weight.is_leaf:
            continue
        earlier = weight.grad
        if earlier is None or earlier.is_sparse or earlier.requires_grad:
            _pending()[id(weight)] = weakref.ref(weight), None
        elif not _is_terms(earlier):
            _pending()[id(weight)] = weakref.ref(weight), earlier
            terms = LocalShard(shard_of(earlier, world).to(layout, world).clone(), layout)
            weight.grad = wrapped(terms, weight.stride(), world)
    if not is_accumulating():
        after_backward(sum_gradients)


def _is_terms(gradient: torch.Tensor | None) -> bool:
    return isinstance(gradient, Wrapper) and is_root(gradient) and SUM in store_of(gradient).layout.placements


@without_dynamo
@torch.no_grad()
def sum_gradients() -> None:
    due: list[tuple[torch.Tensor, Wrapper, torch.Tensor | None]] = []
    for reference, earlier in _pending().values():
        if (weight := reference()) is not None and isinstance(weight.grad, Wrapper) and _is_terms(weight.grad):
            due.append((weight, weight.grad, earlier))
    _pending().clear()
    along = collections.defaultdict(list)
    for store in (store_of(terms) for _, terms, _ in due):
        for axis in (axis for axis, placement in enumerate(store.layout.placements) if placement == SUM):
            along[store.world, axis].append(store.local)
    for (world, axis), tensors in along.items():
        with world.watchdog.step(f"sums {len(tensors)} accumulated gradients"):
            sum_together(tensors, [axis], world.rank)
    for weight, terms, earlier in due:
        store = store_of(terms)
        store.layout, store.awaits_sum = store.layout.reduced(), False  # For whoever still holds it.
        total = terms if isinstance(weight, Wrapper) else store.local
        weight.grad = total if earlier is None else earlier.copy_(total)


BEFORE_STEPS.append(sum_gradients)
