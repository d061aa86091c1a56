"""Parts a graph with symbolic sizes into a plain one, which is planned, and its template."""

from __future__ import annotations

import dataclasses
import functools

import torch

from fxshard.ir.graph import Call, Graph, Value, map_leaves
from fxshard.ir.sizes import Instance, Symbols, Template, has_formulas, hinted
from fxshard.rules import Along, Factor, analyse
from fxshard.rules.index_maps import Digit


def make_plain(graph: Graph, symbols: Symbols) -> Template:
    """Changes `graph` in place. Values that have no symbolic size stay as they are."""
    template = Template(hinted(symbols.numbers))
    if not symbols.numbers:
        return template

    @functools.cache
    def plain(value: Value) -> Value:
        if all(isinstance(size, int) for size in value.shape):
            return value
        made = Value(hinted(value.shape), value.dtype, value.device)
        if has_formulas(shape := symbols.formulas(value.shape)):
            template.shapes[made] = shape
        return made

    def plain_call(call: Call) -> Call:
        arguments, outputs = map_leaves(Value, plain, ((call.args, call.kwargs), call.outputs))
        (args, kwargs), strides = hinted(arguments), hinted(call.input_strides)
        made = dataclasses.replace(call, args=args, kwargs=kwargs, outputs=outputs, input_strides=strides)
        described = symbols.formulas(arguments)
        if has_formulas(described) or not template.shapes.keys().isdisjoint(made.inputs + outputs):
            template.arguments[made] = described
            if call.op == torch.ops.aten.view.default:
                made.factors = tuple(hinted(factor) for factor in analyse(call).factors if _has_fixed_runs(factor))
        return made

    graph.calls = list(map(plain_call, graph.calls))
    graph.constants = {plain(value): tensor for value, tensor in graph.constants.items()}
    for edge in (*graph.inputs, *graph.outputs):
        vars(edge).update(hinted(map_leaves(Value, plain, vars(edge))))
    return template


def fix_view_factors(graph: Graph, template: Template) -> None:
    """Limits the factors of views that a later pass has added or resized to those that hold at all sizes."""
    views = [call for call in graph.calls if call.op == torch.ops.aten.view.default and call in template.arguments]
    instance = Instance(template, Symbols(template.hints)) if views else None
    known: dict[str, tuple[Factor, ...]] = {}
    for call in views:
        assert instance is not None
        if (key := repr([template.shapes.get(v, v.shape) for v in call.inputs + call.outputs])) not in known:
            known[key] = tuple(
                hinted(factor) for factor in analyse(instance.call(call)).factors if _has_fixed_runs(factor)
            )
        call.factors = known[key]
        vars(call).pop("signature", None)


def _has_fixed_runs(factor: Factor) -> bool:
    """Returns whether a factor leaves a rank as many runs of indices at every size. No formula can count runs."""
    digits = (use.through for use in factor.inputs + factor.outputs if isinstance(use, Along))
    return not any(isinstance(digit, Digit) and not isinstance(digit.outer, int) for digit in digits)
