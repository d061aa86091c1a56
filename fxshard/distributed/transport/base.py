"""What carries the collectives of one process group. The plain transport leaves them to that group's own backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxshard._torch.operators import collectives


class Thresholds(NamedTuple):
    """The sizes at which symmetric memory is faster than NCCL. The last two are for a collective with its product."""

    most_one_shot_bytes: int = 0
    least_gathered_bytes: float = math.inf
    least_scattered_bytes: float = math.inf

    @property
    def fuses_products(self) -> bool:
        return min(self.least_gathered_bytes, self.least_scattered_bytes) < math.inf


class Transport:
    """Each method starts a collective, whose result is valid once `wait_tensor` has returned for it.

    Whichever way a subclass sends something, it must choose by what is the same on all ranks.
    """

    name, thresholds = "the process group", Thresholds()

    def __init__(self, group_name: str) -> None:
        self.group_name = group_name

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce.default(tensor, "sum", self.group_name)

    def all_reduce_(self, tensor: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce_.default(tensor, "sum", self.group_name)

    def reduce_scatter(self, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
        return collectives.reduce_scatter_tensor.default(tensor, "sum", ranks, self.group_name)

    def all_gather(self, tensor: torch.Tensor, ranks: int) -> torch.Tensor:
        return collectives.all_gather_into_tensor.default(tensor, ranks, self.group_name)

    def all_to_all(self, tensor: torch.Tensor, received: Sequence[int], sent: Sequence[int]) -> torch.Tensor:
        """Exchanges rows with all peers. `received` and `sent` count the rows for each."""
        return collectives.all_to_all_single.default(tensor, received, sent, self.group_name)

    def sent_bytes(self) -> int:
        """Returns the bytes sent so far, other than through the process group."""
        return 0
