"""Finds the nodes that stand alike in repeated blocks, from the graph's structure alone."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np

_LEAST_RADIUS, _MOST_RADIUS = 4, 12


def numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return numbers ^ (numbers >> np.uint64(29))


def group_repeats(kinds: Sequence[int], reads: Sequence[tuple[int, int, int, int]], enough: int) -> list[int]:
    """Returns a group for each node. A group's nodes are of one kind, and look alike out to some number of edges.

    That number grows while there are no more than `enough` groups.

    Each of `reads` is a maker, the slot of its result, a reader and the position of its argument.
    """
    makers, slots, readers, positions = np.array(reads, dtype=np.int64).reshape(-1, 4).T
    ports = _scrambled((slots * (1 << 24) + positions + 1).astype(np.uint64))
    colours = np.array(kinds, dtype=np.uint64)
    for radius in range(_MOST_RADIUS):
        finer = _scrambled(colours + np.uint64(1))
        np.add.at(finer, readers, _scrambled(colours[makers] + ports))
        np.add.at(finer, makers, _scrambled(colours[readers] - ports))
        if radius >= _LEAST_RADIUS and len(np.unique(finer)) > enough:
            break
        colours = finer
    return numbered(zip(kinds, colours.tolist(), strict=True))


def group_copies(
    groups: Sequence[int],
    kinds: Sequence[int],
    reads: Sequence[tuple[int, int, int, int]],
    blocks: Sequence[int | None],
    ends: Collection[int],
) -> list[int]:
    """Returns `groups`, changed so that all copies of a subgraph are decided alike, the first and the last too.

    They can then share their code. Copies stay apart if their `ends`, the graph's inputs and outputs, are pinned apart.
    """
    neighbours = collections.defaultdict(list)
    for maker, slot, reader, position in reads:
        neighbours[maker].append((reader, slot, position, True))
        neighbours[reader].append((maker, slot, position, False))
    members = collections.defaultdict(list)
    for node, block in enumerate(blocks):
        members[block].append(node)
    members.pop(None, None)
    classes = numbered(
        tuple((kinds[node], *(kinds[other] for other, *_ in neighbours[node] if other in ends)) for node in nodes)
        for nodes in members.values()
    )
    keys: list[Hashable] = list(groups)
    for number, nodes in zip(classes, members.values(), strict=True):
        for place, node in enumerate(nodes):
            keys[node] = number, place
    for end in ends:
        if neighbours[end] and all(blocks[other] is not None for other, *_ in neighbours[end]):
            keys[end] = kinds[end], tuple((keys[other], *port) for other, *port in neighbours[end])
    return numbered(keys)
