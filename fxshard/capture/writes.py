"""Which tensors an op writes to, and the writes that eager PyTorch rejects."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fxshard._torch.operators import OpOverload, schema
from fxshard._torch.tensors import storage_id
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import leaves

aten = torch.ops.aten

# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = (
    aten.native_batch_norm,
    aten.cudnn_batch_norm,
    aten.miopen_batch_norm,
    aten.batch_norm,
    aten.instance_norm,
)
# Eager lets these write to a tensor whose elements share memory.
_MAY_REPEAT = (aten.fill_, aten.zero_, aten.masked_fill_, aten.index_put_, aten.index_fill_)


@functools.cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    if op.overloadpacket in _BATCH_NORMS:
        return "running_mean", "running_var"
    return tuple(arg.name for arg in schema(op).arguments if arg.alias_info is not None and arg.alias_info.is_write)


def written_tensors(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    if not (names := _written_names(op)):
        return []
    named = {**dict(zip((arg.name for arg in schema(op).arguments), args, strict=False)), **kwargs}
    if op.overloadpacket in _BATCH_NORMS and not (named.get("training") or named.get("use_input_stats")):
        return []
    return leaves(torch.Tensor, [named.get(name) for name in names])


def check_write(op: OpOverload, target: torch.Tensor, operands: Sequence[torch.Tensor]) -> None:
    """Raises what eager kernels raise when a result would depend on the order of writes."""
    written = Geometry.of(target)
    if written.repeats_elements and op.overloadpacket not in _MAY_REPEAT:
        raise RuntimeError(
            f"{op}: unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )
    if not (torch.Tag.pointwise in op.tags or op == aten.copy_.default) or not written.is_dense:
        return
    for operand in operands:
        if (
            operand is target
            or storage_id(operand) != storage_id(target)
            or not (read := Geometry.of(operand)).is_dense
        ):
            continue
        (start, stop), (low, high) = written.byte_range, read.byte_range
        is_same = (start, stop) == (low, high) and read.strides == written.strides
        if max(start, low) < min(stop, high) and not is_same:
            raise RuntimeError(
                f"{op}: unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                "single memory location. Please clone() the tensor before performing the operation."
            )
