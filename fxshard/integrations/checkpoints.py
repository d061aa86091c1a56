"""Lets the libraries write and read their own checkpoints, which hold whole tensors and are written by one rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from fxshard._torch.tensors import tree_flatten, tree_unflatten
from fxshard.checks.ledger import live_ledgers, settle_among
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.integrations.models import attribute_replaced
from fxshard.tensor.saving import gathered_to_save, sharded_among


def gathered(tree: Any, is_kept: bool, only: Iterable[Wrapper] | None = None, settles: bool = True) -> Any:
    """Returns `tree` with its sharded tensors, or `only` those, whole on the CPU. Unless `is_kept`, it is unchanged.

    If it `settles`, the ranks are compared even where nothing is sharded, so every rank must call it.
    """
    leaves, structure = tree_flatten(tree)
    stores = None if only is None else set(map(store_of, only))
    state = {f"tensor {number}": leaf for number, leaf in enumerate(leaves)}
    held = {name: set(map(store_of, sharded_among({name: leaf}).values())) for name, leaf in state.items()}
    names = [name for name, own in held.items() if (own if stores is None else own & stores)]
    if settles and not names and len(ledgers := live_ledgers()) == 1:
        settle_among(*ledgers)
    state = gathered_to_save(state, names, is_kept)
    return tree_unflatten(list(state.values()), structure) if is_kept else tree


def adapter_weights(model: Any, state: Mapping[str, Any], embeddings: bool | str = "auto") -> list[Wrapper]:
    """Returns the sharded tensors that a PEFT model saves. The frozen ones, which are most of it, need no gathering."""
    select = sys.modules["peft"].get_peft_model_state_dict
    saved = (select(model, dict(state), adapter, save_embedding_layers=embeddings) for adapter in model.peft_config)
    return [tensor for tensors in saved for tensor in tensors.values() if isinstance(tensor, Wrapper)]


@contextlib.contextmanager
def whole_state_dict(owner: Any, is_kept: bool, only: Iterable[Wrapper] | None = None) -> Iterator[None]:
    """Makes `state_dict()` of a model or optimizer whole on the ranks that keep it. Every rank must enter this."""
    state = gathered(owner.state_dict(), is_kept, only)
    with attribute_replaced(owner, "state_dict", lambda *_, **__: state.copy()):
        yield


def load_state_late(optimizer: torch.optim.Optimizer) -> None:
    """Keeps loaded state on the CPU until the next step, when its parameter has a layout. Whole, it might not fit."""
    held: list[tuple[torch.Tensor, str, torch.Tensor]] = []
    waiting: list[tuple[torch.Tensor, str]] = []

    def hold_back(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        states = {number: dict(state) for number, state in saved["state"].items()}
        held.clear()
        for number, parameter in zip(numbers, parameters, strict=False):
            for key, value in list(states.get(number, {}).items()):
                is_alike = type(value) is torch.Tensor and value.ndim and value.shape == parameter.shape
                if is_alike and value.dtype == parameter.dtype and value.is_cpu:
                    held.append((parameter, key, states[number].pop(key)))
        return {**saved, "state": states}

    def put_back(_: Any) -> None:
        waiting[:] = [(parameter, key) for parameter, key, _ in held]
        while held:
            parameter, key, value = held.pop()
            optimizer.state[parameter][key] = value

    def move(*_: Any) -> None:
        """Moves the state of plain parameters to their device. That of sharded ones has been laid out by now."""
        while waiting:
            parameter, key = waiting.pop()
            if type(value := optimizer.state[parameter].get(key)) is torch.Tensor:
                optimizer.state[parameter][key] = value.to(parameter.device, copy=True)

    optimizer.register_load_state_dict_pre_hook(hold_back)
    optimizer.register_load_state_dict_post_hook(put_back)
    optimizer.register_step_pre_hook(move)
