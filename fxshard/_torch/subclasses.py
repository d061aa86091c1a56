"""Tensors that are made of other tensors, as a quantized weight is of codes and scales. Those are its *parts*."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from fxshard._torch.dynamo import KnownToDynamo
from fxshard._torch.tensors import JaggedTensor
from fxshard.job import per_job

LARGEST_TABLE = 256  # Elements. A part that is no larger may be a table of codes' values, which every rank reads.
# Each finds the tensors that a library hangs on a parameter of its own, by their names.
ATTACHED_PARTS: list[Callable[[torch.Tensor], dict[str, torch.Tensor]]] = []


def is_made_of_parts(tensor: Any) -> bool:
    """Returns whether it is a traceable tensor subclass, other than those that fxshard takes as they are."""
    is_known = isinstance(tensor, DTensor | JaggedTensor) or isinstance(type(tensor), KnownToDynamo)
    return not is_known and is_traceable_wrapper_subclass(tensor)


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """Returns the innermost tensors of a subclass by their paths, and nothing for any other tensor."""
    found = dict[str, torch.Tensor]()
    for name in tensor.__tensor_flatten__()[0] if is_made_of_parts(tensor) else ():
        if is_made_of_parts(inner := getattr(tensor, name)):
            found |= {f"{name}.{path}": part for path, part in inner_tensors(inner).items()}
        else:
            found[name] = inner
    return found


def parts_of(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    return inner_tensors(tensor) | {name: part for find in ATTACHED_PARTS for name, part in find(tensor).items()}


def with_parts(named: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each named tensor, and then its parts."""
    for name, tensor in named:
        yield name, tensor
        yield from ((f"{name}.{path}", part) for path, part in parts_of(tensor).items())


@dataclass(frozen=True)
class Blueprint:
    """All that a subclass instance is, apart from its innermost tensors."""

    cls: Any
    context: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    inner: tuple[tuple[str, Blueprint | None], ...]

    @staticmethod
    def of(tensor: Any) -> Blueprint:
        names, context = tensor.__tensor_flatten__()
        held = ((name, getattr(tensor, name)) for name in names)
        inner = tuple((name, Blueprint.of(part) if is_made_of_parts(part) else None) for name, part in held)
        return Blueprint(type(tensor), context, tuple(tensor.shape), tensor.stride(), inner)

    def build(self, parts: Iterator[torch.Tensor]) -> torch.Tensor:
        """Returns an instance over `parts`, which are in the order of `inner_tensors`."""
        inner = {name: next(parts) if nested is None else nested.build(parts) for name, nested in self.inner}
        return self.cls.__tensor_unflatten__(inner, self.context, torch.Size(self.shape), self.strides)


def map_parts(convert: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor) -> torch.Tensor:
    """Converts a plain tensor, or builds a subclass instance anew over its converted inner tensors."""
    if not is_made_of_parts(tensor):
        return convert(tensor)
    return Blueprint.of(tensor).build(map(convert, inner_tensors(tensor).values()))


@per_job
def _parts_of_weights() -> WeakIdKeyDictionary:
    return WeakIdKeyDictionary()


def note_parts(weight: torch.Tensor) -> None:
    """Lets the parts of a parameter count as weights from now on."""
    for part in parts_of(weight).values():
        _parts_of_weights()[part] = None


def is_quantized(tensor: torch.Tensor) -> bool:
    """Returns whether it is a part of a weight, or a weight that has parts."""
    return tensor in _parts_of_weights() or (isinstance(tensor, torch.nn.Parameter) and bool(parts_of(tensor)))


def is_weight(tensor: Any) -> bool:
    """Returns whether it is a parameter, or a part of one that has been noted."""
    return isinstance(tensor, torch.nn.Parameter) or (
        isinstance(tensor, torch.Tensor) and tensor in _parts_of_weights()
    )
