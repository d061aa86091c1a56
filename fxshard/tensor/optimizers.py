"""Hooks before an optimizer's step, which keep its state laid out like its parameters and spare it the dispatch."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.subclasses import is_made_of_parts
from fxshard._torch.tensors import has_live_aliases, has_storage, is_held_by_profiler, swap_tensors
from fxshard._torch.training import edit_next_step
from fxshard.checks.digests import checksum
from fxshard.checks.history import record_plain, record_settings
from fxshard.cost.model import OPTIMIZER_BLOCK_BYTES
from fxshard.distributed.storage import ShardedStorage, Wrapper, is_root, store_of
from fxshard.distributed.world import World
from fxshard.job import warn_once
from fxshard.tensor.foreign import foreign_obstacles
from fxshard.tensor.like_layouts import common_store
from fxshard.tensor.matrix_optimizers import step_adafactor, step_muon

# These update each element by itself, and use nothing but the lists. SGD looks its state up again, and a subclass may.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop")
}
_ON_MATRICES = {torch.optim.Muon: step_muon, torch.optim.Adafactor: step_adafactor}


def step_on_shards(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Hands the local tensors to the update itself, since passing on each of its ops takes longer than a small op."""
    kind = type(optimizer)
    edit = functools.partial(_localise, kind.__name__) if kind in _ELEMENTWISE else _ON_MATRICES.get(kind)
    if not torch.compiler.is_compiling() and edit is not None:
        edit_next_step(optimizer, edit)


def _localise(kind: str, group: dict[str, Any], lists: list[list[Any]]) -> None:
    if torch.is_grad_enabled() or len(set(map(len, lists))) != 1:  # The former is `differentiable=True`.
        return
    rows, written, counts = list(zip(*lists, strict=True)), [], []
    for index, row in enumerate(rows):
        if isinstance(row[0], Wrapper) and common_store(row) is not None:
            written.append(row[0])
            store = store_of(row[0])
            store.history = checksum([kind, *(tensor._store.history for tensor in row if isinstance(tensor, Wrapper))])
            counts += [tensor for tensor in row if not isinstance(tensor, Wrapper)]
            rows[index] = tuple([tensor._store.local if isinstance(tensor, Wrapper) else tensor for tensor in row])
    if not written:
        return
    torch.autograd.graph.increment_version(written)
    record_settings(group, written[0], counts)
    # A parameter that is listed twice counts its steps twice, which copies of the count would miss.
    if not (group.get("foreach") or group.get("fused")) and len(set(map(id, lists[-1]))) == len(rows):
        rows = [block for row in rows for block in _blocks(row)]
    for column, tensors in zip(lists, zip(*rows, strict=True), strict=True):
        column[:] = tensors


def _blocks(row: tuple[torch.Tensor, ...]) -> list[tuple[torch.Tensor, ...]]:
    """Cuts up a large parameter with its gradient and state, so that the update's many passes read memory only once."""
    parameter = row[0]
    count = parameter.numel() * parameter.itemsize // (OPTIMIZER_BLOCK_BYTES * torch.get_num_threads())
    if count < 2 or not parameter.is_cpu or not all(_can_cut(tensor, parameter.shape) for tensor in row):
        return [row]
    dim = max(range(parameter.ndim), key=lambda dim: (parameter.shape[dim] > 1, parameter.stride(dim)))
    count = min(count, parameter.shape[dim])
    # The update advances each block's counters, such as `step`, so only one block may have the real ones.
    cut = (t.tensor_split(count, dim) if t.ndim else (t, *(t.clone() for _ in range(count - 1))) for t in row)
    return list(zip(*cut, strict=True))


def _can_cut(tensor: torch.Tensor, shape: torch.Size) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.shape in ((), shape)


def under_identity_of(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Returns `old` after swapping `new` into it, so that whoever holds it sees later updates. Failing that, `new`."""
    is_plain = (type(old) is torch.Tensor or isinstance(old, Wrapper)) and has_storage(old) and not old.requires_grad
    if not is_plain or old.device != new.device or is_held_by_profiler(old):
        return new
    swap_tensors(old, new)
    return old


def _is_in_blocks(state: Any) -> bool:
    """Returns whether an optimizer's state is quantized, so that `blockwise` lays it out."""
    return is_made_of_parts(state) or getattr(state, "dtype", None) == torch.uint8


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
        due: list[tuple[dict[str, Any], str, ShardedStorage]] = []
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Wrapper) and is_root(parameter) and not store_of(parameter).layout.is_partial:
                store = store_of(parameter)
                for key, value in ((key, value) for key, value in state.items() if not _is_in_blocks(value)):
                    if isinstance(value, torch.Tensor) and not isinstance(value, Wrapper):
                        record_plain(store.history, value, f"the optimizer's {key}", "updates a weight", store.world)
                    is_alike = isinstance(value, Wrapper) and is_root(value) and store_of(value).is_like(store)
                    is_per_element = isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape
                    due += [(state, key, store)] * bool(is_per_element and not is_alike)
        for world in dict.fromkeys(store.world for _, _, store in due):
            self._lay_out([entry for entry in due if entry[2].world is world], world)
        self._checked[optimizer] = optimizer.state

    def _lay_out(self, due: list[tuple[dict[str, Any], str, ShardedStorage]], world: World) -> None:
        """Leaves whole what any rank has another view of, since later updates would not reach that."""
        plain = {number: state[key] for number, (state, key, _) in enumerate(due) if type(state[key]) is torch.Tensor}
        own = {number for number, tensor in plain.items() if has_storage(tensor) and has_live_aliases(tensor)}
        own |= foreign_obstacles(plain).keys()
        if viewed := set[int]().union(*world.gather(own, "shards an optimizer's state")):
            warn_once("An optimizer's state stays whole, since a tensor or an array shares its memory. Clone either.")
        for number, (state, key, store) in enumerate(due):
            if number not in viewed:
                new = self._laid_out(state[key].to(store.local.device), store.layout, store.geometry.strides, world)
                state[key] = under_identity_of(state[key], new)
