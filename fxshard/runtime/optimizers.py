"""Hooks before an optimizer's step, which keep its state laid out like its parameters and spare it the dispatch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fxshard.runtime.like_layouts import common_store
from fxshard.runtime.store import Wrapper, is_root, store_of
from fxshard.torch_internals import edit_next_step

# These update each element by itself, and use nothing but the lists. SGD looks its state up again, and a subclass may.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")
}


def step_on_shards(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Hands the local tensors to the update itself, since passing on each of its ops takes longer than a small op."""
    if not torch.compiler.is_compiling() and type(optimizer) in _ELEMENTWISE:
        edit_next_step(optimizer, _unwrap)


def _unwrap(lists: list[list[Any]]) -> None:
    if torch.is_grad_enabled() or len(set(map(len, lists))) != 1:  # The former is `differentiable=True`.
        return
    written = []
    for at, row in enumerate(zip(*lists, strict=True)):
        if isinstance(row[0], Wrapper) and common_store(row) is not None:
            written.append(row[0])
            for own, tensor in zip(lists, row, strict=True):
                own[at] = tensor._store.local if isinstance(tensor, Wrapper) else tensor
    torch.autograd.graph.increment_version(written)


class StateFollower:
    """For state that was made or loaded before its parameter took a layout. It looks only after such a change."""

    def __init__(self, laid_out: Callable[..., torch.Tensor]) -> None:
        self._laid_out = laid_out
        self._checked: weakref.WeakKeyDictionary[torch.optim.Optimizer, Any] = weakref.WeakKeyDictionary()

    def layouts_changed(self) -> None:
        self._checked.clear()

    def __call__(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or self._checked.get(optimizer) is optimizer.state:
            return
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Wrapper) and is_root(parameter) and not store_of(parameter).layout.is_partial:
                store = store_of(parameter)
                for key, value in state.items():
                    is_alike = isinstance(value, Wrapper) and is_root(value) and store_of(value).is_like(store)
                    if (
                        isinstance(value, torch.Tensor)
                        and value.ndim
                        and value.shape == parameter.shape
                        and not is_alike
                    ):
                        state[key] = self._laid_out(value, store.layout, store.geometry.strides, store.world)
        self._checked[optimizer] = optimizer.state
