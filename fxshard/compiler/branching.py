"""Cuts a Dynamo graph at `cond`, `while_loop`, `scan` and `map`, into pieces that are compiled one by one.

Each body is a piece, as is each run of calls between them, and each checkpoint that `recomputing.py` has marked. Python
decides which piece runs next, as the host does in Inductor's code. `ahead/joint.py` plans the pieces together.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import is_wrapped_number, name_source, source_of
from fxshard._torch.operators import higher_order
from fxshard.compiler.recomputing import WRITTEN_ONCE
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves
from fxshard.ir.sizes import SYMBOLIC
from fxshard.tensor.control_flow import CONTROL_FLOW

Compiler = Callable[[GraphModule], Callable[..., Any]]
Ops = Mapping[Any, Callable[..., Any]]  # For each op at which a graph is cut, the function that runs it.


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_cut(ops: Ops, node: Node) -> bool:
    if node.op != "call_function" or node.target not in ops:
        return False
    if node.target not in CONTROL_FLOW:
        return WRITTEN_ONCE in node.meta
    # A body would be compiled again for each value of a Python number that a loop carries.
    carried: Any = node.args[2] if node.target is higher_order("while_loop") else ()
    return not node.kwargs and all(isinstance(c, Node) and isinstance(_example(c), torch.Tensor) for c in carried)


def has_cuts(module: GraphModule, ops: Ops) -> bool:
    return any(_is_cut(ops, node) for node in module.graph.nodes)


def _is_switch(node: Node) -> bool:
    """Returns whether a node switches a setting, as `no_grad` does, which may end in another segment."""
    values = [_example(other) for other in (node, *node.all_input_nodes)]
    return node.op == "call_function" and not leaves(torch.Tensor, values) and not isinstance(values[0], SYMBOLIC)


class _Piece:
    """Nodes without control flow. A loop's first pass may differ from the next in strides or in needing gradients."""

    def __init__(self, module: GraphModule, nodes: Sequence[Node], compiler: Compiler) -> None:
        self._module, self._nodes, self._compiler, inside = module, nodes, compiler, set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        self._attributes = [source for source in sources if source.op == "get_attr"]
        self.inputs = [source for source in sources if source.op != "get_attr"]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._metas = [{**source.meta} if is_wrapped_number(source) else {} for source in self.inputs]
        self._sources = list(map(source_of, self.inputs))
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        key = (
            torch.is_grad_enabled(),
            *(
                (arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, isinstance(arg, torch.nn.Parameter))
                for arg in args
                if isinstance(arg, torch.Tensor)
            ),
        )
        if key not in self._compiled:
            self._compiled[key] = self._compiler(self._graph_for(args))
        return self._compiled[key](*args)

    def _graph_for(self, args: Sequence[Any]) -> GraphModule:
        graph, copies = Graph(), dict[Node, Node]()
        for node, arg, meta, source in zip(self.inputs, args, self._metas, self._sources, strict=True):
            copies[node] = graph.placeholder(node.name)
            example = Geometry.of(arg).empty("meta") if isinstance(arg, torch.Tensor) else arg
            copies[node].meta = {"example_value": example, **meta}
            name_source(copies[node], source)
        for node in (*self._attributes, *self._nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(map(copies.__getitem__, self.outputs)))
        return GraphModule(self._module, graph)


class BranchingGraph:
    def __init__(self, module: GraphModule, compiler: Compiler, ops: Ops) -> None:
        self._module, self.graph, self._ops = module, module.graph, ops
        self._bodies: dict[Node, BranchingGraph] = {}
        self._steps: list[Node | _Piece] = []
        cuts = [node for node in self.graph.nodes if _is_cut(ops, node)]
        for node in cuts:
            self._add_bodies(node, compiler)
        calls = [node for node in self.graph.nodes if node.op.startswith("call_")]
        in_python = {*cuts, *filter(_is_switch, calls if cuts else ())}
        in_python |= {user for node in cuts for user in node.users if user.target is operator.getitem}
        for is_in_python, run in itertools.groupby(calls, in_python.__contains__):
            nodes = list(run)
            self._steps += nodes if is_in_python else [_Piece(module, nodes, compiler)]
        last_reads = {
            source: number
            for number, step in enumerate(self._steps)
            for source in (step.inputs if isinstance(step, _Piece) else step.all_input_nodes)
        }
        self._last_reads = last_reads | dict.fromkeys(self.graph.output_node().all_input_nodes, -1)

    def _add_bodies(self, node: Node, compiler: Compiler) -> None:
        groups = [arg for arg in node.args if isinstance(arg, list | tuple)]
        operands = node.args[1:] if WRITTEN_ONCE in node.meta else list(itertools.chain(*groups))
        for attribute in (arg for arg in node.args if isinstance(arg, Node) and arg.op == "get_attr"):
            if isinstance(body := operator.attrgetter(str(attribute.target))(self._module), GraphModule):
                for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands, strict=True):
                    if isinstance(operand, Node):
                        name_source(placeholder, source_of(operand))
                self._bodies[attribute] = BranchingGraph(body, compiler, self._ops)

    def __call__(self, *args: Any) -> Any:
        values: dict[Node, Any] = dict(zip(self.graph.find_nodes(op="placeholder"), args, strict=True))

        def value_of(node: Node) -> Any:
            if node.op != "get_attr":
                return values[node]
            return self._bodies.get(node) or operator.attrgetter(str(node.target))(self._module)

        for number, step in enumerate(self._steps):
            if isinstance(step, _Piece):
                values.update(zip(step.outputs, step(list(map(value_of, step.inputs))), strict=True))
            else:
                function: Any = self._ops.get(step.target, step.target)
                if WRITTEN_ONCE in step.meta:
                    function = functools.partial(function, step.meta[WRITTEN_ONCE])
                step_args, kwargs = torch.fx.map_arg((step.args, step.kwargs), value_of)
                values[step] = function(*step_args, **kwargs)
            for source in step.inputs if isinstance(step, _Piece) else step.all_input_nodes:
                if self._last_reads[source] == number:
                    values.pop(source, None)
        return torch.fx.map_arg(self.graph.output_node().args[0], value_of)
