"""Keeps the results of tracing and compiling on disk, so that a second start skips both."""

from __future__ import annotations

import contextlib
import hashlib
import io
import operator
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from fxshard._torch.dynamo import checkpoint_policy, traced_checkpoint
from fxshard._torch.operators import OpOverload, graph_modules
from fxshard._torch.tracing import is_cacheable, tracing_state
from fxshard.capture.experts import routed_experts, with_routed_experts
from fxshard.capture.recurrent import RECURRENT
from fxshard.formats.cache import cache_folder, is_private, note_use, prune, source_digest, write_entry

_Result = TypeVar("_Result")
_FEWEST_NODES = 20  # Smaller graphs are traced about as fast as they are looked up.


def graph_key(module: torch.fx.GraphModule) -> str | None:
    """Returns a graph's cache key, or None unless it calls only torch's own functions, whose meaning its text fixes."""
    module = with_routed_experts(module)  # A library's own op may be gone then.
    modules = graph_modules(module)
    nodes = [node for each in modules for node in each.graph.nodes]
    if len(nodes) < _FEWEST_NODES or any(map(_is_foreign, nodes)) or any(map(checkpoint_policy, modules)):
        return None
    if not all(is_cacheable(each, known=(routed_experts, *RECURRENT.values())) for each in modules):
        return None
    names = [name for name, _ in module.named_modules()]
    return key_of(names, [each.code for each in modules], [node.meta.get("stack_trace") for node in nodes])


def _is_foreign(node: torch.fx.Node) -> bool:
    if node.op == "get_attr":  # The body of a checkpoint is a part of the text.
        return any(user.target is not traced_checkpoint or user.args[0] is not node for user in node.users)
    if node.target is traced_checkpoint:
        return not all(isinstance(setting, bool | str | None) for setting in node.kwargs.values())
    is_own = getattr(node.target, "namespace", "aten") == "aten" and not hasattr(node.target, "overloads")
    return node.op == "call_module" or not is_own


def key_of(*parts: Any) -> str:
    return hashlib.sha256(repr((parts, tracing_state(), source_digest(), torch.__version__)).encode()).hexdigest()


def remembered(key: str | None, work: Callable[[], _Result]) -> _Result:
    if key is not None and (recalled := recall(key)) is not None:
        return recalled
    result = work()
    if key is not None:
        remember(key, result)
    return result


def recall(key: str) -> Any | None:
    if not is_private(_path(key)):
        return None
    try:
        data = _path(key).read_bytes()
    except OSError:
        return None
    note_use(_path(key))
    return pickle.loads(data[32:]) if hashlib.sha256(data[32:]).digest() == data[:32] else None


def remember(key: str, result: Any) -> None:
    with contextlib.suppress(OSError, TypeError, AttributeError, pickle.PicklingError):
        _Pickler(buffer := io.BytesIO()).dump(result)
        write_entry(_path(key), hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue())
        prune(_path(key).parent)


def _path(key: str) -> Path:
    return cache_folder() / "graphs" / key[:32]


def _operator(name: str) -> OpOverload:
    return operator.attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return (_operator, (str(obj),)) if isinstance(obj, OpOverload) else NotImplemented
