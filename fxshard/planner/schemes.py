"""Names a plan in the field's words, from what most of its work and most of its weights do along each axis."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Iterable

import torch

from fxshard.cost.model import CostModel
from fxshard.formats.units import counted
from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Value
from fxshard.layout import Split
from fxshard.plan import Assignment
from fxshard.planner.solver.rematerializing import PRODUCTS
from fxshard.rules import Strategy
from fxshard.rules.kinds import is_elementwise, is_heavy
from fxshard.rules.ops import attention
from fxshard.rules.registry import flops_of

_ATTENTIONS = (*attention.FORWARD, ops.tiled_attention)
_DATA, _REPLICATED = "data", "replicated"


def weight_sources(graph: Graph, weights: Collection[int]) -> dict[Value, int]:
    """Returns the weights and their views and casts, each with that weight's number among the inputs."""
    sources = {graph.inputs[root].value: root for root in weights}
    for call in graph.calls:
        if len(call.inputs) == 1 and call.inputs[0] in sources and is_elementwise(call):
            sources.update(dict.fromkeys(call.outputs, sources[call.inputs[0]]))
    return sources


def scheme_of(graph: Graph, assignment: Assignment, weights: Collection[int], costs: CostModel) -> str:
    """Names a scheme, such as "FSDP 8 x TP 8, 12 of 32 blocks recomputed". An axis that holds stages is PP."""
    sources, mesh = weight_sources(graph, weights), costs.mesh
    pairs = zip(graph.calls, assignment.calls, strict=True)
    heavy = [(call, strategy, flops_of(call)) for call, strategy in pairs if not call.is_backward and is_heavy(call)]

    def name(axis: int) -> tuple[str, str]:
        if axis == costs.stage_axis:
            return "PP", ""
        is_sharded = _most(
            (isinstance(assignment.inputs[root].placements[axis], Split), graph.inputs[root].value.nbytes)
            for root in weights
        )
        kinds = {
            kind: _most(
                (_way(call, strategy, axis, sources), flops) for call, strategy, flops in heavy if _kind(call) == kind
            )
            for kind in ("product", "attention", "experts")
        }
        if not any(kinds.values()):
            is_split = any(
                isinstance(made.placements[axis], Split) for each in assignment.calls for made in each.outputs
            )
            return "split" if is_split else _REPLICATED, ""
        return _axis_name(**kinds, is_sharded=bool(is_sharded), trains=graph.has_backward)

    named = [(name(axis), size) for axis, size in enumerate(mesh.shape) if size > 1]
    merged = (
        (key, math.prod(size for _, size in run)) for key, run in itertools.groupby(named, key=lambda item: item[0])
    )
    text = " \N{MULTIPLICATION SIGN} ".join(
        f"{word} {size}" + f" ({note})" * bool(note) for (word, note), size in merged
    )
    offloading = ["with offload"] * bool(assignment.offloaded or assignment.offloaded_state)
    return ", ".join([text or "one rank", *_recomputing(graph, assignment), *offloading])


def _most(votes: Iterable[tuple[object, float]]) -> object:
    totals = collections.defaultdict[object, float](float)
    for choice, weight in votes:
        totals[choice] += weight
    return max(totals, key=totals.__getitem__, default=None)


def _kind(call: Call) -> str:
    return "attention" if call.op in _ATTENTIONS else "experts" if call.op == ops.experts else "product"


def _way(call: Call, strategy: Strategy, axis: int, weights: Collection[Value]) -> str:
    placements = (layout.placements[axis] for layout in strategy.inputs)
    dims = [placement.dim if isinstance(placement, Split) else None for placement in placements]
    if set(dims) <= {None}:
        return _REPLICATED
    if call.op in _ATTENTIONS:
        return {(0, 0): _DATA, (2, None): "gathered keys", (2, 2): "ring", (None, 2): "keys"}.get(
            (dims[0], dims[1]), "heads"
        )
    if call.op == ops.experts:
        return _DATA if dims[2] is None else "EP" if dims[2] == 0 else "TP"
    if any(dim is not None and value in weights for dim, value in zip(dims, call.inputs, strict=True)):
        return "TP"
    return "spatial" if call.op == torch.ops.aten.convolution.default and (dims[0] or 0) > 1 else _DATA


def _axis_name(product: object, attention: object, experts: object, is_sharded: bool, trains: bool) -> tuple[str, str]:
    word = str(product or {"heads": "TP", "keys": "TP"}.get(str(attention), _DATA if attention else experts))
    notes: list[str] = []
    if attention in ("gathered keys", "ring") or (attention == "heads" and word == _DATA):
        way = "all-to-all over heads" if attention == "heads" else str(attention)
        word, notes = ("CP", [way]) if word != "TP" else (word, [f"CP by {way}"])
        notes += ["sharded weights"] * (is_sharded and word == "CP")
    if word == _DATA:
        word = "FSDP" if is_sharded and experts != "EP" else "DDP" if trains and experts != "EP" else "DP"
    if experts in ("EP", "TP") and experts != word:
        word, notes = (f"{word} + EP", notes) if experts == "EP" else (word, [*notes, "TP in the experts"])
    return word, ", ".join(notes)


def _recomputing(graph: Graph, assignment: Assignment) -> list[str]:
    heavy = [(number, call) for number, call in enumerate(graph.calls) if not call.is_backward and is_heavy(call)]
    again = [call for number, call in heavy if number in assignment.recomputed]
    blocks = {call.block for call in again if call.op not in PRODUCTS} - {None}
    parts = [f"{len(blocks)} of {len({call.block for _, call in heavy} - {None})} blocks"] * bool(blocks)
    parts += [counted(products, "product")] if (products := sum(call.block not in blocks for call in again)) else []
    return [f"{' and '.join(parts)} recomputed"] if parts else []
