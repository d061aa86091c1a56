"""The entry point that `torch.compile(backend="fxshard")` finds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.dynamo import compile_call_site, source_of
from fxshard._torch.tracing import tracing_state
from fxshard.compiler.site import Site
from fxshard.options import Options
from fxshard.runtime.compiled import CompiledGraph


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """All work waits for the first call, when the real arguments show their layouts and their aliasing."""
    options = {**(options or {}), **({"mode": mode} if mode else {})}
    owner = compile_call_site()
    site = getattr(owner, "fxshard_site", None) or Site(Options.parse(options))
    if owner is not None:
        owner.fxshard_site = site

    # Dynamo traces a frame again once its parameters have become ShardedTensors, and perhaps on one rank only when a
    # Python value changes. If the graph is the same, the first trace serves, and the ranks stay in step.
    # The graph's own examples show the inputs after its writes, which may have made them require a gradient.
    kinds = [(isinstance(own, torch.nn.Parameter), getattr(own, "requires_grad", None)) for own in example_inputs]
    key = _identity(module), tuple(kinds)
    site.has_traced = True
    if key not in site.graphs:
        site.graphs[key] = CompiledGraph(module, site)
    return site.graphs[key].__call__


def _identity(module: torch.fx.GraphModule) -> Hashable:
    inputs = [
        (source_of(node), _describe(node.meta.get("example_value")))
        for node in module.graph.find_nodes(op="placeholder")
    ]
    return _structure(module), tuple(inputs), repr(tracing_state())


def _describe(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        return str((example.shape, example.stride(), example.dtype, example.device))
    return str(example)


def _structure(module: torch.fx.GraphModule) -> Hashable:
    numbers = {node: f"%{number}" for number, node in enumerate(module.graph.nodes)}
    rows = []
    for node in numbers:
        target: Any = None if node.op == "placeholder" else node.target
        if node.op in ("get_attr", "call_module"):
            held = getattr(module, str(node.target), node)
            target = _structure(held) if isinstance(held, torch.fx.GraphModule) else id(held)
        rows.append((node.op, target, repr(torch.fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__))))
    return tuple(rows)
