"""Finds decisions that stand alike in repeated blocks, from the graph's structure alone."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from fxshard.solver.space import Decision, Option

_RADIUS = 12


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def group_repeats(decisions: Sequence[Decision], offered: Sequence[tuple[Option, ...]]) -> list[int]:
    """A group number for each decision. A group has the same options, and looks alike out to `_RADIUS` edges."""
    makers = {value: (at, slot) for at, decision in enumerate(decisions) for slot, value in enumerate(decision.makes)}
    sources = [[makers[value] for value in decision.reads] for decision in decisions]
    readers: list[list[tuple[int, int, int]]] = [[] for _ in decisions]
    for reader, own in enumerate(sources):
        for position, (maker, slot) in enumerate(own):
            readers[maker].append((reader, position, slot))
    groups = _numbered(map(id, offered))
    for _ in range(_RADIUS):
        groups = _numbered(
            [
                (
                    group,
                    tuple((groups[maker], slot) for maker, slot in sources[at]),
                    frozenset((groups[reader], position, slot) for reader, position, slot in readers[at]),
                )
                for at, group in enumerate(groups)
            ]
        )
    return groups
