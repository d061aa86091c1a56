"""Finds a mixture of experts that sorts its tokens for grouped products, and states it as one operator.

    ids, order = sort(choices)
    ends = cumsum(histc(ids))
    rows = product(activation(product(tokens[order // k], up, ends)), down, ends)
    empty_like(rows).index_copy_(0, order, rows)

A sort of all tokens cannot be split. The operator can, since each rank may sort its own.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from fxshard._torch.tensors import tree_leaves
from fxshard._torch.tracing import make_fx, real_tensors
from fxshard.capture.expert_samples import experts_objection
from fxshard.ir import ops
from fxshard.ir.recipes import NotARecipe, RecipeWriter
from fxshard.rules.ops.pointwise import pointwise
from fxshard.rules.registry import rule_for

aten = torch.ops.aten
_PRODUCTS = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")
_CASTS = ("to", "float", "int")
_HARMLESS = ("transpose", "permute", "empty_like", "get_device_capability")  # They may stand among the rest.


class _NoMatch(Exception):
    pass


def _name(node: Any) -> str:
    """Returns the name of the function or the method that a node calls."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    return getattr(node.target, "__name__", str(node.target)).removesuffix(".default")


def _example(node: Any) -> torch.Tensor:
    return node.meta["example_value"]


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def with_routed_experts(module: GraphModule) -> GraphModule:
    """Replaces each layer of grouped experts by one op, in nested bodies too. Without any it returns `module`."""
    children = {name: child for name, child in module.named_children() if isinstance(child, GraphModule)}
    changed = {name: new for name, child in children.items() if (new := with_routed_experts(child)) is not child}
    if not changed and not any(_name(node) in _PRODUCTS for node in module.graph.nodes):
        return module
    rewritten = GraphModule(module, copy.deepcopy(module.graph))
    rewritten.meta.update(module.meta)
    for name, child in changed.items():
        setattr(rewritten, name, child)
    for node in [node for node in rewritten.graph.nodes if _name(node) in ("index_copy_", "index_copy")]:
        try:
            _Match(node).replace()
        except (_NoMatch, NotARecipe):
            continue
    rewritten.recompile()
    return rewritten


class _Match:
    def __init__(self, unsorting: Node) -> None:
        self._unsorting, self._inside = unsorting, {unsorting}  # Nothing else may read those, but for the first.
        self._routing: set[Node] = set()
        _require(len(unsorting.args) == 4 and unsorting.args[1] == 0 and not unsorting.kwargs)
        blank, _, self._order, rows = unsorting.args
        self._ends: Any = None
        self._take(blank, "empty_like")
        self._sort = self._item(self._order, 1)
        _require(_name(self._sort) == "sort" and len(self._sort.args) == 1 and set(self._sort.kwargs) <= {"stable"})
        self.choices = self._sort.args[0]

        activated, self.down, self.down_bias = self._projection(rows)
        hidden, steps = self._before_activation(activated)
        gathered, self.up, self.up_bias = self._projection(hidden)
        self.tokens, index = self._take(gathered, "getitem").args
        self.count: Any = 1
        if index is not self._order:
            order, self.count = self._take(index, "floordiv").args
            _require(order is self._order and isinstance(self.count, int))
        _require(_example(self.choices).ndim == 1 and _example(self.tokens).ndim == 2)
        _require(_example(self.choices).shape[0] == _example(self.tokens).shape[0] * self.count)
        _require(_example(self.up).dtype == _example(self.down).dtype == _example(unsorting).dtype)
        self._check_ends()
        self._check_isolation()
        self.activation = _activation_text(hidden, steps, activated)
        self._operands: tuple[Any, ...] = (self.tokens, self.choices, self.up, self.down, self.up_bias, self.down_bias)
        replacement = _Replacement(self.count, self.activation)
        _require(
            not experts_objection(self._inside | self._routing, unsorting, self._operands, self.count, replacement)
        )

    def _take(self, node: Any, *names: str) -> Node:
        _require(_name(node) in names)
        self._inside.add(node)
        return node

    def _item(self, node: Any, slot: int) -> Any:
        _require(_name(node) == "getitem" and isinstance(node.args[1], int) and node.args[1] == slot)
        self._routing.update((node, node.args[0]))
        return node.args[0]

    def _projection(self, node: Any) -> tuple[Any, Any, Any]:
        """Returns a projection's rows, weight and bias. After an add in place, later nodes read the matmul itself."""
        adding = next((user for user in node.users if _name(user) == "add_" and user.args[0] is node), None)
        if _name(node) in ("add", "add_", "iadd"):
            adding, node = node, node.args[0]
        bias = None
        if adding is not None:
            _require(not self._take(adding, "add", "add_", "iadd").kwargs)
            bias, ids = self._take(adding.args[1], "getitem").args
            _require(self._item(ids, 0) is self._sort and _example(bias).ndim == 2)
            _require(adding in node.users and all(user >= adding for user in node.users if user is not adding))
        product = self._take(node, *_PRODUCTS)
        settings = {name: setting for name, setting in product.kwargs.items() if setting is not None}
        _require(set(settings) <= {"offs"} and len(product.args) + len(settings) == 3)
        rows, weight, ends = list[Any]([*product.args, *settings.values()])
        _require(self._ends in (None, ends) and _example(weight).ndim == 3)
        self._ends = ends
        if _name(rows) == "to" and _example(rows).device == _example(rows.args[0]).device:
            rows = self._take(rows, "to").args[0]
        return rows, weight, bias

    def _before_activation(self, activated: Node) -> tuple[Node, list[Node]]:
        """Returns the one projection that `activated` is computed from, and the nodes between the two."""
        sources, steps, pending = set(), set(), [activated]
        while pending:
            node = pending.pop()
            if _name(node) in _PRODUCTS or (
                _name(node) in ("add", "add_", "iadd") and _name(node.args[0]) in _PRODUCTS
            ):
                sources.add(node)
            elif node not in steps:
                _require(_name(node) and node > self._sort)
                steps.add(node)
                pending += node.all_input_nodes
        _require(len(sources) == 1)
        self._inside |= steps
        return sources.pop(), sorted(steps)

    def _check_ends(self) -> None:
        ends, experts = self._ends, _example(self.up).shape[0]
        _require(_name(ends) == "cumsum" and _name(counts := ends.args[0]) == "histc")
        settings = dict(zip(("bins", "min", "max"), counts.args[1:], strict=False)) | counts.kwargs
        _require(settings == {"bins": experts, "min": 0, "max": experts - 1} and experts > 1)
        ids = counts.args[0]
        self._routing.update((ends, counts, ids))
        _require(self._item(ids.args[0] if _name(ids) in _CASTS else ids, 0) is self._sort)

    def _check_isolation(self) -> None:
        """Refuses a match with other work in between, which might write to what the new op reads at the end."""
        _require(all(self._inside.issuperset(node.users) for node in self._inside - {self._unsorting}))
        node = self._sort
        while node is not self._unsorting:
            is_known = node in self._inside or node in self._routing or node.op in ("placeholder", "get_attr")
            _require(is_known or _name(node) in _HARMLESS)
            node = node.next

    def replace(self) -> None:
        graph = self._unsorting.graph
        with graph.inserting_before(self._unsorting):
            routed = graph.call_function(routed_experts, (*self._operands, self.count, self.activation))
        routed.meta = dict(self._unsorting.meta)
        self._unsorting.replace_all_uses_with(routed)
        for node in sorted(self._inside | self._routing, reverse=True):
            if not node.users:
                graph.erase_node(node)


class _Replacement(NamedTuple):
    choices_per_token: int
    activation: str

    def __call__(self, *tensors: Any) -> torch.Tensor:
        return routed_experts(*tensors, *self)


def _activation_text(hidden: Node, steps: Iterable[Node], activated: Node) -> str:
    """Returns the activation as a recipe. It must cut its input into equal segments and combine those elementwise."""
    graph, width, dtype = Graph(), _example(hidden).shape[-1], _example(hidden).dtype
    copies = {hidden: graph.placeholder("hidden")}
    for node in steps:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[activated])
    _require(isinstance(width, int))
    with real_tensors(), torch.enable_grad(), torch.inference_mode(False):
        try:
            traced = make_fx(GraphModule({}, graph))(torch.empty(2, width, dtype=dtype, device="meta"))
        except RuntimeError as error:  # It counts on the number of rows.
            raise _NoMatch from error
        segments, is_interleaved = _cut_out_segments(traced, width)
        pieces = [torch.empty(2, width // segments, dtype=dtype, device="meta") for _ in range(1 + segments)]

        def forward(*inputs: torch.Tensor) -> list[torch.Tensor]:
            return [traced(*inputs).to(dtype)]

        def backward(gradient: torch.Tensor, *inputs: torch.Tensor) -> Any:
            inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
            results = forward(*inputs)
            _require(results[0].requires_grad)  # Otherwise the first weight gets no gradient at all.
            terms = torch.autograd.grad(results, inputs, [gradient], allow_unused=True)
            return [torch.zeros_like(gradient) if term is None else term for term in terms]

        return json.dumps([segments, is_interleaved, _recipe(forward, pieces[1:]), _recipe(backward, pieces)])


def _cut_out_segments(traced: GraphModule, width: int) -> tuple[int, bool]:
    """Gives `traced` an input for each segment in place of the whole. Returns their number, and if they alternate."""
    (whole,) = traced.graph.find_nodes(op="placeholder")
    columns, cuts = torch.arange(width, device="cpu").view(1, -1), dict[Node, tuple[int, ...]]()
    for user in whole.users:
        if user.target in (aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor):
            _require(user.args[2 if user.target != aten.slice.Tensor else 1] in (1, -1))
            taken = user.target(columns, *user.args[1:])
            pieces = {user: taken} if user.target == aten.slice.Tensor else {it: taken[it.args[1]] for it in user.users}
            cuts |= {node: tuple(piece[0].tolist()) for node, piece in pieces.items()}
    if not cuts:
        return 1, False
    segments = sorted(set(cuts.values()))
    _require(width % len(segments) == 0)
    is_interleaved = segments == list(map(tuple, columns.view(-1, len(segments)).T.tolist()))
    _require(is_interleaved or segments == list(map(tuple, columns.view(len(segments), -1).tolist())))
    with traced.graph.inserting_before(whole):
        inputs = {segment: traced.graph.placeholder(f"segment_{number}") for number, segment in enumerate(segments)}
    for node, segment in cuts.items():
        node.replace_all_uses_with(inputs[segment])
    traced.graph.eliminate_dead_code()
    _require(not whole.users)
    traced.graph.erase_node(whole)
    traced.recompile()
    return len(segments), is_interleaved


def _recipe(function: Callable[..., Any], inputs: list[torch.Tensor]) -> str:
    graph, writer = make_fx(function)(*inputs).graph, RecipeWriter(Node)
    graph.eliminate_dead_code()
    writer.operands = {node: number for number, node in enumerate(graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif node.op not in ("placeholder", "output"):
            if node.target == aten.logical_and_.default:  # The gradient of `clamp` has one.
                node.target = aten.logical_and.default
            known = rule_for(node.target)
            _require(node.target == aten.scalar_tensor.default or (known is not None and known.factors is pointwise))
            writer.add(node, node.target, node.args, node.kwargs)
    return writer.text(tree_leaves(graph.output_node().args))


def routed_experts(tokens: torch.Tensor, choices: torch.Tensor, up: torch.Tensor, *rest: Any) -> torch.Tensor:
    down, up_bias, down_bias, count, activation = rest
    biases = (bias if bias is None else bias.to(up.dtype) for bias in (up_bias, down_bias))
    return _Experts.apply(tokens.to(up.dtype), choices.reshape(-1, count), up, down, *biases, activation).flatten(0, 1)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        _, choices, up, down, *_, ctx.activation = arguments
        rows, received, hidden = ops.experts(*arguments)
        ctx.save_for_backward(choices, up, down, received, hidden)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        wanted = ctx.needs_input_grad[2:6]
        of_pairs, *of_weights = ops.experts_backward(gradient, *ctx.saved_tensors, ctx.activation, wanted)
        return of_pairs.sum(1), None, *(of_weights.pop(0) if is_wanted else None for is_wanted in wanted), None
