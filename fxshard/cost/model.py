"""Predicted seconds for computing a call, for changing a layout and for keeping a tensor."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from fxshard.cost.flow import TransferInfo
from fxshard.cost.hardware import Hardware, Timing
from fxshard.ir import ops
from fxshard.ir.graph import SMALL_BYTES, Call, Value
from fxshard.layout import REPLICATE, SUM, Collective, Layout, Mesh, Split, Step, ranges, route
from fxshard.layout.layout import part_sizes
from fxshard.rules import Analysis, Strategy, analyse
from fxshard.rules.kinds import is_elementwise, is_exact
from fxshard.rules.ops import attention, matmul
from fxshard.rules.registry import flops_of, scratch_of
from fxshard.rules.strategies import Sending

aten = torch.ops.aten

ALIGNMENT = 8  # Elements. CUDA's fast kernels for products need rows of whole 16 bytes, so other operands are padded.
_SMALLEST_PADDED = 64
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_PRODUCTS_OF_BYTES = (*matmul.SCALED, aten._int_mm.default)
_BYTES_SPEEDUP = 2.0  # Over 16 bits, in the peak figures of every GPU that has such products.
_ATTENTIONS = (*attention.FORWARD, *attention.BACKWARD, ops.tiled_attention, ops.tiled_attention_backward)
_MASKED_SPEED = 0.5  # On CUDA a mask rules out the flash kernel.
_TILE, _DEEPEST_TILE, _WAVE_ELEMENTS = 64, 4096, 128**3  # A wave is a tile of 128 by 128 for each multiprocessor.
_SCATTERED_SUMS = (
    aten.index_put.default, aten.index_add.default, aten.scatter_add.default, aten.scatter_reduce.two,
    aten.embedding_dense_backward.default,
)  # fmt: skip
OPTIMIZER_BLOCK_BYTES = 1 << 20  # For each thread of a CPU. Such blocks of a parameter and its state stay in cache.
FRESH_BYTES = 32 << 20  # From this size on, glibc maps new pages for each allocation.
_OPTIMIZER_OPS = 10  # On each parameter, in one AdamW step.
# Not time but a price on memory: saving a byte of state is worth this share of the time that reading it takes.
_HOLDING_PASSES = 0.4
_SLICING_PASSES = 0.25  # Taking a part of what a rank holds is usually a view, or fuses.
_BUCKET_LATENCIES = 10  # A bucket is full once its bytes take this many times as long as an empty collective.
_MOST_BUCKET_BYTES = 256 << 20
_LAUNCHES_AFTER_A_SYNC, _LAUNCHES_OF_A_LAYER = 20, 60


def has_all_gather(device_type: str) -> bool:
    """Returns False for gloo, whose functional all-gather corrupts the heap if another collective ends at that moment.

    Gloo's worker threads write each finished collective's name to one string, with no lock, and only this one's is long
    enough to be allocated. An all-to-all is faster there anyway.
    """
    return device_type != "cpu"


@functools.lru_cache(maxsize=1 << 14)
def _misaligned(layout: Layout) -> float:
    """Returns the share of ranks whose part of a matrix has to be padded."""
    shares = [0.0]
    for dim in range(len(layout.shape))[-2:] if len(layout.shape) > 1 else ():
        sizes = part_sizes(layout.shape[dim], tuple(layout.splits(dim).values()))
        padded = sum(ranks for size, ranks in sizes.items() if size >= _SMALLEST_PADDED and size % ALIGNMENT)
        shares.append(padded / sum(sizes.values()))
    return max(shares)


def _flops_in_tiles(call: Call, strategy: Strategy) -> float:
    """Returns the FLOPs that a GPU pays for: whole tiles of a matmul, and half of an idle last wave.

    A product with fewer tiles than a wave is split along its depth to fill one, so that wave is shorter.
    """
    first = strategy.inputs[call.op == aten.addmm.default]
    (*batch, rows, columns), depth = strategy.outputs[0].largest_shape, first.largest_shape[-1]
    padded = math.prod([*batch, *(-(-size // _TILE) * _TILE for size in (rows, columns))])
    return 2.0 * (padded * depth + min(padded, _WAVE_ELEMENTS) / 2 * min(depth, _DEEPEST_TILE))


class SendingCost(NamedTuple):
    sending: Sending
    seconds: float
    beside_seconds: float  # Of those, the ones in which the call has something to compute.


class CallCost(NamedTuple):
    analysis: Analysis
    flops: float  # On one device.
    compute_seconds: float
    sendings: tuple[SendingCost, ...]
    seconds: float  # Of both, as far as they do not overlap.


def _busiest_load(experts: int, held: int, spread: float) -> float:
    """Returns how many times its even share of the tokens the busiest rank is expected to get.

    The experts' loads differ by `spread`, as a share of their mean. Blom's formula gives the largest of the ranks'.
    """
    if not 0 < held < experts:
        return 1.0
    ranks = experts / held
    return 1 + spread / math.sqrt(held) * statistics.NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))


class CostModel:
    routing_spread = 0.2  # Assumed, of a router that is trained to be balanced.

    def __init__(
        self,
        mesh: Mesh,
        hardware: Hardware,
        device_type: str = "cpu",
        reduce_dtype: torch.dtype | None = None,
        stands_in_for: str | None = None,
        stage_axis: int | None = None,
    ) -> None:
        """The graph's tensors are on `device_type`. Ahead of a job they may stand in for those on `stands_in_for`."""
        self.mesh, self.hardware, self.device_type, self.reduce_dtype = mesh, hardware, device_type, reduce_dtype
        self._stands_in_for, self.stage_axis = stands_in_for, stage_axis
        self.axes = [
            axis for axis, size in enumerate(mesh.shape) if size > 1 and axis != stage_axis
        ]  # That split calls.
        self.target_type = stands_in_for or device_type
        self.threads = torch.get_num_threads() if self.target_type == "cpu" and stands_in_for is None else 1
        self.wants_alignment = self.target_type == "cuda"
        self._has_all_gather = has_all_gather(self.target_type)
        self._links = [hardware.link(axis, mesh.shape) for axis in range(mesh.ndim)]
        self._moves: dict[tuple[Layout, Layout, TransferInfo], tuple[float, float]] = {}
        self._calls: dict[Hashable, CallCost] = {}

    def within_stages(self, axis: int | None) -> CostModel:
        return type(self)(self.mesh, self.hardware, self.device_type, self.reduce_dtype, self._stands_in_for, axis)

    def of_call(self, call: Call, strategy: Strategy, passes: tuple[float, ...]) -> CallCost:
        """Returns the cost of a call under a strategy. `passes` comes from `Flow.passes`."""
        if (cost := self._calls.get(key := (call.signature, strategy, passes))) is None:
            cost = self._calls[key] = self.call_cost(call, analyse(call), strategy, passes)
        return cost

    def call_cost(self, call: Call, analysis: Analysis, strategy: Strategy, passes: Sequence[float]) -> CallCost:
        computing = self.work_seconds(call, analysis, strategy, passes)
        if passes and passes[-1] >= 1:  # A result in memory means a kernel to launch.
            computing += self.hardware.launch_seconds
        sendings = tuple(self._sending_cost(call, strategy, sending) for sending in analysis.sendings(call, strategy))
        hidden = min(computing, self.hardware.overlap * sum(sent.beside_seconds for sent in sendings))
        total = computing + sum(sent.seconds for sent in sendings) - hidden
        return CallCost(analysis, flops_of(call), computing, sendings, total)

    def _sending_cost(self, call: Call, strategy: Strategy, sending: Sending) -> SendingCost:
        if sending.kind == "ring":
            timings = [self.hardware.pair(sending.axis, self.mesh.shape)]
        else:
            ways: list[Collective] = ["all_to_all", "all_gather"] if sending.kind == "summary" else ["all_to_all"]
            timings = [self.timing(way, sending.axis) for way in ways]
        seconds = min(sending.collectives * way.seconds + sending.comm_bytes / way.bytes_per_second for way in timings)
        if sending.kind != "dispatch":
            return SendingCost(sending, seconds, seconds * (sending.kind == "ring"))
        beside = self.dispatch_overlap(call, strategy) * sending.comm_bytes / timings[0].bytes_per_second
        if self.target_type == "cuda":
            # In forward the host waits for the counts, and the GPU then for the host. That rules out a CUDA graph.
            seconds += _LAUNCHES_AFTER_A_SYNC * self.hardware.dispatch_seconds * (call.op == ops.experts)
            seconds += _LAUNCHES_OF_A_LAYER * (self.hardware.dispatch_seconds - self.hardware.launch_seconds)
        return SendingCost(sending, seconds, beside)

    def dispatch_overlap(self, call: Call, strategy: Strategy) -> float:
        """Returns the share of the tokens' ways that has computing beside it.

        The first wave's way there has none, nor has the last one's way back, unless weights' gradients follow it.
        """
        waves = ops.waves_of_experts(strategy.inputs[call.input_names.index("up")].largest_shape[0], self.target_type)
        exposed = 1 if call.op == ops.experts_backward and any(call.arg("wanted")[:2]) else 2
        return 1 - exposed / (2 * waves)

    def work_seconds(self, call: Call, analysis: Analysis, strategy: Strategy, passes: Sequence[float]) -> float:
        """Returns the part of a call's time that more ranks can divide."""
        tensors = zip(call.inputs + call.outputs, strategy.inputs + strategy.outputs, passes, strict=True)
        traffic = [(count, layout.largest_numel * value.dtype.itemsize) for value, layout, count in tensors]
        seconds = self._memory_seconds(sum(count * nbytes for count, nbytes in traffic))
        seconds += sum(self._mapping_seconds(nbytes) for count, nbytes in traffic[len(call.inputs) :] if count >= 1)
        scratch = scratch_of(call, strategy.inputs)
        seconds += self._memory_seconds(scratch.moved_bytes) + scratch.launches * self.hardware.launch_seconds
        if self.wants_alignment and call.op in _PRODUCTS:
            operands = zip(traffic, strategy.inputs + strategy.outputs, strict=True)
            seconds += self._memory_seconds(sum(2 * nbytes * _misaligned(layout) for (_, nbytes), layout in operands))
        if flops := flops_of(call) * strategy.share:
            # Memory is timed by a product with one row, so reading an element includes its first multiply-add.
            first = 2 * max((layout.largest_numel for layout in strategy.inputs), default=0) / flops
            arithmetic = self.arithmetic_seconds(call) * strategy.share
            if call.op in (ops.experts, ops.experts_backward):
                weights = strategy.inputs[call.input_names.index("up")]
                arithmetic *= _busiest_load(weights.shape[0], weights.largest_shape[0], self.routing_spread)
            seconds += arithmetic - min(seconds, arithmetic * min(1.0, first))
            if self.target_type == "cuda" and call.op in (*_PRODUCTS, *_PRODUCTS_OF_BYTES):
                seconds = max(seconds, self.arithmetic_seconds(call) * _flops_in_tiles(call, strategy) / flops_of(call))
        return seconds

    def arithmetic_seconds(self, call: Call) -> float:
        """Returns the time that all of a call's FLOPs would take on one rank."""
        if not (flops := flops_of(call)):
            return 0.0
        speedup = self.hardware.half_precision_speedup if call.inputs[0].dtype.itemsize <= 2 else 1.0
        if self.target_type == "cuda" and call.op in _PRODUCTS_OF_BYTES:
            speedup *= _BYTES_SPEEDUP
        if call.op in _ATTENTIONS:
            is_masked = "attn_bias" in call.input_names or (call.has("mask") and call.arg("mask"))
            speedup *= self.hardware.attention_speed * (_MASKED_SPEED if is_masked and self.wants_alignment else 1.0)
        return flops / (self.hardware.flops_per_second * speedup)

    def may_differ(self, call: Call) -> bool:
        """Returns whether ranks that all compute a call from the same bits may round it differently.

        On CUDA many kernels add with atomics, and each rank tunes its own reductions. CPUs use atomics to scatter.
        """
        if self.target_type == "cuda":
            return not (is_elementwise(call) or is_exact(call))
        return self.threads > 1 and call.op in _SCATTERED_SUMS

    def agreeing_steps(self, layout: Layout, axes: Collection[int]) -> tuple[Step, ...]:
        """Returns steps that give replicas along `axes` the first one's bits, by a sum with zeros."""
        placements = (
            SUM if axis in axes and placement == REPLICATE and axis in self.axes else placement
            for axis, placement in enumerate(layout.placements)
        )
        terms = Layout(layout.shape, tuple(placements))
        return route(layout, terms, self.mesh) + route(terms, layout, self.mesh)

    def agreeing_seconds(self, source: Layout, target: Layout, transfer_info: TransferInfo) -> float:
        """Returns the time to make replicas agree, along the axes on which the reshard itself sends nothing."""
        axes = [axis for axis, placement in enumerate(source.placements) if placement == REPLICATE]
        return sum(self._step_seconds(step, transfer_info) for step in self.agreeing_steps(target.reduced(), axes))

    def state_seconds(self, value: Value, layout: Layout, is_trained: bool) -> float:
        """Returns an input's or output's time outside the graph: the optimizer's step, and Python if it is split."""
        is_split = not layout.is_replicated
        if not is_trained:  # A large one is not worth keeping whole for that.
            return self.hardware.launch_seconds * (is_split and value.nbytes <= SMALL_BYTES)
        python, nbytes = self.hardware.dispatch_seconds * is_split, layout.largest_numel * value.dtype.itemsize
        return python * _OPTIMIZER_OPS + nbytes / self.hardware.optimizer_bytes_per_second

    def holding_seconds(self, value: Value, layout: Layout) -> float:
        return self._memory_seconds(_HOLDING_PASSES * layout.largest_numel * value.dtype.itemsize)

    def move_seconds(self, source: Layout, target: Layout, transfer_info: TransferInfo, hiding: float = 0.0) -> float:
        """Returns a reshard's time. `hiding` is the share of background transfers that overlaps with computing."""
        if (known := self._moves.get(key := (source, target, transfer_info))) is None:
            steps = route(source, target, self.mesh)
            sends = [step for step in steps if step.kind != "local"]
            # Only the first step of a weight is prefetched.
            background = sends if transfer_info.is_gradient else sends[: transfer_info.is_early]
            hideable = self.hardware.overlap * sum(min(self._ways(step, transfer_info).values()) for step in background)
            known = self._moves[key] = sum(self._step_seconds(step, transfer_info) for step in steps), hideable
        return known[0] - hiding * known[1]

    def _step_seconds(self, step: Step, transfer_info: TransferInfo) -> float:
        if step.kind == "local":
            return self.copying_seconds(step, transfer_info)
        seconds = self.copying_seconds(step, transfer_info) + min(self._ways(step, transfer_info).values())
        if not step.is_shift:
            return seconds
        sending = (
            step.sent_elements * transfer_info.dtype.itemsize / self.timing("all_to_all", step.axis).bytes_per_second
        )
        return sending + (seconds - sending) / transfer_info.siblings

    def wire_dtype(self, step: Step, transfer_info: TransferInfo) -> torch.dtype:
        """Returns the dtype that is sent: a gradient's own, or `reduce_dtype`, which also widens other 16-bit sums."""
        is_sum = (
            step.kind != "local" and step.source.placements[step.axis] == SUM and transfer_info.dtype.is_floating_point
        )
        if not is_sum:
            return transfer_info.dtype
        if self.reduce_dtype is None:
            return transfer_info.gradient_dtype or transfer_info.dtype
        is_wider = transfer_info.dtype.itemsize == 2 < self.reduce_dtype.itemsize
        return self.reduce_dtype if transfer_info.is_gradient or is_wider else transfer_info.dtype

    def cheapest_way(self, step: Step, transfer_info: TransferInfo) -> Collective:
        ways = self._ways(step, transfer_info)
        return min(ways, key=ways.__getitem__)

    def _ways(self, step: Step, transfer_info: TransferInfo) -> dict[Collective, float]:
        estimates, dtype = {}, self.wire_dtype(step, transfer_info)
        for collective, elements in step.ways(dtype).items():
            if collective == "all_gather" and not self._has_all_gather:
                continue
            timing = self.timing(collective, step.axis)
            sending = elements * dtype.itemsize / timing.bytes_per_second
            sending *= self.unfused_share(collective, step.axis, transfer_info)
            estimates[collective] = sending + min(
                timing.seconds, timing.seconds / transfer_info.bucket_size + sending / _BUCKET_LATENCIES
            )
        return estimates

    def unfused_share(self, collective: Collective, axis: int, transfer_info: TransferInfo) -> float:
        """Returns the share of an activation's collective that stays exposed once it is pipelined with its matmul."""
        is_fused = collective in ("all_gather", "reduce_scatter") and not self.hardware.spans_hosts(
            axis, self.mesh.shape
        )
        is_activation = not (transfer_info.is_early or transfer_info.is_gradient)
        return 1 - self.hardware.product_overlap * (is_fused and is_activation)

    def link_name(self, axis: int) -> str:
        """Axes share the wires within a host, and those between hosts."""
        if self.hardware.between_hosts is None:
            return f"axis {self.mesh.names[axis]}"
        return "between hosts" if self.hardware.spans_hosts(axis, self.mesh.shape) else "within a host"

    def timing(self, collective: Collective, axis: int) -> Timing:
        is_replaced = collective == "all_gather" and not self._has_all_gather
        return getattr(self._links[axis], "all_to_all" if is_replaced else collective)

    def bucket_bytes(self, collective: Collective, axis: int) -> float:
        timing = self.timing(collective, axis)
        return min(_MOST_BUCKET_BYTES, _BUCKET_LATENCIES * timing.seconds * timing.bytes_per_second)

    def copying_seconds(self, step: Step, transfer_info: TransferInfo) -> float:
        """Returns the time to pack what is sent and to assemble the result. Both are slower for scattered elements."""
        if step.kind == "local":
            return self._memory_seconds(_SLICING_PASSES * step.target.largest_numel * transfer_info.dtype.itemsize)
        placements = (step.source.placements[step.axis], step.target.placements[step.axis])
        splits = [placement for placement in placements if isinstance(placement, Split)]
        scatter = any(split.dim for split in splits) + any(ranges.extent(split.parts).most_runs > 1 for split in splits)
        elements = step.source.largest_numel + step.target.largest_numel
        moving = self._memory_seconds(
            (1 + scatter / 4 + transfer_info.is_transposed) * elements * transfer_info.dtype.itemsize
        )
        return moving + self._mapping_seconds(step.target.largest_numel * transfer_info.dtype.itemsize)

    def _mapping_seconds(self, nbytes: int) -> float:
        """Returns what page faults add to the writing of a result."""
        if nbytes < FRESH_BYTES or (speed := self.hardware.fresh_bytes_per_second) is None:
            return 0.0
        return max(0.0, nbytes / speed - self._memory_seconds(nbytes))

    def _memory_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_bytes_per_second
