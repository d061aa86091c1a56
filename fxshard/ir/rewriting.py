"""Copies of values and calls, for passes that rewrite a graph whose sizes may change from call to call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from fxshard._torch.operators import Operator
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.ir.sizes import Template, has_formulas

Reshape = Callable[[Sequence[Any]], Sequence[Any]]  # It is applied to plain sizes, and to their formulas.


class Copier:
    """It adds the copies' formulas to `template`."""

    def __init__(self, template: Template) -> None:
        self.template = template

    def formulas(self, value: Value) -> tuple[Any, ...]:
        return self.template.shapes.get(value, value.shape)

    def value(self, like: Value, reshape: Reshape = tuple, **changes: Any) -> Value:
        copy = dataclasses.replace(like, shape=tuple(reshape(like.shape)), **changes)
        if like in self.template.shapes and has_formulas(shape := tuple(reshape(self.template.shapes[like]))):
            self.template.shapes[copy] = shape
        return copy

    def call(self, call: Call, inputs: Sequence[Value], outputs: Sequence[Value], **changes: Any) -> Call:
        def filled(arguments: Any) -> Any:
            remaining = iter(inputs)
            return map_leaves(Value, lambda _: next(remaining), arguments)

        args, kwargs = filled((call.args, call.kwargs))
        copy = dataclasses.replace(call, args=args, kwargs=kwargs, outputs=tuple(outputs), **changes)
        if call in self.template.arguments:
            self.template.arguments[copy] = filled(self.template.arguments[call])
        return copy

    def new_call(self, op: Operator, args: Sequence[Any], output: Value, **fields: Any) -> Call:
        """Makes a call. An argument that is `SHAPE` stands for the output's shape."""
        call = Call(op, tuple(list(output.shape) if arg is SHAPE else arg for arg in args), {}, (output,), **fields)
        if not self.template.shapes.keys().isdisjoint((*call.inputs, output)):
            self.template.arguments[call] = (
                tuple(list(self.formulas(output)) if arg is SHAPE else arg for arg in args),
                {},
            )
        return call


SHAPE = object()
