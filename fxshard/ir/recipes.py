"""A few elementwise calls as text, which an operator takes as an argument and runs on tensors of any size.

As text, it passes through Inductor's cache and through exports like any other argument.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.operators import Operator
from fxshard.formats.layout_table import dtype_name, dtype_named

_SETTINGS = ("device", "layout", "pin_memory", "memory_format")  # These follow from the operands.


class NotARecipe(Exception):
    """An argument has no form as text."""


class RecipeWriter:
    """Tensors are named by anything that is an instance of `kind`."""

    def __init__(self, kind: type) -> None:
        self._kind, self._steps = kind, list[Any]()
        self._made: dict[Any, int] = {}
        self.operands: dict[Any, int] = {}  # What it reads and does not make.

    def has(self, name: Hashable) -> bool:
        return name in self._made

    def add(self, name: Hashable, op: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        settings = {key: self._encoded(value) for key, value in kwargs.items() if key not in _SETTINGS}
        self._steps.append([str(op), self._encoded(args), settings, "device" in kwargs])
        self._made[name] = len(self._steps) - 1

    def text(self, results: Sequence[Any]) -> str:
        return json.dumps([self._steps, self._encoded(results)], separators=(",", ":"))

    def _encoded(self, argument: Any) -> Any:
        if isinstance(argument, self._kind):
            if argument in self._made:
                return {"step": self._made[argument]}
            return {"operand": self.operands.setdefault(argument, len(self.operands))}
        if isinstance(argument, list | tuple):
            return list(map(self._encoded, argument))
        if isinstance(argument, torch.dtype):
            return {"dtype": dtype_name(argument)}
        if not isinstance(argument, bool | int | float | str | None):
            raise NotARecipe(repr(argument))
        return argument


def _decoded(made: Sequence[torch.Tensor], operands: Sequence[torch.Tensor], argument: Any) -> Any:
    # A nested function that calls itself is a reference cycle, and would keep the tensors until garbage is collected.
    if isinstance(argument, list):
        return [_decoded(made, operands, item) for item in argument]
    if not isinstance(argument, dict):
        return argument
    ((kind, name),) = argument.items()
    return dtype_named(name) if kind == "dtype" else (made if kind == "step" else operands)[name]


@functools.lru_cache(maxsize=256)
def recipe_function(text: str) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    steps, results = json.loads(text)
    calls = [(operator.attrgetter(name)(torch.ops), *rest) for name, *rest in steps]

    def run(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        made: list[torch.Tensor] = []
        decoded = functools.partial(_decoded, made, operands)
        for op, args, kwargs, takes_device in calls:
            device = {"device": operands[0].device} if takes_device else {}
            made.append(op(*decoded(args), **{key: decoded(value) for key, value in kwargs.items()}, **device))
        return decoded(results)

    return run
