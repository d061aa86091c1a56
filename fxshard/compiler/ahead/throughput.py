"""A plan's predicted step in the units that people compare: tokens a second, and the share of the devices' peak."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fxshard.compiler.ahead.tracing import Trace
from fxshard.cost.hardware import Hardware
from fxshard.formats.units import format_bytes
from fxshard.ir.graph import Call, Graph
from fxshard.plan import Plan
from fxshard.rules.registry import flops_of


def _without_recomputation(graph: Graph) -> Iterator[Call]:
    """Yields forward's calls, and those of backward that read a gradient. The others only repeat forward."""
    gradients = {output.tangent for output in graph.outputs}
    for call in graph.calls:
        if reads_one := not gradients.isdisjoint(call.inputs):
            gradients.update(call.outputs)
        if reads_one or not call.is_backward:
            yield call


def throughput_sentence(plan: Plan, trace: Trace, hardware: Hardware, tokens: int | None) -> str:
    """MFU is taken of the peak for 16 bits, unless most of the work is in float32."""
    calls = [call for traced in trace.graphs for call in _without_recomputation(traced.captured.graph)]
    flops, devices = sum(map(flops_of, calls)), math.prod(plan.mesh.values())
    narrow = sum(flops_of(call) for call in calls if call.inputs and call.inputs[0].dtype.itemsize <= 2)
    peak = hardware.flops_per_second * (hardware.half_precision_speedup if 2 * narrow > flops else 1)
    parts = []
    if tokens and plan.step_seconds:
        speed = tokens / plan.step_seconds
        parts.append(f"{speed:,.0f} tokens a second ({speed / devices:,.0f} a device)")
    if flops and plan.step_seconds:
        share = flops / (plan.step_seconds * devices * peak / hardware.product_share)
        parts.append(f"MFU {share:.1%}" + " of the profile's speed" * (hardware.product_share == 1))
    room = f" of {format_bytes(hardware.memory_bytes)}" if hardware.memory_bytes else ""
    parts.append(f"a peak of {format_bytes(plan.peak_bytes)}{room} a device")
    parts += [f"and {format_bytes(plan.host_bytes)} on its host"] * bool(plan.host_bytes)
    return f"Predicted: {', '.join(parts)}."
