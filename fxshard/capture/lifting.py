"""Brings a Dynamo graph into one form: flat, and with every tensor that it uses among its arguments."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import invoke_subgraph


def inline_regions(module: GraphModule) -> GraphModule:
    """Copies in each `nested_compile_region`, which is then sharded and found to repeat as any other block is."""
    if not module.graph.find_nodes(op="call_function", target=invoke_subgraph):
        return module
    graph, attributes = Graph(), dict[str, Any]()

    def copy(source: GraphModule, prefix: str, copies: dict[Node, Any]) -> Any:
        for node in source.graph.nodes:
            if node.op == "output":
                return torch.fx.map_arg(node.args[0], copies.__getitem__)
            if node in copies or (node.op == "get_attr" and {user.target for user in node.users} == {invoke_subgraph}):
                continue
            if node.target is invoke_subgraph:
                body = getattr(source, name := node.args[0].target)
                operands = torch.fx.map_arg(node.args[2:], copies.__getitem__)
                inputs = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
                copies[node] = copy(body, f"{prefix}{name}_", inputs)
            elif node.target is operator.getitem and getattr(node.args[0], "target", None) is invoke_subgraph:
                copies[node] = copies[node.args[0]][node.args[1]]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op in ("get_attr", "call_module"):
                    copies[node].target = prefix + node.target
                    attributes[prefix + node.target] = operator.attrgetter(node.target)(source)

    graph.output(copy(module, "", {}))
    return GraphModule(attributes, graph)


def lift_attributes(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Turns tensors that Dynamo stores on the graph, such as an optimizer's, into inputs. They may be written to.

    Returns a graph that takes them after its other arguments, and the tensors.
    """
    attributes = {node: operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")}
    held = {id(tensor): tensor for tensor in attributes.values() if isinstance(tensor, torch.Tensor)}
    if not held:
        return module, []
    graph, copies, lifted = Graph(), dict[Node, Node](), dict[int, Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node, tensor in attributes.items():
        if id(tensor) in held and id(tensor) not in lifted:
            lifted[id(tensor)] = graph.placeholder(node.name)
            lifted[id(tensor)].meta["example_value"] = tensor
        if id(tensor) in held:
            copies[node] = lifted[id(tensor)]
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), list(held.values())
