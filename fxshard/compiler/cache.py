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

from fxshard._torch.operators import OpOverload
from fxshard._torch.tracing import is_cacheable, tracing_state
from fxshard.formats.cache import cache_folder, is_private, note_use, prune, source_digest, write_entry

_Result = TypeVar("_Result")
_FEWEST_NODES = 20  # Smaller graphs are traced about as fast as they are looked up.


def graph_key(module: torch.fx.GraphModule) -> str | None:
    """Returns a graph's cache key, or None unless it calls only torch's own functions, whose meaning its text fixes."""
    nodes = module.graph.nodes
    is_foreign = any(getattr(node.target, "namespace", "aten") != "aten" or node.op == "get_attr" for node in nodes)
    is_foreign |= any(node.op == "call_module" or hasattr(node.target, "overloads") for node in nodes)
    if len(nodes) < _FEWEST_NODES or is_foreign or not is_cacheable(module):
        return None
    return key_of(module.code, [node.meta.get("stack_trace") for node in nodes])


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
