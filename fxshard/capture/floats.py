"""Makes a Python float that changes between calls an input of the graph, so that one compilation serves all values.

Dynamo passes such a float as a 0-d tensor, and calls `item` on it. Where the number only goes into arithmetic and
comparisons, the tensor can take its place. Any other use needs the number itself, and so a graph for each value.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import is_wrapped_number, take_as_tensor

_ON_NUMBERS = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_SUMS = ("add", "sub")
_ARITHMETIC = (*_SUMS, "mul", "div", "truediv", "iadd", "isub", "imul", "itruediv")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def floats_as_inputs(module: GraphModule) -> GraphModule:
    wrapped = [node for node in module.graph.find_nodes(op="placeholder") if is_wrapped_number(node)]
    numbers = {node: _numbers_from(node) for node in wrapped}
    inputs = [node for node in wrapped if numbers[node]]
    if not inputs:
        return module
    graph, copies = Graph(), dict[Node, Node]()
    graph.output(graph.graph_copy(module.graph, copies))
    tensors = {copies[number] for node in inputs for number in numbers[node] or ()}
    for node in inputs:
        take_as_tensor(copies[node])
    for node in list(graph.nodes):
        if node in tensors:
            node.meta["example_value"] = copies[inputs[0]].meta["example_value"]
            if node.target == "item":
                node.target = "detach"
        elif node.op != "output" and tensors.intersection(node.all_input_nodes):
            _rewrite(node, tensors)
    return GraphModule(module, graph)


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def _name(node: Node) -> str:
    """Returns the name of a method, an operator or a torch function, without the underscore of an in-place method."""
    if node.op == "call_method":
        return str(node.target).removesuffix("_")
    name = getattr(node.target, "__name__", "")
    return name if node.target in (getattr(operator, name, None), getattr(torch, name, None)) else ""


def _numbers_from(placeholder: Node) -> set[Node] | None:
    """Returns a float's node and all computed from it, or None if any has a use that a tensor cannot serve."""
    numbers, pending = set[Node](), list(placeholder.users)
    if any(user.target != "item" for user in pending):
        return None
    while pending:
        numbers.add(number := pending.pop())
        for user in number.users:
            if user.target in _ON_NUMBERS and isinstance(_example(user), torch.SymFloat):
                pending += [user] * (user not in numbers)
            elif not (_takes_a_tensor(user) or (isinstance(_example(user), torch.SymBool) and not user.users)):
                return None
    return numbers


def _takes_a_tensor(node: Node) -> bool:
    if node.target is torch.scalar_tensor:  # This is how Dynamo returns a float.
        return node.kwargs == {"dtype": torch.float64}
    name, operands = _name(node), list(map(_example, node.args))
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    if len(operands) != 2 or not tensors or any(tensor.is_complex() for tensor in tensors):
        return False
    if node.kwargs:
        return name in _SUMS and set(node.kwargs) == {"alpha"} and all(t.is_floating_point() for t in tensors[-1:])
    return name in (*_ARITHMETIC, *_COMPARISONS)


def _rewrite(node: Node, tensors: set[Node]) -> None:
    """Makes a node take tensors for floats, and keep its result's dtype, which a 0-d tensor could change."""
    graph, name = node.graph, _name(node)

    def cast(tensor: Any, dtype: torch.dtype) -> Any:
        converted = graph.call_method("to", (tensor, dtype))
        converted.meta = {**node.meta, "example_value": _example(tensor).to(dtype)}
        return converted

    if node.target is torch.scalar_tensor:
        node.target, node.kwargs = torch.clone, {}
        return
    result = _example(node).dtype
    if name in _COMPARISONS:
        dtype = torch.result_type(next(_example(arg) for arg in node.args if arg not in tensors), 1.0)
    else:
        dtype = torch.promote_types(result, torch.float32)
    with graph.inserting_before(node):
        (first, second), kwargs = torch.fx.map_arg(
            (node.args, node.kwargs), lambda argument: cast(argument, dtype) if argument in tensors else argument
        )
        if node.kwargs.get("alpha") in tensors:
            factors = (cast(second, dtype) if isinstance(_example(second), torch.Tensor) else second, kwargs["alpha"])
            second, kwargs = graph.call_function(operator.mul, factors), {}
            second.meta = dict(node.meta)
    node.args, node.kwargs = (first, second), kwargs
    is_in_place = name.startswith("i") or str(node.target).endswith("_")
    if name in _ARITHMETIC and dtype != result and not is_in_place:
        with graph.inserting_after(node):
            rounded = cast(node, result)
        node.replace_all_uses_with(rounded, lambda user: user is not rounded)
