"""What a pass does, in order: calls, and the steps and collectives between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxshard.layout import Collective, Layout, Step
from fxshard.rules import Strategy

Numbered = tuple[int, Layout]  # A value, by its number, in one of its layouts.


@dataclass(frozen=True)
class Transfer:
    """One step of one value."""

    value: int
    dtype: torch.dtype  # In which it travels.
    step: Step


@dataclass(frozen=True, eq=False)
class Bucket:
    """Transfers along one axis and of one dtype that share a collective."""

    collective: Collective
    transfers: tuple[Transfer, ...]

    def sent_bytes(self, transfer: Transfer) -> float:
        return transfer.step.sent_by(self.collective) * transfer.dtype.itemsize

    @property
    def comm_bytes(self) -> int:
        return round(sum(map(self.sent_bytes, self.transfers)))


class Rerun(NamedTuple):
    """A call once more, in other layouts."""

    number: int
    strategy: Strategy


class Start(NamedTuple):
    bucket: Bucket


class Finish(NamedTuple):
    bucket: Bucket


class HostCopies(NamedTuple):
    """A stop between two actions, which awaits the copies that the stop before it started, and then starts its own."""

    position: int  # How many actions precede it.
    fetches: tuple[Numbered, ...]  # To the device.
    evictions: tuple[Numbered, ...]  # To the host.


# A call, by its number if it runs as assigned. Or a step that sends nothing, or half of a collective.
Action = int | Rerun | Transfer | Start | Finish
