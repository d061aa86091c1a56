"""Calls the compiled parts of one pass, one after the other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxshard.distributed.stopwatch import Stopwatch
from fxshard.ir.sizes import Sizes

Compiled = Callable[[list[Any]], Sequence[torch.Tensor]]  # It empties its list, so that inputs are freed on the way.


class PartCall(NamedTuple):
    """One call. Slots hold the inputs of the pass, then the sizes that follow from those, then each call's results."""

    part: int
    reads: tuple[int, ...]
    frees: tuple[int, ...]


class Wiring(NamedTuple):
    links: tuple[PartCall, ...]
    results: tuple[int, ...]
    formulas: tuple[Any, ...] = ()
    symbols: int = 0  # How many of the last inputs are the sizes that the formulas take.


def chained(parts: Sequence[Compiled], wiring: Wiring | None) -> Compiled:
    if wiring is None:
        return parts[0]
    links = [(link.part, parts[link.part], link.reads, link.frees) for link in wiring.links]
    derived = functools.lru_cache(256)(lambda *numbers: Sizes(numbers).of(wiring.formulas))

    def run(inputs: list[Any]) -> list[torch.Tensor]:
        slots = [*inputs, *derived(*inputs[len(inputs) - wiring.symbols :])]
        inputs.clear()
        watch = Stopwatch.current
        for number, part, reads, frees in links:
            arguments = [slots[slot] for slot in reads]
            for slot in frees:
                slots[slot] = None
            slots += part(arguments) if watch is None else watch.time("part", number, part, arguments)
        return [slots[slot] for slot in wiring.results]

    return run
