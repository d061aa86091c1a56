"""Finds the blocks that a Dynamo graph repeats, such as a model's layers, from its structure alone."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.dynamo import SCOPED_SWITCHES, checkpoint_policy
from fxshard._torch.numbers import guess
from fxshard.ir.graph import leaves
from fxshard.ir.samples import objection
from fxshard.ir.sizes import SYMBOLIC

LEAST_COPIES = 4  # With fewer, the first and the last one, which may be planned differently, leave nothing to gain.
_LEAST_SPARED_NODES = 24
_CONTEXTS = (1, 12)  # Lengths of the stretches whose recurrences suggest a period.
_PERIODS_TRIED = 12
_SCALARS = (*SYMBOLIC, int, float, bool)
_CHANGES_AUTOGRAD = ("requires_grad_", "detach_", "retain_grad", "register_hook")


class Copy(NamedTuple):
    """One copy of a block."""

    nodes: Sequence[Node]
    inputs: list[Node]
    outputs: list[Node]


def structure(module: GraphModule) -> Hashable:
    """Returns a key that is equal for graphs that differ only in their nodes' names."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}
    rows = ((_operation(module, node), tuple(map(numbers.get, _operands(node)))) for node in numbers)
    return tuple(rows), checkpoint_policy(module)


def outline(module: GraphModule) -> GraphModule | None:
    """Returns the graph with each copy of a repeated block as a call of one submodule, or None if nothing repeats."""
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    numbers: dict[Hashable, int] = {}
    keys = ((_operation(module, node), str(getattr(_example(node), "shape", ""))) for node in nodes)
    tokens = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    weights = np.cumsum([0, *(_weight(module, node) for node in nodes)])

    copies: dict[Hashable, list[Copy]] = collections.defaultdict(list)
    for start, stop, period in _periodic_stretches(tokens, weights, 0, len(nodes)):
        first = start + _narrowest_border(nodes[start:stop], period)
        for position in range(first, stop - period + 1, period):
            instance = _instance(nodes[position : position + period])
            if _can_be_block(instance):
                copies[tokens[position : position + period].tobytes(), _wiring(instance)].append(instance)
    blocks = [instances for instances in copies.values() if len(instances) >= LEAST_COPIES - 1]
    if not blocks:
        return None
    outlined = _with_calls(module, blocks)
    return None if objection("repeated blocks", object(), lambda: _difference(module, outlined)) else outlined


def _difference(module: GraphModule, outlined: GraphModule) -> str:
    """Returns "" if the outline, with its bodies put back, is the original graph call for call, and else a reason."""
    return "" if _unrolled(outlined) == _unrolled(module) else "their copies are not all alike"


def _unrolled(module: GraphModule) -> list[Any]:
    steps: list[Any] = []

    def run(graph_module: GraphModule, arguments: Iterator[Any] | None) -> Any:
        values: dict[Node, Any] = {}
        for node in graph_module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder" and arguments is not None:
                values[node] = next(arguments)
            elif isinstance(body := _attribute(graph_module, node), Block):
                values[node] = _Results(run(body, iter(args)))
            elif args and isinstance(args[0], _Results):
                values[node] = args[0][args[1]]
            else:
                values[node] = ("\0step", len(steps))
                steps.append((_operation(graph_module, node), args, kwargs))

    returned = run(module, None)
    return [*steps, returned]


class _Results(tuple[Any, ...]):
    """Of a call of a block."""


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _operands(node: Node) -> list[Node]:
    operands: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), operands.append)
    return operands


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module) if node.op in ("get_attr", "call_module") else None


def _operation(module: GraphModule, node: Node) -> Hashable:
    """Returns what a node does, whatever nodes it reads."""
    target: Any = None if node.op == "placeholder" else node.target
    if (attribute := _attribute(module, node)) is not None:
        target = structure(attribute) if isinstance(attribute, GraphModule) else id(attribute)
    return node.op, target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: "\0node"))


def _weight(module: GraphModule, node: Node) -> int:
    """Returns how many nodes one stands for. A checkpointed layer is a single call of a large body."""
    body = _attribute(module, node)
    return len(body.graph.nodes) if isinstance(body, GraphModule) else 1


def _periodic_stretches(
    tokens: np.ndarray, weights: np.ndarray, start: int, stop: int
) -> Iterator[tuple[int, int, int]]:
    """Yields the start, stop and period of each run that repeats. The one that saves most nodes is found first."""
    best, most_spared = None, _LEAST_SPARED_NODES - 1
    for period in _likely_periods(tokens[start:stop].tolist()):
        matches = tokens[start : stop - period] == tokens[start + period : stop]
        breaks = np.flatnonzero(~np.concatenate([[False], matches, [False]]))
        longest = int(np.diff(breaks).argmax())
        first, last = start + int(breaks[longest]), start + int(breaks[longest + 1]) - 1 + period
        copies = (last - first) // period
        spared = (copies - 1) * (weights[first + period] - weights[first])
        if copies >= LEAST_COPIES and spared > most_spared:
            best, most_spared = (first, last, period), spared
    if best is not None:
        yield from _periodic_stretches(tokens, weights, start, best[0])
        yield best
        yield from _periodic_stretches(tokens, weights, best[1], stop)


def _likely_periods(tokens: list[int]) -> list[int]:
    covered = collections.Counter[int]()
    for length in _CONTEXTS:
        last_seen: dict[Hashable, int] = {}
        for position in range(len(tokens) - length + 1):
            context = tuple(tokens[position : position + length])
            distance = position - last_seen.get(context, position)
            covered[distance] += distance * (distance * LEAST_COPIES <= len(tokens))
            last_seen[context] = position
    return sorted(period for period, count in covered.most_common(_PERIODS_TRIED) if count)


def _narrowest_border(nodes: Sequence[Node], period: int) -> int:
    """Returns the offset of the first copy at which least data crosses a border, since nothing fuses across one."""
    positions = {node: position for position, node in enumerate(nodes)}
    crossing = np.zeros((2, period), dtype=np.int64)  # Values and bytes, for each border.
    for position, node in enumerate(nodes[period : 2 * period], start=period):
        readers = (positions[user] for user in node.users if user in positions)
        last_read = min(max(readers, default=position), position + period)
        example = _example(node)
        is_tensor = isinstance(example, torch.Tensor)
        cost = (1, guess(example.numel()) * example.element_size()) if is_tensor else (100, 0)
        crossing[:, np.arange(position + 1, last_read + 1) % period] += np.array(cost)[:, None]
    return min(range(period), key=lambda border: crossing[:, border].tolist())


def _instance(nodes: Sequence[Node]) -> Copy:
    inside = set(nodes)
    inputs = dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)
    return Copy(nodes, list(inputs), [node for node in nodes if not inside.issuperset(node.users)])


def _wiring(instance: Copy) -> Hashable:
    numbers = {node: number for number, node in enumerate((*instance.inputs, *instance.nodes))}
    return tuple(numbers[source] for node in instance.nodes for source in _operands(node)), *map(
        numbers.get, instance.outputs
    )


def _can_be_block(instance: Copy) -> bool:
    """Returns whether a copy maps tensors and numbers to tensors, and leaves torch's settings as they were."""
    for node in instance.nodes:
        is_switch = node.op == "call_function" and not (node.all_input_nodes or leaves(torch.Tensor, _example(node)))
        if (is_switch and node.target not in SCOPED_SWITCHES) or node.target in _CHANGES_AUTOGRAD:
            return False
    takes_values = all(isinstance(_example(node), (torch.Tensor, *_SCALARS)) for node in instance.inputs)
    return takes_values and all(isinstance(_example(node), torch.Tensor) for node in instance.outputs)


def _with_calls(module: GraphModule, blocks: Sequence[Sequence[Copy]]) -> GraphModule:
    graph, copies = Graph(), dict[Node, Node]()
    bodies = {f"repeated_block_{number}": _body(module, instances[0]) for number, instances in enumerate(blocks)}
    calls = {each.nodes[0]: (name, each) for name, instances in zip(bodies, blocks, strict=True) for each in instances}
    inside = set(itertools.chain.from_iterable(instance.nodes for _, instance in calls.values()))
    attributes: dict[str, Any] = dict(bodies)
    for node in module.graph.nodes:
        if node in calls:
            name, instance = calls[node]
            results = graph.create_node("call_module", name, tuple(map(copies.__getitem__, instance.inputs)))
            for slot, output in enumerate(instance.outputs):
                copies[output] = graph.call_function(operator.getitem, (results, slot))
        elif node not in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if (attribute := _attribute(module, node)) is not None:
                attributes[str(node.target)] = attribute
    return GraphModule(attributes, graph)


class Block(GraphModule):
    """The body of a repeated block."""


def _body(module: GraphModule, instance: Copy) -> Block:
    graph = Graph()
    copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(instance.inputs)}
    for node in instance.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, instance.outputs)))
    return Block(module, graph)
