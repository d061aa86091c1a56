"""Runs a model's own initialisation on sharded stand-ins for its tensors. The model itself stays as it is."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.tensors import mark_as_parameter, version
from fxshard.distributed.generators import first_ranks_generators
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.formats.units import listed
from fxshard.weights import constructors
from fxshard.weights.naming import is_pretrained
from fxshard.weights.slots import Slot, borrowed

_log = logging.getLogger("fxshard")


def initial_values(
    model: torch.nn.Module,
    slots: Sequence[Slot],
    wanted: Sequence[Slot],
    allocate: Callable[[Slot], torch.Tensor],
    world: World,
) -> dict[Slot, torch.Tensor]:
    """Initialises the `wanted` slots. The others are on the meta device meanwhile, so nothing is drawn for them."""
    if not wanted:
        return {}
    owners, blanks = {module for slot in wanted for module, _, _ in slot.places}, {}
    world.together("materialize", lambda: _refuse_lost_writes(model, slots, wanted, owners, not world.number))
    with borrowed(slots), torch.no_grad(), first_ranks_generators(world):
        needed = set(wanted)
        for slot in slots:
            # A constructor ties weights last, so the first place decides.
            for _, table, key in reversed(slot.places):
                stand_in = _blank(allocate(slot)) if slot in needed else _meta(slot.tensor)
                table[key] = _like(stand_in, slot.tensor)
            blanks[slot] = slot.current(), version(slot.current())
        _initialise(model, owners, set())
        values = {slot: slot.current() for slot in wanted}
    untouched = [slot.names[0] for slot in wanted if not _is_set(values[slot], *blanks[slot])]
    if missed := next(filter(None, world.gather(untouched, "has initialised a model")), None):
        others = f" (and {len(missed) - 1} more)" if missed[1:] else ""
        raise UsageError(
            f"materialize: {missed[0]}{others} has no values: it is on the meta device, no checkpoint holds it, and no "
            "reset_parameters() or init_weights() sets it. Give its module such a method, or create it with "
            "device='cpu'."
        )
    return {slot: values[slot].detach() for slot in wanted}


def _refuse_lost_writes(
    model: torch.nn.Module, slots: Sequence[Slot], wanted: Sequence[Slot], owners: set[torch.nn.Module], warns: bool
) -> None:
    """Refuses tensors with more writes than a rehearsal of initialising makes. The others would be lost."""
    wanted = [slot for slot in wanted if not constructors.is_set_by_library(model, slot)]
    if not wanted:
        return
    with borrowed(slots), torch.no_grad(), torch.random.fork_rng(devices=[]):
        for slot in slots:
            for _, table, key in slot.places:
                table[key] = _like(_meta(slot.tensor), slot.tensor)
        with contextlib.suppress(RuntimeError):  # Some code cannot run without values.
            _initialise(model, owners, set())
        extra = [slot for slot in wanted if 0 < version(slot.current()) < version(slot.tensor)]
    lost = [slot for slot in extra if constructors.may_be_written(model, slot)]
    lost += [slot for slot in wanted if slot not in lost and constructors.is_written_unseen(model, slot)]
    remedy = "Move that code into a reset_parameters() or init_weights() of its module, or run it after materialize."
    if lost:
        raise UsageError(
            f"materialize: {_named(lost)} got values in an __init__, which the meta device has not kept. {remedy}"
        )
    if extra and warns:
        _log.warning("materialize: what was written to %s on the meta device is lost. %s", _named(extra), remedy)


def _named(slots: Sequence[Slot]) -> str:
    return listed([slot.names[0] for slot in slots])


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return store_of(tensor).local if isinstance(tensor, Wrapper) else tensor


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    _local(tensor).fill_(torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0)
    return tensor


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _like(stand_in: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    if not isinstance(original, torch.nn.Parameter):
        return stand_in
    if not isinstance(stand_in, Wrapper):
        return torch.nn.Parameter(stand_in, original.requires_grad)
    mark_as_parameter(stand_in)
    return stand_in.requires_grad_(original.requires_grad)


def _is_set(value: Any, blank: torch.Tensor, blank_version: int) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.shape != blank.shape:
        return False
    if value.is_floating_point() or value.is_complex():
        return not _local(value).isnan().any()
    return value is not blank or version(value) != blank_version or bool(_local(value).any())


def _method(module: torch.nn.Module, names: Sequence[str], *args: Any) -> Callable[..., Any] | None:
    """Returns the first of these methods that takes `args`."""
    for name in names:
        try:
            inspect.signature(method := getattr(module, name)).bind(*args)
        except (AttributeError, TypeError):
            continue
        return method
    return None


def _initialise(module: torch.nn.Module, owners: set[torch.nn.Module], done: set[Any]) -> list[torch.nn.Module]:
    """Initialises in the order that constructors do. Returns the modules that no `_init_weights` has had yet."""
    if module in done or owners.isdisjoint(module.modules()):
        return []
    done.add(module)
    waiting = [*(inner for child in module.children() for inner in _initialise(child, owners, done)), module]
    if reset := _method(module, ("reset_parameters", "_reset_parameters")):
        reset()
    # That of `transformers` would skip modules, and tie weights.
    if not is_pretrained(module) and (for_all := _method(module, ("init_weights",))):
        for_all()
    elif for_each := _method(module, ("_init_weights",), module):
        for inner in waiting:
            for_each(inner)
        return []
    return waiting
