"""Finds the calls that keep a graph from being captured, so that each can run by itself between planned pieces."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.ambient import Ambient
from fxshard._torch.autograd import saved_hooks_paused
from fxshard._torch.dynamo import is_wrapped_number
from fxshard._torch.operators import OpOverload, TorchDispatchMode, schema
from fxshard._torch.tracing import DataDependentErrors, new_fake_mode
from fxshard.capture.aot import capture
from fxshard.capture.interpreter import Run
from fxshard.capture.marks import Pins
from fxshard.capture.signature import Root, Signature, View
from fxshard.errors import Uncapturable
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves, map_leaves
from fxshard.layout import Layout

RUNS_ALONE = "fxshard_runs_alone"  # In the meta of a call: why it runs eagerly, or "" if that splits it as well.
_DATA_DEPENDENT = "a size or a Python number in it depends on data"


def mark_sizes_from_data(module: GraphModule) -> None:
    """Puts `RUNS_ALONE` on each call that makes a size or a number of data, as `x[mask]` and `item` do."""
    for node in module.graph.nodes:
        is_new = node.op != "placeholder" and node.meta.get("unbacked_bindings")
        if is_new and not any(map(is_wrapped_number, node.all_input_nodes)):
            node.meta[RUNS_ALONE] = ""


@saved_hooks_paused()
def mark_untraceable(module: GraphModule, signature: Signature) -> bool:
    """Puts `RUNS_ALONE` on each call that cannot be captured even by itself. Returns whether there is any."""
    with new_fake_mode(), torch.set_grad_enabled(torch.is_grad_enabled()), Ambient.now().installed():
        survey = _Survey(module, signature, [root.fake() for root in signature.roots])
        with survey.effects, contextlib.suppress(*DataDependentErrors):
            survey.results()
    reasons = {key: _objection(call) for key, call in survey.calls.items()}
    found = {node: reason for node, key in survey.keys.items() if (reason := reasons[key])} | survey.stopped
    if survey.random & found.keys():  # Its draws would not follow the first rank's generator.
        return False
    for node, reason in found.items():
        node.meta[RUNS_ALONE] = reason
    _bring_together([node for node in module.graph.nodes if node in found], survey.pure)
    return bool(found)


def _bring_together(calls: list[Node], pure: set[Node]) -> None:
    """Moves each call up to the one before it where that changes nothing, so that the graph has fewer pieces."""
    for earlier, call in itertools.pairwise(calls):
        between, node = set(), earlier
        while (node := node.next) is not call:
            between.add(node)
        if pure.issuperset([call, *between]) and between.isdisjoint(call.all_input_nodes):
            earlier.append(call)


class _Alone(NamedTuple):
    node: Node
    arguments: Any  # With a `Root` for each tensor.
    is_grad_enabled: bool
    ambient: Ambient


class _Effects(TorchDispatchMode):
    supports_higher_order_operators = True
    draws = writes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.draws += torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        self.writes += not isinstance(func, OpOverload) or schema(func).is_mutable
        return func(*args, **(kwargs or {}))


class _Survey(Run):
    """Lists the distinct calls of a run, up to one whose result depends on data."""

    def __init__(self, module: GraphModule, signature: Signature, roots: list[torch.Tensor]) -> None:
        super().__init__(module, signature, roots, Pins(emits=False))
        self.calls, self.keys, self.stopped = dict[Hashable, _Alone](), dict[Node, Hashable](), dict[Node, str]()
        self.effects, self.random, self.pure = _Effects(), set[Node](), set[Node]()

    def run_node(self, n: Node) -> Any:
        arguments = self.fetch_args_kwargs_from_env(n) if n.op in ("call_function", "call_method") else ()
        tensors, draws, writes = leaves(torch.Tensor, arguments), self.effects.draws, self.effects.writes
        is_plain = tensors and all(tensor.layout == torch.strided for tensor in tensors)
        described = map_leaves(torch.Tensor, _root, arguments) if is_plain else None
        call = _Alone(n, described, torch.is_grad_enabled(), Ambient.now())
        try:
            result = super().run_node(n)
        except DataDependentErrors:
            self.stopped[n] = _DATA_DEPENDENT
            raise
        finally:
            self.random |= {n} if self.effects.draws != draws else set()
        if tensors and leaves(torch.Tensor, result) and self.effects.writes == writes:
            self.pure.add(n)
        if is_plain and leaves(torch.Tensor, result) and not leaves(torch.nn.Module, arguments):
            self.keys[n] = n.target, repr(call[1:])
            self.calls.setdefault(self.keys[n], call)
        return result


def _root(tensor: torch.Tensor) -> Root:
    return Root(Geometry.of(tensor)._replace(offset=0), tensor.device, tensor.requires_grad, is_leaf=False)


def _objection(call: _Alone) -> str:
    graph, roots = Graph(), leaves(Root, call.arguments)
    inputs = iter([graph.placeholder(f"input_{number}") for number in range(len(roots))])
    args, kwargs = map_leaves(Root, lambda _: next(inputs), call.arguments)
    graph.output((graph.call_function(_total, (graph.create_node(call.node.op, call.node.target, args, kwargs),)),))
    signature = Signature(tuple(roots), tuple(map(View, range(len(roots)))))
    # Any other error is one of a call that has been taken out of its graph.
    with call.ambient.installed(), torch.set_grad_enabled(call.is_grad_enabled), contextlib.suppress(Exception):
        try:
            capture(GraphModule({}, graph), signature, lambda _, shape: Layout(shape, ()))
        except Uncapturable as reason:
            return str(reason)
    return ""


def _total(result: Any) -> Any:
    """Returns one fresh tensor that depends on all of a result, whatever kind that is."""
    return sum(torch.real(tensor).float().sum() for tensor in leaves(torch.Tensor, result))
