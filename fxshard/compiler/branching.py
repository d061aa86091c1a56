"""Cuts a Dynamo graph at control flow and at calls that run alone, into pieces that are compiled one by one.

Each body is a piece, as is each run of calls between cuts, and each checkpoint that `recomputing.py` has marked. Python
decides which piece runs next, as the host does in Inductor's code. `ahead/joint.py` plans the pieces together.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import is_wrapped_number, name_source, source_of, wrap_number
from fxshard._torch.operators import higher_order
from fxshard._torch.symbols import expression_of
from fxshard.capture.untraceable import RUNS_ALONE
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
    if RUNS_ALONE in node.meta and node.target not in CONTROL_FLOW:
        return True
    if node.op != "call_function" or node.target not in ops:
        return False
    if node.target not in CONTROL_FLOW:
        return WRITTEN_ONCE in node.meta
    # A body would be compiled again for each value of a Python number that a loop carries.
    carried: Any = node.args[2] if node.target is higher_order("while_loop") else ()
    return not node.kwargs and all(isinstance(c, Node) and isinstance(_example(c), torch.Tensor) for c in carried)


def has_cuts(module: GraphModule, ops: Ops) -> bool:
    return any(_is_cut(ops, node) for node in module.graph.nodes)


def _has_tensors(node: Node) -> bool:
    return bool(leaves(torch.Tensor, [_example(other) for other in (node, *node.all_input_nodes)]))


def _is_switch(node: Node) -> bool:
    """Returns whether a node switches a setting, as `no_grad` does, which may end in another segment."""
    return node.op == "call_function" and not _has_tensors(node) and not _is_arithmetic(node)


def _is_arithmetic(node: Node) -> bool:
    """Returns whether a node computes or checks a number from numbers."""
    values = [_example(other) for other in (node, *node.all_input_nodes)]
    return not _has_tensors(node) and any(isinstance(value, SYMBOLIC) for value in values)


def _reaches_tensors(node: Node) -> bool:
    return any(user.op != "output" and (not _is_arithmetic(user) or _reaches_tensors(user)) for user in node.users)


def _symbols(example: Any) -> set[Any]:
    numbers = (*example.shape, *example.stride()) if isinstance(example, torch.Tensor) else (example,)
    return set[Any]().union(*(expression_of(n).free_symbols for n in numbers if isinstance(n, torch.SymInt)))


def _kind(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    return tensor.dtype, tensor.device, tensor.requires_grad, isinstance(tensor, torch.nn.Parameter)


class _Piece:
    """Nodes without a cut. A loop's first pass may differ from the next in strides or in needing gradients.

    Sizes that are symbols in Dynamo's graph stay so, and a float that comes from data is passed as a tensor.
    """

    def __init__(self, module: GraphModule, nodes: Sequence[Node], compiler: Compiler) -> None:
        self._module, self._nodes, self._compiler, inside = module, nodes, compiler, set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
        self._attributes = [source for source in sources if source.op == "get_attr"]
        self.inputs = [source for source in sources if source.op != "get_attr"]
        needed = set[Any]().union(*(_symbols(_example(source)) for source in self.inputs))
        for node in module.graph.find_nodes(op="placeholder"):
            if isinstance(size := _example(node), torch.SymInt) and node not in sources and _symbols(size) & needed:
                self.inputs.append(node)
        examples = list(map(_example, self.inputs))
        passed = {expression_of(example) for example in examples if isinstance(example, torch.SymInt)}
        self._is_dynamic = [isinstance(example, torch.Tensor) and bool(_symbols(example)) for example in examples]
        self._sizes = {  # The symbols that only its tensors' shapes tell.
            expression_of(size): (position, dim, size)
            for position in itertools.compress(itertools.count(), self._is_dynamic)
            for dim, size in enumerate(examples[position].shape)
            if isinstance(size, torch.SymInt) and expression_of(size).is_Symbol and expression_of(size) not in passed
        }
        self._floats = {position for position, example in enumerate(examples) if isinstance(example, torch.SymFloat)}
        self.outputs = [node for node in nodes if not inside.issuperset(node.users)]
        self._metas = [{**source.meta} if is_wrapped_number(source) else {} for source in self.inputs]
        self._sources = list(map(source_of, self.inputs))
        self._compiled: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        key = (
            torch.is_grad_enabled(),
            *(
                (is_dynamic or (arg.shape, arg.stride()), *_kind(arg))
                for arg, is_dynamic in zip(args, self._is_dynamic, strict=True)
                if isinstance(arg, torch.Tensor)
            ),
        )
        for position in self._floats:
            args[position] = torch.full((), args[position], dtype=torch.float64, device="cpu")
        if key not in self._compiled:
            self._compiled[key] = self._compiler(self._graph_for(args))
        return self._compiled[key](*args, *(args[position].shape[dim] for position, dim, _ in self._sizes.values()))

    def _graph_for(self, args: Sequence[Any]) -> GraphModule:
        graph, copies = Graph(), dict[Node, Node]()
        for position, (node, arg) in enumerate(zip(self.inputs, args, strict=True)):
            copies[node] = graph.placeholder(node.name)
            is_symbolic = self._is_dynamic[position] or isinstance(_example(node), torch.SymInt)
            example = Geometry.of(arg).empty("meta") if isinstance(arg, torch.Tensor) else arg
            copies[node].meta = {"example_value": _example(node) if is_symbolic else example, **self._metas[position]}
            name_source(copies[node], self._sources[position])
        for symbol, (_, _, size) in self._sizes.items():
            graph.placeholder(f"size_{symbol}").meta["example_value"] = size
        for node in map(self.inputs.__getitem__, sorted(self._floats)):
            wrap_number(copies[node])
            copies[node] = graph.call_method("item", (copies[node],))
            copies[node].meta["example_value"] = _example(node)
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
        for node in (node for node in cuts if node.target in CONTROL_FLOW or WRITTEN_ONCE in node.meta):
            self._add_bodies(node, compiler)
        calls = [node for node in self.graph.nodes if node.op.startswith("call_")]
        in_python = {*cuts, *filter(_is_switch, calls if cuts else ())}
        tuples = (node for node in cuts if not isinstance(_example(node), torch.Tensor))
        in_python |= {user for node in tuples for user in node.users if user.target is operator.getitem}
        for is_in_python, run in itertools.groupby(calls, in_python.__contains__):
            nodes = list(run)
            self._steps += nodes if is_in_python else self._between_cuts(nodes, compiler)
        last_reads = {
            source: number
            for number, step in enumerate(self._steps)
            for source in (step.inputs if isinstance(step, _Piece) else step.all_input_nodes)
        }
        self._last_reads = last_reads | dict.fromkeys(self.graph.output_node().all_input_nodes, -1)

    def _between_cuts(self, nodes: Sequence[Node], compiler: Compiler) -> list[Node | _Piece]:
        """Returns a piece, and around it the arithmetic on numbers that it need not hold, such as checks of sizes."""
        before, inside, after = list[Node](), dict[Node, None](), dict[Node, None]()
        for node in nodes:
            is_number = _is_arithmetic(node) or (not inside and isinstance(_example(node), SYMBOLIC))
            if is_number and all(source not in inside and source not in after for source in node.all_input_nodes):
                before.append(node)
            else:
                (after if is_number and not _reaches_tensors(node) else inside)[node] = None
        return [*before, *([_Piece(self._module, list(inside), compiler)] if inside else []), *after]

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
                values[step] = self._run(step, *torch.fx.map_arg((step.args, step.kwargs), value_of))
            for source in step.inputs if isinstance(step, _Piece) else step.all_input_nodes:
                if self._last_reads[source] == number:
                    values.pop(source, None)
        return torch.fx.map_arg(self.graph.output_node().args[0], value_of)

    def _run(self, node: Node, args: Any, kwargs: Any) -> Any:
        if WRITTEN_ONCE in node.meta:
            return self._ops[node.target](node.meta[WRITTEN_ONCE], *args, **kwargs)
        if node.target in CONTROL_FLOW:
            return self._ops[node.target](*args, **kwargs)
        function: Any = node.target
        if node.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        is_wrapped = RUNS_ALONE in node.meta and RUNS_ALONE in self._ops
        return self._ops[RUNS_ALONE](node, function, args, kwargs) if is_wrapped else function(*args, **kwargs)
