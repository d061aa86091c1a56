"""Names a graph by its contents, for ranks to compare, and for saved plans to be matched with."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from fxshard._torch.triton import functional_launch, portable
from fxshard.ir import ops
from fxshard.ir.graph import Graph, Value, leaves
from fxshard.layout import Layout, Partial, Split

_FORM = "fxshard graph 2"  # Saved plans hold these hashes, so any change to the text takes a new number.
_MOST_HASHED_ELEMENTS = 4096


def fingerprint(graph: Graph) -> str:
    """Returns a hash that is equal on ranks which can share a plan. Nothing compiled before it plays a part."""
    return hashlib.sha256("\n".join(canonical_lines(graph)).encode()).hexdigest()


def canonical_lines(graph: Graph) -> Iterator[str]:
    numbers = graph.numbering()

    def text(argument: Any) -> str:
        if isinstance(argument, Value):
            return f"%{numbers[argument]}"
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, dict) and leaves(Value, argument):  # The arguments of a Triton kernel, by name.
            return f"{{{', '.join(f'{name}={text(item)}' for name, item in argument.items())}}}"
        return _constant_text(argument)

    yield _FORM
    yield from (f"{value.dtype}{list(value.shape)} {value.device.type}" for value in numbers)
    yield from (str(tensor.tolist()) for tensor in graph.constants.values() if tensor.numel() <= _MOST_HASHED_ELEMENTS)
    for call in graph.calls:
        # A mark's number depends on what its process has compiled before.
        args = [text(call.args[0]), _layout_text(call.pinned)] if call.op is ops.pin else map(text, call.args)
        named = portable(call.kwargs) if call.op is functional_launch else call.kwargs
        kwargs = (f"{name}={text(argument)}" for name, argument in sorted(named.items()))
        yield f"{call.op}({', '.join([*args, *kwargs])})" + " at any size" * (call.factors is not None)
    for is_backward in (False, True):
        yield from (f"{kind} {text(value)}" for kind, value, _ in graph.results(is_backward))


def _constant_text(constant: Any) -> str:
    if isinstance(constant, torch.device):
        return constant.type
    if isinstance(constant, GraphModule):  # The body of a higher-order op, such as a branch of `cond`.
        numbers = {node: f"%{number}" for number, node in enumerate(constant.graph.nodes)}
        rows = (
            f"{node.op} {_target_text(constant, node)} {torch.fx.map_arg((node.args, node.kwargs), numbers.get)}"
            for node in numbers
        )
        return re.sub(r"(?<=type='cuda'), index=\d+", "", f"{{{'; '.join(rows)}}}")
    return re.sub(r" at 0x[0-9a-f]+", "", repr(constant))


def _target_text(module: GraphModule, node: torch.fx.Node) -> str:
    if node.op == "get_attr":
        body = getattr(module, str(node.target), None)
        return _constant_text(body) if isinstance(body, GraphModule) else ""
    return "" if node.op == "placeholder" else re.sub(r" at 0x[0-9a-f]+", "", str(node.target))


def _layout_text(layout: Layout | None) -> str:
    return " ".join(
        f"split {p.dim} {p.parts}" if isinstance(p, Split) else p.op if isinstance(p, Partial) else "whole"
        for p in (layout.placements if layout else ())
    )
