"""Predicted seconds for computing a call, for changing a layout and for keeping a tensor."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

from fxshard.graph import Call, Value
from fxshard.layout import Layout, Mesh, Step, route
from fxshard.rules import Analysis, Strategy

# Passes over a parameter's bytes in one unfused Adam step, counting reads and writes.
_OPTIMIZER_PASSES = 18
# Neighbouring pointwise ops and reductions fuse, so that most of their tensors never reach memory.
_UNFUSED_SHARE = 0.25
# Far below the cost of reading the bytes once. It only breaks ties, in favour of holding less.
_HOLDING_PASSES = 0.02


@dataclass(frozen=True)
class Hardware:
    """What one rank achieves."""

    device_type: str
    flops_per_second: float  # In float32.
    half_precision_speedup: float
    memory_bytes_per_second: float
    link_bytes_per_second: float
    collective_seconds: float  # For one with no payload.


def default_hardware(device_type: str) -> Hardware:
    """Round figures for one CPU core with gloo, and for a data-centre GPU with NCCL."""
    if device_type == "cpu":
        return Hardware(device_type, 6e10, 1.0, 1e10, 1e9, 3e-4)
    return Hardware(device_type, 5e13, 10.0, 2.5e12, 2e11, 2e-5)


@dataclass(frozen=True)
class CostModel:
    mesh: Mesh
    hardware: Hardware

    def compute_seconds(self, call: Call, analysis: Analysis, strategy: Strategy) -> float:
        rule = analysis.rule
        if rule is not None and rule.is_view:
            return 0.0
        tensors = zip(call.inputs + call.outputs, strategy.inputs + strategy.outputs, strict=True)
        seconds = self._memory_seconds(sum(layout.largest_numel * value.dtype.itemsize for value, layout in tensors))
        if rule is None:
            return seconds
        if rule.flops is None:
            return seconds * _UNFUSED_SHARE
        speedup = self.hardware.half_precision_speedup if call.outputs[0].dtype.itemsize <= 2 else 1.0
        return seconds + rule.flops(call) * strategy.share / (self.hardware.flops_per_second * speedup)

    def holding_seconds(self, value: Value, layout: Layout, is_trained: bool) -> float:
        passes = _HOLDING_PASSES + (_OPTIMIZER_PASSES if is_trained else 0)
        return self._memory_seconds(passes * layout.largest_numel * value.dtype.itemsize)

    def move_seconds(self, source: Layout, target: Layout, dtype: torch.dtype) -> float:
        return 0.0 if source == target else _move_seconds(self, source, target, dtype.itemsize)

    def step_seconds(self, step: Step, itemsize: int) -> float:
        copying = self._memory_seconds(step.target.largest_numel * itemsize)
        if step.kind == "local":
            return copying * _UNFUSED_SHARE
        sending = max(step.sent_elements, step.received_elements) * itemsize / self.hardware.link_bytes_per_second
        return self.hardware.collective_seconds + sending + copying

    def _memory_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_bytes_per_second


@functools.lru_cache(maxsize=1 << 16)
def _move_seconds(model: CostModel, source: Layout, target: Layout, itemsize: int) -> float:
    return sum(model.step_seconds(step, itemsize) for step in route(source, target, model.mesh))
