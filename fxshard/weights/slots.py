"""The tensors that a model holds, and the places where it holds them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard._torch.subclasses import parts_of
from fxshard._torch.tensors import module_tables
from fxshard.capture.names import plain_name


@dataclass(eq=False)
class Slot:
    """One tensor. A tied one has several names and places."""

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    places: list[tuple[torch.nn.Module, dict[str, Any], str]] = field(default_factory=list)  # The last is a key.
    is_saved: bool = False  # Whether a state dict has it.
    parts: dict[str, Slot] = field(default_factory=dict)  # Of a quantized weight, by their paths. They have no places.

    def current(self) -> torch.Tensor:
        """Returns the tensor that is in the first place now."""
        _, table, key = self.places[0]
        return table[key]


def slots_of(model: torch.nn.Module) -> list[Slot]:
    """Parameters, buffers, the parts of quantized ones, and any other attribute that is a tensor on the meta device."""
    slots: dict[int, Slot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parameters, buffers, unsaved = module_tables(module)
        for table in (parameters, buffers, vars(module)):
            for key, tensor in table.items():
                is_state = table is not vars(module)
                if not isinstance(tensor, torch.Tensor) or not (is_state or (tensor.is_meta and tensor.is_leaf)):
                    continue
                slot = slots.setdefault(id(tensor), Slot(tensor))
                slot.names.append(plain_name(f"{path}.{key}".lstrip(".")))
                slot.is_saved |= is_state and key not in unsaved
                if not any(table is other and key == its for _, other, its in slot.places):
                    slot.places.append((module, table, key))
    for slot in slots.values():
        for path, part in parts_of(slot.tensor).items():
            slot.parts[path] = Slot(part, [f"{name}.{path}" for name in slot.names], is_saved=slot.is_saved)
    return [each for slot in slots.values() for each in (slot, *slot.parts.values())]


@contextlib.contextmanager
def borrowed(slots: Sequence[Slot]) -> Iterator[None]:
    """Restores each slot's own tensor after the context, whatever was put in its places meanwhile."""
    try:
        yield
    finally:
        for slot in slots:
            for _, table, key in slot.places:
                table[key] = slot.tensor
