"""Lets backward read a large tensor that the caller also holds and is free to write to, such as the logits of a loss.

What is saved shares that tensor's memory and is copied on write, so a caller who only reads it pays nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxshard._torch.tensors import copy_on_write, read_only_alias, storage_id

Shared = dict[int, StorageWeakRef]  # For a position among the saved tensors, the memory of the caller's.


def protect(saved: list[torch.Tensor], exposed: Sequence[torch.Tensor]) -> Shared:
    """Replaces those of `saved` that share memory with one of `exposed`."""
    storages, shared = set(map(storage_id, exposed)), Shared()
    for position, tensor in enumerate(saved if storages else ()):
        if storage_id(tensor) in storages:
            shared[position] = StorageWeakRef(tensor.untyped_storage())
            saved[position] = copy_on_write(tensor)
    return shared


def lend(saved: list[torch.Tensor], shared: Shared) -> list[torch.Tensor]:
    """Spares backward the copy where the caller still holds the tensor. Returns what must outlive that backward."""
    owners = []
    for position, callers in shared.items():
        if not callers.expired():
            owners.append(saved[position])
            saved[position] = read_only_alias(saved[position])
    return owners
