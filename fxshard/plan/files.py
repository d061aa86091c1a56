"""Saves and loads a plan. `formats/plan.py` has the schema."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Hashable
from typing import Any

from fxshard.cost.timeline import Span
from fxshard.formats import plan as schema
from fxshard.formats.documents import read_json, write_whole
from fxshard.formats.layout_table import Numbering, dtype_name, dtype_named, layouts_in, pick, rows_of
from fxshard.formats.schema import Numbers, validating
from fxshard.layout import Layout, Mesh
from fxshard.plan.contents import Contents, Entry, StateSharding
from fxshard.plan.graph_plan import SAVINGS, Assignment, Fallback, Staging
from fxshard.plan.report import Exchange, Memory, Report, Rival, Stage, Times
from fxshard.rules import Strategy


def save(contents: Contents, path: str | os.PathLike[str], write: Callable[[Any, bytes], None] = write_whole) -> None:
    layouts = Numbering()

    def assignment_row(assignment: Assignment) -> schema.AssignmentRow:
        strategies = Numbering()
        calls = strategies.of(assignment.calls)
        return schema.AssignmentRow(
            strategies=tuple((layouts.of(each.inputs), layouts.of(each.outputs), each.share) for each in strategies),
            inputs=layouts.of(assignment.inputs),
            outputs=layouts.of(assignment.outputs),
            calls=calls,
            **{name: tuple(sorted(getattr(assignment, name))) for name in SAVINGS},
        )

    def rival_rows(rivals: tuple[Rival, ...]) -> tuple[schema.RivalRow, ...]:
        return tuple(schema.RivalRow(**vars(rival)) for rival in rivals)

    def graph_row(entry: Entry) -> schema.GraphRow:
        alternatives = entry.alternatives.items()
        return schema.GraphRow(
            alternatives=tuple((root, layouts[layout], seconds) for root, (layout, seconds) in alternatives),
            fingerprint=entry.fingerprint,
            report=schema.ReportRow.model_validate(entry.report, from_attributes=True),
            assignment=assignment_row(entry.assignment) if entry.assignment else None,
            staging=schema.StagingRow(**vars(entry.staging)) if entry.staging else None,
            rivals=rival_rows(entry.rivals),
        )

    def stored_row(stored: StateSharding) -> schema.StoredRow:
        return schema.StoredRow(
            alternative=stored.alternative and (layouts[stored.alternative[0]], stored.alternative[1]),
            dtype=dtype_name(stored.dtype),
            layout=layouts[stored.layout],
            is_trained=stored.is_trained,
            is_offloaded=stored.is_offloaded,
            is_state_offloaded=stored.is_state_offloaded,
        )

    file = schema.PlanFile(
        mesh=tuple(contents.mesh.axes.items()),
        parameters=contents.parameters,
        stored={name: stored_row(stored) for name, stored in contents.stored.items()},
        graphs=tuple(map(graph_row, contents.entries.values())),
        other_meshes=rival_rows(contents.other_meshes),
        **rows_of(layouts),
    )
    write(path, file.encode(schema.VERSION))


def load(path: str | os.PathLike[str]) -> Contents:
    where, remedy = f"plan {os.fspath(path)!r}", "Save the plan again."
    stored = read_json(path, where, schema.VERSION, schema.MOST_BYTES, remedy)
    with validating(where, "plan", remedy):
        return _contents(schema.migrated(stored))


def _report(row: schema.ReportRow) -> Report:
    return dataclasses.replace(
        Report(**dict(row)),
        exchanges=tuple(Exchange(**dict(exchange)) for exchange in row.exchanges),
        fallbacks=tuple(Fallback(**dict(fallback)) for fallback in row.fallbacks),
        memory=Memory(**dict(row.memory)),
        times=Times(**dict(row.times)),
        lanes={name: tuple(map(Span._make, spans)) for name, spans in row.lanes.items()},
        stages=tuple(Stage(**dict(stage)) for stage in row.stages),
    )


def _rivals(rows: tuple[schema.RivalRow, ...]) -> tuple[Rival, ...]:
    return tuple(Rival(**dict(row)) for row in rows)


def _contents(file: schema.PlanFile) -> Contents:
    mesh = Mesh.from_dict(dict(file.mesh))
    layouts = layouts_in(file.layouts, file.placements, mesh)

    def layout(number: int) -> Layout:
        return pick(layouts, number, "layout")

    def some(numbers: Numbers) -> tuple[Layout, ...]:
        return tuple(map(layout, numbers))

    def assignment(row: schema.AssignmentRow) -> Assignment:
        strategies = [Strategy(some(reads), some(makes), share) for reads, makes, share in row.strategies]
        calls = tuple(pick(strategies, number, "strategy") for number in row.calls)
        savings: dict[str, Any] = {name: frozenset(getattr(row, name)) for name in SAVINGS}
        return Assignment(some(row.inputs), calls, some(row.outputs), **savings)

    def entry(row: schema.GraphRow) -> Entry:
        alternatives = {root: (layout(number), seconds) for root, number, seconds in row.alternatives}
        chosen = assignment(row.assignment) if row.assignment else None
        staging = Staging(**dict(row.staging)) if row.staging else None
        return Entry(_report(row.report), row.fingerprint, chosen, alternatives, staging, _rivals(row.rivals))

    def stored(name: str, row: schema.StoredRow) -> StateSharding:
        if not layout(row.layout).is_complete:
            raise ValueError(f"stored[{name!r}] has a layout that leaves out elements")
        alternative = row.alternative and (layout(row.alternative[0]), row.alternative[1])
        return StateSharding(
            dtype_named(row.dtype),
            layout(row.layout),
            row.is_trained,
            alternative,
            row.is_offloaded,
            row.is_state_offloaded,
        )

    tensors = {name: stored(name, row) for name, row in file.stored.items()}
    entries: dict[Hashable, Entry] = dict(enumerate(map(entry, file.graphs)))
    return Contents(mesh, file.parameters, tensors, entries, _rivals(file.other_meshes))
