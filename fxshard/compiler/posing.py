"""States what the planner is to solve for a graph: what is fixed at its boundary, the costs, and the memory."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fxshard.capture import Signature
from fxshard.compiler.context import Agreement, CompileContext
from fxshard.compiler.target import Target
from fxshard.errors import UsageError
from fxshard.ir.fingerprint import fingerprint
from fxshard.ir.graph import Graph
from fxshard.ir.sizes import Template, hinted
from fxshard.layout import REPLICATE, Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.options import Options
from fxshard.plan.contents import Contents
from fxshard.planner.pipeline.search import stage_axes
from fxshard.planner.problem import Problem, boundary_of, budget_of
from fxshard.planner.solver import Boundary
from fxshard.tensor.shardings import spec_for


class Residence(NamedTuple):
    """Which of a graph's inputs may move to host memory, which are there, and whose optimizer state is."""

    movable: frozenset[int] = frozenset()
    on_host: frozenset[int] = frozenset()
    state_on_host: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Roots:
    """A graph's inputs: one for each piece of memory among its arguments."""

    signature: Signature
    names: Sequence[str]
    stored: Sequence[Layout | None]  # None where the layout is still open.
    kept: Collection[int] = ()  # Those that outlive a call.
    spread: Collection[int] = ()  # Those that `materialize` has split.
    hints: tuple[int, ...] = ()  # For the symbols, if the signature has formulas.
    static: Collection[int] = ()  # Those that keep their address, which CUDA graphs need not copy.
    defers_sums: bool = False  # Whole weights get each rank's own term of their gradient.
    serves_all_sizes: bool = False  # A split of a dim that changes would suit only sizes that are large enough.
    has_outgrown: bool = False  # An earlier plan of this graph needs too much memory at these sizes.
    homes: Mapping[int, int] = field(default_factory=dict)  # The stages of open weights, if the model decides those.
    is_piece: bool = False  # The graph is one of several that have been planned jointly.
    results: Sequence[Layout] | None = None  # The layouts of the outputs, if the caller fixes them.
    pinned: Collection[int] = ()  # Those whose stored layout the user has chosen.
    residence: Residence | None = None  # Ahead of a job it follows from the graphs that have been planned.


def key_of_piece(graph: Graph, names: Sequence[str]) -> Hashable:
    return fingerprint(graph), *names


def pose(
    graph: Graph,
    roots: Roots,
    context: CompileContext,
    target: Target,
    pending_bytes: int = 0,
    template: Template | None = None,
) -> Problem:
    """Returns the planner's problem. `pending_bytes` are what earlier graphs have saved for their backward."""
    options, world, template = context.options, target.world, template or Template()
    stored = [
        layout or (context.saved.layout_of(name, graph_input.value.shape) if context.saved else None)
        for layout, name, graph_input in zip(roots.stored, roots.names, graph.inputs, strict=True)
    ]
    pins = _open_pins(roots, stored, options, world.mesh) if options.pipeline else {}
    stored = [pins.get(root, layout) for root, layout in enumerate(stored)]
    boundary = boundary_of(graph, roots.signature, stored, options, world.mesh, roots.spread)
    boundary = replace(boundary, kept=frozenset(roots.kept), unstaged=frozenset(pins), homes=roots.homes)
    by_option = (root for root in roots.kept if spec_for(roots.names[root], options.shardings) is not None)
    boundary = replace(boundary, pinned=frozenset(roots.pinned).union(by_option))
    if roots.is_piece and (agreement := context.agreements.get(world.mesh)):
        boundary = _as_agreed(boundary, graph, roots.names, agreement)
    if roots.results is not None:
        boundary = replace(boundary, outputs=tuple(roots.results))
    if roots.serves_all_sizes:
        changing = ((value, dim) for value in graph.numbering() for dim in range(value.ndim) if value.is_dynamic(dim))
        boundary = replace(boundary, unsplit=frozenset(changing))
        if options.outputs != "plain" and roots.results is None:  # A cache is small only at first.
            pairs = zip(graph.outputs, boundary.outputs, strict=True)
            opened = (None if edge.replaces is None and edge.value.formulas else at for edge, at in pairs)
            boundary = replace(boundary, outputs=tuple(opened))
    earlier, trains = context.contents_on(world.mesh), graph.has_backward
    budget = budget_of(options, target.memory_bytes, target.device_type, earlier, roots.names, trains, pending_bytes)
    if target.device_type == "cuda":
        residence = roots.residence or _residence_after(earlier, roots)
        boundary = replace(boundary, **residence._asdict())
        budget = replace(budget, host_bytes=target.host_bytes if options.offload else 0)
    budget = replace(budget, has_cuda_graphs=target.replays_cuda_graphs(options), leaves_headroom=roots.has_outgrown)
    problem = Problem(graph, roots.names, boundary, target.costs(options), budget, template)
    stage_axes(problem, options)  # Every rank refuses a wrong axis by itself.
    return problem


def _residence_after(earlier: Contents, roots: Roots) -> Residence:
    known = {root: stored for root in roots.kept if (stored := earlier.stored.get(roots.names[root]))}
    on_host = frozenset(root for root, stored in known.items() if stored.is_offloaded)
    state_on_host = frozenset(root for root, stored in known.items() if stored.is_state_offloaded)
    return Residence(frozenset(roots.kept), on_host, state_on_host)


def _as_agreed(boundary: Boundary, graph: Graph, names: Sequence[str], agreement: Agreement) -> Boundary:
    outputs = agreement.outputs.get(key_of_piece(graph, names), {})
    weights = (
        layout if (layout := agreement.weights.get(name)) and layout.shape == edge.value.shape else None
        for name, edge in zip(names, graph.inputs, strict=True)
    )
    inputs = tuple(given or agreed for given, agreed in zip(boundary.inputs, weights, strict=True))
    return replace(
        boundary,
        inputs=inputs,
        outputs=tuple(given or outputs.get(number) for number, given in enumerate(boundary.outputs)),
        split=frozenset(root for root in boundary.split if inputs[root] is None),
    )


def _open_pins(roots: Roots, stored: Sequence[Layout | None], options: Options, mesh: Mesh) -> dict[int, Layout]:
    """Returns the layouts that `shardings` gives weights within a stage. The plan still chooses which stage that is."""
    pins = {}
    for root in roots.kept:
        name, shape = roots.names[root], roots.signature.roots[root].geometry.shape
        if stored[root] is None and (spec := spec_for(name, options.shardings)) is not None:
            pins[root] = marked_layout(spec, hinted(shape), mesh, name)
            if (
                options.pipeline in mesh.names
                and pins[root].placements[mesh.names.index(options.pipeline)] != REPLICATE
            ):
                raise UsageError(
                    f"{name}: spec {spec!r} names {options.pipeline!r}, the axis of the stages. Leave that out."
                )
    return pins
