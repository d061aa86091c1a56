"""What a search is given: a graph, what the caller fixes at its boundary, the costs and the memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from fxshard._torch.subclasses import LARGEST_TABLE
from fxshard.capture import Signature
from fxshard.cost.model import CostModel
from fxshard.ir.graph import PLAIN_BYTES, Graph, Output
from fxshard.ir.sizes import Template
from fxshard.layout import Layout, Mesh
from fxshard.layout.stages import fullest_bytes
from fxshard.options import Options
from fxshard.plan.contents import Contents
from fxshard.planner.memory import Budget
from fxshard.planner.solver import Boundary
from fxshard.rules.registry import flops_of


@dataclass(frozen=True)
class Problem:
    graph: Graph
    names: Sequence[str]  # Of its inputs.
    boundary: Boundary
    costs: CostModel
    budget: Budget
    template: Template = field(default_factory=Template)

    @property
    def flops(self) -> float:
        distinct = {call.signature: call for call in self.graph.calls}
        each = {signature: flops_of(call) for signature, call in distinct.items()}
        return sum(each[call.signature] for call in self.graph.calls)


def promised_layout(output: Output, options: Options, mesh: Mesh) -> Layout | None:
    """Returns the layout of an output that has to be a plain tensor, or None if it may be split."""
    is_plain = options.outputs == "plain" or output.visible_bytes <= PLAIN_BYTES
    return Layout.replicated(output.value.shape, mesh.ndim) if is_plain else None


def boundary_of(
    graph: Graph,
    signature: Signature,
    stored: Sequence[Layout | None],
    options: Options,
    mesh: Mesh,
    spread: Collection[int] = (),
) -> Boundary:
    """Returns what the caller fixes. `stored` has None for each root whose layout is the solver's to choose.

    Quantized ones, and large ones that `materialize` has `spread`, are split unless a limit says what a rank may hold.
    """

    def of_output(output: Output) -> Layout | None:
        if output.replaces is None:
            return promised_layout(output, options, mesh)
        return (stored[output.replaces] or Layout.replicated(output.value.shape, mesh.ndim)).reduced()

    trained = (
        index for index, root in enumerate(signature.roots) if root.is_parameter and graph.inputs[index].gradient
    )
    large = (index for index in spread if stored[index] is None and graph.inputs[index].value.nbytes > PLAIN_BYTES)
    quantized = (  # Whoever quantizes is short of memory.
        index
        for index, root in enumerate(signature.roots)
        if root.is_quantized and stored[index] is None and math.prod(graph.inputs[index].value.shape) > LARGEST_TABLE
    )
    split = frozenset((*large, *quantized) if options.memory_limit is None else ())
    weights = frozenset(index for index, root in enumerate(signature.roots) if root.is_parameter)
    return Boundary(tuple(stored), tuple(map(of_output, graph.outputs)), frozenset(trained), split, weights=weights)


def budget_of(
    options: Options,
    device_bytes: float | None,
    device_type: str,
    earlier: Contents,
    names: Sequence[str],
    trains: bool,
    pending_bytes: int,
) -> Budget:
    """Returns the memory budget of a graph whose inputs have `names`, after the graphs that `earlier` has planned."""
    read_names, sizes = set(names), list[tuple[Layout, float]]()
    for name, entry in earlier.stored.items():
        copies = (not entry.is_offloaded) + (entry.is_trained and trains)
        sizes.append((entry.layout, entry.shard_bytes * (name not in read_names) * copies))
        if entry.is_trained and not entry.is_state_offloaded and not (trains and name in read_names):
            sizes.append((entry.layout, entry.layout.largest_numel * options.optimizer_state_bytes))
    limit = options.memory_limit or device_bytes
    settings = (options.optimizer_state_bytes, round(fullest_bytes(sizes)), options.fuse, device_type, pending_bytes)
    return Budget(None if limit is None else int(limit), options.memory_limit is not None, *settings)
