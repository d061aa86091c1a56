"""Changes of layout on one rank. The same code is traced into graphs and run by eager ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxshard.layout import SUM, Coordinate, Layout, Mesh, Partial, Replicate, Split, Step, ranges, route
from fxshard.layout.local import merge, take
from fxshard.layout.ranges import Runs
from fxshard.layout.route import suppliers, wanted_by
from fxshard.torch_internals import collectives

# What both gloo and NCCL can send. Anything else travels as bytes.
_NATIVE = (
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
)


@dataclass(frozen=True)
class Rank:
    """One rank's place in a mesh."""

    mesh: Mesh
    coordinate: Coordinate
    group_names: tuple[str, ...]  # Of the process group along each axis.


def redistribute(local: torch.Tensor, source: Layout, target: Layout, rank: Rank) -> torch.Tensor:
    """This rank's part under `target`. It may be a view of `local`."""
    for step in route(source, target, rank.mesh):
        local = _Axis(step, rank).run(local)
    return local


class _Axis:
    """One step, among the ranks that differ from this one only along the step's axis."""

    def __init__(self, step: Step, rank: Rank) -> None:
        self.step, self.coordinate = step, rank.coordinate
        self.me, self.size = rank.coordinate[step.axis], rank.mesh.shape[step.axis]
        self.group = rank.group_names[step.axis] if step.kind != "local" else ""
        self.before, self.after = step.source.placements[step.axis], step.target.placements[step.axis]

    def run(self, local: torch.Tensor) -> torch.Tensor:
        if self.step.kind == "local" and 0 in (shape := self.step.target.local_shape(self.coordinate)):
            return local.new_zeros(shape)
        if isinstance(self.after, Partial):
            return torch.zeros_like(local) if self.after == SUM and self.me else local
        if self.size == 1:
            return local
        if self.step.kind == "local":
            return self._piece(local, self.me)
        if isinstance(self.before, Split):
            return self._exchange(local, self.before)
        assert isinstance(self.before, Partial)
        return self._reduce(local, self.before)

    def _peer(self, index: int) -> Coordinate:
        return (*self.coordinate[: self.step.axis], index, *self.coordinate[self.step.axis + 1 :])

    def _sent(self, sender: int, receiver: int, dim: int) -> Runs:
        """The indices of `dim` in what one coordinate sends another."""
        wanted = self.step.target.held(dim, self._peer(receiver))
        if isinstance(self.before, Split) and dim == self.before.dim:
            on_axis = wanted_by(receiver, self.after, dim, self.step.source.shape[dim])
            return ranges.intersect(wanted, suppliers(self.before.parts, receiver, on_axis)[sender])
        return wanted

    def _piece_shape(self, sender: int, receiver: int) -> list[int]:
        return [ranges.count(self._sent(sender, receiver, dim)) for dim in range(len(self.step.source.shape))]

    def _piece(self, local: torch.Tensor, receiver: int) -> torch.Tensor:
        for dim in sorted({placement.dim for placement in (self.before, self.after) if isinstance(placement, Split)}):
            held = self.step.source.held(dim, self.coordinate)
            local = take(local, dim, ranges.positions(self._sent(self.me, receiver, dim), held))
        return local

    def _is_even(self, layout: Layout, split: Split) -> bool:
        """Whether the group's shards have one shape and no overlaps, as NCCL's named collectives need."""
        shapes = {layout.local_shape(self._peer(peer)) for peer in range(self.size)}
        return len(shapes) == 1 and ranges.is_partition(split.parts, layout.shape[split.dim])

    def _exchange(self, local: torch.Tensor, split: Split) -> torch.Tensor:
        if isinstance(self.after, Replicate) and self._is_even(self.step.source, split):
            pieces = list(self._all_gather(local).unbind(0))
        else:
            pieces = self._all_to_all(local)
        return merge(pieces, [self._sent(peer, self.me, split.dim) for peer in range(self.size)], split.dim)

    def _reduce(self, local: torch.Tensor, partial: Partial) -> torch.Tensor:
        # The backends' max and min do not propagate NaN, so only sums are left to them.
        if partial == SUM and local.dtype in _NATIVE:
            if isinstance(self.after, Replicate):
                return _wait(collectives.all_reduce(local.contiguous(), "sum", self.group)) if local.numel() else local
            if isinstance(self.after, Split) and local.numel() and self._is_even(self.step.target, self.after):
                stacked = torch.cat([self._piece(local, peer).reshape(-1) for peer in range(self.size)])
                total = _wait(collectives.reduce_scatter_tensor(stacked, "sum", self.size, self.group))
                return total.view(self._piece_shape(self.me, self.me))
        terms = self._all_gather(local) if isinstance(self.after, Replicate) else torch.stack(self._all_to_all(local))
        return (
            terms.sum(0, dtype=local.dtype)
            if partial == SUM
            else terms.amax(0)
            if partial.op == "max"
            else terms.amin(0)
        )

    def _all_gather(self, local: torch.Tensor) -> torch.Tensor:
        if not local.numel():
            return local.new_zeros([self.size, *local.shape])
        gathered = _wait(collectives.all_gather_into_tensor(_to_wire(local), self.size, self.group))
        return _from_wire(gathered, local.dtype).view(self.size, *local.shape)

    def _all_to_all(self, local: torch.Tensor) -> list[torch.Tensor]:
        """The piece from each coordinate. Only overlaps travel, and a rank's own piece stays where it is."""
        outgoing = [self._piece(local, peer) for peer in range(self.size)]
        shapes = [self._piece_shape(peer, self.me) for peer in range(self.size)]
        sent = [0 if peer == self.me else piece.numel() for peer, piece in enumerate(outgoing)]
        received = [0 if peer == self.me else math.prod(shape) for peer, shape in enumerate(shapes)]
        flat = [piece.reshape(-1) for piece, numel in zip(outgoing, sent, strict=True) if numel]
        # A compiler may drop a collective on empty tensors, and the peers would then wait for this rank for ever.
        if not any(sent) or not any(received):
            flat.insert(sum(map(bool, sent[: self.me])), local.new_zeros(1))
            sent[self.me] = received[self.me] = 1
        packed = _to_wire(flat[0] if len(flat) == 1 else torch.cat(flat))
        scale = packed.numel() // sum(sent)
        wire = collectives.all_to_all_single(packed, _scaled(received, scale), _scaled(sent, scale), self.group)
        incoming = _from_wire(_wait(wire), local.dtype).split(received)
        return [outgoing[peer] if peer == self.me else incoming[peer].view(shapes[peer]) for peer in range(self.size)]


def _scaled(counts: Sequence[int], scale: int) -> list[int]:
    return [count * scale for count in counts]


def _wait(tensor: torch.Tensor) -> torch.Tensor:
    return collectives.wait_tensor(tensor)


def _to_wire(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.contiguous().view(-1)
    if flat.dtype in _NATIVE:
        return flat
    return (
        flat.to(torch.uint8)
        if flat.dtype == torch.bool
        else flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )


def _from_wire(flat: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return flat if dtype in _NATIVE else flat.to(dtype) if dtype == torch.bool else flat.view(dtype)
