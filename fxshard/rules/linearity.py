"""In which of their arguments ops are linear. Each declares that beside its rule, and otherwise it does not hold."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fxshard.ir.graph import Call, Value, leaves
from fxshard.rules.registry import overloads

LINEAR: dict[Any, tuple[tuple[str, ...], ...]] = {}


def linear_in(groups: str, *ops: Any) -> None:
    """Declares that scaling a group of arguments scales all results. `|` parts groups, as in "self | other"."""
    declared = tuple(tuple(group.split()) for group in groups.split("|"))
    for op in ops:
        LINEAR.update(dict.fromkeys(overloads(op) if hasattr(op, "overloads") else [op], declared))


def groups_of(call: Call) -> tuple[tuple[str, ...], ...]:
    """Returns the groups of arguments in which a call is linear. An op of another library is known by its name."""
    return LINEAR.get(call.op) or LINEAR.get(call.op.name(), ())


def is_linear(call: Call, scaled: Collection[Value], zeros: Collection[Value]) -> bool:
    """Returns whether a call's results scale with those of its inputs that are `scaled`."""

    def scales(argument: Any) -> bool:
        if values := leaves(Value, argument):
            return all(value in scaled or value in zeros for value in values)
        return argument is None or (isinstance(argument, int | float) and argument == 0)

    groups = groups_of(call)
    names = (
        {name for name, value in zip(call.input_names, call.inputs, strict=True) if value in scaled} if groups else ()
    )
    return any(
        set(group) >= set(names) and all(scales(call.arg(name)) for name in group if call.has(name)) for group in groups
    )
