"""Gets the plan for one graph: from a saved plan, from the disk cache, or from the solver."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fxshard.cost.flow import Flow
from fxshard.cost.model import CostModel
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.cache import cache_folder, is_private, note_use, prune, source_digest, write_entry
from fxshard.formats.units import format_bytes
from fxshard.ir.fingerprint import fingerprint as graph_fingerprint
from fxshard.ir.garbage import collecting_seldom
from fxshard.ir.graph import PLAIN_BYTES, Graph
from fxshard.job import warn_once
from fxshard.layout import REPLICATE, Mesh
from fxshard.options import Options
from fxshard.plan import Assignment, Fallback, GraphPlan, files
from fxshard.plan.contents import Contents, Entry
from fxshard.plan.graph_plan import Staging
from fxshard.plan.report import Memory, Report
from fxshard.planner.assembly import assemble
from fxshard.planner.deferring import defer_sums
from fxshard.planner.memory import ACTIVATIONS, ALLOWANCES, OFFLOADABLE, OPTIMIZER_STATE, Footprint
from fxshard.planner.pipeline.assembly import Assembled
from fxshard.planner.pipeline.posing import checked_staging, inner_boundary, is_settled_on, staged_problem
from fxshard.planner.pipeline.reporting import report_on_pipeline
from fxshard.planner.pipeline.search import microbatches_to_fit, search_pipeline, stage_axes
from fxshard.planner.problem import Problem
from fxshard.planner.progress import Progress
from fxshard.planner.reporting import report_on
from fxshard.planner.solver import Boundary, MemoryConstrainedSearch
from fxshard.rules import analyse
from fxshard.rules.strategies import is_offered

_log = logging.getLogger("fxshard")
_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE = 2e-4, 0.05


def plan_graph(problem: Problem, options: Options, saved: Contents | None) -> Entry:
    """Returns the plan for a graph that is to run. It raises or warns if that does not fit."""
    entry = find_entry(problem, options, saved)
    if entry.staging is not None:
        _warn_of_unstaged(problem, entry.staging)
    _check_memory(entry.report.memory, problem, options)
    return entry


@collecting_seldom()
def find_entry(problem: Problem, options: Options, saved: Contents | None) -> Entry:
    started, fingerprint = time.perf_counter(), graph_fingerprint(problem.graph)
    axes, is_cached = stage_axes(problem, options), options.solver == "ilp" and problem.costs.mesh.size > 1
    path = _cache_path(problem, fingerprint, options) if is_cached else None
    if (entry := _reused(problem, fingerprint, saved)) is None and saved is not None and saved.has_graphs:
        _log.warning(
            "The saved plan has nothing that suits the graph %s, which is solved around its stored layouts.",
            fingerprint[:6],
        )
    entry = entry or _reused(problem, fingerprint, _cached(path))
    searching = 0.0
    if entry is None:
        began, progress = time.perf_counter(), Progress(options.time_limit)
        entry, assembling = _searched(problem, axes, options, progress)
        searching, entry.fingerprint = time.perf_counter() - began - assembling, fingerprint
        if not progress.seconds_left and problem.costs.mesh.size > 1:
            _log.warning("The search reached time_limit, so the plan may be slow or leave the model whole. Raise it.")
        elif path is not None and not progress.is_cut_short:
            _store(Contents(problem.costs.mesh, entries={0: entry}), path)
    entry.report.timings.update(solve=searching, lower=time.perf_counter() - started - searching)
    return entry


def _searched(
    problem: Problem, axes: Sequence[int | None], options: Options, progress: Progress
) -> tuple[Entry, float]:
    """Returns the fastest plan that fits, with stages along `axes` or without, and the seconds spent on assembling."""
    entries, assembling = [], 0.0
    is_optional = options.pipeline == "auto" and None not in axes and not any(is_settled_on(problem, at) for at in axes)
    if not axes or is_optional:
        search = MemoryConstrainedSearch(problem.graph, problem.boundary, problem.costs, problem.budget, progress)
        result = search.find(options.solver, options.seed)
        report = report_on(problem, result.assignment, result.plan, result.footprint)
        entries.append(Entry(report, "", result.assignment, result.plan.alternatives, plan=result.plan))
        assembling += search.assembly_seconds
        if (count := _microbatches_to_try(problem, options, search, report.memory)) > 1:
            options, axes = dataclasses.replace(options, microbatches=count), [None]
    for axis in axes:
        done, result, seconds = search_pipeline(problem, axis, options, progress)
        entries.append(
            Entry(report_on_pipeline(done), "", result.assignment, staging=done.staged.staging, plan=done.plan)
        )
        assembling += seconds
    limit = problem.budget.limit_bytes or math.inf
    return min(entries, key=lambda e: (max(limit, _needed_bytes(e.report.memory)), e.report.step_seconds)), assembling


def _microbatches_to_try(problem: Problem, options: Options, search: MemoryConstrainedSearch, best: Memory) -> int:
    """Returns how many microbatches might meet a memory limit in less time than the best plan without any."""
    budget, unlimited = problem.budget, search.unlimited
    is_open = options.microbatches == "auto" and options.pipeline is None and options.solver == "ilp"
    if not (is_open and unlimited and budget.aim_bytes and search.progress.seconds_left):
        return 1
    is_refused = _needed_bytes(best) > (budget.limit_bytes or 0)
    is_bound = budget.is_asked_for and not budget.has_cuda_graphs and unlimited.footprint.peak_bytes > budget.aim_bytes
    return microbatches_to_fit(problem, unlimited.footprint, is_refused) if is_refused or is_bound else 1


def sendable(entry: Entry | None) -> Entry | None:
    """Returns an entry as other ranks can take it. A pipeline holds the graph's own values, so they rebuild that."""
    return dataclasses.replace(entry, plan=None) if entry and entry.staging else entry


def plan_from(problem: Problem, entry: Entry, defers_sums: bool) -> GraphPlan:
    """Returns the plan that follows from an entry's decisions. `defers_sums` asks for its form under `no_sync`."""
    assignment, trained = entry.assignment, problem.boundary.trained
    assert assignment is not None
    if entry.plan is not None and not (defers_sums and trained):
        return entry.plan
    if entry.staging is None:
        return assemble(problem.graph, defer_sums(problem.graph, assignment, trained), problem.costs, trained)
    staged = staged_problem(problem, entry.staging)
    return Assembled(staged, defer_sums(staged.graph, assignment, trained) if defers_sums else assignment).plan


def _reused(problem: Problem, fingerprint: str, contents: Contents | None) -> Entry | None:
    for entry in contents.entries.values() if contents is not None else ():
        is_match = entry.fingerprint == fingerprint
        if is_match and entry.assignment and (rebuilt := _rebuilt(problem, entry.assignment, entry.staging)):
            plan, report = rebuilt
            plan.gap, plan.is_joint, limit = entry.report.gap, entry.report.is_joint, problem.budget.limit_bytes
            if limit is None or _needed_bytes(report.memory) <= limit:
                report = dataclasses.replace(report, gap=plan.gap, is_joint=plan.is_joint)
                return Entry(report, fingerprint, entry.assignment, entry.alternatives, entry.staging, plan=plan)
    return None


def _rebuilt(problem: Problem, assignment: Assignment, staging: Staging | None) -> tuple[GraphPlan, Report] | None:
    graph, trained = problem.graph, problem.boundary.trained
    if staging is None:
        if not _suits(assignment, graph, problem.boundary, problem.costs):
            return None
        plan = assemble(graph, assignment, problem.costs, trained, flow := Flow(graph))
        return plan, report_on(problem, assignment, plan, Footprint(graph, plan, flow, trained, problem.budget))
    staged = checked_staging(problem, staging)
    if staged is None or not _suits(assignment, staged.graph, inner_boundary(staged), staged.costs):
        return None
    done = Assembled(staged, assignment)
    return done.plan, report_on_pipeline(done)


def _suits(assignment: Assignment, graph: Graph, boundary: Boundary, costs: CostModel) -> bool:
    """Returns whether an assignment is valid for a graph. A file may have been edited, so nothing is taken on trust."""
    edges = [edge.value for edge in graph.inputs] + [edge.value for edge in graph.outputs]
    layouts, calls = assignment.inputs + assignment.outputs, graph.calls
    if (len(assignment.inputs), len(layouts), len(assignment.calls)) != (len(graph.inputs), len(edges), len(calls)):
        return False
    for value, layout, fixed in zip(edges, layouts, boundary.inputs + boundary.outputs, strict=True):
        is_storable = layout.shape == value.shape and layout.is_complete and not layout.is_partial
        if not (is_storable if fixed is None else layout == fixed):
            return False
    if not all(
        0 <= index < len(calls) and not (calls[index].is_backward or calls[index].is_random)
        for index in assignment.recomputed
    ):
        return False
    roots, values = range(len(graph.inputs)), len(graph.numbering())
    moved = assignment.offloaded_state | assignment.offloaded.intersection(roots)
    is_allowed = moved <= boundary.movable | boundary.on_host | boundary.state_on_host
    is_known = assignment.offloaded_state <= boundary.trained and max(assignment.offloaded, default=0) < values
    if not (is_allowed and is_known):
        return False
    distinct = {(call.signature, strategy): call for call, strategy in zip(calls, assignment.calls, strict=True)}
    device_type, used = costs.device_type, {*layouts, *(side for _, s in distinct for side in s.inputs + s.outputs)}
    if costs.stage_axis is not None and any(layout.placements[costs.stage_axis] != REPLICATE for layout in used):
        return False
    return all(
        is_offered(call, analyse(call).factors, strategy, device_type) for (_, strategy), call in distinct.items()
    )


def _cache_path(problem: Problem, fingerprint: str, options: Options) -> Path:
    costs, boundary, numbers = problem.costs, problem.boundary, problem.graph.numbering()
    custom = {call.signature: call for call in problem.graph.calls if getattr(call.op, "namespace", "aten") != "aten"}
    key = {
        "graph": fingerprint,
        "custom rules": [analyse(call).factors for call in custom.values()],
        "split draws": [call.draws_by_shard for call in problem.graph.calls if call.is_random],
        "layouts": (boundary.inputs, boundary.outputs, sorted(boundary.trained), sorted(boundary.split)),
        "pinned": sorted(boundary.pinned),
        "whole dims": sorted((numbers[value], dim) for value, dim in boundary.unsplit if value in numbers),
        "stages": (
            options.pipeline,
            options.microbatches,
            *map(sorted, (boundary.weights, boundary.kept, boundary.unstaged)),
            sorted(boundary.homes.items()),
        ),
        "offload": list(map(sorted, (boundary.movable, boundary.on_host, boundary.state_on_host))),
        "mesh": costs.mesh.shape,
        "hardware": (costs.hardware, costs.device_type, costs.target_type, costs.threads > 1, costs.reduce_dtype),
        "options": dataclasses.astuple(problem.budget),
        "versions": (source_digest(), torch.__version__),
    }
    return cache_folder() / "plans" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _cached(path: Path | None) -> Contents | None:
    if path is None or not is_private(path):
        return None
    try:
        note_use(path)
        return files.load(path)
    except UsageError:
        return None


def _store(contents: Contents, path: Path) -> None:
    try:
        files.save(contents, path, write_entry)
        prune(path.parent)
    except OSError as error:
        _log.info("Cannot write %s (%s), so the next start will search again.", path, error.strerror)


def _needed_bytes(memory: Memory) -> int:
    return memory.peak_bytes - sum(memory.at_peak.get(kind, 0) for kind in ALLOWANCES)


def _remedies(memory: Memory, problem: Problem, options: Options) -> str:
    """Says what would make a plan fit, as estimated from what it holds at its peak."""
    budget, ranks = problem.budget, problem.costs.mesh.size
    limit, held = budget.target_bytes or 1, memory.at_peak
    noun = "GPUs" if budget.device_type == "cuda" else "ranks"
    remedies = [f"about {max(ranks + 1, math.ceil(ranks * memory.peak_bytes / limit))} {noun} in place of {ranks}"]
    state, movable = held.get(OPTIMIZER_STATE, 0), sum(held.get(kind, 0) for kind in OFFLOADABLE)
    if budget.device_type == "cuda" and not options.offload and memory.peak_bytes - movable <= limit:
        remedies.append('the option offload="auto"')
    if options.offload and memory.on_host and sum(memory.on_host.values()) + state > budget.host_bytes:
        remedies.append(f"more host memory than {format_bytes(round(budget.host_bytes))} a rank")
    if memory.peak_bytes - sum(held.get(kind, 0) for kind in ACTIVATIONS) <= limit:
        remedies.append("a smaller batch")
    if state and memory.peak_bytes - state <= limit:
        remedies.append("an optimizer with less state than Adam, with optimizer_state_bytes set to match")
    return f"Raise the limit, or use {', or '.join(remedies)}."


def _check_memory(memory: Memory, problem: Problem, options: Options) -> None:
    budget = problem.budget
    if budget.limit_bytes is None or budget.target_bytes is None or memory.peak_bytes <= budget.target_bytes:
        return
    if _needed_bytes(memory) <= budget.limit_bytes:
        _log.warning(
            "The plan peaks at %s a rank, so with what the allocator keeps in reserve it may exceed %s. Use more ranks "
            "or a smaller batch%s.",
            format_bytes(memory.peak_bytes),
            format_bytes(budget.limit_bytes),
            ", or set PYTORCH_ALLOC_CONF=expandable_segments:True" * (budget.device_type == "cuda"),
        )
        return
    whose = "memory_limit is" if budget.is_asked_for else "a rank has"
    kinds = sorted(memory.at_peak.items(), key=lambda item: -item[1])
    lines = [
        f"no plan fits: {whose} {format_bytes(budget.limit_bytes)}, and the least that a plan needs is "
        f"{format_bytes(memory.peak_bytes)} ({memory.peak_bytes} bytes). At its peak a rank holds:",
        *(f"  {format_bytes(nbytes):>10}  {kind}" for kind, nbytes in kinds),
        "The largest tensors then are:",
        *(f"  {format_bytes(nbytes):>10}  {what}" for what, nbytes in memory.holders),
        _remedies(memory, problem, options),
    ]
    if budget.is_asked_for:
        raise DoesNotFit("\n".join(lines), memory.peak_bytes)
    _log.warning("%s", "\n".join(lines))


class DoesNotFit(ShardingError):
    def __init__(self, message: str, least_bytes: int = 0) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def eager_entry(reason: str, tensor_bytes: int) -> Entry:
    return Entry(
        Report(fallbacks=(Fallback("the whole graph", f"it runs eagerly, because {reason}", 0, tensor_bytes, ""),))
    )


def warn_of_eager(entry: Entry, mesh: Mesh) -> None:
    if mesh.size > 1:
        cause = entry.report.fallbacks[0].reason.removeprefix("it runs eagerly, ")
        warn_once(f"A graph runs eagerly, {cause}. It is split op by op, with no plan or fusion.")


def warn_of_costly(plan: GraphPlan, costs: CostModel) -> None:
    """Warns of fallbacks that take a noticeable share of a step, once for each op and source line."""
    seconds, axis = collections.defaultdict[tuple[str, str, str], float](float), costs.mesh.ndim - 1
    for fallback, arithmetic in zip(plan.fallbacks, plan.fallback_arithmetic_seconds, strict=True):
        sending = fallback.comm_bytes / costs.timing("all_gather", axis).bytes_per_second
        reading = fallback.tensor_bytes / costs.hardware.memory_bytes_per_second
        seconds[fallback.op, fallback.reason, fallback.source] += (sending + reading + arithmetic) * fallback.runs_whole
    for (op, reason, source), spent in seconds.items():
        if costs.mesh.size > 1 and spent > max(_NOTICEABLE_SECONDS, _NOTICEABLE_SHARE * plan.step_seconds):
            warn_once(f"{source or 'fxshard'}: {op} runs whole on every rank, because {reason}. That is slow here.")


def _warn_of_unstaged(problem: Problem, staging: Staging) -> None:
    graph, boundary, axis = problem.graph, problem.boundary, staging.axis
    if axis is not None and not is_settled_on(problem, axis):
        fixed = sorted(root for root in boundary.weights - boundary.unstaged if boundary.inputs[root] is not None)
        sizes = [sum(graph.inputs[root].value.nbytes for root in roots) for roots in (fixed, boundary.weights)]
        if len(fixed) > 1 and sizes[0] > max(PLAIN_BYTES, sizes[1] / 2):
            warn_once(
                f"{problem.names[fixed[0]]} and {len(fixed) - 1} more weights are not put on stages, because their "
                "layouts were fixed before. Leave them unmarked, or pin them with the option 'shardings'."
            )


def refuse_if_strict(fallbacks: Sequence[Fallback], options: Options, mesh: Mesh) -> None:
    fallbacks = [fallback for fallback in fallbacks if fallback.runs_whole]
    if options.strict and fallbacks and mesh.size > 1:
        lines = dict.fromkeys(f"  {item.op}: {item.reason} {item.source}".rstrip() for item in fallbacks)
        raise ShardingError(
            "\n".join(["strict=True, but these cannot be planned:", *lines, "Rewrite them, or drop strict."])
        )
