"""Runs a Dynamo graph on its roots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fxshard._torch.tensors import is_transformed, storage_id, view_base
from fxshard.capture import bags, losses
from fxshard.capture.blocks import Blocks
from fxshard.capture.marks import Pins
from fxshard.capture.repeats import Block
from fxshard.capture.signature import Constant, Signature, View
from fxshard.ir.graph import leaves


class Run(torch.fx.Interpreter):
    """One run, with what it showed about aliasing."""

    def __init__(
        self, module: torch.fx.GraphModule, signature: Signature, roots: Sequence[torch.Tensor], pins: Pins
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.pins = pins
        self.arguments = [_argument(argument, roots) for argument in signature.arguments]
        self._numbers = {
            id(tensor): argument.value
            for tensor, argument in zip(self.arguments, signature.arguments, strict=True)
            if isinstance(argument, Constant) and argument.is_wrapped
        }
        self.owners = {storage_id(root): root for root in roots}  # The first tensor seen over each piece of memory.

    def results(self) -> list[Any]:
        with self.pins.collecting():
            return list(self.run(*self.arguments) or ())

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        for tensor in leaves(torch.Tensor, result):
            if tensor.layout == torch.strided and not is_transformed(tensor):
                base = view_base(tensor)
                self.owners.setdefault(storage_id(tensor), tensor if base is None else base)
        self.pins.renew()
        return result

    def call_method(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target == "item" and id(args[0]) in self._numbers:
            return self._numbers[id(args[0])]
        return super().call_method(target, args, kwargs)


class TracedRun(Run):
    """The run that is traced, in which some functions take forms that split better than torch's own."""

    def __init__(
        self, module: torch.fx.GraphModule, signature: Signature, roots: Sequence[torch.Tensor], blocks: Blocks
    ) -> None:
        super().__init__(module, signature, roots, Pins(emits=True))
        self._blocks = blocks
        self._parameters = {id(t) for t, root in zip(roots, signature.roots, strict=True) if root.is_parameter}
        self._projections: dict[torch.fx.Node | None, losses.Projection] = {}
        self._watched = set(map(losses.projection_behind, module.graph.nodes))

    def run_node(self, n: torch.fx.Node) -> Any:
        result = super().run_node(n)
        if n in self._watched:
            self._projections[n] = losses.Projection.of(result, *self.fetch_args_kwargs_from_env(n)[0])
        if n.target is torch.nn.functional.cross_entropy:
            projection = self._projections.get(losses.projection_behind(n))
            result = losses.cross_entropy(result, projection, *self.fetch_args_kwargs_from_env(n))
            self.owners.setdefault(storage_id(result), result)
        if n.target is torch.nn.functional.embedding_bag:
            result = bags.embedding_bag(result, *self.fetch_args_kwargs_from_env(n))
            self.owners.setdefault(storage_id(result), result)
        return result

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(body := self.fetch_attr(target), Block):
            return super().call_module(target, args, kwargs)
        if (results := self._blocks.call(body, args, self._numbers, self._parameters)) is not None:
            return results
        inner = TracedRun(body, Signature((), ()), (), self._blocks)
        inner.pins, inner.owners, inner._numbers = self.pins, self.owners, self._numbers
        return inner.run(*args)


def _argument(argument: View | Constant, roots: Sequence[torch.Tensor]) -> Any:
    if isinstance(argument, View):
        return argument.of(roots[argument.root])
    return torch.full((), argument.value, dtype=torch.float64, device="cpu") if argument.is_wrapped else argument.value
