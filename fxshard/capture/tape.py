"""Records a graph's forward and its backward as graphs of ops that autograd can differentiate again.

Forward also returns its *residuals*, which are what backward reads. Backward is then a function of the roots, the
residuals and the tangents. Both are compiled as any graph is, so a second derivative recomputes nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.ambient import Ambient, Neutral
from fxshard._torch.autograd import CustomFunctionNode, saved_hooks_paused
from fxshard._torch.operators import TorchDispatchMode, enable_python_dispatcher, graph_modules, schema
from fxshard._torch.tracing import new_fake_mode
from fxshard.capture.interpreter import Run
from fxshard.capture.marks import Pins
from fxshard.capture.results import INTERNAL, sort_results
from fxshard.capture.signature import Signature
from fxshard.errors import Uncapturable
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves, map_leaves

_DETACH = torch.ops.aten.detach.default


class _Recorder(TorchDispatchMode):
    """Sees the ops below autograd. Run above it they have the same derivatives, given a `detach` for `no_grad`."""

    def __init__(self) -> None:
        super().__init__()
        self.graph, self.constants = Graph(), dict[str, torch.Tensor]()
        self.tensors: dict[Node, torch.Tensor] = {}  # Kept alive, so that no id is used twice.
        self._nodes: dict[int, Node] = {}

    def input(self, tensor: torch.Tensor) -> Node:
        return self._bind(tensor, self.graph.placeholder(f"input_{len(self.tensors)}"))

    def _bind(self, result: Any, node: Node) -> Node:
        node.meta["example_value"] = map_leaves(torch.Tensor, lambda each: Geometry.of(each).empty("meta"), result)
        if isinstance(result, torch.Tensor) and id(result) not in self._nodes:
            self._nodes[id(result)], self.tensors[node] = node, result
        for slot, item in enumerate(result) if isinstance(result, list | tuple) else ():
            self._bind(item, self.graph.call_function(operator.getitem, (node, slot)))
        return node

    def node_of(self, tensor: torch.Tensor) -> Node:
        if isinstance(tensor.grad_fn, CustomFunctionNode):
            raise Uncapturable("it has a custom autograd function")
        if id(tensor) not in self._nodes:
            self.constants[name := f"constant_{len(self.constants)}"] = tensor
            self._bind(tensor, self.graph.get_attr(name))
        node = self._nodes[id(tensor)]
        # Autograd saves a result detached, and attaches another alias when it reads that.
        is_unpacked = node.target is _DETACH and tensor.grad_fn is not None and _is_detached(node.args[0], self.tensors)
        while is_unpacked and (node is self._nodes[id(tensor)] or _is_detached(node, self.tensors)):
            node = node.args[0]  # type: ignore[assignment]
        return node

    def _operand(self, tensor: torch.Tensor) -> Node:
        node = self.node_of(tensor)
        if torch.is_grad_enabled() or not tensor.requires_grad:
            return node
        stopped = self.graph.call_function(_DETACH, (node,))
        stopped.meta = dict(node.meta)
        return stopped

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not leaves(torch.Tensor, result) and not schema(func).is_mutable and schema(func).returns:
            return result  # A question about metadata.
        if any(tensor.layout != torch.strided for tensor in leaves(torch.Tensor, result)):
            raise Uncapturable("it has sparse tensors")
        if torch.Tag.inplace_view in func.tags:  # Backward could not take the earlier views of that tensor again.
            raise Uncapturable("it changes a tensor's shape in place")
        op = torch.ops.aten.clone.default if func is torch.ops.aten.lift_fresh.default else func
        self._bind(result, self.graph.call_function(op, *map_leaves(torch.Tensor, self._operand, (args, kwargs or {}))))
        return result


def _is_detached(node: Any, tensors: dict[Node, torch.Tensor]) -> bool:
    return node.target is _DETACH and (node not in tensors or tensors[node].grad_fn is None)


class Tape:
    """The forward of one graph at fixed sizes. Its results are the graph's fresh outputs, and then the residuals."""

    def __init__(self, module: GraphModule, signature: Signature) -> None:
        """Call it under the settings of the forward call. Raises `Uncapturable` if the record would not be faithful."""
        if len(graph_modules(module)) > 1:
            raise Uncapturable("it has a custom autograd function, a checkpoint or control flow")
        self._mode, self._recorder, self._default_dtype = new_fake_mode(), _Recorder(), torch.get_default_dtype()
        with self._mode:
            roots = [dataclasses.replace(root, is_leaf=True).fake() for root in signature.roots]
        self._roots = list(map(self._recorder.input, roots))
        with self._recording() as nodes, Ambient.now().installed():
            run = Run(module, signature, roots, Pins(emits=False))
            fresh = sort_results(run.results(), run.arguments, roots, run.owners).fresh
        self._forward, self._results = set(nodes), list(map(self._recorder.node_of, fresh))
        self.outputs = len(fresh)
        arrived = [number for number, tensor in enumerate(fresh) if tensor.requires_grad]
        _, read, _ = self._differentiate(arrived, [number for number, root in enumerate(roots) if root.requires_grad])
        bases = dict.fromkeys(self._base(source) for node in read for source in node.all_input_nodes)
        residuals = [node for node in bases if node in self._forward and node not in self._results]
        self._results += residuals
        self.forward = self._module(self._roots, nodes, self._results, internal=residuals)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[Node]]:
        """Gives a list that holds, afterwards, the nodes that have been recorded."""
        nodes, count = list[Node](), len(self._recorder.graph.nodes)
        try:
            with (
                saved_hooks_paused(),
                torch.enable_grad(),
                torch.autograd.set_multithreading_enabled(False),
                self._mode,
                enable_python_dispatcher(),
                self._recorder,
            ):
                yield nodes
        except RuntimeError as error:
            raise Uncapturable(str(error).strip().splitlines()[0]) from error
        nodes += list(self._recorder.graph.nodes)[count:]

    def _differentiate(self, arrived: Sequence[int], wanted: Sequence[int]) -> tuple[list[Node], list[Node], list[Any]]:
        """Records one backward. Returns its tangents, its nodes, and a gradient or None for each `wanted` root."""
        recorder = self._recorder
        ends = [recorder.tensors[self._results[number]] for number in arrived]
        with self._mode:
            tangents = [torch.empty_like(end, requires_grad=True) for end in ends]
        inputs, roots = list(map(recorder.input, tangents)), [recorder.tensors[self._roots[at]] for at in wanted]
        with Neutral(default_dtype=self._default_dtype), self._recording() as nodes:
            made = torch.autograd.grad(ends, roots, tangents, create_graph=True, allow_unused=True)
        return inputs, nodes, map_leaves(torch.Tensor, recorder.node_of, list(made))

    def _is_view(self, node: Node) -> bool:
        maker: Any = node.args[0] if node.target is operator.getitem else node
        if maker.target is _DETACH:
            return _is_detached(maker, self._recorder.tensors)
        return getattr(maker.target, "is_view", False)

    def _base(self, node: Any) -> Node:
        """Returns the tensor that a node of forward is a view of. Backward takes the view again."""
        while node not in self._results and self._is_view(node):
            node = node.args[0]
        return node

    def backward(self, arrived: Sequence[int], wanted: Sequence[int], internal: Collection[int]) -> GraphModule:
        """Returns the graph from the roots, the results and the `arrived` tangents to the `wanted` gradients."""
        tangents, nodes, gradients = self._differentiate(arrived, wanted)
        hidden = [node for root, node in zip(wanted, gradients, strict=True) if root in internal]
        return self._module([*self._roots, *self._results, *tangents], nodes, gradients, hidden)

    def _module(
        self, inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Any], internal: Collection[Any]
    ) -> GraphModule:
        graph, copies = Graph(), dict[Node, Node]()
        for number, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"input_{number}")
            copies[node].meta = dict(node.meta)

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        # Most of the aliases that autograd makes of what it saves are not read.
        for node in (node for node in nodes if not self._is_view(node) and node.target is not operator.getitem):
            copy(node)
        graph.output(tuple(map_leaves(Node, copy, list(results))))
        for node in filter(None, internal):
            copies[node].meta[INTERNAL] = True
        return GraphModule(self._recorder.constants, graph)
