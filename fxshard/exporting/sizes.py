"""The sizes of an export that change from call to call: asking for them, and what is known of them once traced."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from fxshard._torch.symbols import dims_marked, evaluate_formula, expression_of, guards_of, ones_as_symbols
from fxshard._torch.tracing import new_fake_mode
from fxshard.capture import Signature
from fxshard.compiler.dynamo_graph import DynamoGraph
from fxshard.errors import UsageError
from fxshard.ir.graph import leaves
from fxshard.ir.sizes import formulas, mapped
from fxshard.runtime.dynamic import Dimensions

Dynamic = Mapping[str, int | Sequence[int]]


def dynamic_dims(dynamic: Dynamic, named: Mapping[str, Any]) -> dict[str, list[int]]:
    """Returns the dims that change for each tensor. A pattern that names a container applies to the tensors in it."""
    if not isinstance(dynamic, Mapping):
        raise UsageError(f"export: dynamic is {dynamic!r}. Map names to dims, as in {{'input_ids': (0, 1)}}.")
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    found: dict[str, list[int]] = {}
    for pattern, given in dynamic.items():
        dims: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not all(type(dim) is int for dim in dims):
            raise UsageError(f"export: dynamic[{pattern!r}] is {given!r}. Give a dim, or a tuple of dims.")
        literal = str(pattern).replace("[", "[[]")
        matched = {
            name: tensor
            for name, tensor in tensors.items()
            if any(fnmatch.fnmatchcase(name, literal + rest) for rest in ("", ".*", "[[]*"))
            and all(-tensor.ndim <= dim < tensor.ndim for dim in dims)
        }
        if not matched:
            known = ", ".join(list(tensors)[:6])
            raise UsageError(f"export: dynamic names {pattern!r}, but no such tensor has the dims {dims}. Try {known}.")
        for name, tensor in matched.items():
            found[name] = sorted({*found.get(name, ()), *(dim % tensor.ndim for dim in dims)})
            if small := [dim for dim in dims if tensor.shape[dim] < 2]:
                raise UsageError(
                    f"export: dim {small[0]} of {name} is to change, but has the size {tensor.shape[small[0]]}. Give "
                    "an example in which it is at least 2."
                )
    return found


@contextlib.contextmanager
def traced_as_symbols(dims: Mapping[str, Sequence[int]], named: Mapping[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, its_dims in dims.items():
            stack.enter_context(dims_marked(named[name], its_dims))
        if dims:
            stack.enter_context(ones_as_symbols())
        yield


@dataclass(frozen=True)
class Symbolic:
    signature: Signature  # With formulas.
    hints: tuple[int, ...]
    guards: list[str]
    least: tuple[int, ...]

    @staticmethod
    def of(graph: DynamoGraph, signature: Signature, args: Sequence[Any]) -> Symbolic:
        dimensions = Dimensions(graph.examples)
        if not (live := dimensions.live(args)):
            return Symbolic(signature, (), [], ())
        if (general := dimensions.generalised(signature, args)) is None:
            raise UsageError("export: a size of the call follows from none of its arguments. Leave out dynamic.")
        sizes = [graph.examples[position] for position in live]
        hints, guards = tuple(args[position] for position in live), guards_of(sizes)
        symbols = dict(zip(map(expression_of, sizes), hints, strict=True))
        least = tuple(1 if _keeps_its_shapes(graph, args, symbols | {each: 1}) else 2 for each in symbols)
        return Symbolic(general, hints, guards, least)


def _keeps_its_shapes(graph: DynamoGraph, args: Sequence[Any], numbers: dict[Any, int]) -> bool:
    """Returns whether each op's result has its traced shape at these sizes. At a size of 1, a squeeze would not."""

    def sized(tree: Any) -> Any:
        return mapped(sympy.Basic, functools.partial(evaluate_formula, numbers), formulas(tree, {}))

    class Checking(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            result, traced = super().run_node(node), leaves(torch.Tensor, node.meta.get("example_value"))
            shapes = [tuple(tensor.shape) for tensor in leaves(torch.Tensor, result)]
            if traced and shapes != sized([tuple(tensor.shape) for tensor in traced]):
                raise RuntimeError(f"{node} changes its shape")
            return result

    def stand_in(example: Any, arg: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return torch.empty_strided(
                *sized((tuple(example.shape), example.stride())), dtype=arg.dtype, device=arg.device
            )
        return sized(example) if isinstance(example, torch.SymInt) else arg

    try:
        with new_fake_mode():
            Checking(graph.module).run(*map(stand_in, graph.examples, args))
    except RuntimeError:
        return False
    return True


def from_one(guards: Sequence[str]) -> list[str]:
    """Drops from the guards of a trace that its symbols are at least 2, since each has a least size of its own."""
    return [re.sub(r"(^|and )2 <= (L\['t\d+'\])(?=$| and| <=)", r"\g<1>1 <= \2", guard) for guard in guards]
