"""Makes every tensor that a Dynamo graph uses one of its arguments."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, GraphModule, Node


def lift_attributes(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Dynamo stores tensors with a static address, such as an optimizer's, on the graph. They are written to as well.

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
