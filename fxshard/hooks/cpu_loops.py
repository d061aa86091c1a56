"""Keeps Inductor from dropping the end of a loop on CPUs.

It turns a loop whose index is divided by a constant, as for the scales of blocks, into two loops, even if the constant
does not divide its length. A shard may well end within a block.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.cpp import CppScheduling
from torch.utils._sympy.functions import FloorDiv

from fxshard.hooks.patching import wrap
from fxshard.job import per_job


def _leaves_rest(node: Any) -> bool:
    _, body, _ = node.node.get_default_sizes_body()
    lengths = body.var_ranges
    divisions = (each.args for index in body.indexing_exprs.values() for each in index.atoms(FloorDiv))
    return any(variable in lengths and lengths[variable] % divisor != 0 for variable, divisor in divisions)


def _split_loops(original: Callable[..., Any], scheduling: Any, nodes: list[Any]) -> Any:
    divides = any(index.has(FloorDiv) for node in nodes for index in node._body.indexing_exprs.values())
    return nodes if divides and any(map(_leaves_rest, nodes)) else original(scheduling, nodes)


@per_job
def keep_ends_of_loops() -> None:
    wrap(CppScheduling, "try_loop_split", _split_loops)
