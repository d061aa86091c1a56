"""Launches of a user's Triton kernel. A graph names the kernel and its constants by places in a process's tables."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap

_TABLE = triton_kernel_wrap.kernel_side_table
in_place_launch = triton_kernel_wrap.triton_kernel_wrapper_mutation
functional_launch = triton_kernel_wrap.triton_kernel_wrapper_functional


def _function(launch: Mapping[str, Any]) -> Any:
    kernel: Any = _TABLE.get_kernel(launch["kernel_idx"])
    while not hasattr(kernel, "src"):  # It is tuned.
        kernel = kernel.fn
    return kernel


def kernel_name(launch: Mapping[str, Any]) -> str:
    return f"the Triton kernel {_function(launch).__name__}"


def portable(launch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a launch's arguments in a form that is the same in every process."""
    constants = sorted(_TABLE.get_constant_args(launch["constant_args_idx"]).items())
    source = hashlib.sha256(_function(launch).src.encode()).hexdigest()[:16]
    return {**launch, "kernel_idx": source, "constant_args_idx": constants}


def share_constants(module: torch.fx.GraphModule) -> None:
    """Gives launches with equal constants one place. Dynamo takes a new one each time, which hides that they repeat."""
    for inner in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        if launches := inner.graph.find_nodes(op="call_function", target=in_place_launch):
            firsts = {repr(constants): place for place, constants in reversed(_TABLE.constant_args.items())}
            for node in launches:
                constants = _TABLE.get_constant_args(node.kwargs["constant_args_idx"])
                node.update_kwarg("constant_args_idx", firsts[repr(constants)])
            inner.recompile()
