"""Finds what a model's constructors wrote to its tensors. On the meta device those values are lost.

A write raises a tensor's version, unless it goes through `.data` or replaces the tensor. Only the code shows those.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

from fxshard.weights.naming import is_pretrained
from fxshard.weights.slots import Slot

REPLAYED = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights")
Chain = tuple[
    str, ...
]  # `self.head.bias.data.zero_()` is ("self", "head", "bias", "data", "zero_"). A store ends in "=".


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def _chains(code: CodeType) -> Iterator[Chain]:
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname == "STORE_ATTR":
            chain += [instruction.argval, "="]
        elif instruction.opname != "EXTENDED_ARG":
            yield tuple(chain)
            loaded = (
                instruction.argval[-1]
                if isinstance(instruction.argval, tuple) and instruction.argval
                else instruction.argval
            )
            chain = [loaded if isinstance(loaded, str) else ""]


@functools.cache
def _constructor_chains(cls: Any) -> frozenset[Chain]:
    """Returns the attribute chains in the user's `__init__`s and in what they call, except replayed methods."""
    pending = [vars(base).get("__init__") for base in cls.__mro__]
    seen, chains = set[FunctionType](), set[Chain]()
    while pending:
        function = inspect.unwrap(candidate) if callable(candidate := pending.pop()) else None
        if not isinstance(function, FunctionType) or function in seen or str(function.__module__).startswith("torch."):
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            chains.update(_chains(code))
            names = [name for name in code.co_names if name not in REPLAYED]
            pending += [inspect.getattr_static(cls, name, function.__globals__.get(name)) for name in names]
    return frozenset(chains)


def _chains_of(module: Any) -> frozenset[Chain]:
    return _constructor_chains(module.__class__)


def _enclosing(model: torch.nn.Module, name: str) -> Iterator[tuple[torch.nn.Module, list[str]]]:
    """Yields each module around a tensor, with the path from it to the tensor."""
    module, path = model, name.split(".")
    while path:
        yield (module := getattr(module, "_orig_mod", module)), path
        module, path = getattr(module, path[0]), path[1:]


def _hides_write(chain: Chain, path: Sequence[str], is_tied: bool) -> bool:
    """Returns whether a chain may write through `.data` to the tensor at `path`, or put another in its place."""
    if "data" in chain[1:]:
        owner, after = chain[: chain.index("data", 1)], chain[chain.index("data", 1) + 1 :]
        if after and after != ("=",) and not _is_in_place(after[-1]):
            return False
    elif chain[-1:] == ("=",) and len(chain) > 3 and not is_tied:
        owner, after = chain[:-1], ()
    else:
        return False
    if owner[0] == "self":
        return list(owner[1:]) == list(path)
    return owner[-1] == path[-1] or (len(owner) == 1 and bool(after) and after != ("=",))  # As in a loop.


def is_written_unseen(model: torch.nn.Module, slot: Slot) -> bool:
    return any(
        _hides_write(chain, path, is_tied=len(slot.places) > 1)
        for module, path in _enclosing(model, slot.names[0])
        for chain in _chains_of(module)
    )


def may_be_written(model: torch.nn.Module, slot: Slot) -> bool:
    """Returns whether the constructor of any module around a slot writes to a tensor."""
    modules = (module for module, _ in _enclosing(model, slot.names[0]))
    return any(chain and _is_in_place(chain[-1]) for module in modules for chain in _chains_of(module))


def is_set_by_library(model: torch.nn.Module, slot: Slot) -> bool:
    """Returns whether `transformers` sets a slot. It builds on the meta device too, so `_init_weights` suffices."""
    modules = [module for module, _ in _enclosing(model, slot.names[0])]
    first = next((depth for depth, module in enumerate(modules) if is_pretrained(module)), None)
    return first is not None and not any(
        _is_in_place(chain[-1]) for module in modules[:first] for chain in _chains_of(module) if chain
    )
