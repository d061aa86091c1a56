"""Traces each distinct piece of work once. Where a later block repeats it, its nodes are copied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxshard._torch.tensors import storage_id
from fxshard._torch.tracing import current_graph, fake_at, node_of, nodes_added, stand_for
from fxshard.ir.geometry import Geometry
from fxshard.ir.sizes import SYMBOLIC

Tensors = Sequence[torch.Tensor]


class _Result(NamedTuple):
    node: Node
    geometry: Geometry
    device: torch.device
    storage: int  # The first of the inputs, and then of the results, that has its memory.
    storage_bytes: int


@dataclass
class _Recording:
    inputs: list[Node]
    stages: list[list[Node]] = field(default_factory=list)
    results: list[_Result] | None = None  # None until it is complete, and if it cannot be replayed.


class Replayer:
    """For use while one graph is traced."""

    def __init__(self, is_symbolic: bool) -> None:
        self._is_symbolic = is_symbolic
        self._recordings: dict[Hashable, _Recording] = {}

    def begin(
        self, key: Hashable, sizes: Any, inputs: Tensors, work: Callable[[], Callable[[], Tensors]]
    ) -> Callable[[], Tensors]:
        """Traces or replays `work`, which has two stages like a collective and depends only on the arguments.

        `key` is as planned. `sizes` is whatever shows the symbolic sizes, which may differ where planned ones do not.
        """
        nodes = [node_of(tensor) for tensor in inputs]
        if None in nodes or any(map(_has_attachments, inputs)):
            return work()
        sources = [node for node in nodes if node is not None]
        geometries = tuple(map(Geometry.of, inputs))
        key = (key, repr((sizes, geometries)) if self._is_symbolic else geometries, tuple(map(sources.index, sources)))
        recording = self._recordings.get(key)
        if recording is None:
            return _record(self._recordings.setdefault(key, _Recording(sources)), inputs, work)
        if recording.results is None:
            return work()
        copies = dict(zip(recording.inputs, sources, strict=True))
        _copy(recording.stages[0], copies)

        def finish() -> Tensors:
            _copy(recording.stages[1], copies)
            return _rebuild(recording.results or [], inputs, copies)

        return finish


def _has_attachments(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "attention_results")


def _record(recording: _Recording, inputs: Tensors, work: Callable[[], Callable[[], Tensors]]) -> Callable[[], Tensors]:
    def watch(stage: Callable[[], Any]) -> Any:
        with nodes_added() as added:
            result = stage()
        recording.stages.append(added)
        return result

    second = watch(work)

    def finish() -> Tensors:
        results: Tensors = watch(second)
        tensors, recorded = [*inputs, *results], []
        storages = list(map(storage_id, tensors))
        for tensor in results:
            first, node = storages.index(storage_id(tensor)), node_of(tensor)
            if node is None or _has_attachments(tensor) or tensors[first].dtype != tensor.dtype:
                return results
            if first < len(inputs) and storages[: len(inputs)].count(storages[first]) > 1:
                return results  # It is not clear which of them it is a view of.
            recorded.append(_Result(node, Geometry.of(tensor), tensor.device, first, tensor.untyped_storage().nbytes()))
        added = set(itertools.chain(*recording.stages))
        outside = {source for node in added for source in node.all_input_nodes} - added - set(recording.inputs)
        if all(isinstance(source.meta.get("val"), SYMBOLIC) for source in outside):
            recording.results = recorded
        return results

    return finish


def _copy(nodes: Sequence[Node], copies: dict[Node, Node]) -> None:
    graph = current_graph()
    for node in nodes:
        # A size that was worked out before the recording serves every copy.
        copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))


def _rebuild(results: Sequence[_Result], inputs: Tensors, copies: dict[Node, Node]) -> Tensors:
    """Returns fake tensors that share memory as the recorded ones did."""
    tensors, known = list(inputs), {node_of(tensor): tensor for tensor in inputs}
    for node, geometry, device, storage, nbytes in results:
        if copies[node] not in known:
            known[copies[node]] = fake_at(nbytes if storage == len(tensors) else tensors[storage], *geometry, device)
            stand_for(known[copies[node]], copies[node])
        tensors.append(known[copies[node]])
    return tensors[len(inputs) :]
