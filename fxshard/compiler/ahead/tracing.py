"""Captures the graphs of one call of a model, without running any of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard._torch.dynamo import compiled_once
from fxshard._torch.tracing import DataDependentErrors, FakeTensorMode, real_tensors
from fxshard.capture import Capture, Root, Signature, capture
from fxshard.capture.marks import MARKS
from fxshard.capture.names import argument_names, describe_parameters
from fxshard.capture.stand_ins import use_cuda_attention, without_data
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.distributed.world import shape_of
from fxshard.errors import Uncapturable, UsageError
from fxshard.ir.geometry import Geometry
from fxshard.layout import Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.options import parse_mesh
from fxshard.planner.progress import Progress


@dataclass
class Traced:
    captured: Capture
    signature: Signature
    names: list[str]  # Of its roots.
    state: set[int]  # The roots that are parameters or buffers.
    updated: set[int]  # Large ones that it writes to.
    sources: dict[int, tuple[int, int]]  # For a root that an earlier graph returned: that graph, and which output.


@dataclass
class Trace:
    graphs: list[Traced] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # Why other graphs would run eagerly.
    parameters: dict[str, str] = field(default_factory=dict)
    meshes: set[Mesh] = field(default_factory=set)  # That `mark_sharding` names.
    seconds: float = 0.0

    @property
    def weight_bytes(self) -> dict[str, int]:
        """The sizes of the parameters that the graphs read, in the model's order."""
        inputs = (pair for each in self.graphs for pair in zip(each.names, each.captured.graph.inputs, strict=True))
        nbytes = {name: edge.value.nbytes for name, edge in inputs}
        return {name: nbytes[name] for name in self.parameters if name in nbytes}


def trace_model(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device_type: str, progress: Progress
) -> Trace:
    recorder, started = _Recorder(device_type, progress), time.perf_counter()
    progress.report("tracing the model")
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, (args, kwargs) = without_data(getattr(model, "_orig_mod", model), (tuple(args), dict(kwargs)))
        if isinstance(model, torch.nn.Module):
            recorder.trace.parameters = describe_parameters(model.named_parameters())
        try:
            with compiled_once(model, recorder.compile) as compiled:
                compiled(*args, **kwargs)
        except DataDependentErrors as error:
            raise UsageError(
                f"make_plan: the model needs the values of a tensor ({str(error).splitlines()[0][:200]}), and planning "
                "has none. Run it once with the backend, and save fxshard.last_plan()."
            ) from error
    recorder.trace.seconds = time.perf_counter() - started
    return recorder.trace


class _Recorder:
    def __init__(self, device_type: str, progress: Progress) -> None:
        self.trace, self._device_type, self._progress = Trace(), device_type, progress
        self._returned: dict[int, tuple[torch.Tensor, tuple[int, int]]] = {}

    def compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        if self._device_type == "cuda":
            use_cuda_attention(module)
        graph, known = DynamoGraph(module), dict[Signature, Capture]()

        def run(*args: Any) -> Any:
            args = (*args, *graph.held)
            try:
                return self._record(graph, args, known)
            except Uncapturable as reason:
                self.trace.refusals.append(str(reason))
                return graph.module(*args)

        return run

    def _resolve_mark(self, mark: int, shape: tuple[int, ...]) -> Layout:
        mesh = shape_of(parse_mesh(MARKS[mark][0]))
        self.trace.meshes.add(mesh)
        return marked_layout(MARKS[mark][1], shape, mesh, "mark_sharding")

    def _record(self, graph: DynamoGraph, args: Sequence[Any], known: dict[Signature, Capture]) -> list[Any]:
        with real_tensors():
            self._progress.report(f"capturing a graph of {len(graph.module.graph.nodes)} ops")
            mutations = graph.find_writes(args)
        binding = graph.bind(args, mutations.written)
        signature = binding.signature(args, graph.numbers)
        with real_tensors():
            if signature not in known:
                graph.find_mutations(signature)
                known[signature] = capture(graph.module, signature, self._resolve_mark)
        captured, names = known[signature], binding.root_names(argument_names(graph.sources, args))
        roots = {position: root for root, position in enumerate(binding.alone)}
        state, updated = (
            {roots[position] for position in positions if position in roots}
            for positions in (graph.state(args), graph.updated(args, mutations))
        )
        alone = [(root, args[position]) for position, root in roots.items()]
        sources = {root: self._returned[id(tensor)][1] for root, tensor in alone if id(tensor) in self._returned}
        parameters = ((names[root], tensor) for root, tensor in alone if isinstance(tensor, torch.nn.Parameter))
        self.trace.parameters |= describe_parameters(parameters)

        outputs = []
        for number, output in enumerate(captured.graph.outputs):
            geometry = Geometry(output.value.shape, output.strides, 0, output.value.dtype)
            outputs.append(Root(geometry, output.value.device, output.tangent is not None, is_leaf=False).fake())
            self._returned[id(outputs[-1])] = outputs[-1], (len(self.trace.graphs), number)
        self.trace.graphs.append(Traced(captured, signature, names, state, updated, sources))
        return captured.results_of(captured.results, args, binding.roots, outputs)
