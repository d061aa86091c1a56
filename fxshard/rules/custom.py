"""Rules that users state as equations."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from fxshard._torch.operators import OpOverload, is_composite, schema, sole_overload
from fxshard.errors import UsageError
from fxshard.ir.geometry import in_order
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.rules.decompositions import decomposition_table
from fxshard.rules.factors import Factor, NoRule, labelled
from fxshard.rules.registry import RULES, LocalCall, Rule, rule_for

_TERM = re.compile(r"\s*(\+?)\s*((?:\.\.\.(?!\w))?[\w\s]*)")
_EXAMPLE = "as in '... m k, k n -> ... m n'"
_REGISTERED: set[OpOverload] = set()


def register_rule(op: Any, rule: str | Callable[..., str | None]) -> None:
    """Says how a custom op can be split, by an equation such as `"... m k, k n -> ... m n"`.

    `rule` may also be a function that gets the op's arguments, with meta tensors, and returns an equation or None.
    """
    op = as_overload(op, "register_rule")
    where = f"register_rule({op})"
    if op not in _REGISTERED and (rule_for(op) or op in decomposition_table() or is_composite(op)):
        raise UsageError(f"{where}: fxshard already splits this op, or the ops that it is made of. Drop the rule.")
    if schema(op).is_mutable or op.is_view or torch.Tag.nondeterministic_seeded in op.tags:
        raise UsageError(
            f"{where}: the op writes to an argument, returns a view or draws random numbers. Give the rule to an op "
            "that only computes fresh tensors."
        )
    if isinstance(rule, str):
        _parse(rule, where)
    elif not callable(rule):
        raise UsageError(
            f"{where}: the rule is {rule!r}. Give an equation, {_EXAMPLE}, or a function that returns one."
        )
    RULES[op] = Rule(functools.partial(_factors, rule), in_eagers_order, None, False)
    _REGISTERED.add(op)


def as_overload(op: Any, where: str) -> OpOverload:
    if (known := sole_overload(op)) is None:
        raise UsageError(f"{where}: {op!r} is not one operator. Pass a custom_op, or torch.ops.library.name.default.")
    return known


def _parse(equation: Any, where: str) -> tuple[list[list[str]], list[list[str]], list[int]]:
    """Returns the labels of the inputs and of the outputs, and the positions of the inputs that are marked as added."""
    sides = [side.split(",") for side in equation.split("->")] if isinstance(equation, str) else []
    terms = [[match for term in side if (match := _TERM.fullmatch(term))] for side in sides]
    if len(sides) != 2 or list(map(len, terms)) != list(map(len, sides)) or any(match[1] for match in terms[1]):
        raise UsageError(f"{where}: {equation!r} is not an equation. Name the dims of each tensor, {_EXAMPLE}.")
    inputs, outputs = ([match[2].split() for match in side] for side in terms)
    for labels in inputs + outputs:
        for label in (label for label in labels if label != "_"):
            if labels.count(label) > 1 or not any(label in input_labels for input_labels in inputs):
                problem = "twice in one tensor" if labels.count(label) > 1 else "in no input"
                raise UsageError(f"{where}: {equation!r} has {label!r} {problem}. Write _ for a dim that stays whole.")
    return inputs, outputs, [index for index, match in enumerate(terms[0]) if match[1]]


def _factors(rule: str | Callable[..., str | None], call: Call) -> list[Factor]:
    equation: str | None
    if isinstance(rule, str):
        equation = rule
    else:
        args, kwargs = map_leaves(
            Value, lambda value: torch.empty(value.shape, dtype=value.dtype, device="meta"), (call.args, call.kwargs)
        )
        if (equation := rule(*args, **kwargs)) is None:
            raise NoRule("its rule does not cover these arguments")
    inputs, outputs, added = _parse(equation, f"the rule for {call.op}")
    shapes = " -> ".join(", ".join(str(list(value.shape)) for value in side) for side in (call.inputs, call.outputs))
    misfit = f"the rule for {call.op}, {equation!r}, does not fit the shapes {shapes}"
    if (len(inputs), len(outputs)) != (len(call.inputs), len(call.outputs)):
        raise UsageError(f"{misfit}. Give one term for each tensor.")
    values = call.inputs + call.outputs
    labels = [_labels(term, value, misfit) for term, value in zip(inputs + outputs, values, strict=True)]
    sizes: dict[Hashable, int] = {}
    for term_labels, value in zip(labels, values, strict=True):
        for label, size in zip(term_labels, value.shape, strict=True):
            if label is not None and size != 1 and sizes.setdefault(label, size) != size:
                raise UsageError(f"{misfit}. Dims of the sizes {sizes[label]} and {size} need different names.")
    return labelled(call, labels[: len(inputs)], labels[len(inputs) :], added=added)


def _labels(term: Sequence[str], value: Value, misfit: str) -> list[Hashable]:
    named = [None if label == "_" else label for label in term if label != "..."]
    leading = value.ndim - len(named)
    if leading < 0 or (leading and "..." not in term):
        raise UsageError(f"{misfit}. Name each dim, or begin the term with '...'.")
    return [*range(-leading, 0), *named]


def in_eagers_order(call: LocalCall) -> Any:
    """Runs a custom op with eager's order of dims in memory, on which its kernel may count."""
    orders = iter(call.whole.input_strides)
    args, kwargs = map_leaves(torch.Tensor, lambda t: in_order(t, next(orders)), (call.local.args, call.local.kwargs))
    return call.local.op(*args, **kwargs)
