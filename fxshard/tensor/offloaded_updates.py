"""Updates weights whose optimizer state is in host memory, a block at a time, with the user's own optimizer."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fxshard._torch.host_memory import BLOCK_BYTES, await_copy, is_on_host, start_copy
from fxshard._torch.training import step_apart, take_from_next_step
from fxshard.checks.digests import checksum
from fxshard.checks.history import record_settings
from fxshard.distributed.storage import ShardedStorage, Wrapper, is_root, store_of
from fxshard.hooks.subclass import after_optimizer_steps, before_optimizer_steps
from fxshard.job import per_job, warn_once
from fxshard.tensor.like_layouts import common_store
from fxshard.tensor.offloading import like_on_host, move

# These update each element by itself, so any block of a weight can take its step alone.
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")
}


def offload_state(weight: Wrapper) -> None:
    """Makes optimizers keep their state for `weight` on the host."""
    store_of(weight).is_state_offloaded = True
    _hook_optimizers()


@per_job
def _hook_optimizers() -> None:
    before_optimizer_steps(_before_step)
    after_optimizer_steps(_after_step)


def _has_offloaded_state(weight: torch.Tensor) -> bool:
    return isinstance(weight, Wrapper) and store_of(weight).is_state_offloaded


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if type(optimizer) in _ELEMENTWISE and not torch.compiler.is_compiling():
        take_from_next_step(optimizer, lambda group: _update_offloaded(optimizer, group))


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Moves the state that any other optimizer has made on the GPU."""
    states = () if torch.compiler.is_compiling() else optimizer.state.items()
    for state in (state for weight, state in states if _has_offloaded_state(weight)):
        for value in state.values():
            if isinstance(value, Wrapper) and is_root(value) and not is_on_host(store_of(value).local):
                move(value, to_host=True)
        if type(optimizer) not in _ELEMENTWISE:
            warn_once(
                f"{type(optimizer).__name__} cannot update a weight in blocks, so its first step holds all its state "
                "on the GPU, and later ones may be slow. Offload works best with torch.optim's Adam, AdamW or SGD."
            )


def _update_offloaded(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> list[Wrapper]:
    """Updates those of a group's weights whose state is on the host, and returns them."""

    def is_alike(weight: torch.Tensor) -> bool:
        state = (value for value in optimizer.state.get(weight, {}).values() if isinstance(value, torch.Tensor))
        return isinstance(weight.grad, Wrapper) and common_store([weight, weight.grad, *state]) is not None

    counts = collections.Counter(map(id, group["params"]))
    weights = [w for w in group["params"] if _has_offloaded_state(w) and counts[id(w)] == 1 and is_alike(w)]
    if not weights or group.get("differentiable"):
        return []
    updates = [_Update(weight, optimizer.state[weight]) for weight in weights]
    blocks = (block for update in updates for block in update.blocks())  # Each starts to arrive when it is made.
    block, leaving = next(blocks, None), list[torch.Tensor]()
    while block is not None:
        following = next(blocks, None)
        sent = block.update.step(block, optimizer, group)
        for target in leaving:
            await_copy(target)
        block, leaving = following, sent
    for target in leaving:
        await_copy(target)

    torch.autograd.graph.increment_version(weights)
    values = [value for update in updates for value in update.state.values()]
    record_settings(group, weights[0], [value for value in values if type(value) is torch.Tensor])
    return weights


class _Block(NamedTuple):
    update: _Update
    window: slice
    arriving: dict[str | None, torch.Tensor]  # By the state's keys, and None for the weight.
    is_last: bool


def _flat(tensor: Any) -> torch.Tensor:
    local = store_of(tensor).local
    return local.as_strided((local.numel(),), (1,))


class _Update:
    """One weight's step. The user's own optimizer takes it block by block, on copies on the GPU."""

    def __init__(self, weight: Wrapper, state: dict[str, Any]) -> None:
        self.weight, self.state, self._before = weight, state, dict(state)
        self._on_host: dict[str | None, Wrapper] = {key: v for key, v in state.items() if isinstance(v, Wrapper)}
        for tensor in self._on_host.values():
            move(tensor, to_host=True)
        histories = (store_of(tensor).history for tensor in (weight, weight.grad, *self._on_host.values()))  # type: ignore[arg-type]
        store_of(weight).history = checksum(["offloaded update", *histories])
        self._on_host |= {None: weight} if is_on_host(store_of(weight).local) else {}

    def blocks(self) -> Iterator[_Block]:
        length, size = len(_flat(self.weight)), BLOCK_BYTES // self.weight.itemsize
        for start in range(0, max(1, length), size):
            parts = {key: _flat(tensor)[start : start + size] for key, tensor in self._on_host.items()}
            arriving = {key: start_copy(torch.empty_like(part), part) for key, part in parts.items()}
            yield _Block(self, slice(start, start + size), arriving, start + size >= length)

    def step(self, block: _Block, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> list[torch.Tensor]:
        """Updates a block and starts to send it back. Returns the copies to await."""
        staged = {key: await_copy(tensor) for key, tensor in block.arriving.items()}
        weight = staged.get(None, _flat(self.weight)[block.window]).detach()
        weight.grad = _flat(self.weight.grad)[block.window]
        # A step advances its counters in place, so only the last block may have the real ones.
        state = {
            key: staged[key]
            if key in staged
            else value.clone()
            if torch.is_tensor(value) and not block.is_last
            else value
            for key, value in self._before.items()
        }
        step_apart(optimizer, group, weight, state)
        for key, value in state.items():
            if torch.is_tensor(value) and value.ndim:
                staged[key] = value
                self.state[key] = self._stored(key, value.dtype)
            elif block.is_last:
                self.state[key] = value
        targets = {key: self.weight if key is None else self.state[key] for key in staged}
        return [start_copy(_flat(targets[key])[block.window], value) for key, value in staged.items()]

    def _stored(self, key: str, dtype: torch.dtype) -> Wrapper:
        """Returns the state `key` on the host. The first block of the first step allocates it."""
        if isinstance(known := self.state.get(key), Wrapper):
            return known
        store = store_of(self.weight)
        local, geometry = like_on_host(store.local, dtype), store.geometry._replace(dtype=dtype)
        return self.weight._over(ShardedStorage(local, store.layout, geometry, store.world, is_offloaded=True))
