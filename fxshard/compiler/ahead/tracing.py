"""Captures the graphs of one call of a model, without running any of them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fxshard._torch.dynamo import compiled_once, is_wrapped_number, name_source, source_of, traced_checkpoint
from fxshard._torch.operators import higher_order
from fxshard._torch.tensors import tree_leaves
from fxshard._torch.tracing import DataDependentErrors, FakeTensorMode, real_tensors
from fxshard.capture import Capture, Root, Signature, capture
from fxshard.capture.marks import MARKS
from fxshard.capture.names import argument_names, describe_parameters, module_paths
from fxshard.capture.stand_ins import use_cuda_attention, without_data
from fxshard.capture.subclasses import BEFORE_TRAINING, taking_subclasses
from fxshard.compiler import cache
from fxshard.compiler.binding import describe_root
from fxshard.compiler.branching import BranchingGraph, has_cuts
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.compiler.dynamo_setup import tracing_for_fxshard
from fxshard.distributed.world import shape_of
from fxshard.errors import Uncapturable, UsageError
from fxshard.ir.geometry import Geometry
from fxshard.layout import Layout, Mesh
from fxshard.layout.spec import marked_layout
from fxshard.options import parse_mesh
from fxshard.plan.contents import StateSharding
from fxshard.planner.progress import Progress
from fxshard.tensor.control_flow import Body
from fxshard.tensor.local_map import RECORDER

Origin = tuple[int, int]  # The number of a graph, and of one of its outputs.


@dataclass
class Traced:
    captured: Capture
    signature: Signature
    names: list[str]  # Of its roots.
    state: set[int]  # The roots that are parameters or buffers.
    updated: set[int]  # Large ones that it writes to.
    sources: dict[int, tuple[Origin, ...]]  # For a root that an earlier graph returned. After a `cond` there are two.
    given: dict[int, Layout]  # The layouts of the roots that a `local_map` returned.


@dataclass
class Trace:
    graphs: list[Traced] = field(default_factory=list)
    pieces: list[range] = field(default_factory=list)  # The graphs that each one with control flow was cut into.
    refusals: list[str] = field(default_factory=list)  # Why other graphs would run eagerly.
    parameters: dict[str, str] = field(default_factory=dict)
    mapped: dict[str, StateSharding] = field(default_factory=dict)  # The weights that a `local_map` lays out.
    meshes: set[Mesh] = field(default_factory=set)  # That `mark_sharding` and `local_map` name.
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
    recorder, started = _Recorder(progress), time.perf_counter()

    def compile_graph(module: torch.fx.GraphModule) -> Callable[..., Any]:
        if device_type == "cuda":
            use_cuda_attention(module)
        return taking_subclasses(module, recorder.compile)

    progress.report("tracing the model")
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, (args, kwargs) = without_data(getattr(model, "_orig_mod", model), (tuple(args), dict(kwargs)))
        if isinstance(model, torch.nn.Module):
            recorder.trace.parameters = describe_parameters(model.named_parameters())
            for adapt in BEFORE_TRAINING if torch.is_grad_enabled() else ():
                adapt(model)
        token = RECORDER.set(recorder.note_layout)
        try:
            with tracing_for_fxshard(), compiled_once(model, compile_graph) as compiled:
                compiled(*args, **kwargs)
        except DataDependentErrors as error:
            raise UsageError(
                f"make_plan: the model needs the values of a tensor ({str(error).splitlines()[0][:200]}), and planning "
                "has none. Run it once with the backend, and save fxshard.last_plan()."
            ) from error
        finally:
            RECORDER.reset(token)
    recorder.trace.seconds = time.perf_counter() - started
    return recorder.trace


def trace_pieces(module: torch.fx.GraphModule, args: Sequence[Any], is_cached: bool) -> Trace:
    """Captures the pieces of a graph with control flow, for a live call with `args`."""
    placeholders = module.graph.find_nodes(op="placeholder")
    described = {
        id(arg): describe_root(arg)
        for arg, node in zip(args, placeholders, strict=True)
        if isinstance(arg, torch.Tensor) and not is_wrapped_number(node)
    }
    names = argument_names(list(map(source_of, placeholders)), args)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fakes = {
            key: torch.nn.Parameter(root.fake(), root.requires_grad) if root.is_parameter else root.fake()
            for key, root in described.items()
        }
        stand_ins = [fakes.get(id(arg), arg) for arg in args]
        recorder = _Recorder(Progress(), dict(zip(map(id, stand_ins), names, strict=True)), is_cached)
        recorder.compile(module)(*stand_ins)
    return recorder.trace


class _Recorder:
    """Stands in for the compiler. Both branches of a `cond` run, and a loop runs twice, to show what it carries."""

    def __init__(self, progress: Progress, names: Mapping[int, str] | None = None, is_cached: bool = False) -> None:
        self.trace, self._progress, self._names, self._is_cached = Trace(), progress, names or {}, is_cached
        self._returned: dict[int, tuple[torch.Tensor, tuple[Origin, ...]]] = {}
        self._given: dict[int, tuple[torch.Tensor, Layout]] = {}

    def note_layout(self, mesh: Mesh, tensor: torch.Tensor, layout: Layout) -> None:
        """Notes the layout of a weight or a result of `local_map`. A graph that has read the weight comes first."""
        self.trace.meshes.add(mesh)
        if not isinstance(tensor, torch.nn.Parameter):
            self._given[id(tensor)] = tensor, layout
        elif (name := module_paths().get(id(tensor))) and name not in self.trace.weight_bytes:
            is_trained = tensor.requires_grad and torch.is_grad_enabled()
            self.trace.mapped.setdefault(name, StateSharding(tensor.dtype, layout, is_trained))

    def compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        named: dict[str, Body] = {"cond": self._cond, "while_loop": _while_loop, "scan": self._scan}
        named["map_impl"] = lambda body, sequences, constants: self._scan(body, (), sequences, constants)
        ops = {higher_order(name): function for name, function in named.items()}
        ops[traced_checkpoint] = lambda _, body, *operands, **settings: body(*operands)  # Where a live call cuts.
        is_cut = has_cuts(module, ops)
        compiled = BranchingGraph(module, self._compile_piece, ops) if is_cut else self._compile_piece(module)

        def run(*args: Any) -> Any:
            first, results = len(self.trace.graphs), compiled(*args)
            self.trace.pieces += [range(first, len(self.trace.graphs))] * is_cut
            return results

        return run

    def _cond(self, predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
        results = if_true(*operands)
        for first, second in zip(*map(tree_leaves, (results, if_false(*operands))), strict=True):
            if id(first) in self._returned and id(second) in self._returned and first.shape == second.shape:
                self._returned[id(first)] = first, self._returned[id(first)][1] + self._returned[id(second)][1]
        return results

    def _scan(
        self, body: Body, carried: Sequence[Any], sequences: Sequence[torch.Tensor], constants: Sequence[Any]
    ) -> list[Any]:
        rows, steps = list(map(self._first_row, sequences)), len(sequences[0])
        for _ in range(2):
            results = body(*carried, *rows, *constants)
            carried = results[: len(carried)]
        stacks = [None if made is None else made.expand(steps, *made.shape).clone() for made in results[len(carried) :]]
        return [*carried, *stacks]

    def _first_row(self, stack: torch.Tensor) -> torch.Tensor:
        """Returns what a loop's body gets of a tensor. A stack of weights is read by a piece, and so gets a layout."""
        if not isinstance(stack, torch.nn.Parameter):
            return stack[0]
        graph = torch.fx.Graph()
        (node := graph.placeholder("stack")).meta["example_value"] = stack
        name_source(node, f"stack#{len(self.trace.graphs)}")
        graph.output((graph.call_method("clone", (graph.call_method("select", (node, 0, 0)),)),))
        return self._compile_piece(torch.fx.GraphModule({}, graph))(stack)[0]

    def _compile_piece(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        with real_tensors():
            graph, known = DynamoGraph(module, self._is_cached), dict[Signature, Capture]()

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
        with real_tensors():
            if (signature := binding.signature(args, graph.numbers)) not in known:
                graph.find_mutations(signature)
                work = functools.partial(capture, graph.module, signature, self._resolve_mark)
                known[signature] = cache.remembered(graph.cache_key("capture", signature), work)
        names = [
            self._names.get(id(arg), name) for arg, name in zip(args, argument_names(graph.sources, args), strict=True)
        ]
        captured, names = known[signature], binding.root_names(names)
        roots = {position: root for root, position in enumerate(binding.alone)}
        state, updated = (
            {roots[position] for position in positions if position in roots}
            for positions in (graph.state(args), graph.updated(args, mutations))
        )
        alone = [(root, args[position]) for position, root in roots.items()]
        sources = {root: self._returned[id(tensor)][1] for root, tensor in alone if id(tensor) in self._returned}
        given = {root: self._given[id(tensor)][1] for root, tensor in alone if id(tensor) in self._given}
        parameters = ((names[root], tensor) for root, tensor in alone if isinstance(tensor, torch.nn.Parameter))
        self.trace.parameters |= describe_parameters(parameters)

        outputs = []
        for number, output in enumerate(captured.graph.outputs):
            geometry = Geometry(output.value.shape, output.strides, 0, output.value.dtype)
            outputs.append(Root(geometry, output.value.device, output.tangent is not None, is_leaf=False).fake())
            self._returned[id(outputs[-1])] = outputs[-1], ((len(self.trace.graphs), number),)
        self.trace.graphs.append(Traced(captured, signature, names, state, updated, sources, given))
        return captured.results_of(captured.results, args, binding.roots, outputs)


def _while_loop(goes_on: Body, body: Body, carried: Sequence[Any], constants: Sequence[Any]) -> tuple[Any, ...]:
    for _ in range(2):
        goes_on(*carried, *constants)
        carried = body(*carried, *constants)
    return tuple(carried)
