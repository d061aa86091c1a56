"""Eager ops with a sparse operand, and lookups in a table that is split by rows. A sparse tensor is itself whole.

Each function returns `NotImplemented` for a call that it does not cover.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.tensors import sparse_entries
from fxshard.distributed.storage import LocalShard, Wrapper, is_root, layout_of, shard_of, store_of, whole
from fxshard.layout import REPLICATE, SUM, Layout, Split, ranges
from fxshard.layout.local import locate
from fxshard.layout.spec import layout_from_spec
from fxshard.tensor.selection import holding

aten = torch.ops.aten
_MEAN, _MAX = 1, 2  # Modes of `embedding_bag`.


def _is_table(tensor: Any) -> bool:
    """Returns whether a tensor is all of its store, and each rank has rows of its own."""
    if not isinstance(tensor, Wrapper) or not is_root(tensor) or (layout := layout_of(tensor)).is_replicated:
        return False
    splits = [placement for placement in layout.placements if placement != REPLICATE]
    return all(isinstance(split, Split) and split.dim == 0 for split in splits) and layout.disjoint == layout


def _owned(table: Wrapper, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the local row of each index, and whether this rank has it."""
    store = store_of(table)
    return locate(index.long(), store.layout.held(0, store.world.rank.coordinate))


def _summed(table: Wrapper, terms: torch.Tensor) -> torch.Tensor:
    """Returns the sum of what the ranks have made of their rows."""
    store = store_of(table)
    layout = Layout(tuple(terms.shape), tuple(REPLICATE if p == REPLICATE else SUM for p in store.layout.placements))
    return LocalShard(terms, layout).to(layout.reduced(), store.world)


def _has_rows(sparse: Any, table: Any) -> bool:
    return getattr(sparse, "is_sparse", False) and sparse.sparse_dim() == 1 and sparse.shape == table.shape


def _add_rows(table: Any, rows: Any, alpha: float = 1) -> Any:
    """Applies an optimizer's update of some rows."""
    if not isinstance(table, Wrapper) or not _has_rows(rows, table):
        return NotImplemented
    index, values = sparse_entries(rows)
    if not _is_table(table):
        return table.index_add_(0, index[0], values, alpha=alpha)
    places, owned = _owned(table, index[0])
    entries, local = owned.nonzero()[:, 0], store_of(table).local
    own = places[None, entries], values.index_select(0, entries), local.shape
    local.add_(torch.sparse_coo_tensor(*own, check_invariants=False), alpha=alpha)
    return table


def _sparse_mask(table: Any, mask: torch.Tensor) -> Any:
    """Reads the rows of an optimizer's state that a gradient names."""
    if not _is_table(table) or not _has_rows(mask, table) or not mask.is_coalesced():
        return NotImplemented
    places, owned = _owned(table, mask.indices()[0])
    local = store_of(table).local
    terms = local.new_zeros(len(owned), *table.shape[1:]).index_put_([owned], local[places[owned]])
    values = _summed(table, terms)
    return torch.sparse_coo_tensor(mask.indices(), values, mask.shape, is_coalesced=True, check_invariants=False)


def _renormalise(table: Any, indices: torch.Tensor, *norms: float) -> Any:
    indices = whole(indices)
    if not _is_table(table) or not ((indices >= 0) & (indices < len(table))).all():
        return NotImplemented
    places, owned = _owned(table, indices)
    aten.embedding_renorm_(store_of(table).local, places[owned], *norms)
    return table


def _bags(
    op: Any,
    table: Any,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    shares: torch.Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    """Sums each rank's own rows of each bag."""
    if not _is_table(table) or mode == _MAX or table.dtype.itemsize < 4:
        return NotImplemented
    indices, offsets, shares = whole(indices), whole(offsets).long(), None if shares is None else whole(shares)
    local = store_of(table).local
    # This checks the indices on every rank, and gives what backward needs to know of the bags.
    thin = local.new_zeros(1, 1).expand(len(table), 1)
    _, *facts = op(thin, indices, offsets, by_frequency, mode, is_sparse, shares, has_end, padding)
    places, owned = _owned(table, indices)
    owned &= indices != padding
    starts = torch.nn.functional.pad(owned.cumsum(0), (1, 0))[offsets]
    own = places[owned], starts, False, 0, False, None if shares is None else shares[owned], has_end
    sums = _summed(table, aten._embedding_bag_forward_only(local, *own)[0])
    return sums / facts[1][: len(sums), None].clamp(min=1) if mode == _MEAN else sums, *facts


def _product(op: Any, *tensors: torch.Tensor, **scales: float) -> Any:
    """Multiplies by rows of the sparse matrix. A dense operand that is split by columns keeps those."""
    *added, sparse, dense = tensors
    if sparse.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc) or not isinstance(dense, Wrapper):
        return NotImplemented
    if sparse.dense_dim() or sparse.shape[1:] != dense.shape[:1] or any(t.layout != torch.strided for t in added):
        return NotImplemented
    world, shape = store_of(dense).world, (len(sparse), dense.shape[1])
    kept = (p if isinstance(p, Split) and p.dim == 1 else REPLICATE for p in layout_of(dense).placements)
    columns = Layout(tuple(dense.shape), tuple(kept))
    others = tuple(axis for axis, placement in enumerate(columns.placements) if placement == REPLICATE)
    rows = layout_from_spec((others, None), shape, world.mesh, "").placements
    layout = Layout(shape, tuple(a if b == REPLICATE else b for a, b in zip(rows, columns.placements, strict=True)))
    if others:
        (index, values), held = sparse_entries(sparse.to_sparse_coo()), layout.held(0, world.rank.coordinate)
        places, owned = locate(index[0], held)
        own = torch.stack([places, index[1]])[:, owned], values[owned], (ranges.count(held), sparse.shape[1])
        sparse = torch.sparse_coo_tensor(*own, check_invariants=False)
    terms = (shard_of(term.expand(shape), world).to(layout, world) for term in added)
    return holding(dense, op(*terms, sparse, shard_of(dense, world).to(columns, world), **scales), layout)


SPARSE_OPS: dict[Any, Callable[..., Any]] = {
    aten.add_.Tensor: _add_rows,
    aten.sparse_mask.default: _sparse_mask,
    aten.embedding_renorm_.default: _renormalise,
    **{op.default: functools.partial(_bags, op) for op in (aten._embedding_bag, aten._embedding_bag_forward_only)},
    **{op.default: functools.partial(_product, op.default) for op in (aten.mm, aten.addmm, aten._sparse_addmm)},
}
