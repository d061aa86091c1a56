"""Gives each weight a stage, for a model that runs as several graphs, none of which could even the stages out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Mapping

from fxshard.layout import Mesh
from fxshard.planner.pipeline.cuts import WEIGHT_SLACK


def homes_of(nbytes: Mapping[str, int], read: Collection[str], axis: str | None, mesh: Mesh) -> dict[str, int]:
    """Returns the stages of the weights that a graph reads, or nothing if those are most of the model.

    `nbytes` lists all weights in the model's order. It is cut between the outermost modules that keep stages even.
    """
    names, totals = list(nbytes), [0, *itertools.accumulate(nbytes.values())]
    stages = mesh.axes.get(axis or "", 1)
    if stages == 1 or not read or 2 * sum(map(nbytes.__getitem__, read)) > totals[-1]:
        return {}
    share = totals[-1] / stages
    depths = [0, *itertools.starmap(_shared_depth, itertools.pairwise(names)), 0]

    def start_of(stage: int) -> int:
        errors = [abs(total - stage * share) for total in totals]
        return min(range(len(totals)), key=lambda at: (max(errors[at], WEIGHT_SLACK * share), depths[at], errors[at]))

    starts = sorted(map(start_of, range(1, stages)))
    return {name: bisect.bisect_right(starts, place) for place, name in enumerate(names) if name in read}


def _shared_depth(first: str, second: str) -> int:
    """Returns how many modules contain both weights."""
    pairs = zip(first.split(".")[:-1], second.split(".")[:-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
