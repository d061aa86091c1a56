"""One graph's compiled code for given shapes, aliasing and stored layouts."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard.capture import Capture
from fxshard.capture.results import Result
from fxshard.checks.calls import CallCheck
from fxshard.compiler.context import CompileContext
from fxshard.compiler.driver import compile_graph
from fxshard.compiler.posing import Residence, Roots
from fxshard.compiler.target import Target
from fxshard.cost.model import CostModel
from fxshard.distributed.stopwatch import Stopwatch
from fxshard.distributed.world import World
from fxshard.formats.layout_table import dtype_name
from fxshard.layout import Layout, Mesh
from fxshard.options import Options
from fxshard.plan.contents import Entry
from fxshard.planner.peaks import Peaks
from fxshard.runtime.program import CallInfo, Program, pending_bytes
from fxshard.runtime.residence import residence_after
from fxshard.tensor.sharded import ShardedTensor


@dataclass
class Specialization:
    captured: Capture
    entry: Entry
    program: Program
    layouts: tuple[Layout, ...]  # Of the roots.
    free: Collection[int]  # The roots whose layouts the plan chose.
    trained: Collection[int]
    results: Sequence[Result]
    peaks: Peaks
    options: Options
    costs: CostModel
    homes: Mapping[int, int]  # The stages that open weights were meant for.
    residence: Residence  # Of the roots, as the plan has them.
    target: Target
    small: Sequence[int] = ()  # Outputs that must be plain at these sizes, whatever the plan says.
    calls: list[int] = field(default_factory=lambda: [0])  # One count, for all sizes.
    checks: list[CallCheck] = field(default_factory=list)  # One for all sizes, once there has been a call.

    def __call__(
        self, args: Sequence[Any], roots: list[torch.Tensor], call: CallInfo, written: list[torch.Tensor]
    ) -> list[Any]:
        """Runs the code. The versions of the `written` arguments rise before any result is made as a view of one."""
        if Stopwatch.current is not None and self.calls[0]:  # The first call compiles.
            Stopwatch.current.subject = self
        self.calls[0] += 1
        outputs = self.program(roots, call)
        if written:
            torch.autograd.graph.increment_version(written)
        if self.small:
            outputs = list(outputs)
            fresh = [index for index, output in enumerate(self.program.outputs) if output.replaces is None]
            for index in map(fresh.__getitem__, self.small):
                if isinstance(output := outputs[index], ShardedTensor):
                    outputs[index] = output.full_tensor()
        return self.captured.results_of(self.results, args, roots, outputs)


def specialize(
    module: torch.fx.GraphModule,
    key: str | None,
    roots: Roots,
    meshes: Mapping[int, Mesh],
    context: CompileContext,
    world: World,
) -> Specialization:
    """Compiles a graph for given roots. Every rank must call this together."""
    with world.neutral():
        target = Target.of_ranks(world, context.options, _subject(roots))
    planned, halves = compile_graph(module, key, roots, meshes, context, target, pending_bytes())
    captured, entry, graph = planned.captured, planned.entry, planned.captured.graph
    arguments = [
        f"{dtype_name(edge.value.dtype)}{list(edge.value.shape)}"
        for root, edge in enumerate(graph.inputs)
        if root not in roots.kept
    ]
    # Ranks that run one graph under two plans must not take that for the same step.
    plan_name = f"{zlib.crc32(repr((entry.decisions, planned.plan.assignment.deferred)).encode()):08x}"[:4]
    name = f"the graph {entry.fingerprint[:6]}.{plan_name} for ({', '.join(arguments[:4])})"
    program = Program(graph, planned.plan, halves, world, name)
    free = {root for root, layout in enumerate(roots.stored) if layout is None}
    layouts, options = planned.plan.assignment.inputs, context.options
    return Specialization(
        captured,
        entry,
        program,
        layouts,
        free,
        planned.trained,
        captured.results,
        planned.peaks,
        options,
        target.costs(options),
        roots.homes,
        residence_after(roots.residence or Residence(), planned.plan.assignment),
        target,
    )


def _subject(roots: Roots) -> str:
    """Describes the model for which a profile may have been corrected: by its state, or else by all its arguments."""
    chosen = sorted(roots.kept) or range(len(roots.names))
    return repr([(roots.names[root], roots.signature.roots[root].geometry.shape) for root in chosen])
