"""Notices writes through `.data` between a compiled forward and its backward, which raise no version.

Eager's backward then reads the new values where it saved the tensor itself, and old ones where it saved a result. A
plan gathers and recomputes otherwise. So the old values are kept when `.data` is touched, and such a backward is rerun.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fxshard._torch.dynamo import never_compiled, without_dynamo
from fxshard._torch.tensors import has_storage, storage_id, version
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.hooks.subclass import before_data_access
from fxshard.job import per_job

_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


class Touched(NamedTuple):
    """A tensor as it was before its `.data` was first touched."""

    tensor: torch.Tensor
    memory: torch.Tensor  # An alias, which sees later writes.
    values: torch.Tensor
    version: int
    history: int

    @staticmethod
    def of(tensor: torch.Tensor) -> Touched:
        memory = tensor.detach()
        return Touched(tensor, memory, memory.clone(), version(tensor), _history(tensor))

    @property
    def is_replaced(self) -> bool:
        return storage_id(self.tensor) != storage_id(self.memory)

    def has_changed(self) -> bool:
        """Returns the same on every rank. A sharded tensor is compared only if all have written to it."""
        tensor = self.tensor
        if version(tensor) != self.version:  # Autograd sees to that write.
            return False
        if isinstance(tensor, Wrapper) and not self.is_replaced and _history(tensor) == self.history:
            return False
        is_alike = (tensor.shape, tensor.dtype, tensor.device) == (
            self.values.shape,
            self.values.dtype,
            self.values.device,
        )
        return not (is_alike and tensor.detach().isclose(self.values, 0, 0, equal_nan=True).all())

    def repeat_on(self, twin: torch.Tensor) -> None:
        """Does to `twin` what has been done to the tensor."""
        twin.data.copy_(self.memory)
        if self.is_replaced:
            twin.data = self.tensor.data


def _history(tensor: torch.Tensor) -> int:
    return store_of(tensor).history if isinstance(tensor, Wrapper) else 0


class Watch:
    """The inputs of one call that awaits its backward, by their numbers. It keeps none of them alive."""

    def __init__(self, numbers: list[int], tensors: list[torch.Tensor]) -> None:
        self._numbers, self._tensors, self._touched = numbers, list(map(weakref.ref, tensors)), dict[int, Touched]()
        _hook_data()

    def start(self) -> None:
        _WATCHES.add(self)

    @functools.cached_property
    def _by_memory(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for place, reference in enumerate(self._tensors):
            if (tensor := reference()) is not None:
                places.setdefault(storage_id(tensor), []).append(place)
        return places

    def keep(self, memory: int, copies: dict[int, Touched]) -> None:
        for place in self._by_memory.pop(memory, ()):
            if (tensor := self._tensors[place]()) is not None:
                copies[id(tensor)] = self._touched[self._numbers[place]] = copies.get(id(tensor)) or Touched.of(tensor)

    def changed(self) -> Mapping[int, Touched]:
        return {number: each for number, each in sorted(self._touched.items()) if each.has_changed()}


@never_compiled
def before_unversioned_write(tensor: torch.Tensor) -> None:
    if _WATCHES:
        _keep_old_values(tensor)


@without_dynamo
def _keep_old_values(tensor: torch.Tensor) -> None:
    copies: dict[int, Touched] = {}  # One serves all calls.
    for watch in list(_WATCHES) if has_storage(tensor) else ():
        watch.keep(storage_id(tensor), copies)


@per_job
def _hook_data() -> None:
    before_data_access(before_unversioned_write)
