"""Finds tensors whose memory is also NumPy's, a buffer's or another process's, which sharding would cut them off from.

Torch knows that it does not own such memory, but not who does. Weights read from a checkpoint look the same as a tensor
over a live array, so the program's objects are searched for one that covers the memory.
"""

from __future__ import annotations

import array
import gc
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fxshard._torch.subclasses import is_weight
from fxshard._torch.tensors import has_storage
from fxshard.job import per_job

_MOST_SEARCHES = 8  # For tensors that are not weights, since each step may bring a new one.
_CUT_OFF = "its memory is shared with {}, which would be cut off. Use a clone of it"

_searches = per_job(itertools.count)


@per_job
def _unshared() -> weakref.WeakSet[torch.UntypedStorage]:
    """Returns the storages that a search has found nothing else to cover."""
    return weakref.WeakSet()


def foreign_obstacles(tensors: Mapping[int, torch.Tensor]) -> dict[int, str]:
    """Returns, for each tensor that shares its memory with something outside torch, what that is and the remedy."""
    unknown = {key: tensor for key, tensor in tensors.items() if _is_unknown(tensor)}
    has_weights = any(is_weight(tensor) for tensor in unknown.values())
    if unknown and (has_weights or next(_searches()) < _MOST_SEARCHES):
        _search(list(unknown.values()))
    reasons = {key: _CUT_OFF.format("an array or a buffer") for key, tensor in unknown.items() if _is_unknown(tensor)}
    shared = (key for key, tensor in tensors.items() if tensor.is_cpu and has_storage(tensor) and tensor.is_shared())
    return reasons | dict.fromkeys(shared, _CUT_OFF.format("other processes or a file"))


def array_obstacle(tensor: torch.Tensor) -> str | None:
    """Returns the same for a tensor that the user marks, which may be a loader's batch in shared memory."""
    if not tensor.is_cpu or not _is_unknown(tensor) or tensor.is_shared():
        return None
    _search([tensor])
    return _CUT_OFF.format("an array or a buffer") if _is_unknown(tensor) else None


def _is_unknown(tensor: torch.Tensor) -> bool:
    return has_storage(tensor) and not (storage := tensor.untyped_storage()).resizable() and storage not in _unshared()


def _search(tensors: list[torch.Tensor]) -> None:
    """Adds to `_unshared`. It looks at all weights at once, since a model may reach the compiler block by block."""
    objects = gc.get_objects()
    arrays = list(map(np.asarray, _buffers([*objects, *_local_variables()])))
    starts = np.array([each.ctypes.data for each in arrays], dtype=np.int64)
    stops = starts + np.array([each.nbytes for each in arrays], dtype=np.int64)
    for tensor in filter(_is_unknown, [*tensors, *(item for item in objects if type(item) is torch.nn.Parameter)]):
        first = (storage := tensor.untyped_storage()).data_ptr()
        is_covered = ((starts < first + storage.nbytes()) & (stops > first)).any()
        # Other libraries' arrays on a GPU cannot be found, and only weights are likely to have come from a loader.
        if not is_covered and (tensor.is_cpu or is_weight(tensor)):
            _unshared().add(storage)


def _buffers(objects: list[Any]) -> Iterator[Any]:
    """Yields the arrays and buffers among `objects`, or in them. The garbage collector itself lists none."""
    wanted = {np.ndarray, *np.ndarray.__subclasses__(), bytearray, array.array}
    objects += gc.get_referents(*objects)
    while objects:
        kinds = list(map(type, objects))
        yield from itertools.compress(objects, map(wanted.__contains__, kinds))
        containers = itertools.compress(objects, map({dict, tuple}.__contains__, kinds))
        objects = gc.get_referents(*itertools.filterfalse(gc.is_tracked, containers))


def _local_variables() -> list[Any]:
    """Returns the values in every thread's running functions, which the garbage collector does not see into."""
    values = list[Any]()
    stacks = (traceback.walk_stack(top) for top in sys._current_frames().values())
    for frame in [frame for stack in stacks for frame, _ in stack if frame.f_code is not _local_variables.__code__]:
        values += (variables := frame.f_locals).values()
        # Before Python 3.13 this is a copy, which would keep the values alive. It may also be someone's `locals()`.
        if type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) == 3:
            variables.clear()
    return values
