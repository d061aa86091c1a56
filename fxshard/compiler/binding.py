"""Finds, on every call, which arguments share memory that the graph writes to, and merges those into one root.

AOTAutograd would silently reuse a graph that was compiled for another pattern of aliasing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.autograd import gradient_dtype
from fxshard._torch.subclasses import is_made_of_parts, is_quantized, is_weight
from fxshard._torch.tensors import storage_ids, view_base
from fxshard.capture import Constant, Root, Signature, View
from fxshard.capture.signature import Tracking
from fxshard.distributed.storage import Wrapper, is_root, store_of
from fxshard.errors import Uncapturable
from fxshard.ir.geometry import Geometry
from fxshard.tensor.sharded import ShardedTensor

Pattern = tuple[tuple[Root, tuple[tuple[int, Geometry, Tracking], ...]], ...]


@dataclass
class Binding:
    roots: list[torch.Tensor]  # The arguments that stand alone, then the merged ones.
    alone: Sequence[int]  # The positions of the former.
    pattern: Pattern  # For each merged root, the position and the place of each argument in it.

    def root_names(self, names: Sequence[str]) -> list[str]:
        """Returns a name for each root, given the names of the arguments."""
        return [names[position] for position in (*self.alone, *(members[0][0] for _, members in self.pattern))]

    def signature(self, args: Sequence[Any], numbers: Collection[int]) -> Signature:
        """Returns the call's signature. `numbers` are the positions of Python floats that Dynamo passes as tensors."""
        arguments: list[View | Constant] = [
            Constant(arg.item(), True) if position in numbers else Constant(arg) for position, arg in enumerate(args)
        ]
        for root, position in enumerate(self.alone):
            arguments[position] = View(root)
        for root, (_, members) in enumerate(self.pattern, start=len(self.alone)):
            for position, geometry, tracking in members:
                arguments[position] = View(root, None if args[position] is self.roots[root] else geometry, tracking)
        roots = [describe_root(root) for root in self.roots[: len(self.alone)]] + [root for root, _ in self.pattern]
        return Signature(tuple(roots), tuple(arguments))


@torch.inference_mode(False)  # Autograd makes a view's history anew when asked for it, and cannot in that mode.
def describe_root(root: torch.Tensor) -> Root:
    if root.layout != torch.strided or root.is_nested or root.is_conj() or root.is_neg():
        raise Uncapturable("an argument is a sparse, nested or lazily conjugated tensor")
    if is_made_of_parts(root):
        raise Uncapturable(f"an argument is a {type(root).__name__} that requires a gradient or changes its size")
    is_parameter = is_weight(root)
    base = view_base(root)
    # A view of a leaf is no more writable than the leaf.
    is_leaf = root.is_leaf or (base is not None and base.is_leaf and base.requires_grad)
    geometry = Geometry.of(root)._replace(offset=0)
    traits = (root.requires_grad, is_leaf, is_parameter, gradient_dtype(root), is_quantized(root))
    return Root(geometry, root.device, *traits)


def bind(args: Sequence[Any], tensors: Sequence[int], written: Collection[int], whole_storage: bool = False) -> Binding:
    """Groups tensor arguments into roots by shared memory. With `whole_storage`, a root spans its storage."""
    has_gradients = (
        bool(written) and torch.is_grad_enabled() and any(args[position].requires_grad for position in tensors)
    )
    merged = list(_groups_to_merge(args, tensors, written, whole_storage, has_gradients)) if written else []
    if not merged:
        return Binding(list(map(args.__getitem__, tensors)), tensors, ())
    inside = {position for group in merged for position in group}
    alone = [position for position in tensors if position not in inside]
    roots, pattern = [args[position] for position in alone], []
    for group in merged:
        root = _root_of([args[position] for position in group], whole_storage, has_gradients)
        start = Geometry.of(root).byte_range[0]
        members = tuple(
            (position, Geometry.of(args[position]).shifted(start), _tracking(args[position], root))
            for position in group
        )
        roots.append(root)
        pattern.append((describe_root(root), members))
    return Binding(roots, alone, tuple(pattern))


def _groups_to_merge(
    args: Sequence[Any], tensors: Sequence[int], written: Collection[int], whole_storage: bool, has_gradients: bool
) -> Iterator[list[int]]:
    def can_stand_alone(tensor: torch.Tensor) -> bool:
        # AOTAutograd traces a write with a gradient on a clone, which has no gaps, so its views would be others.
        is_traced_as_it_is = not has_gradients or tensor.is_contiguous() or Geometry.of(tensor).is_dense
        return is_traced_as_it_is and _can_be_root(tensor, whole_storage)

    def is_written(cluster: list[int]) -> bool:
        return any(position in written for position in cluster)

    def is_merged(cluster: list[int]) -> bool:
        return is_written(cluster) and (len(cluster) > 1 or not can_stand_alone(args[cluster[0]]))

    def apart(group: list[int]) -> list[list[int]]:
        """Splits a storage's arguments into clusters, whose roots can each be written back without harming another."""
        spans = {position: Geometry.of(args[position]).byte_range for position in group}
        while True:
            clusters, before = _overlapping(spans), dict(spans)
            # A root may reach beyond its members, as their common base does.
            for cluster in filter(is_merged, clusters if sum(map(is_written, clusters)) > 1 else ()):
                root = _root_of([args[position] for position in cluster], whole_storage, has_gradients)
                ends = (*Geometry.of(root).byte_range, *spans[cluster[0]])
                spans[cluster[0]] = min(ends), max(ends)
            if spans == before:
                return clusters

    held = [
        tensor._store.local if type(tensor) is ShardedTensor else tensor for tensor in map(args.__getitem__, tensors)
    ]
    memories = storage_ids(held)
    if len(set(memories)) == len(memories):  # As in nearly every call.
        yield from ([position] for position in tensors if position in written and not can_stand_alone(args[position]))
        return
    by_memory: dict[int, list[int]] = {}
    for position, memory in zip(tensors, memories, strict=True):
        by_memory.setdefault(memory, []).append(position)
    for group in by_memory.values():
        if len(group) == 1:
            if group[0] in written and not can_stand_alone(args[group[0]]):
                yield group
            continue
        if not is_written(group):
            continue
        stores = {store_of(args[position]) if isinstance(args[position], Wrapper) else None for position in group}
        if len(stores) > 1:
            raise Uncapturable("it writes to memory that from_local or to_local shares between two of its arguments")
        yield from filter(is_merged, [group] if stores != {None} or whole_storage else apart(group))


def _overlapping(spans: Mapping[int, tuple[int, int]]) -> list[list[int]]:
    """Returns the groups of tensors whose ranges in one storage overlap. The others are as good as separate."""
    clusters: list[list[int]] = []
    end = 0
    for (start, stop), position in sorted((span, position) for position, span in spans.items()):
        if not clusters or start >= end:
            clusters.append([])
        clusters[-1].append(position)
        end = max(end, stop)
    return sorted(map(sorted, clusters))


def _can_be_root(tensor: torch.Tensor, whole_storage: bool) -> bool:
    if isinstance(tensor, Wrapper):
        return is_root(tensor)
    if whole_storage:
        return Geometry.of(tensor).is_dense and tensor.nbytes == tensor.untyped_storage().nbytes()
    return 0 not in tensor.stride() or not Geometry.of(tensor).repeats_elements


def _history_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor on which autograd records a write to `tensor`."""
    base = view_base(tensor)
    return base if base is not None and base.requires_grad == tensor.requires_grad else tensor


@torch.inference_mode(False)
def _tracking(tensor: torch.Tensor, root: torch.Tensor) -> Tracking:
    if _history_of(tensor) is not root:
        return "detached"
    return "no_grad" if tensor is not root and tensor.requires_grad and tensor.grad_fn is None else "attached"


def _root_of(members: list[torch.Tensor], whole_storage: bool, has_gradients: bool) -> torch.Tensor:
    """Returns the members' own base if gradients may pass through it, and otherwise a new tensor over their memory."""
    first, geometries = members[0], [Geometry.of(member) for member in members]
    tracked = [member for member in members if member.requires_grad]
    if tracked or has_gradients:
        root, *others = map(_history_of, tracked or members)
        is_enough = _can_be_root(root, whole_storage) and all(map(Geometry.of(root).covers, geometries))
        if is_enough and all(other is root for other in others):
            return root
        if tracked and torch.is_grad_enabled():
            raise Uncapturable("it writes to memory that arguments with separate autograd histories share")
    if isinstance(first, Wrapper):
        return first._alias(store_of(first).geometry)
    widest = max((member.dtype for member in members), key=lambda dtype: dtype.itemsize)
    narrowest = min((member.dtype for member in members), key=lambda dtype: dtype.itemsize)
    storage = first.untyped_storage()
    start = 0 if whole_storage else min(g.byte_range[0] for g in geometries) // widest.itemsize * widest.itemsize
    stop = storage.nbytes() if whole_storage else max(g.byte_range[1] for g in geometries)
    flat = torch.empty(0, dtype=narrowest, device=first.device)
    return flat.set_(storage, start // narrowest.itemsize, ((stop - start) // narrowest.itemsize,), (1,))
