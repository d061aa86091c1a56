"""A Dynamo graph, and what each of its arguments is to a plan."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from fxshard._torch.dynamo import is_buffer, is_wrapped_number, source_of
from fxshard._torch.subclasses import is_weight
from fxshard.capture import Mutations, Signature, find_mutations, reads_storage
from fxshard.capture.floats import floats_as_inputs
from fxshard.capture.lifting import inline_regions, lift_attributes
from fxshard.compiler import cache
from fxshard.compiler.binding import Binding, bind
from fxshard.ir.graph import PLAIN_BYTES, leaves


class DynamoGraph:
    """Arguments are known by position. `module` takes Dynamo's own, and then those that are `held`."""

    def __init__(self, module: torch.fx.GraphModule, is_cached: bool = False) -> None:
        self.module, self.held = lift_attributes(floats_as_inputs(inline_regions(module)))
        placeholders = self.module.graph.find_nodes(op="placeholder")
        self.sources = [source_of(node) for node in placeholders]
        self.numbers = {position for position, node in enumerate(placeholders) if is_wrapped_number(node)}
        self.examples: list[Any] = [
            None if is_wrapped_number(node) else node.meta.get("example_value") for node in placeholders
        ]
        self.tensors = [position for position, example in enumerate(self.examples) if isinstance(example, torch.Tensor)]
        self.reads_storage = reads_storage(module)
        results = leaves(torch.Tensor, [node.meta.get("example_value") for node in module.graph.nodes])
        self._devices = list(dict.fromkeys(tensor.device for tensor in results if not tensor.is_meta))
        self._is_cached = is_cached
        self._mutations: dict[Signature, Mutations] = {}

    @functools.cached_property
    def _key(self) -> str | None:
        return cache.graph_key(self.module) if self._is_cached else None

    def cache_key(self, stage: str, signature: Signature, *settings: object) -> str | None:
        return self._key and cache.key_of(stage, self._key, signature, *settings)

    def device(self, args: Sequence[Any]) -> torch.device:
        """Returns the device that the graph computes on, which may be a GPU although all arguments are on the CPU."""
        devices = [*(args[position].device for position in self.tensors), *self._devices]
        return max(devices, key=lambda device: device.type != "cpu", default=torch.get_default_device())

    def state(self, args: Sequence[Any]) -> set[int]:
        """Returns the positions of the parameters and buffers."""
        return {position for position in self.tensors if is_weight(args[position]) or is_buffer(self.sources[position])}

    def updated(self, args: Sequence[Any], mutations: Mutations) -> set[int]:
        """Returns the positions of large tensors that the graph writes to, which may be sharded in place."""
        written = mutations.written - mutations.marked
        return {
            position for position in written if args[position].nbytes > PLAIN_BYTES and not args[position].requires_grad
        }

    @functools.cached_property
    def feeding_arguments(self) -> set[int]:
        """The tensors that go into a result as a model's weights do, and not only into state of their own shape."""
        placeholders = self.module.graph.find_nodes(op="placeholder")
        behind = {placeholders[position]: {position} for position in self.tensors}
        for node in self.module.graph.nodes:
            behind.setdefault(node, set[int]().union(*map(behind.__getitem__, node.all_input_nodes)))
        return {
            position
            for node in self.module.graph.output_node().all_input_nodes
            for result in leaves(torch.Tensor, node.meta.get("example_value"))
            for position in behind[node]
            if result.grad_fn is not None or (result.ndim and str(result.shape) != str(self.examples[position].shape))
        }

    def bind(self, args: Sequence[Any], written: Collection[int] = ()) -> Binding:
        return bind(args, self.tensors, self.tensors if self.reads_storage else written, self.reads_storage)

    def find_writes(self, args: Sequence[Any]) -> Mutations:
        return self.find_mutations(self.bind(args).signature(args, self.numbers))

    def find_mutations(self, signature: Signature) -> Mutations:
        """Returns what the graph writes to. It raises what eager would for a write that is not allowed."""
        if signature not in self._mutations:
            key = self.cache_key("mutations", signature)
            self._mutations[signature] = cache.remembered(key, lambda: find_mutations(self.module, signature))
        return self._mutations[signature]
