"""Operators and their dispatch."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
import torch.distributed._functional_collectives  # Registers the collectives' fake kernels.
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "core_aten_decompositions",
    "enable_python_dispatcher",
    "get_decompositions",
]

Operator = OpOverload | torch._ops.HigherOrderOperator
collectives = torch.ops._c10d_functional
assert_async = torch.ops.aten._assert_async.msg
torch_functions_skipped = torch._C.DisableTorchFunction
autocast_disabled = torch._C._DisableAutocast
is_inside_functorch = torch._C._are_functorch_transforms_active
is_profiling = torch._C._autograd._profiler_enabled
has_unawaited_collectives = torch._C._distributed_c10d._get_work_registry_size
no_torch_function: Any = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides ops on plain tensors from every mode and transform and from autograd, for fxshard's own work."""
    with (
        torch._C._DisableTorchDispatch(),
        torch_functions_skipped(),
        torch._C._DisableFuncTorch(),
        autocast_disabled(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def is_observed() -> bool:
    """Returns whether a mode or a transform would see an op."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack() or is_inside_functorch())


def higher_order(name: str) -> Operator:
    """Returns a higher-order op by name, after importing the module that defines it."""
    importlib.import_module(f"torch._higher_order_ops.{name.removesuffix('_impl').removesuffix('_backward')}")
    return getattr(torch.ops.higher_order, name)


def is_collective(op: object) -> bool:
    """Returns whether `op` is a functional collective, or the wait for one."""
    return getattr(op, "namespace", "") == "_c10d_functional"


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def sole_overload(op: Any) -> OpOverload | None:
    """Returns the operator that an overload, a packet of just one or a `custom_op` stands for."""
    if isinstance(op, torch._ops.OpOverloadPacket) and len(names := op.overloads()) == 1:
        op = getattr(op, names[0])
    op = op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
    return op if isinstance(op, OpOverload) else None


def is_composite(op: OpOverload) -> bool:
    """Returns whether torch defines `op` only in terms of other ops."""
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def onednn_convolution() -> OpOverload:
    """Returns an op that builds of torch without oneDNN lack."""
    return torch.ops.mkldnn._convolution_pointwise.default


def grouped_product(first: torch.Tensor, second: torch.Tensor, ends: torch.Tensor) -> torch.Tensor | None:
    """Runs CUDA's grouped matmul. Returns None unless the operands are bfloat16 and aligned to 16 bytes."""
    strides = [stride for tensor in (first, second) for stride in tensor.stride() if stride != 1]
    is_aligned = not any(n % 8 for n in (*strides, second.shape[-1], first.storage_offset(), second.storage_offset()))
    is_plain = first.numel() and all(1 in tensor.stride()[-2:] for tensor in (first, second))
    if not (first.is_cuda and first.dtype == torch.bfloat16 and is_aligned and is_plain):
        return None
    return torch._grouped_mm(first, second, ends) if torch.cuda.get_device_capability(first.device) >= (8, 0) else None


@functools.cache
def scratch_arguments(op: OpOverload) -> frozenset[int | str]:
    """Returns the positions and names of an op's workspace arguments, whose memory is partly uninitialised."""
    named = enumerate(argument.name for argument in schema(op).arguments)
    return frozenset(
        key for at, name in named if name in ("workspace", "reserve", "reserveSpace") for key in (at, name)
    )


def graph_modules(module: torch.nn.Module) -> list[torch.fx.GraphModule]:
    """Returns a graph's module, and then those of the bodies of its higher-order ops."""
    return [inner for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)]
