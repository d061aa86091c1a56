"""The schema of a saved plan, and the migration of older ones."""

from __future__ import annotations

from typing import Any

from pydantic import Field, StrictBool

from fxshard.formats.layout_table import LayoutRows, PlacementRows
from fxshard.formats.schema import Numbers, Schema, Whole

VERSION = 5
MOST_BYTES = 64 << 20


class StoredRow(Schema):
    dtype: str
    layout: Whole
    is_trained: StrictBool
    alternative: tuple[Whole, float] | None
    is_offloaded: StrictBool = False
    is_state_offloaded: StrictBool = False


class AssignmentRow(Schema):
    inputs: Numbers
    outputs: Numbers
    strategies: tuple[tuple[Numbers, Numbers, float], ...]
    calls: Numbers  # A strategy for each call, with those of a subgraph listed in its place for each call of it.
    recomputed: Numbers
    released: Numbers
    offloaded: Numbers = ()
    offloaded_state: Numbers = ()


class ExchangeRow(Schema):
    phase: str
    count: Whole
    kind: str
    axis: str
    what: str
    comm_bytes: Whole
    is_direct: StrictBool
    modules: str = ""


class FallbackRow(Schema):
    op: str
    reason: str
    comm_bytes: Whole
    tensor_bytes: Whole
    source: str


class MemoryRow(Schema):
    peak_bytes: Whole
    at_peak: dict[str, Whole]
    holders: tuple[tuple[str, Whole], ...]
    timeline: dict[str, Numbers]
    backward_from: float
    on_host: dict[str, Whole] = Field(default_factory=dict)


class TimesRow(Schema):
    compute_seconds: float = 0.0
    exposed_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    bubble_seconds: float = 0.0


class StageRow(Schema):
    modules: str
    weight_bytes: Whole
    busy_seconds: float
    peak_bytes: Whole


class RivalRow(Schema):
    name: str
    step_seconds: float | None
    peak_bytes: Whole
    fits: StrictBool


class StagingRow(Schema):
    axis: Whole | None
    microbatches: Whole
    batch_dim: Whole
    chunks: Numbers
    splits_backward: StrictBool = False


class ReportRow(Schema):
    comm_bytes: Whole
    collectives: Whole
    step_seconds: float
    flops: float
    rank_flops: float
    recomputed_calls: Whole
    gap: float
    is_joint: StrictBool
    exchanges: tuple[ExchangeRow, ...]
    fallbacks: tuple[FallbackRow, ...]
    memory: MemoryRow
    timings: dict[str, float]
    scheme: str = ""
    times: TimesRow = Field(default_factory=TimesRow)
    lanes: dict[str, tuple[tuple[float, float, str], ...]] = Field(default_factory=dict)
    stages: tuple[StageRow, ...] = ()


class GraphRow(Schema):
    fingerprint: str
    report: ReportRow
    assignment: AssignmentRow | None
    alternatives: tuple[tuple[Whole, Whole, float], ...]
    staging: StagingRow | None = None
    rivals: tuple[RivalRow, ...] = ()


class PlanFile(Schema):
    """Placements, layouts and strategies are listed once, and are elsewhere their positions in those lists."""

    mesh: tuple[tuple[str, Whole], ...]  # Not an object, whose keys a formatter may sort.
    parameters: dict[str, str]
    stored: dict[str, StoredRow]
    graphs: tuple[GraphRow, ...]
    layouts: LayoutRows
    placements: PlacementRows
    other_meshes: tuple[RivalRow, ...] = ()


def migrated(stored: dict[str, Any]) -> PlanFile:
    """Returns a file of any version as one of the current version. Later versions added only keys with defaults.

    Version 1, and later files without `"finds_blocks": true`, number the calls of graphs that were traced another way.
    Such graphs keep their reports but lose their fingerprints, so a job solves them again around the stored layouts.
    """
    file = PlanFile.decode({key: value for key, value in stored.items() if key != "finds_blocks"})
    if stored["version"] >= 4 or stored.get("finds_blocks") is True:
        return file
    graphs = tuple(graph.model_copy(update={"fingerprint": ""}) for graph in file.graphs)
    return file.model_copy(update={"graphs": graphs})
