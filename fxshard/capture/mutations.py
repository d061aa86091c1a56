"""A run on fake tensors that finds what a graph writes to, before anything is traced or changed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.ambient import Ambient
from fxshard._torch.autograd import saved_hooks_paused
from fxshard._torch.operators import OpOverload, TorchDispatchMode
from fxshard._torch.subclasses import is_made_of_parts
from fxshard._torch.tensors import storage_id, version
from fxshard._torch.tracing import DataDependentErrors, new_fake_mode
from fxshard.capture.interpreter import Run
from fxshard.capture.marks import Pins
from fxshard.capture.signature import Signature, View
from fxshard.capture.writes import check_write, written_tensors
from fxshard.errors import Uncapturable
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves


@dataclass(frozen=True)
class Mutations:
    written: frozenset[int]  # Positions of arguments whose memory is written to.
    versioned: tuple[int, ...]  # Those whose version eager raises, which batch norm's statistics' it does not.
    marked: frozenset[int]  # Positions of arguments whose memory `mark_sharding` is applied to.
    marks: tuple[int, ...]


class WriteWatcher(TorchDispatchMode):
    """Lists the tensors that ops write to, and raises for the writes that cannot be traced."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []  # Kept alive, so that no storage id is used twice.
        self.unfolded: dict[int, torch.Tensor] = {}  # Results of `unfold`, and views of those.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, OpOverload) and torch.Tag.inplace_view not in func.tags:
            for target in written_tensors(func, args, kwargs):
                check_write(func, target, leaves(torch.Tensor, (args, kwargs)))
                if Geometry.of(target).repeats_elements:
                    raise Uncapturable("it writes to elements that share memory")
                if id(target) in self.unfolded:
                    raise Uncapturable("it writes through unfold, where tracing would lose the other elements")
                self.written.append(target)
        result = func(*args, **kwargs)
        if func == torch.ops.aten.unfold.default or (getattr(func, "is_view", False) and id(args[0]) in self.unfolded):
            self.unfolded.update({id(view): view for view in leaves(torch.Tensor, result)})
        return result


@saved_hooks_paused()
def find_mutations(module: torch.fx.GraphModule, signature: Signature) -> Mutations:
    pins, watcher = Pins(emits=False), WriteWatcher()
    with new_fake_mode(), torch.set_grad_enabled(torch.is_grad_enabled()), Ambient.now().installed():
        with torch.inference_mode(False):  # Inference tensors have no versions.
            roots = [root.fake() for root in signature.roots]
        run = Run(module, signature, roots, pins)
        tensors = {position: arg for position, arg in enumerate(run.arguments) if isinstance(arg, torch.Tensor)}
        before = {position: (Geometry.of(arg), storage_id(arg)) for position, arg in tensors.items()}
        versions = {position: version(arg) for position, arg in tensors.items()}
        try:
            with watcher:
                results = run.results()
        except DataDependentErrors as error:
            raise Uncapturable("a size or a Python number in it depends on data") from error
    for result in filter(is_made_of_parts, results):
        raise Uncapturable(f"it returns a {type(result).__name__}")
    if any((Geometry.of(arg), storage_id(arg)) != before[position] for position, arg in tensors.items()):
        raise Uncapturable("it changes the shape or the storage of an argument")
    for argument, tensor in zip(signature.arguments, run.arguments, strict=True):
        if isinstance(argument, View) and argument.tracking == "detached" and tensor.requires_grad:
            raise Uncapturable("it writes values with a gradient to an argument that is a detached alias of another")

    def sharing_memory(others: list[torch.Tensor]) -> frozenset[int]:
        storages = {storage_id(other) for other in others}
        return frozenset(position for position, arg in tensors.items() if storage_id(arg) in storages)

    # Writes inside a higher-order op pass the watcher by.
    versioned = tuple(position for position, arg in tensors.items() if version(arg) != versions[position])
    return Mutations(
        written=sharing_memory(watcher.written + [tensors[position] for position in versioned]),
        versioned=versioned,
        marked=sharing_memory([pin.tensor for pin in pins.met]),
        marks=tuple(pin.mark for pin in pins.met),
    )


def reads_storage(module: torch.fx.GraphModule) -> bool:
    """Returns whether a graph may reach memory that lies between or around an argument's elements."""
    graphs = [child.graph for child in module.modules() if isinstance(child, torch.fx.GraphModule)]
    names = {str(getattr(node.target, "__name__", node.target)) for graph in graphs for node in graph.nodes}
    return any("as_strided" in name or "storage_offset" in name for name in names)
