"""Traces one call of a model as a single graph, without running it."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.dynamo import TracingErrors, changed_objects, compiled_once
from fxshard._torch.symbols import guarded_names
from fxshard._torch.tensors import tree_leaves
from fxshard.capture import Capture, Mutations, Signature, View
from fxshard.capture.names import argument_names
from fxshard.capture.results import Argument
from fxshard.compiler.binding import bind
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.compiler.dynamo_setup import tracing_for_fxshard
from fxshard.errors import UsageError
from fxshard.exporting.interface import describe_result, geometry_row, named_arguments, plain_values
from fxshard.exporting.sizes import Dynamic, Symbolic, dynamic_dims, traced_as_symbols
from fxshard.formats.export import ResultRow
from fxshard.weights.slots import slots_of


@dataclass
class ExportedCall:
    module: torch.fx.GraphModule
    signature: Signature
    mutations: Mutations
    positions: Sequence[int]  # Of each root among the graph's arguments.
    roots: list[torch.Tensor]
    names: list[str]
    updated: set[int]  # The positions of large arguments that it writes to.
    device: torch.device
    placeholders: list[torch.Tensor]  # One for each result of the graph.
    symbolic: Symbolic


class ExportTrace:
    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: Dynamic) -> None:
        self.model, self._calls = getattr(model, "_orig_mod", model), list[ExportedCall]()
        self._changed: list[str] = []
        self.positional = _positional_names(self.model)
        self.named = named_arguments(self.positional, args, kwargs)
        self.passed: dict[int, str] = {}  # The name of each argument, by its id.
        for name, value in self.named.items():
            if self.passed.setdefault(id(value), name) != name and isinstance(value, torch.Tensor):
                raise UsageError(
                    f"export: {self.passed[id(value)]} and {name} are one tensor, so the program could not tell them "
                    "apart. Pass a clone as one of them."
                )
        dims, self._read = dynamic_dims(dynamic, self.named), list[str]()
        try:
            with (
                tracing_for_fxshard(),
                traced_as_symbols(dims, self.named),
                compiled_once(self.model, self._compile, is_pure=True) as compiled,
            ):
                self._returned = compiled(*args, **kwargs)
        except TracingErrors as error:
            reason = str(error).strip().splitlines()[0][:200]
            raise UsageError(f"export: the call must be one graph, but is not: {reason}. Rewrite that part.") from error
        if self._changed:
            raise UsageError(
                f"export: the call changes the Python object {self._changed[0]}, as a growing cache does, and an "
                "exported program could not. Keep that state in a tensor that is updated in place, as a static cache "
                "does."
            )
        if not self._calls:
            raise UsageError("export: the call runs no op on tensors. Pass a module or a function that does.")
        self.call = self._calls[0]
        for name, root in zip(self.call.names, self.call.symbolic.signature.roots, strict=True):
            for dim in (dim for dim in dims.get(name, ()) if isinstance(root.geometry.shape[dim], int)):
                raise UsageError(
                    f"export: dim {dim} of {name} is to change, but the call needs it to be "
                    f"{root.geometry.shape[dim]}. Leave it out of dynamic, or add the dims that must equal it."
                )
        attributes = {name: name.rpartition(".")[2] for name in plain_values(self.named) if dims and "." in name}
        self.unread = [
            name
            for name, last in attributes.items()
            if last.isidentifier() and not any(last in read for read in self._read)
        ]

    def _compile(self, module: torch.fx.GraphModule) -> Callable[..., Any]:
        graph, self._changed, self._read = DynamoGraph(module), changed_objects(), guarded_names()

        def run(*args: Any) -> list[torch.Tensor]:
            args = (*args, *graph.held)
            binding = bind(args, graph.tensors, ())
            signature = binding.signature(args, graph.numbers)
            mutations, names = graph.find_mutations(signature), self._names(graph, args)
            for _, members in graph.bind(args, mutations.written).pattern:
                raise UsageError(
                    f"export: {names[members[0][0]]} shares the memory that the call uses with another tensor. Pass a "
                    "clone."
                )
            results = tree_leaves(graph.module.graph.output_node().args)
            placeholders = [torch.empty(0) for _ in results]
            root_names = binding.root_names(names)
            self._calls.append(
                ExportedCall(
                    graph.module,
                    signature,
                    mutations,
                    binding.alone,
                    binding.roots,
                    root_names,
                    graph.updated(args, mutations),
                    graph.device(args),
                    placeholders,
                    Symbolic.of(graph, signature, args),
                )
            )
            return placeholders

        return run

    def _names(self, graph: DynamoGraph, args: Sequence[Any]) -> list[str]:
        slots = slots_of(self.model) if isinstance(self.model, torch.nn.Module) else []
        known = {id(slot.tensor): slot.names[0] for slot in slots} | self.passed
        names: list[str] = []
        for arg, fallback in zip(args, argument_names(graph.sources, args), strict=True):
            fallback = fallback.removeprefix("self.")
            numbered = itertools.chain([fallback], (f"{fallback}#{number}" for number in itertools.count(2)))
            names.append(known.get(id(arg)) or next(n for n in numbered if n not in {*names, *known.values()}))
        return names

    def result(self, captured: Capture) -> ResultRow:
        made = dict(zip(map(id, self.call.placeholders), captured.results, strict=True))
        roots = {id(root): number for number, root in enumerate(self.call.roots)}

        def known(value: Any) -> ResultRow | None:
            result = made.get(id(value))
            if isinstance(result, View):
                return ResultRow(
                    kind="tensor", root=result.root, view=geometry_row(result.geometry) if result.geometry else None
                )
            if isinstance(result, Argument):
                return ResultRow(kind="tensor", root=self.call.positions.index(result.position))
            if result is not None:
                return describe_result(result.value, known)
            if id(value) in self.passed:
                return ResultRow(kind="argument", text=self.passed[id(value)])
            return ResultRow(kind="tensor", root=roots[id(value)]) if id(value) in roots else None

        return describe_result(self._returned, known)


def _positional_names(model: Any) -> tuple[str, ...]:
    if not callable(model):
        raise UsageError(f"export: got {type(model).__name__}. Pass a module or a function.")
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except ValueError:  # One of torch's own functions.
        return ()
    return tuple(
        parameter.name
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    )
