"""What one rank runs of a plan: its local graphs, and the code that is compiled from them or loaded for them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from fxshard.distributed.messages import Post
from fxshard.distributed.pieces import Rank
from fxshard.distributed.transport import transport_of
from fxshard.distributed.world import World
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import Graph
from fxshard.ir.sizes import Template
from fxshard.lowering import codegen
from fxshard.lowering.chain import chained
from fxshard.lowering.codegen import CacheKeys, Code, Halves, compile_halves, uses_cuda_graphs
from fxshard.lowering.cpu.fusing import fusing_decompositions
from fxshard.lowering.passes.pipelined_products import Fusion, apply_fusions, possible_fusions
from fxshard.lowering.pipeline import group_between_stages, lower_segments
from fxshard.lowering.runner import Runner, unrolled
from fxshard.lowering.trace import LocalGraph, lower
from fxshard.options import Options
from fxshard.plan import GraphPlan


@dataclass(frozen=True)
class RankProgram:
    """A forward and a backward, each of which is one local graph."""

    graph: Graph
    plan: GraphPlan
    rank: Rank
    geometries: Sequence[Geometry]  # Of the whole inputs.
    template: Template
    options: Options

    @staticmethod
    def kind_for(plan: GraphPlan) -> type[RankProgram]:
        return RankProgram if plan.pipeline is None else _StageProgram

    def lower(self) -> list[LocalGraph]:
        """Traces the rank's graphs, in local ops and collectives."""
        decompositions = fusing_decompositions() if self.options.fuse else None
        shares = not uses_cuda_graphs(self.options)  # The memory of a CUDA graph's results cannot be copied on write.
        halves = lower(self.graph, self.plan, self.rank, self.geometries, decompositions, self.template, shares)
        return [half for half in halves if half is not None]

    def forward_graph(self) -> LocalGraph:
        """Returns all of forward as one graph, for an export."""
        return self.lower()[0]

    def modules(self) -> list[torch.fx.GraphModule]:
        """Returns the graphs for `Plan.code`. They are traced anew, since a warm start never has them."""
        return [codegen.final_form(local, self.options) for local in self.lower()]

    def compile(self, graphs: Sequence[LocalGraph], static_roots: Collection[int], world: World) -> Halves:
        """Compiles the graphs. `static_roots` are the inputs that keep their address from call to call."""
        (forward, backward, *_), constants = (*graphs, None), len(self.graph.constants)
        tangents = [output for output in self.graph.outputs if output.tangent is not None]
        static = [*range(constants), *(constants + root for root in static_roots)]
        spare = list(map(tangents.index, self.graph.side_outputs))
        assert forward is not None
        return compile_halves(forward, backward, self.options, static, spare, world)

    def load(self, keys: CacheKeys, world: World) -> Halves | None:
        """Returns what an earlier `compile` gave, if Inductor's cache still has it."""
        codes = codegen.load_code(keys[0], self.graph.has_backward)
        return None if codes is None else codegen.link_halves(codes, keys[1])

    def with_fused_collectives(self, world: World) -> list[LocalGraph] | None:
        """Fuses collectives into neighbouring matmuls. Returns None where that was not measured to be faster.

        Every rank must call it. The workspace of symmetric memory may move, which CUDA graphs forbid.
        """
        if world.device_type != "cuda" or self.template.hints or uses_cuda_graphs(self.options):
            return None
        if not any(transport_of(name, is_cpu=False).thresholds.fuses_products for name in world.rank.group_names):
            return None

        def find() -> list[tuple[LocalGraph, dict[int, Fusion]]]:
            return [(half, possible_fusions(half)) for half in self.lower()]

        halves, offers = world.together("lowering", find, lambda found: [set(ours) for _, ours in found])
        for (half, fusions), offered in zip(halves, zip(*offers, strict=True), strict=True):
            apply_fusions(half, [fusions[number] for number in sorted(set.intersection(*offered))])
        return [half for half, _ in halves]


class _StageProgram(RankProgram):
    """A local graph for each segment of the rank's stage. A `Runner` calls them, and passes on their messages."""

    def lower(self) -> list[LocalGraph]:
        decompositions = fusing_decompositions() if self.options.fuse else None
        return lower_segments(self.graph, self.plan, self.rank, self.geometries, decompositions, self.template)

    def forward_graph(self) -> LocalGraph:
        return unrolled(self.graph, self.plan, self.rank, self.geometries, self.lower())

    def compile(self, graphs: Sequence[LocalGraph], static_roots: Collection[int], world: World) -> Halves:
        return self._linked(codegen.compile_segments(graphs, self.options, world), world)

    def load(self, keys: CacheKeys, world: World) -> Halves | None:
        codes = codegen.load_code(keys[0], has_backward=False)
        return None if codes is None else self._linked(codes, world)

    def with_fused_collectives(self, world: World) -> None:
        """Fuses nothing. Stages have different graphs, so the ranks could not agree on the fusions."""

    def _linked(self, codes: Sequence[Code], world: World) -> Halves:
        post = Post(group_between_stages(self.plan, self.rank), world.device)
        runner = Runner(self.graph, self.plan, self.rank, [chained(*code) for code in codes], self.template, post)
        return Halves(runner.forward, runner.backward if self.graph.has_backward else None, codegen.keys_of(codes))
