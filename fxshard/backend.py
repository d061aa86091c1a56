"""The entry point that `torch.compile(backend="fxshard")` finds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.compiling import module_of
from fxshard._torch.dynamo import backward_reads, compile_call_site, source_of
from fxshard._torch.guards import accept_as_subclass, guard_global_module_hooks, guard_module_methods
from fxshard._torch.tracing import tracing_state
from fxshard._torch.triton import share_constants
from fxshard.capture.repeats import structure
from fxshard.capture.subclasses import taking_subclasses
from fxshard.compiler.context import CompileContext
from fxshard.compiler.dynamo_setup import hook_dynamo
from fxshard.hooks.compiling import around_forwarded_methods, on_torch_compile
from fxshard.hooks.dynamo.frames import on_graph_breaks
from fxshard.job import per_job
from fxshard.options import Options
from fxshard.runtime.backward_state import watching_state
from fxshard.runtime.calls import Calls, around_method, note_graph_break
from fxshard.runtime.compiled import compiled_graph
from fxshard.runtime.dtensors import taking_dtensors
from fxshard.tensor.sharded import ON_USE, ShardedTensor


def _compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Returns the callable for a Dynamo graph. Compiling waits for a call, which shows layouts and aliasing."""
    options = {**(options or {}), **({"mode": mode} if mode else {})}
    owner = compile_call_site()
    context = getattr(owner, "fxshard_context", None) or CompileContext(Options.parse(options))
    if owner is not None:
        owner.fxshard_context = context

    share_constants(module)
    guard_global_module_hooks()
    guard_module_methods(module)
    accept_as_subclass(module, example_inputs, ShardedTensor)
    # Dynamo traces a frame again once other inputs have become ShardedTensors, and perhaps on one rank only when a
    # Python value changes. If the graph is the same, the first trace serves, and the ranks stay in step.
    # The graph's own examples show the inputs after its writes, which may have made them require a gradient.
    kinds = [
        (isinstance(example, torch.nn.Parameter), getattr(example, "requires_grad", None)) for example in example_inputs
    ]

    def compile_once(flat: torch.fx.GraphModule) -> Callable[..., Any]:
        if (key := (_identity(flat), tuple(kinds))) not in context.graphs:
            context.graphs[key] = compiled_graph(flat, context)
        return taking_dtensors(flat, context.graphs[key])

    context.has_traced = True
    return watching_state(taking_subclasses(module, compile_once), backward_reads())


def _identity(module: torch.fx.GraphModule) -> Hashable:
    inputs = [
        (source_of(node), _describe(node.meta.get("example_value")))
        for node in module.graph.find_nodes(op="placeholder")
    ]
    return structure(module), tuple(inputs), repr(tracing_state())


def _describe(example: Any) -> str:
    if isinstance(example, torch.Tensor):
        return str((example.shape, example.stride(), example.dtype, example.device))
    return str(example)


def _begin(compiled: Any, options: Mapping[str, Any]) -> Calls:
    """Starts the job when `torch.compile` is called, and returns what will surround each call of its result."""
    for notify in ON_USE:
        notify()
    return Calls(module_of(compiled), options)


@per_job
def _hook_torch_compile() -> None:
    on_torch_compile(_compile_graph, _begin)
    around_forwarded_methods(around_method)
    on_graph_breaks(note_graph_break)
    hook_dynamo()


def __getattr__(name: str) -> Any:
    """Returns the backend as `compile_graph`. Looking it up installs the hooks, so importing this changes nothing."""
    if name != "compile_graph":
        raise AttributeError(name)
    _hook_torch_compile()
    return _compile_graph
