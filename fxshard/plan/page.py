"""A plan as one HTML page that needs nothing else."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2

from fxshard.layout import Layout, Mesh, Split
from fxshard.plan import text
from fxshard.plan.contents import Contents, StateSharding
from fxshard.plan.report import KINDS, Memory

_KIND_COLOURS = dict(
    zip(
        KINDS,
        ("#0072b2", "#56b4e9", "#999999", "#009e73", "#e69f00", "#cc79a7", "#f0e442", "#d55e00", "#8c6d31", "#cccccc"),
        strict=True,
    )
)
_SPAN_COLOURS = {"forward": ("#0072b2", "#56b4e9"), "backward": ("#009e73", "#66c9ad")}
_MOST_CELLS = 1024
_MOST_STRIPES = 64


@dataclass
class _Module:
    shard_bytes: int = 0
    children: dict[str, _Module] = field(default_factory=dict)
    tensors: list[tuple[str, StateSharding]] = field(default_factory=list)


def _tree(stored: dict[str, StateSharding]) -> _Module:
    root = _Module()
    for name, count, entry in text.merged(stored):
        *path, leaf = name.replace("..", "\N{EN DASH}").split(".")
        modules = list(itertools.accumulate(path, lambda m, part: m.children.setdefault(part, _Module()), initial=root))
        modules[-1].tensors.append((leaf, entry))
        for module in modules:
            module.shard_bytes += count * entry.shard_bytes
    return root


def _picture(layout: Layout, mesh: Mesh) -> dict[str, Any]:
    """Draws the ranks as cells, of one colour if they hold the same part, and the first rank's part."""
    axes = [axis for axis, placement in enumerate(layout.placements) if isinstance(placement, Split)]
    columns = mesh.shape[-1] * (mesh.shape[0] if mesh.ndim > 2 else 1)
    rows, parts, cells = mesh.size // columns, dict[tuple[int, ...], int](), []
    for rank, coordinate in enumerate(itertools.islice(mesh.coordinates(), _MOST_CELLS)):
        part = parts.setdefault(tuple(coordinate[axis] for axis in axes), len(parts))
        block, within = divmod(rank, rows * mesh.shape[-1])
        row, column = divmod(within, mesh.shape[-1])
        cells.append((block * (mesh.shape[-1] + 0.5) + column, row, round(210 + part * 137.5) % 360))
    split_first = sorted(range(len(layout.shape)), key=lambda dim: not layout.splits(dim))
    stripes = [
        [(a / layout.shape[dim], (b - a) / layout.shape[dim]) for a, b in layout.held(dim, (0,) * mesh.ndim)]
        for dim in sorted(split_first[:2])
    ]
    down, across, *_ = (spans[:_MOST_STRIPES] for spans in [*stripes, [(0.0, 1.0)], [(0.0, 1.0)]])
    width = max(x for x, _, _ in cells) + 1
    return {"cells": cells, "width": width, "height": rows, "blocks": list(itertools.product(down, across))[:256]}


def _chart(memory: Memory) -> list[tuple[str, str, str]]:
    """Returns each kind of memory, its colour, and its band in a box of 1000 by 100."""
    bands, lower = [], [0.0] * max(map(len, memory.timeline.values()), default=0)
    for kind, row in memory.timeline.items():
        upper = [low + 100 * nbytes / max(1, memory.peak_bytes) for low, nbytes in zip(lower, row, strict=False)]
        edges = [
            [f"{1000 * (index + end) / len(row):.1f},{100 - y:.1f}" for index, y in enumerate(side) for end in (0, 1)]
            for side in (upper, lower)
        ]
        bands.append((kind, _KIND_COLOURS.get(kind, "#777777"), " ".join(edges[0] + edges[1][::-1])))
        lower = upper
    return bands


def _colour(what: str) -> str:
    """Microbatches alternate in shade."""
    word, _, number = what.partition(" ")
    return _SPAN_COLOURS.get(word, ("#e69f00",) * 2)[number[-1:] in tuple("13579")]


def page_of(contents: Contents) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"bytes": text.format_bytes, "seconds": text.format_seconds, "colour": _colour}
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    layouts = dict.fromkeys(entry.layout for entry in contents.stored.values())
    return template.render(
        mesh=contents.mesh,
        tree=_tree(contents.stored),
        numbers={layout: number for number, layout in enumerate(layouts)},
        pictures=[_picture(layout, contents.mesh) for layout in layouts],
        other_meshes=contents.other_meshes,
        graphs=[(entry.report, entry.rivals, _chart(entry.report.memory)) for entry in contents.entries.values()],
        text=text,
    )
