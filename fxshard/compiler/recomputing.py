"""Checkpointed code that writes to a buffer, as batch norm does. Eager writes again when it recomputes in backward.

A traced checkpoint would write once. So such code is compiled by itself, and torch's own `checkpoint` runs it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from fxshard._torch.ambient import Ambient
from fxshard._torch.autograd import on_saving
from fxshard._torch.dynamo import traced_checkpoint
from fxshard._torch.tensors import storage_id
from fxshard._torch.tracing import new_fake_mode
from fxshard.capture import Root
from fxshard.capture.mutations import WriteWatcher
from fxshard.capture.repeats import structure
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves
from fxshard.ir.sizes import hinted

WRITTEN_ONCE = "fxshard_written_once"  # In the meta of a checkpoint that writes again: the operands that it does not.


def mark_repeated_writes(module: GraphModule) -> None:
    """Puts `WRITTEN_ONCE` on each checkpoint whose recomputation would write to one of its operands."""
    known: dict[Hashable, list[int] | None] = {}
    for owner in (each for each in module.modules() if isinstance(each, GraphModule)):
        for node in owner.graph.find_nodes(op="call_function", target=traced_checkpoint):
            body, (result, *operands) = getattr(owner, node.args[0].target), map(_example, (node, *node.args[1:]))
            if not any(tensor.requires_grad for tensor in leaves(torch.Tensor, result)):
                continue
            stops_early = not node.kwargs.get("use_reentrant", True) and node.kwargs.get("early_stop", True)
            key = structure(body), stops_early, *(getattr(operand, "requires_grad", None) for operand in operands)
            if key not in known:
                known[key] = _written_once(body, operands, stops_early)
            if known[key] is not None:
                node.meta[WRITTEN_ONCE] = known[key]


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _written_once(body: GraphModule, examples: Sequence[Any], stops_early: bool) -> list[int] | None:
    """Returns the operands that are written only after recomputing has stopped, or None if all written ones are."""
    watcher, saves = WriteWatcher(), [0]
    with new_fake_mode(), torch.enable_grad(), Ambient.now().installed():
        operands = [
            Root(hinted(Geometry.of(each)), each.device, each.requires_grad, is_leaf=False).fake()
            if isinstance(each, torch.Tensor)
            else hinted(each)
            for each in examples
        ]
        # What cannot run here cannot be captured either, and is reported then.
        with contextlib.suppress(Exception), watcher, on_saving(lambda: saves.append(len(watcher.written))):
            body(*operands)
    places = {storage_id(t): at for at, t in enumerate(operands) if isinstance(t, torch.Tensor) and not t.requires_grad}
    written = [places.get(storage_id(tensor)) for tensor in watcher.written]
    repeated = set(written[: saves[-1] if stops_early else None]) - {None}
    return sorted({at for at in written if at is not None} - repeated) if repeated else None


def run_checkpoint(written_once: Sequence[int], body: Callable[..., Any], *operands: Any, **settings: Any) -> Any:
    """Runs a compiled `body` under `checkpoint`. Recomputing runs all of it, so writes that eager skips are undone."""
    calls, is_reentrant = itertools.count(), settings.get("use_reentrant", True)
    # The other operands were free variables of the user's function. `checkpoint` would refuse a write to its own.
    passed = [
        at
        for at, operand in enumerate(operands)
        if getattr(operand, "requires_grad", False) and not (is_reentrant and isinstance(operand, torch.nn.Parameter))
    ]

    def run(*tensors: torch.Tensor) -> Any:
        kept = [(operands[at], operands[at].clone()) for at in written_once] if next(calls) else []
        try:
            return body(*(dict(enumerate(operands)) | dict(zip(passed, tensors, strict=True))).values())
        finally:
            for tensor, values in kept:
                tensor.data.copy_(values)

    return checkpoint(run, *map(operands.__getitem__, passed), **{**settings, "use_reentrant": is_reentrant})
