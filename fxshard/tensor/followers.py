"""Lays a copy of a model's weights, such as a moving average, out like them.

A copy that was made before the model was sharded is whole, and each update of it would gather a weight. An op cannot
replace its own argument, and usually has only an alias of it. So it leaves a note, for the next optimizer step.
"""

from __future__ import annotations

import collections
import gc
import itertools
import weakref
from typing import Any, NamedTuple

import torch

from fxshard._torch.operators import OpOverload
from fxshard._torch.tensors import has_storage, view_base
from fxshard.distributed.storage import ShardedStorage, Wrapper, is_root, store_of
from fxshard.distributed.world import World
from fxshard.ir.graph import PLAIN_BYTES
from fxshard.job import per_job
from fxshard.layout import Layout

_AVERAGING = ("lerp_", "add_", "sub_")
_MOST_SEARCHES = 8  # That found no copy of a weight. Each walks over all Python objects.


class _Note(NamedTuple):
    number: int  # The same on every rank.
    layout: Layout
    is_averaged: bool


_numbers = itertools.count()
_Source = ShardedStorage | World  # A weight. All else that is averaged counts as one, since each step may bring more.
_vain_searches = per_job(lambda: weakref.WeakKeyDictionary[_Source, int]())
_sources = per_job(lambda: collections.defaultdict[World, weakref.WeakSet[_Source]](weakref.WeakSet))


@per_job
def _notes() -> dict[World, weakref.WeakKeyDictionary[torch.UntypedStorage, _Note]]:
    return {}


def note_update(op: OpOverload, args: tuple[Any, ...]) -> None:
    """Notes an eager op if it updates a plain tensor from a sharded one of its shape."""
    name = op.overloadpacket.__name__.removeprefix("_foreach_")
    if name not in (*_AVERAGING, "copy_") or not isinstance(args[1], torch.Tensor | list | tuple):
        return
    for target, source in zip(*args[:2], strict=False) if isinstance(args[0], list | tuple) else [args[:2]]:
        if isinstance(target, Wrapper) or not isinstance(source, Wrapper) or not is_root(source):
            continue
        store = store_of(source)
        is_alike = (target.shape, target.device, target.layout) == (source.shape, source.device, torch.strided)
        key = store if store.is_state else store.world
        if is_alike and not store.layout.reduced().is_replicated and _vain_searches().get(key, 0) < _MOST_SEARCHES:
            _sources()[store.world].add(key)
            notes = _notes().setdefault(store.world, weakref.WeakKeyDictionary())
            notes[target.untyped_storage()] = _Note(next(_numbers), store.layout.reduced(), name in _AVERAGING)


def take_followers() -> dict[World, dict[int, tuple[torch.Tensor, Layout]]]:
    """Returns the noted parameters that nothing trains, and large averaged tensors, by numbers that the ranks share."""
    followers: dict[World, dict[int, tuple[torch.Tensor, Layout]]] = {world: {} for world in _notes()}
    for tensor in gc.get_objects() if _notes() else ():
        # Autograd raises if it is asked about certain views whose base has changed.
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or view_base(tensor) is not None:
            continue
        for world, notes in _notes().items():
            note = notes.get(tensor.untyped_storage()) if has_storage(tensor) else None
            if note is None or tensor.shape != note.layout.shape or not tensor.is_leaf or tensor.grad is not None:
                continue
            if type(tensor) is torch.nn.Parameter or (note.is_averaged and tensor.nbytes > PLAIN_BYTES):
                followers[world][note.number] = tensor, note.layout
    _notes().clear()
    return followers


def note_search(world: World, is_vain: bool) -> None:
    for key in _sources().pop(world, ()):
        _vain_searches()[key] = _vain_searches().get(key, 0) + is_vain
