"""The read-only arrays that `numpy()` gives of a tensor that stays split. Later writes reach them, as in eager."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch

from fxshard.distributed.storage import ShardedStorage, Wrapper, store_of, whole
from fxshard.ir.geometry import Geometry


@dataclass
class _Mirrors:
    """The copies of one store, by the view that each is of. A copy's memory lives as long as its array does."""

    history: int
    copies: dict[Geometry, list[tuple[weakref.ref[torch.UntypedStorage], Geometry]]]


MIRRORS: weakref.WeakKeyDictionary[ShardedStorage, _Mirrors] = weakref.WeakKeyDictionary()


def mirror(tensor: Wrapper, copy: torch.Tensor) -> None:
    """Makes `copy`, a plain tensor with the same values, follow writes to `tensor`."""
    store, view = store_of(tensor), Geometry.of(tensor)
    copies = MIRRORS.setdefault(store, _Mirrors(store.history, {})).copies
    alive = [each for each in copies.get(view, ()) if each[0]() is not None]
    copies[view] = [*alive, (weakref.ref(copy.untyped_storage()), Geometry.of(copy))]


def refresh_mirrors(cls: type[Wrapper]) -> None:
    """Gathers again what has been written to, while any rank holds an array of it. Every rank must call this."""
    for store, mirrors in [pair for pair in MIRRORS.items() if pair[0].history != pair[1].history]:
        held = {
            view: [(memory, geometry) for weak, geometry in copies if (memory := weak()) is not None]
            for view, copies in mirrors.copies.items()
        }
        reports = store.world.gather(list(map(bool, held.values())), "writes to a tensor that numpy() has copied")
        wanted = [view for view, *uses in zip(held, *reports, strict=True) if any(uses)]
        mirrors.history, mirrors.copies = store.history, {view: mirrors.copies[view] for view in wanted}
        for view in wanted:
            values = whole(cls._over(store, view))
            for memory, (shape, strides, offset, _) in held[view]:
                values.new_empty(0).set_(memory, offset, shape, strides).copy_(values)
        if not wanted:
            del MIRRORS[store]
