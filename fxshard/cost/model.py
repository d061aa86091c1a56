"""Predicted seconds for computing a call, for changing a layout and for keeping a tensor."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Collection, Sequence

import torch

from fxshard.cost.flow import TransferInfo, is_elementwise
from fxshard.cost.hardware import Hardware, Timing
from fxshard.ir.graph import SMALL_BYTES, Call, Value
from fxshard.layout import REPLICATE, SUM, Collective, Layout, Mesh, Split, Step, ranges, route
from fxshard.rules import Analysis, Strategy
from fxshard.rules.registry import flops_of
from fxshard.rules.strategies import exchanges

aten = torch.ops.aten

ALIGNMENT = 8  # Elements. CUDA's fast kernels for products need rows of whole 16 bytes, so other operands are padded.
_SMALLEST_PADDED = 64
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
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


def has_all_gather(device_type: str) -> bool:
    """On gloo, the functional all-gather corrupts the heap when another collective ends at the same moment.

    Gloo's worker threads write each finished collective's name to one string, with no lock, and only this one's is long
    enough to be allocated. An all-to-all is faster there anyway.
    """
    return device_type != "cpu"


@functools.lru_cache(maxsize=1 << 14)
def _misaligned(layout: Layout) -> float:
    """The share of ranks whose part of a matrix has to be padded."""
    shares = [0.0]
    for dim in range(len(layout.shape))[-2:] if len(layout.shape) > 1 else ():
        whole, parts = ranges.span(0, layout.shape[dim]), itertools.product(*layout.splits(dim).values())
        sizes = (ranges.count(functools.reduce(ranges.intersect, sets, whole)) for sets in parts)
        shares.append(statistics.fmean(size >= _SMALLEST_PADDED and size % ALIGNMENT > 0 for size in sizes))
    return max(shares)


class CostModel:
    def __init__(
        self,
        mesh: Mesh,
        hardware: Hardware,
        device_type: str = "cpu",
        reduce_dtype: torch.dtype | None = None,
        stands_in_for: str | None = None,
    ) -> None:
        """The graph's tensors are on `device_type`. Ahead of a job, that may stand in for another."""
        self.mesh, self.hardware, self.device_type, self.reduce_dtype = mesh, hardware, device_type, reduce_dtype
        self.target_type = stands_in_for or device_type
        self.threads = torch.get_num_threads() if self.target_type == "cpu" and stands_in_for is None else 1
        self.wants_alignment = self.target_type == "cuda"
        self._has_all_gather = has_all_gather(self.target_type)
        self._links = [hardware.link(axis, mesh.shape) for axis in range(mesh.ndim)]
        self._moves: dict[tuple[Layout, Layout, TransferInfo], float] = {}

    def compute_seconds(self, call: Call, analysis: Analysis, strategy: Strategy, passes: Sequence[float]) -> float:
        """`passes` is what `Flow.passes` gives."""
        seconds = self.work_seconds(call, analysis, strategy, passes)
        if passes and passes[-1] >= 1:  # A result in memory means a kernel to launch.
            seconds += self.hardware.dispatch_seconds
        for axis, nbytes in exchanges(analysis.factors, strategy):
            timings = [self.timing(way, axis) for way in ("all_gather", "all_to_all")]
            seconds += min(timing.seconds + nbytes / timing.bytes_per_second for timing in timings)
        return seconds

    def work_seconds(self, call: Call, analysis: Analysis, strategy: Strategy, passes: Sequence[float]) -> float:
        """The part of that which more ranks can divide."""
        tensors = zip(call.inputs + call.outputs, strategy.inputs + strategy.outputs, passes, strict=True)
        traffic = [(count, layout.largest_numel * value.dtype.itemsize) for value, layout, count in tensors]
        seconds = self._memory_seconds(sum(count * nbytes for count, nbytes in traffic))
        seconds += sum(self._mapping_seconds(nbytes) for count, nbytes in traffic[len(call.inputs) :] if count >= 1)
        if self.wants_alignment and call.op in _PRODUCTS:
            operands = zip(traffic, strategy.inputs + strategy.outputs, strict=True)
            seconds += self._memory_seconds(sum(2 * nbytes * _misaligned(layout) for (_, nbytes), layout in operands))
        if flops := flops_of(call) * strategy.share:
            # Memory is timed by a product with one row, so reading an element includes its first multiply-add.
            hidden = 2 * max((layout.largest_numel for layout in strategy.inputs), default=0) / flops
            seconds += self.arithmetic_seconds(call) * strategy.share * max(0.0, 1 - hidden)
        return seconds

    def arithmetic_seconds(self, call: Call) -> float:
        """For all of a call's FLOPs on one rank."""
        if not (flops := flops_of(call)):
            return 0.0
        speedup = self.hardware.half_precision_speedup if call.inputs[0].dtype.itemsize <= 2 else 1.0
        return flops / (self.hardware.flops_per_second * speedup)

    def may_differ(self, call: Call) -> bool:
        """Whether ranks that all compute a call from the same bits may round it differently.

        On CUDA many kernels add with atomics, and each rank tunes its own reductions. CPUs use atomics to scatter.
        """
        if self.target_type == "cuda":
            return bool(call.inputs) and not is_elementwise(call)
        return self.threads > 1 and call.op in _SCATTERED_SUMS

    def agreeing_steps(self, layout: Layout, axes: Collection[int]) -> tuple[Step, ...]:
        """Those that give the replicas along `axes` the first one's bits: a sum to which the others add zeros."""
        placements = (
            SUM if axis in axes and placement == REPLICATE and self.mesh.shape[axis] > 1 else placement
            for axis, placement in enumerate(layout.placements)
        )
        terms = Layout(layout.shape, tuple(placements))
        return route(layout, terms, self.mesh) + route(terms, layout, self.mesh)

    def agreeing_seconds(self, source: Layout, target: Layout, transfer_info: TransferInfo) -> float:
        """For the axes along which the move between the two sends nothing."""
        axes = [axis for axis, placement in enumerate(source.placements) if placement == REPLICATE]
        return sum(self._step_seconds(step, transfer_info) for step in self.agreeing_steps(target.reduced(), axes))

    def state_seconds(self, value: Value, layout: Layout, is_trained: bool) -> float:
        """What an input or an output costs outside the graph: the optimizer's step, and Python if it is split."""
        python = 0.0 if layout.is_replicated else self.hardware.dispatch_seconds
        if not is_trained:
            return python * (value.nbytes <= SMALL_BYTES)  # A large one is not worth keeping whole for that.
        nbytes = layout.largest_numel * value.dtype.itemsize
        return python * _OPTIMIZER_OPS + nbytes / self.hardware.optimizer_bytes_per_second

    def holding_seconds(self, value: Value, layout: Layout) -> float:
        return self._memory_seconds(_HOLDING_PASSES * layout.largest_numel * value.dtype.itemsize)

    def move_seconds(self, source: Layout, target: Layout, transfer_info: TransferInfo) -> float:
        if (key := (source, target, transfer_info)) not in self._moves:
            self._moves[key] = sum(self._step_seconds(step, transfer_info) for step in route(source, target, self.mesh))
        return self._moves[key]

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
        """`reduce_dtype` is for sums of finished gradients, and widens any other sum of 16-bit numbers."""
        is_sum = (
            step.kind != "local" and step.source.placements[step.axis] == SUM and transfer_info.dtype.is_floating_point
        )
        if self.reduce_dtype is None or not is_sum:
            return transfer_info.dtype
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
            estimates[collective] = sending + min(
                timing.seconds, timing.seconds / transfer_info.bucket_size + sending / _BUCKET_LATENCIES
            )
        return estimates

    def timing(self, collective: Collective, axis: int) -> Timing:
        is_replaced = collective == "all_gather" and not self._has_all_gather
        return getattr(self._links[axis], "all_to_all" if is_replaced else collective)

    def bucket_bytes(self, collective: Collective, axis: int) -> float:
        timing = self.timing(collective, axis)
        return _BUCKET_LATENCIES * timing.seconds * timing.bytes_per_second

    def copying_seconds(self, step: Step, transfer_info: TransferInfo) -> float:
        """For packing what is sent and assembling the result. Both take longer where elements lie apart."""
        if step.kind == "local":
            return self._memory_seconds(_SLICING_PASSES * step.target.largest_numel * transfer_info.dtype.itemsize)
        placements = (step.source.placements[step.axis], step.target.placements[step.axis])
        splits = [placement for placement in placements if isinstance(placement, Split)]
        scatter = any(split.dim for split in splits) + any(len(part) > 1 for split in splits for part in split.parts)
        elements = step.source.largest_numel + step.target.largest_numel
        moving = self._memory_seconds(
            (1 + scatter / 4 + transfer_info.is_transposed) * elements * transfer_info.dtype.itemsize
        )
        return moving + self._mapping_seconds(step.target.largest_numel * transfer_info.dtype.itemsize)

    def _mapping_seconds(self, nbytes: int) -> float:
        """What page faults add to the writing of a result."""
        if nbytes < FRESH_BYTES or (speed := self.hardware.fresh_bytes_per_second) is None:
            return 0.0
        return max(0.0, nbytes / speed - self._memory_seconds(nbytes))

    def _memory_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_bytes_per_second
