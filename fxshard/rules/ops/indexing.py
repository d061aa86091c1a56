"""Reads and writes by index tensors.

Indices are global. Where the indexed dim is split, a read gives zero for rows that the rank lacks, so the result is a
partial sum, and a write takes effect only on the owner. Shapes never depend on the indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxshard._torch.operators import assert_async
from fxshard.ir.graph import Call, Value
from fxshard.kernels import library, put_rows
from fxshard.layout import REPLICATE, SUM, ranges
from fxshard.layout.local import locate
from fxshard.rules.factors import Along, Factor, NoRule, Use, all_but, labelled, window
from fxshard.rules.index_maps import Landing, Lookup
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten


def _localize(
    call: LocalCall, name: str, dim: int, index: torch.Tensor, wraps: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns local positions for global indices into `dim` of an argument, and which of them this rank holds."""
    size = call.layout(name).shape[dim]
    index = index.long()
    if wraps:
        index = torch.where(index < 0, index + size, index)
    # Every rank would take a bad index for another rank's.
    if not call.whole.tables or None in call.whole.tables:
        assert_async(((index >= 0) & (index < size)).all(), f"index out of bounds for dimension {dim} with size {size}")
    return locate(index, call.held(name, dim))


def _zero_unless(owned: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.where(owned, values, values.new_zeros(()))


def _by_tables(call: Call, factors: Sequence[Factor], indexed: Sequence[int]) -> list[Factor]:
    """Returns factors for known indices: a rank needs only the rows that it reads or the entries that it writes."""
    lookups = []
    for position, (dim, table) in enumerate(zip(indexed, call.tables, strict=False), start=1):
        for factor in factors:
            if table is None or not isinstance(entries := factor.inputs[position], Along):
                continue
            known = (table, call.inputs[position].shape, entries.dim)
            if call.op != aten.index_put.default:
                lookups.append(Factor(factor.size, (Along(dim, Lookup(*known)), *factor.inputs[1:]), factor.outputs))
                continue
            others = (Along(use.dim, Landing(*known)) if isinstance(use, Along) else use for use in factor.inputs[1:])
            lookups.append(Factor(call.inputs[0].shape[dim], (Along(dim), *others), (Along(dim),)))
    return lookups


def _local_embedding(call: LocalCall) -> torch.Tensor:
    if not call.layout("weight").splits(0):
        return call.run(padding_idx=-1)
    index, owned = _localize(call, "weight", 0, call.arg("indices"), wraps=False)
    if not call.arg("weight").numel():
        return call.filled()
    return _zero_unless(owned.unsqueeze(-1), call.run(indices=index, padding_idx=-1))


@rule(aten.embedding.default, local=_local_embedding)
def embedding(call: Call) -> list[Factor]:
    tokens = range(call.inputs[1].ndim)
    return labelled(call, [["row", "width"], tokens], [[*tokens, "width"]])


def _local_index_select(call: LocalCall) -> torch.Tensor:
    tensor = call.arg("self")
    dim = call.arg("dim") % max(tensor.ndim, 1)
    if not call.layout("self").splits(dim):
        return call.run()
    index, owned = _localize(call, "self", dim, call.arg("index"), wraps=False)
    if not tensor.numel():
        return call.filled()
    if not call.output_layouts[0].is_partial:
        return call.run(index=index)
    return _zero_unless(owned.view([-1] + [1] * (tensor.ndim - dim - 1)), call.run(index=index))


@rule(aten.index_select.default, local=_local_index_select)
def index_select(call: Call) -> list[Factor]:
    dims = range(call.inputs[0].ndim)
    chosen = call.arg("dim") % max(len(dims), 1)
    factors = labelled(call, [dims, ["entry"]], [["entry" if dim == chosen else dim for dim in dims]])
    return factors + _by_tables(call, factors, [chosen] if dims else [])


@dataclass(frozen=True)
class _Indexing:
    """The shape of `tensor[indices]`: the indices' dims replace the indexed ones, or lead if those are apart."""

    indexed: list[int]
    first_entry_dim: int
    entry_ndim: int
    labels: list[int | str]  # Of the result's dims: a dim of the tensor, or the name of a dim of the indices.

    @staticmethod
    def of(call: Call) -> _Indexing:
        indices: list[Value | None] = call.arg("indices")
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
            raise NoRule("it indexes with a mask")
        indexed = [dim for dim, index in enumerate(indices) if index is not None]
        first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
        entry_ndim = max(index.ndim for index in indices if index is not None)
        kept = [dim for dim in range(call.inputs[0].ndim) if dim not in indexed]
        return _Indexing(
            indexed, first, entry_ndim, [*kept[:first], *(f"entry{i}" for i in range(entry_ndim)), *kept[first:]]
        )

    @property
    def entries(self) -> list[int | str]:
        return self.labels[self.first_entry_dim : self.first_entry_dim + self.entry_ndim]

    @property
    def trailing(self) -> list[int]:
        return [1] * (len(self.labels) - self.first_entry_dim - self.entry_ndim)

    def localize(self, call: LocalCall) -> tuple[list[torch.Tensor | None], torch.Tensor | None]:
        """Returns local indices, and which entries this rank owns, or None for that if no indexed dim is split."""
        indices, owned = list(call.arg("indices")), None
        for dim in self.indexed:
            if call.layout("self").splits(dim):
                index, here = _localize(call, "self", dim, indices[dim].to(call.arg("self").device), wraps=True)
                indices[dim], owned = index, here if owned is None else owned & here
        return indices, owned


def _local_index(call: LocalCall) -> torch.Tensor:
    indexing = _Indexing.of(call.whole)
    indices, owned = indexing.localize(call)
    if owned is None:
        return call.run()
    if not call.arg("self").numel():
        return call.filled()
    if not call.output_layouts[0].is_partial:
        return call.run(indices=indices)
    return _zero_unless(owned.reshape([*owned.shape, *indexing.trailing]), call.run(indices=indices))


@rule(aten.index.Tensor, local=_local_index)
def index(call: Call) -> list[Factor]:
    indexing = _Indexing.of(call)
    labels = [range(call.inputs[0].ndim), *[indexing.entries] * len(indexing.indexed)]
    factors = labelled(call, labels, [indexing.labels])
    return factors + _by_tables(call, factors, indexing.indexed)


def _local_index_put(call: LocalCall) -> torch.Tensor:
    indexing, tensor, values = _Indexing.of(call.whole), call.arg("self"), call.arg("values")
    indices, owned = indexing.localize(call)
    entry_shape = torch.broadcast_shapes(*(index.shape for index in indices if index is not None))
    if not tensor.numel() or 0 in entry_shape:
        return tensor
    if owned is None:
        return call.run()
    values = values.to(tensor.device).reshape(values.shape[max(0, values.ndim - len(indexing.labels)) :])
    if call.arg("accumulate"):
        return call.run(indices=indices, values=_zero_unless(owned.reshape([*owned.shape, *indexing.trailing]), values))

    offset, entries = indexing.first_entry_dim, iter(entry_shape)
    shape = [next(entries) if isinstance(label, str) else tensor.shape[label] for label in indexing.labels]
    values = (
        values.expand(shape).reshape([*shape[:offset], -1, *shape[offset + indexing.entry_ndim :]]).movedim(offset, 0)
    )
    flat = [i.to(tensor.device).expand(entry_shape).reshape(-1) for i in indices if i is not None]
    rows = (indexing.indexed, flat, owned.expand(entry_shape).reshape(-1), values)
    may_race = not torch.are_deterministic_algorithms_enabled()  # Among writes to one row, as in torch's own kernel.
    has_kernel = library.is_used_on(tensor.device) and values.dtype == tensor.dtype and may_race
    if has_kernel:
        # The kernel neither wraps nor checks the indices of dims that are not split.
        for number, dim in enumerate(indexing.indexed):
            if not call.layout("self").splits(dim):
                flat[number] = _localize(call, "self", dim, flat[number], wraps=True)[0]
    if call.local.op == call.whole.op:
        return (put_rows.put_rows_op if has_kernel else put_rows.put_rows)(tensor, *rows)
    (put_rows.put_rows_in_place_op if has_kernel else put_rows.put_rows_)(tensor, *rows)
    return tensor


@rule(aten.index_put.default, local=_local_index_put)
def index_put(call: Call) -> list[Factor]:
    indexing, dims = _Indexing.of(call), range(call.inputs[0].ndim)
    labels = [dims, *[indexing.entries] * len(indexing.indexed), indexing.labels]
    factors = labelled(call, labels, [dims], added=[0])
    factors += _by_tables(call, factors, indexing.indexed)
    return factors if call.arg("accumulate") else [factor for factor in factors if SUM not in factor.outputs]


def _lanes(call: Call, dim: int) -> list[Factor]:
    """Returns the factors of gather and scatter, whose other tensors may cover only the start of each dim of `self`."""
    tensor, factors = call.inputs[0], []
    for lane in all_but(tensor.ndim, [dim]):
        values = call.inputs + call.outputs
        if lane is not None and all(v.ndim == tensor.ndim and v.shape[lane] <= tensor.shape[lane] for v in values):
            uses = [window(lane, tensor.shape[lane], 0, value.shape[lane]) for value in values]
            factors.append(Factor(tensor.shape[lane], tuple(uses[:-1]), (uses[-1],)))
    return factors


def _dim(call: Call) -> int:
    if any(value.ndim != call.inputs[0].ndim or not value.ndim for value in call.inputs):
        raise NoRule("its tensors differ in their number of dims, or have none")
    return call.arg("dim") % call.inputs[0].ndim


def _local_gather(call: LocalCall) -> torch.Tensor:
    dim = _dim(call.whole)
    if not call.layout("self").splits(dim):
        return call.run()
    index, owned = _localize(call, "self", dim, call.arg("index"), wraps=False)
    return _zero_unless(owned, call.run(index=index)) if call.arg("self").numel() else call.filled()


@rule(aten.gather.default, local=_local_gather)
def gather(call: Call) -> list[Factor]:
    dim, (tensor, index) = _dim(call), call.inputs
    return [
        *_lanes(call, dim),
        Factor(tensor.shape[dim], (Along(dim), REPLICATE), (SUM,)),
        Factor(index.shape[dim], (REPLICATE, Along(dim)), (Along(dim),)),
    ]


def _local_scatter(call: LocalCall) -> torch.Tensor:
    dim, tensor, index = _dim(call.whole), call.arg("self"), call.arg("index")
    if not index.numel():
        return tensor
    if not call.layout("self").splits(dim):
        return call.run()
    index, owned = _localize(call, "self", dim, index, wraps=False)
    if not ranges.count(call.held("self", dim)):
        return tensor
    if call.whole.has("src"):
        source = call.arg("src")[tuple(slice(size) for size in index.shape)]
    else:
        source = tensor.new_full(index.shape, call.arg("value"))
    if call.whole.op == aten.scatter_add.default:
        return call.run(index=index, src=_zero_unless(owned, source))
    order = put_rows.stand_ins(owned, dim)
    index = index.gather(dim, order)
    # A rank that owns nothing of a lane writes back what is already there.
    source = torch.where(owned.any(dim, keepdim=True), source.gather(dim, order), tensor.gather(dim, index))
    return call.local.overload.overloadpacket(tensor, dim, index, source)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, local=_local_scatter)
def scatter(call: Call) -> list[Factor]:
    dim = _dim(call)
    others: list[Use] = [REPLICATE] * (len(call.inputs) - 1)
    return [*_lanes(call, dim), Factor(call.inputs[0].shape[dim], (Along(dim), *others), (Along(dim),))]


@rule(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_reduce.two)
def scatter_reduce(call: Call) -> list[Factor]:
    return _lanes(call, _dim(call))


@rule(aten.index_reduce.default)
def index_reduce(call: Call) -> list[Factor]:
    lanes = all_but(call.inputs[0].ndim, [call.arg("dim")])
    return labelled(call, [lanes, (), lanes], [lanes])


linear_in("self", aten.index.Tensor, aten.index_select.default, aten.gather.default)
linear_in("weight", aten.embedding.default)
linear_in("self values", aten.index_put.default)
linear_in("self src", aten.scatter.src, aten.scatter_add.default)
linear_in("self value", aten.scatter.value)
