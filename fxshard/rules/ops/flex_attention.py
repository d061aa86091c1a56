"""`flex_attention`, forward and backward, split over batch, heads and queries.

A shard's callbacks get its offsets added to their indices, so they see the positions of the whole tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.operators import higher_order
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, SUM
from fxshard.rules.factors import Along, Factor, Use, digit
from fxshard.rules.registry import RULES, LocalCall, Rule

_FORWARD, _BACKWARD = higher_order("flex_attention"), higher_order("flex_attention_backward")
# The leading tensors are (batch, head, position, ...), with positions of either the queries or the keys.
_INPUT_ROLES = {_FORWARD: "qkk", _BACKWARD: "qkkqqqq"}
_RESULT_ROLES = {_FORWARD: "qqq", _BACKWARD: "qkk"}  # Any further result is the gradient of a captured tensor.
_CALLBACKS = {_FORWARD: (3,), _BACKWARD: (7, 8)}
_BLOCK_MASK = {_FORWARD: 4, _BACKWARD: 9}


def _flops(call: Call) -> float:
    (*queries, width), (*_, keys, value_width) = call.args[0].shape, call.args[2].shape
    return 2.0 * math.prod(queries) * keys * (width + value_width) * (2.5 if call.op is _BACKWARD else 1.0)


def flex(call: Call) -> list[Factor]:
    query, key = call.args[:2]
    in_roles = [role for role, arg in zip(_INPUT_ROLES[call.op], call.args, strict=False) if isinstance(arg, Value)]
    in_roles += " " * (len(call.inputs) - len(in_roles))
    out_roles = [_RESULT_ROLES[call.op][slot : slot + 1] for slot in call.slots]

    def factor(size: int, of_query: Along, of_key: Along | None) -> Factor:
        def use(value: Value, role: str, lacking: Use) -> Use:
            along = {"q": of_query, "k": of_key}.get(role)
            return lacking if along is None else along if value.ndim >= 3 else REPLICATE

        inputs = tuple(use(value, role, REPLICATE) for value, role in zip(call.inputs, in_roles, strict=True))
        outputs = tuple(use(value, role, SUM) for value, role in zip(call.outputs, out_roles, strict=True))
        return Factor(size, inputs, outputs, most_runs=1)

    key_heads = key.shape[1]
    return [
        factor(query.shape[0], Along(0), Along(0) if key.shape[0] == query.shape[0] else None),
        factor(key_heads, digit(1, 1, key_heads, query.shape[1] // key_heads), Along(1)),
        factor(query.shape[2], Along(2), None),
    ]


def _local(call: LocalCall) -> Any:
    op, args, layout = call.whole.op, list(call.local.args), call.input_layouts[0]
    if not args[0].numel():
        return call.all_filled()
    offsets = [layout.held(dim, call.coordinate)[0][0] if layout.splits(dim) else 0 for dim in range(3)]
    for position in _CALLBACKS[op]:
        args[position] = _with_offsets(args[position], offsets, first_index=1)
    *tables, mask_mod = args[_BLOCK_MASK[op]]
    args[_BLOCK_MASK[op]] = (
        *_local_tables(tables, offsets, args[0].shape, layout.shape),
        _with_offsets(mask_mod, offsets, 0),
    )
    leading = len(_INPUT_ROLES[op])
    # The kernels take the last dim to be contiguous, which it need not be after a change of layout.
    args[:leading] = [arg if arg is None or arg.stride(-1) == 1 else arg.contiguous() for arg in args[:leading]]
    return op(*args, **call.local.kwargs)


def _with_offsets(callback: torch.fx.GraphModule, offsets: Sequence[int], first_index: int) -> Callable[..., Any]:
    if not any(offsets):
        return callback
    graph, copies = torch.fx.Graph(), dict[torch.fx.Node, torch.fx.Node]()
    placeholders = callback.graph.find_nodes(op="placeholder")
    copies.update({node: graph.node_copy(node) for node in placeholders})
    for node, offset in zip(placeholders[first_index:], offsets, strict=False):
        if offset:
            copies[node] = graph.call_function(torch.ops.aten.add.Tensor, (copies[node], offset))
            copies[node].meta = dict(node.meta)
    graph.output(graph.graph_copy(callback.graph, copies))
    return torch.fx.GraphModule(callback, graph)


def _local_tables(tables: list[Any], offsets: Sequence[int], shape: Sequence[int], whole: Sequence[int]) -> list[Any]:
    """A block mask is two lengths, pairs of counts and indices, and two block sizes. The pairs list the partial and
    the full blocks of each row, and then those of each column.
    """
    _, keys, *pairs, block_rows, block_columns = tables
    for dim in (0, 1):
        pairs = [t if t is None or t.shape[dim] == 1 else t.narrow(dim, offsets[dim], shape[dim]) for t in pairs]
    if shape[2] != whole[2]:
        # Unless the shard begins at a block's border, each of its rows of blocks lies in two of the whole's.
        starts = torch.arange(offsets[2], offsets[2] + shape[2], min(block_rows, whole[2]), device=pairs[0].device)
        upper, lower = (
            starts // block_rows,
            (starts + min(block_rows, whole[2])).clamp(max=offsets[2] + shape[2]).sub(1) // block_rows,
        )
        partial = _as_flags(*pairs[:2])
        full = torch.zeros_like(partial) if pairs[2] is None else _as_flags(*pairs[2:4])
        touched = (partial | full).index_select(2, upper) | (partial | full).index_select(2, lower)
        full = full.index_select(2, upper) & full.index_select(2, lower)
        lists = [item for flags in (touched & ~full, full, (touched & ~full).mT, full.mT) for item in _as_lists(flags)]
        pairs = [None if old is None else new for old, new in zip(pairs, lists + [None] * len(pairs), strict=False)]
    lengths = [tables[0] if shape[2] == whole[2] else min(tables[0], shape[2]), keys]
    return [*lengths, *(t if t is None else t.contiguous() for t in pairs), block_rows, block_columns]


def _as_flags(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    columns = indices.shape[-1]
    is_listed = torch.arange(columns, device=indices.device) < counts.unsqueeze(-1)
    flags = indices.new_zeros(*indices.shape[:-1], columns + 1)
    return flags.scatter(-1, torch.where(is_listed, indices, columns).long(), 1)[..., :columns].bool()


def _as_lists(flags: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    numbers = flags.to(torch.int32)
    return numbers.sum(-1).to(torch.int32), numbers.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


RULES.update(dict.fromkeys((_FORWARD, _BACKWARD), Rule(flex, _local, _flops, is_view=False)))
