"""Gives a graph the inner tensors of a tensor subclass in its place, and builds the subclass again where it is read.

Tracing then runs the subclass's own code, so the global graph has only plain ops on codes and scales, and the rules
split those.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import name_source, source_of
from fxshard._torch.subclasses import Blueprint, inner_tensors, is_made_of_parts, note_parts
from fxshard._torch.tensors import module_tables
from fxshard.job import per_job

PREPARATIONS: list[Callable[[torch.nn.Module], None]] = []  # Each makes one library's quantized layers traceable.
BEFORE_TRAINING: list[Callable[[torch.nn.Module], None]] = []  # Before a model's first call with gradients.


def prepare(value: Any) -> None:
    """Readies a module, without its children, or a parameter to be traced. Anything else is left alone."""
    if issubclass(type(value), torch.nn.Module) and "_buffers" in vars(value):
        for preparation in PREPARATIONS:
            preparation(value)
        parameters, buffers, _ = module_tables(value)
        for tensor in filter(torch.is_tensor, (*parameters.values(), *buffers.values())):
            note_parts(tensor)
    elif issubclass(type(value), torch.Tensor) and isinstance(value, torch.nn.Parameter):
        note_parts(value)


@per_job
def _builders() -> list[tuple[Blueprint, Callable[..., torch.Tensor]]]:
    return []


def _builder(blueprint: Blueprint) -> Callable[..., torch.Tensor]:
    """Returns one function for all equal blueprints, so that blocks and graphs that are alike are found to be."""

    def from_parts(*parts: torch.Tensor) -> torch.Tensor:
        return blueprint.build(iter(parts))

    if (known := next((build for other, build in _builders() if other == blueprint), None)) is None:
        _builders().append((blueprint, known := from_parts))
    return known


def _can_take_apart(example: Any) -> bool:
    if not is_made_of_parts(example) or example.requires_grad:
        return False
    tensors = (example, *inner_tensors(example).values())
    return all(isinstance(t, torch.Tensor) and all(type(size) is int for size in t.shape) for t in tensors)


def taking_subclasses(
    module: GraphModule, compile_graph: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """Compiles a Dynamo graph with its subclass inputs taken apart, and returns a callable that takes them whole."""
    inputs = module.graph.find_nodes(op="placeholder")
    examples = {node: example for node in inputs if _can_take_apart(example := node.meta.get("example_value"))}
    if not examples:
        return compile_graph(module)

    graph, copies, parts = Graph(), dict[Node, Node](), dict[Node, list[Node]]()
    kept = [position for position, node in enumerate(inputs) if node not in examples]
    copies |= {inputs[position]: graph.node_copy(inputs[position]) for position in kept}
    # Code that Dynamo has traced may read an inner tensor itself, which must not become a second input.
    by_source, getters = {source_of(node): copy for node, copy in copies.items()}, []
    for position, node in enumerate(inputs):
        for path, example in inner_tensors(examples.get(node)).items():
            if (source := f"{source_of(node)}.{path}") not in by_source:
                by_source[source] = graph.placeholder(f"{node.name}_{path.replace('.', '_')}")
                by_source[source].meta["example_value"] = example
                name_source(by_source[source], source)
                getters.append((position, operator.attrgetter(path)))
            parts.setdefault(node, []).append(by_source[source])

    for node in module.graph.nodes:
        # Each reader builds its own, which is thus inside the same repeated block.
        for whole in filter(examples.__contains__, node.all_input_nodes):
            copies[whole] = graph.call_function(_builder(Blueprint.of(examples[whole])), tuple(parts[whole]))
            copies[whole].meta["example_value"] = examples[whole]
        if node.op != "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    compiled = compile_graph(GraphModule(module, graph))
    return lambda *args: compiled(*map(args.__getitem__, kept), *(get(args[position]) for position, get in getters))
