"""Whole copies of sharded tensors on the CPU, for `torch.save` and its like."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fxshard._torch.subclasses import inner_tensors, map_parts
from fxshard._torch.tensors import lazy_signs, set_lazy_signs
from fxshard.checks.history import settle_before_saving
from fxshard.checks.ledger import live_ledgers
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import ShardedStorage, Snapshot, Wrapper, store_of, whole
from fxshard.errors import ShardingError
from fxshard.hooks.saving import before_torch_save
from fxshard.ir.geometry import Geometry
from fxshard.job import per_job

# Alive for as long as a pickler holds them.
_PICKLED: weakref.WeakValueDictionary[ShardedStorage, torch.UntypedStorage] = weakref.WeakValueDictionary()


def _needs_others(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, Wrapper) or isinstance(store := store_of(tensor), Snapshot):
        return False
    return not (store.was_whole and store.layout.is_replicated)  # A plan has made it whole again, as if it were plain.


def sharded_among(state: Mapping[str, Any]) -> dict[str, Wrapper]:
    """Returns the sharded tensors of a state dict, with those inside tensor subclasses."""
    inner = {f"{name}.{path}": part for name, value in state.items() for path, part in inner_tensors(value).items()}
    return {name: tensor for name, tensor in {**state, **inner}.items() if isinstance(tensor, Wrapper)}


def meet_to_save(tensors: Mapping[str, Wrapper]) -> None:
    """Raises unless every rank saves them. The ranks are then still in step."""
    tensors = {name: tensor for name, tensor in tensors.items() if _needs_others(tensor)}
    for world in dict.fromkeys(store_of(tensor).world for tensor in tensors.values()):
        if absent := world.watchdog.absent_from_saving():
            raise ShardingError(
                f"{user_line()}: cannot save a sharded tensor, since this rank holds only a part of it and {absent}. "
                "Save on every rank. To write on one, call fxshard.full_state_dict(model) or full_tensor() on every "
                "rank, and save the result there."
            )
    settle_before_saving(tensors)


def check_before_saving(tensors: Iterable[torch.Tensor]) -> None:
    """Compares the ranks before a file is opened, so a refusal keeps it. One rank alone may save plain tensors."""
    if sharded := [t for t in tensors if isinstance(t, Wrapper) and _needs_others(t)]:
        meet_to_save({f"tensor {number}": tensor for number, tensor in enumerate(sharded)})
    elif threading.current_thread() is threading.main_thread():
        for ledger in live_ledgers().values():
            ledger.compare_alone()


def _before_torch_save(pickled_tensors: Callable[[], list[torch.Tensor]], is_path: bool) -> None:
    tensors = pickled_tensors() if live_ledgers() else []
    # Pickling a plain tensor saves it to a buffer. A buffer of sharded ones may stand beside another rank's path.
    if any(is_path or isinstance(tensor, Wrapper) for tensor in tensors):
        check_before_saving(tensors)


def _on_cpu(tensor: Wrapper) -> torch.Tensor:
    """Returns all of a tensor's store on the CPU, as a flat tensor of bytes."""
    store = store_of(tensor)
    with torch.inference_mode(False), torch.no_grad():
        root = store.geometry.empty("cpu").copy_(whole(tensor._over(store)))
    return torch.empty(0, dtype=torch.uint8).set_(root.untyped_storage())


def _view(memory: torch.Tensor, like: Wrapper) -> torch.Tensor:
    shape, strides, offset, dtype = Geometry.of(like)
    view = torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)
    set_lazy_signs(view, lazy_signs(like))
    return view


def gathered_to_save(state: Mapping[str, Any], names: Iterable[str], is_kept: bool = True) -> dict[str, Any]:
    """Returns `state`, with the sharded tensors among `names` whole. Those that shared memory still do.

    A rank that writes nothing need not keep them, and gets an empty dict.
    """
    chosen = {name: state[name] for name in names if sharded_among({name: state[name]})}
    sharded = sharded_among(chosen)
    meet_to_save(sharded)
    if not any(map(_needs_others, sharded.values())):
        check_before_saving([])
    roots = {store_of(tensor): tensor for tensor in sharded.values()}
    if not is_kept:
        for store, tensor in roots.items():
            whole(tensor._over(store))
        return {}
    memories = {store: _on_cpu(tensor) for store, tensor in roots.items()}

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        return _view(memories[store_of(tensor)], tensor) if isinstance(tensor, Wrapper) else tensor.cpu()

    return {**state, **{name: map_parts(plain, tensor) for name, tensor in chosen.items()}}


def plain_twin(tensor: Wrapper) -> torch.Tensor:
    """Returns what a pickle holds in place of `tensor`."""
    meet_to_save({"a tensor": tensor})
    # It is gathered even if it is known, since ranks forget at different times.
    memory, store = _on_cpu(tensor), store_of(tensor)
    known = _PICKLED.get(store)
    if known is not None and (earlier := memory.new_empty(0).set_(known)).equal(memory):
        memory = earlier
    _PICKLED[store] = memory.untyped_storage()
    twin = _view(memory, tensor).requires_grad_(tensor.requires_grad)
    return torch.nn.Parameter(twin, twin.requires_grad) if isinstance(tensor, torch.nn.Parameter) else twin


@per_job
def guard_saves() -> None:
    """Makes `torch.save` compare the ranks first."""
    before_torch_save(_before_torch_save)
