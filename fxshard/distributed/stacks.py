"""The pieces of a step as one tensor with a row for each peer, so that the code for it does not grow with the axis.

Rows are padded to one length where the last shards are short.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from fxshard.distributed.pieces import Chunking, Pieces
from fxshard.layout import SOFTMAX, SUM, Partial, Split, ranges

MANY_PEERS = 8  # Up to here a slice for each peer is no slower, and sends no padding.


class Stack:
    def __init__(self, pieces: Pieces, cut: Chunking | None, joined: Chunking | None) -> None:
        """`cut` is how the local tensor is divided among the peers, and `joined` how their pieces make the result."""
        self._pieces, self._cut, self._joined, self._ranks = pieces, cut, joined, pieces.step.ranks
        self._result_shape = pieces.step.target.local_shape(pieces.coordinate)
        self._row_shape = list(pieces.local.shape)
        if cut:
            self._row_shape[cut.dim] = -(-pieces.local.shape[cut.dim] // self._ranks)
        if joined:
            self._row_shape[joined.dim] = -(-self._result_shape[joined.dim] // self._ranks)
        self.row_length = math.prod(self._row_shape)

    @staticmethod
    def of(pieces: Pieces) -> Stack | None:
        """Returns None unless the pieces are regular and the sizes fixed. All peers come to the same answer."""
        step, before, after = pieces.step, pieces.before, pieces.after
        is_fixed = all(isinstance(size, int) for size in step.source.shape)
        if step.ranks <= MANY_PEERS or step.is_shift or before == SOFTMAX or not is_fixed:
            return None
        cut = pieces.chunking_of(after, step.source) if isinstance(after, Split) else None
        joined = pieces.chunking_of(before, step.target) if isinstance(before, Split) else None
        for placement, chunking in ((after, cut), (before, joined)):
            if isinstance(placement, Split) and (chunking is None or _is_sparse(placement)):
                return None
        stack = Stack(pieces, cut, joined)
        return stack if stack.row_length else None

    def outgoing(self) -> torch.Tensor:
        """Returns a row for each peer, or a single row if all peers get the same."""
        local, cut = self._pieces.local, self._cut
        if self._joined:
            local = _padded(local, self._joined.dim, self._row_shape[self._joined.dim])
        if cut is None:
            return local.reshape(1, -1)
        local = _padded(local, cut.dim, self._row_shape[cut.dim] * self._ranks)
        return local.unflatten(cut.dim, (cut.stripes, self._ranks, -1)).movedim(cut.dim + 1, 0).reshape(self._ranks, -1)

    def combine(self, rows: torch.Tensor) -> torch.Tensor:
        """Combines a row of each peer, or the one row that the collective has made of those, into the result."""
        stacked, before = rows.reshape(len(rows), *self._row_shape), self._pieces.before
        if self._joined:
            dim, stripes = self._joined
            result = stacked.unflatten(dim + 1, (stripes, -1)).movedim(0, dim + 1).flatten(dim, dim + 2)
        elif len(rows) == 1:
            result = stacked[0]
        else:
            assert isinstance(before, Partial)
            reduce = torch.sum if before == SUM else torch.amax if before.op == "max" else torch.amin
            result = reduce(stacked, 0).to(rows.dtype)
        for dim, size in enumerate(self._result_shape):
            result = result if result.shape[dim] == size else result.narrow(dim, 0, size)
        return result


def _is_sparse(split: Split) -> bool:
    """Returns whether a split is so uneven that padding would be most of what is sent."""
    total, largest, *_ = ranges.extent(split.parts)
    return largest * len(split.parts) > 2 * total


def _padded(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    lacking = size - tensor.shape[dim]
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, lacking]) if lacking else tensor
