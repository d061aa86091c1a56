"""`mark_sharding` inside compiled code: a note in the Dynamo graph that becomes a `pin` node of the global graph."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard._torch.tensors import storage_id, version
from fxshard.ir import ops
from fxshard.layout.spec import Spec
from fxshard.options import MeshLike

# Graph nodes can hold only plain constants, so they name a mesh and a spec by their position here.
MARKS: list[tuple[Any, Any]] = []
_tracing = threading.local()


@torch.compiler.assume_constant_result
def register_mark(mesh: MeshLike, spec: Spec) -> int:
    for number, (known_mesh, known_spec) in enumerate(MARKS):
        same_mesh = known_mesh is mesh or (isinstance(mesh, dict) and repr(known_mesh) == repr(mesh))
        if same_mesh and repr(known_spec) == repr(spec):
            return number
    MARKS.append((mesh, spec))
    return len(MARKS) - 1


@torch.compiler.allow_in_graph
def note_mark(tensor: torch.Tensor, mark: int) -> None:
    """Does nothing unless fxshard is tracing."""
    if (pins := getattr(_tracing, "pins", None)) is not None:
        pins.add(tensor, mark)


@dataclass
class _Pin:
    tensor: torch.Tensor
    mark: int
    version: int


@dataclass
class Pins:
    """The marks met so far in one run of a graph."""

    emits: bool
    met: list[_Pin] = field(default_factory=list)
    _current: dict[int, _Pin] = field(default_factory=dict)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        outer, _tracing.pins = getattr(_tracing, "pins", None), self
        try:
            yield
        finally:
            _tracing.pins = outer

    def add(self, tensor: torch.Tensor, mark: int) -> None:
        pin = self._current[storage_id(tensor)] = _Pin(tensor, mark, version(tensor))
        self.met.append(pin)
        if self.emits:
            _emit(tensor, mark)
            if tensor.grad_fn is not None:
                # `Tensor.register_hook` crashes on a view whose base has been written to.
                slot = tensor.output_nr
                tensor.grad_fn.register_prehook(lambda gradients: _emit(gradients[slot], mark))
            elif tensor.requires_grad:
                tensor.register_hook(lambda gradient: _emit(gradient, mark))

    def renew(self) -> None:
        """Pins again whatever has been written to, since a write makes a new value in a functional graph."""
        for pin in self._current.values():
            if self.emits and version(pin.tensor) != pin.version:
                pin.version = version(pin.tensor)
                _emit(pin.tensor, pin.mark)


def _emit(tensor: torch.Tensor | None, mark: int) -> None:
    if tensor is not None:
        with torch.no_grad():
            ops.note_pin(tensor, mark)


def connect_pins(graph: torch.fx.Graph) -> None:
    """Turns each note into a `pin` node that everything after it reads in place of the noted value."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for note in graph.find_nodes(op="call_function", target=ops.note_pin):
        source = note.args[0]
        note.target, note.meta["val"] = ops.pin, source.meta["val"]
        for user in list(source.users):
            is_destination = user.target == torch.ops.aten.copy_.default and user.args[0] is source
            if order[user] > order[note] and not is_destination:
                user.replace_input_with(source, note)
