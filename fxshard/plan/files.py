"""The JSON form of a plan. The dataclasses here and those of a `Report` are the format, so they change only with it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from fxshard.formats.documents import decode, encode, read_json, validating, write_whole
from fxshard.formats.layout_table import (
    LayoutRows,
    Numbering,
    Numbers,
    PlacementRows,
    dtype_name,
    dtype_named,
    layouts_in,
    pick,
    rows_of,
)
from fxshard.layout import Layout, Mesh
from fxshard.plan.contents import Contents, Entry, Stored
from fxshard.plan.graph_plan import Assignment
from fxshard.plan.report import Report
from fxshard.rules import Strategy

FORMAT_VERSION = 1
_MOST_BYTES = 64 << 20


@dataclass
class _Stored:
    dtype: str
    layout: int
    is_trained: bool
    alternative: tuple[int, float] | None


@dataclass
class _Assignment:
    inputs: Numbers
    outputs: Numbers
    strategies: tuple[tuple[Numbers, Numbers, float], ...]
    calls: Numbers
    recomputed: Numbers
    released: Numbers


@dataclass
class _Graph:
    fingerprint: str
    report: Report
    assignment: _Assignment | None
    alternatives: tuple[tuple[int, int, float], ...]


@dataclass
class _File:
    """Placements, layouts and strategies are listed once, and are elsewhere their positions in those lists."""

    mesh: tuple[tuple[str, int], ...]  # Not an object, whose keys a formatter may sort.
    parameters: dict[str, str]
    stored: dict[str, _Stored]
    graphs: tuple[_Graph, ...]
    layouts: LayoutRows
    placements: PlacementRows


def save(contents: Contents, path: str | os.PathLike[str]) -> None:
    layouts = Numbering()

    def assignment(own: Assignment) -> _Assignment:
        strategies = Numbering()
        calls = strategies.of(own.calls)
        listed = tuple((layouts.of(s.inputs), layouts.of(s.outputs), s.share) for s in strategies)
        savings = (tuple(sorted(numbers)) for numbers in (own.recomputed, own.released))
        return _Assignment(layouts.of(own.inputs), layouts.of(own.outputs), listed, calls, *savings)

    def graph(entry: Entry) -> _Graph:
        alternatives = tuple((at, layouts[layout], seconds) for at, (layout, seconds) in entry.alternatives.items())
        return _Graph(
            entry.fingerprint, entry.report, assignment(entry.assignment) if entry.assignment else None, alternatives
        )

    def stored(own: Stored) -> _Stored:
        alternative = own.alternative and (layouts[own.alternative[0]], own.alternative[1])
        return _Stored(dtype_name(own.dtype), layouts[own.layout], own.is_trained, alternative)

    file = _File(
        tuple(contents.mesh.axes.items()),
        contents.parameters,
        {name: stored(own) for name, own in contents.stored.items()},
        tuple(map(graph, contents.entries.values())),
        *rows_of(layouts),
    )
    write_whole(path, encode(file, FORMAT_VERSION))


def load(path: str | os.PathLike[str]) -> Contents:
    where, remedy = f"plan {os.fspath(path)!r}", "Save the plan again."
    stored = read_json(path, where, FORMAT_VERSION, _MOST_BYTES, remedy)
    with validating(where, "plan", remedy):
        return _contents(decode(_File, stored, ""))


def _contents(file: _File) -> Contents:
    mesh = Mesh.from_dict(dict(file.mesh))
    layouts = layouts_in(file.layouts, file.placements, mesh)

    def some(numbers: Numbers) -> tuple[Layout, ...]:
        return tuple(pick(layouts, number, "layout") for number in numbers)

    def assignment(own: _Assignment) -> Assignment:
        strategies = [Strategy(some(reads), some(makes), share) for reads, makes, share in own.strategies]
        calls = tuple(pick(strategies, number, "strategy") for number in own.calls)
        return Assignment(
            some(own.inputs), calls, some(own.outputs), frozenset(own.recomputed), frozenset(own.released)
        )

    def entry(graph: _Graph) -> Entry:
        alternatives = {at: (pick(layouts, n, "layout"), seconds) for at, n, seconds in graph.alternatives}
        return Entry(
            graph.report, graph.fingerprint, assignment(graph.assignment) if graph.assignment else None, alternatives
        )

    def stored(name: str, own: _Stored) -> Stored:
        dtype, layout = dtype_named(own.dtype), pick(layouts, own.layout, "layout")
        if not layout.is_complete:
            raise ValueError(f"stored[{name!r}] has a layout that leaves out elements")
        alternative = own.alternative and (pick(layouts, own.alternative[0], "layout"), own.alternative[1])
        return Stored(dtype, layout, own.is_trained, alternative)

    tensors = {name: stored(name, own) for name, own in file.stored.items()}
    return Contents(mesh, file.parameters, tensors, dict(enumerate(map(entry, file.graphs))))
