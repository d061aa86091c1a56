"""A Dynamo graph with `cond`, `while_loop`, `scan` or `map`, whose bodies are compiled as graphs of their own.

So is each run of calls between them, and each checkpoint that `recomputing.py` has marked.
Python decides what runs next, as the host does in Inductor's code for these ops.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import Parameter

from fxshard._torch.dynamo import is_wrapped_number, name_source, source_of
from fxshard._torch.operators import higher_order
from fxshard.capture.names import argument_names
from fxshard.compiler.context import CompileContext
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves
from fxshard.ir.sizes import SYMBOLIC
from fxshard.runtime.compiled import CompiledGraph
from fxshard.runtime.placing import ENCLOSING
from fxshard.runtime.recomputing import WRITTEN_ONCE, mark_repeated_writes, run_checkpoint
from fxshard.tensor.control_flow import CONTROL_FLOW


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _is_control_flow(node: Node) -> bool:
    if WRITTEN_ONCE in node.meta:
        return True
    if node.op != "call_function" or node.target not in CONTROL_FLOW or node.kwargs:
        return False
    # A body would be compiled again for each value of a Python number that a loop carries.
    carried: Any = node.args[2] if node.target is higher_order("while_loop") else ()
    return all(isinstance(item, Node) and isinstance(_example(item), torch.Tensor) for item in carried)


def has_control_flow(module: GraphModule) -> bool:
    mark_repeated_writes(module)
    return any(map(_is_control_flow, module.graph.nodes))


def _is_switch(node: Node) -> bool:
    """Returns whether a node switches a setting, as `no_grad` does, which may end in another segment."""
    values = [_example(other) for other in (node, *node.all_input_nodes)]
    return node.op == "call_function" and not leaves(torch.Tensor, values) and not isinstance(values[0], SYMBOLIC)


class _Stretch:
    """Nodes without control flow. A loop's first pass may differ from the next in strides or in needing gradients."""

    def __init__(self, module: GraphModule, nodes: Sequence[Node], context: CompileContext) -> None:
        self._module, self._nodes, self._context, inside = module, nodes, context, set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        self._attributes = [source for source in sources if source.op == "get_attr"]
        self.inputs = [source for source in sources if source.op != "get_attr"]
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._metas = [{**source.meta} if is_wrapped_number(source) else {} for source in self.inputs]
        self._sources = list(map(source_of, self.inputs))
        self._compiled: dict[Hashable, CompiledGraph] = {}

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
            self._compiled[key] = CompiledGraph(self._graph_for(args), self._context)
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
    def __init__(self, module: GraphModule, context: CompileContext) -> None:
        self._module, self.graph = module, module.graph
        self._bodies: dict[Node, BranchingGraph] = {}
        self._steps: list[Node | _Stretch] = []
        cuts = list(filter(_is_control_flow, self.graph.nodes))
        for node in cuts:
            self._add_bodies(node, context)
        calls = [node for node in self.graph.nodes if node.op.startswith("call_")]
        in_python = {*cuts, *filter(_is_switch, calls if cuts else ())}
        in_python |= {user for node in cuts for user in node.users if user.target is operator.getitem}
        for is_in_python, run in itertools.groupby(calls, in_python.__contains__):
            nodes = list(run)
            self._steps += nodes if is_in_python else [_Stretch(module, nodes, context)]
        last_reads = {
            source: number
            for number, step in enumerate(self._steps)
            for source in (step.inputs if isinstance(step, _Stretch) else step.all_input_nodes)
        }
        self._last_reads = last_reads | dict.fromkeys(self.graph.output_node().all_input_nodes, -1)

    def _add_bodies(self, node: Node, context: CompileContext) -> None:
        groups = [arg for arg in node.args if isinstance(arg, list | tuple)]
        operands = node.args[1:] if WRITTEN_ONCE in node.meta else list(itertools.chain(*groups))
        for attribute in (arg for arg in node.args if isinstance(arg, Node) and arg.op == "get_attr"):
            if isinstance(body := operator.attrgetter(str(attribute.target))(self._module), GraphModule):
                for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands, strict=True):
                    if isinstance(operand, Node):
                        name_source(placeholder, source_of(operand))
                self._bodies[attribute] = BranchingGraph(body, context)

    def __call__(self, *args: Any) -> Any:
        outer = ENCLOSING.get()

        def weights() -> Mapping[str, torch.Tensor]:
            names = argument_names(list(map(source_of, self.graph.find_nodes(op="placeholder"))), args)
            return outer() or {name: arg for name, arg in zip(names, args, strict=True) if isinstance(arg, Parameter)}

        token = ENCLOSING.set(weights)
        try:
            return self._run(args)
        finally:
            ENCLOSING.reset(token)

    def _run(self, args: Sequence[Any]) -> Any:
        values: dict[Node, Any] = dict(zip(self.graph.find_nodes(op="placeholder"), args, strict=True))

        def value_of(node: Node) -> Any:
            if node.op != "get_attr":
                return values[node]
            return self._bodies.get(node) or operator.attrgetter(str(node.target))(self._module)

        for number, step in enumerate(self._steps):
            if isinstance(step, _Stretch):
                values.update(zip(step.outputs, step(list(map(value_of, step.inputs))), strict=True))
            else:
                function: Callable[..., Any] = CONTROL_FLOW.get(step.target, step.target)  # type: ignore[arg-type]
                if WRITTEN_ONCE in step.meta:
                    function = functools.partial(run_checkpoint, step.meta[WRITTEN_ONCE])
                step_args, kwargs = torch.fx.map_arg((step.args, step.kwargs), value_of)
                values[step] = function(*step_args, **kwargs)
            for source in step.inputs if isinstance(step, _Stretch) else step.all_input_nodes:
                if self._last_reads[source] == number:
                    values.pop(source, None)
        return torch.fx.map_arg(self.graph.output_node().args[0], value_of)
