"""A plan as text for a terminal."""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from fxshard.formats.units import counted, format_bytes, format_seconds
from fxshard.layout.stages import fullest_bytes
from fxshard.plan.contents import Contents, StateSharding
from fxshard.plan.report import HOST_LANES, Report, Rival

_MOST_EXCHANGES = 24


def lines_of(contents: Contents) -> Iterator[str]:
    yield f"fxshard plan on mesh {contents.mesh}"
    described = [
        (number, entry) for number, entry in enumerate(contents.entries.values(), start=1) if entry.report.scheme
    ]
    for number, entry in described:
        yield f"{f'Graph {number}' if len(contents.entries) > 1 else 'Scheme'}: {entry.report.scheme}"
        yield f"  {step_sentence(entry.report)}"
        if entry.rivals:
            yield f"  Beside it: {rivals_sentence(entry.rivals, entry.report.step_seconds)}"
    if contents.other_meshes:
        seconds = sum(entry.report.step_seconds for entry in contents.entries.values())
        yield f"Other meshes: {rivals_sentence(contents.other_meshes, seconds)}"
    if entries := contents.stored.values():
        whole = sum(math.prod(entry.layout.shape) * entry.dtype.itemsize for entry in entries)
        held = fullest_bytes((entry.layout, entry.shard_bytes) for entry in entries)
        yield f"\nStored: {format_bytes(round(held))} per rank, of {format_bytes(whole)}"
        rows = merged(contents.stored)
        yield from table((name, e.layout.describe(contents.mesh, e.dtype), place_of(e)) for name, _, e in rows)
    for number, entry in enumerate(contents.entries.values(), start=1):
        yield from _graph_lines(number, entry.report)


def _graph_lines(number: int, report: Report) -> Iterator[str]:
    work = f", {100 * report.rank_flops / report.flops:.3g}% of the FLOPs" if report.flops else ""
    sent = f"{format_bytes(report.comm_bytes)} sent per rank in {counted(report.collectives, 'collective')}"
    yield f"\nGraph {number}: {sent}{work}"
    largest = sorted(report.exchanges, key=lambda row: -row.comm_bytes)
    yield from table(
        (
            row.phase,
            f"{row.count} x {row.kind}({row.axis})",
            row.what,
            format_bytes(row.comm_bytes),
            "sent directly" * row.is_direct,
            row.modules,
        )
        for row in report.exchanges
        if row in largest[:_MOST_EXCHANGES]
    )
    if rest := largest[_MOST_EXCHANGES:]:
        yield f"  and {counted(len(rest), 'smaller kind')}, {format_bytes(sum(row.comm_bytes for row in rest))} in all"
    yield from table(
        (
            f"stage {number}",
            f"{format_bytes(stage.weight_bytes)} of weights",
            f"busy for {format_seconds(stage.busy_seconds)}",
            f"peak {format_bytes(stage.peak_bytes)}",
            stage.modules,
        )
        for number, stage in enumerate(report.stages)
    )
    if report.memory.peak_bytes:
        yield f"  Predicted: {format_seconds(report.step_seconds)} a step. {search_sentence(report)}"
        yield f"  Peak: {format_bytes(report.memory.peak_bytes)} per rank"
        yield from (f"  {format_bytes(nbytes):>12}  {kind}" for kind, nbytes in report.memory.at_peak.items())
    if report.memory.on_host:
        yield f"  On the host: {format_bytes(sum(report.memory.on_host.values()))} per rank"
        yield from (f"  {format_bytes(nbytes):>12}  {kind}" for kind, nbytes in report.memory.on_host.items())
        yield f"  {host_link_sentence(report)}"
    yield "  Fallbacks:" if report.fallbacks else "  Fallbacks: none"
    yield from (f"    {line}" for line in fallback_lines(report))


def place_of(stored: StateSharding) -> str:
    return "on the host" if stored.is_offloaded else "optimizer state on the host" * stored.is_state_offloaded


def host_link_sentence(report: Report) -> str:
    fetching, evicting = (
        format_seconds(sum(span.stop - span.start for span in report.lanes.get(lane, ()))) for lane in HOST_LANES
    )
    return f"Beside the optimizer's copies, the host link fetches for {fetching} and evicts for {evicting} a step."


def step_parts(report: Report) -> dict[str, float]:
    times = report.times
    parts = {"compute": times.compute_seconds, "exposed communication": times.exposed_seconds}
    return parts | ({"bubbles": times.bubble_seconds} if report.stages else {}) | {"optimizer": times.optimizer_seconds}


def step_sentence(report: Report) -> str:
    parts = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in step_parts(report).items())
    return f"Predicted step of {format_seconds(report.step_seconds)}: {parts}"


def verdict(rival: Rival, step_seconds: float) -> str:
    if not rival.fits:
        return f"does not fit ({format_bytes(rival.peak_bytes)})"
    if rival.step_seconds is None:
        return "not searched"
    return f"{rival.step_seconds / step_seconds if step_seconds else 1:.2f}\N{MULTIPLICATION SIGN} the time"


def rivals_sentence(rivals: Iterable[Rival], step_seconds: float) -> str:
    return "; ".join(f"{rival.name} {verdict(rival, step_seconds)}" for rival in rivals)


def search_sentence(report: Report) -> str:
    rivals = "any plan" if report.is_joint else "any plan that differs on one axis"
    again = f" Backward repeats {counted(report.recomputed_calls, 'op')} to save memory." * bool(
        report.recomputed_calls
    )
    return f"Gap to {rivals}: at most {report.gap:.1%}.{again}"


def fallback_lines(report: Report) -> Iterator[str]:
    for item, count in collections.Counter(report.fallbacks).items():
        sizes = f"tensors up to {format_bytes(item.tensor_bytes)}, {format_bytes(count * item.comm_bytes)} sent"
        yield f"{count} x {item.op}: {item.reason} ({sizes}) {item.source}".rstrip()


def merged(stored: Mapping[str, StateSharding]) -> list[tuple[str, int, StateSharding]]:
    """Lists `layers.0.w` to `layers.29.w` as `layers.{0..29}.w`, with their count, where they are laid out alike."""
    groups: dict[tuple[str, str, StateSharding], tuple[list[int], StateSharding]] = {}
    for name, entry in stored.items():
        match, kind = (
            re.fullmatch(r"(|.*?\.)(0|[1-9]\d{0,8})(\..*)", name),
            dataclasses.replace(entry, alternative=None),
        )
        numbers, _ = groups.setdefault((match[1], match[3], kind) if match else (name, "", kind), ([], entry))
        numbers += [int(match[2])] if match else []
    return [
        (head + _number_set(numbers) + tail, len(numbers) or 1, entry)
        for (head, tail, _), (numbers, entry) in groups.items()
    ]


def _number_set(numbers: list[int]) -> str:
    if len(numbers) <= 2 or numbers != list(range(numbers[0], numbers[-1] + 1)):
        text = ",".join(map(str, numbers))
        return f"{{{text}}}" if len(numbers) > 1 else text
    return f"{{{numbers[0]}..{numbers[-1]}}}"


def table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
