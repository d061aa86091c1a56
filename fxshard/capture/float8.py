"""Makes each float8 copy and each scale once. Float8 training casts a tensor again for every product that reads it."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from fxshard.ir.graph import Graph, Value, freeze, map_leaves
from fxshard.rules.kinds import has_float8, is_scaling


def share_float8_casts(graph: Graph) -> None:
    """Lets calls read the first of equal values. Backward takes only scalars from forward, to save memory."""
    if not has_float8(graph):
        return
    firsts: dict[Hashable, Value] = {}
    equals: dict[Value, Value] = {}  # The first value that is known to equal each, in either pass.
    reused: dict[Value, Value] = {}
    in_pass: dict[Hashable, Value] = {}
    for index, call in enumerate(graph.calls):
        if not reused.keys().isdisjoint(call.inputs):
            args, kwargs = map_leaves(Value, lambda value: reused.get(value, value), (call.args, call.kwargs))
            call = graph.calls[index] = dataclasses.replace(call, args=args, kwargs=kwargs)
        if not is_scaling(call) or call.is_random or call.pinned is not None:
            continue
        key = call.op, call.block, freeze((call.args, call.kwargs), lambda value: id(equals.get(value, value)))
        (value,) = call.outputs
        equals[value] = first = firsts.setdefault(key, value)
        if (kept := in_pass.setdefault((first, call.is_backward and value.ndim > 0), value)) is not value:
            reused[value] = kept
