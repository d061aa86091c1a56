"""Dropout inside CUDA's fused attention kernels, when the call is split.

A kernel keys its mask on the generator's state and on positions within its own tensors. With one state on all ranks,
every shard would get the same mask. So each shard draws from a generator of its own, which its replicas seed alike.
Backward draws the mask again from the seed that forward returns, so the two must be split in the same way.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch

from fxshard._torch.inductor import inductor_config
from fxshard._torch.operators import schema
from fxshard.ir.graph import Call, Graph, Value
from fxshard.layout import Split
from fxshard.rules.registry import LocalCall

aten = torch.ops.aten
# For each kernel, the slots of its result, its log-sum-exp, its seed and its offset.
_SLOTS = {
    aten._scaled_dot_product_flash_attention.default: (0, 1, 6, 7),
    aten._scaled_dot_product_efficient_attention.default: (0, 1, 2, 3),
    aten._scaled_dot_product_cudnn_attention.default: (0, 1, 6, 7),
}
_ARGUMENTS = ("query", "key", "value", "attn_bias", "compute_log_sumexp", "dropout_p", "is_causal", "scale")
_PHILOX_STEP = 4  # A generator's offset is always a multiple of this.


def paired_calls(graph: Graph) -> dict[Call, list[Call]]:
    """Returns the forward calls with dropout whose seeds nothing but backward kernels reads, each with those."""
    forward = [call for call in graph.calls if call.op in _SLOTS and call.arg("dropout_p")]
    readers: dict[Value, list[Call | None]] = collections.defaultdict(list)
    for call in graph.calls if forward else ():
        for value in call.inputs:
            readers[value].append(call)
    for _, value, _ in (*graph.results(backward=False), *graph.results(backward=True)):
        readers[value].append(None)

    pairs = {}
    for call in forward:
        extras = [value for value, slot in zip(call.outputs, call.slots, strict=True) if slot > 1]
        users = list(dict.fromkeys(reader for value in extras for reader in readers[value]))
        twin = getattr(aten, f"{call.overload.overloadpacket.__name__}_backward").default
        if all(user is not None and user.op == twin for user in users):
            pairs[call] = list(filter(None, users))
    return pairs


def allow_splitting(graph: Graph) -> None:
    """Lets each shard of attention draw its own dropout, unless the user has asked for eager's very numbers."""
    for forward, backward in () if inductor_config.fallback_random else paired_calls(graph).items():
        for call in (forward, *backward):
            call.draws_by_shard = True


def needs_own_generator(call: LocalCall) -> bool:
    is_drawn = call.whole.op in _SLOTS and call.whole.draws_by_shard
    return is_drawn and (call.whole.stage is not None or not call.layout("query").is_replicated)


def run_with_own_generator(call: LocalCall, changes: dict[str, Any]) -> list[torch.Tensor | None]:
    placements = zip(call.layout("query").placements, call.coordinate, strict=True)
    shard = [index if isinstance(placement, Split) else -1 for placement, index in placements]
    shard += [] if call.whole.stage is None else [call.whole.stage]
    arguments = [changes.get(name, call.arg(name)) if call.whole.has(name) else None for name in _ARGUMENTS]
    made = dict(
        zip(_SLOTS[call.whole.overload], attention_of_shard(call.whole.op.name(), shard, *arguments), strict=True)
    )
    for position, slot in enumerate(call.whole.slots):
        if slot not in made:
            made[slot] = call.filled(0, position)
    return [made.get(slot) for slot in range(max(made) + 1)]


class _Generators:
    """One for each shard that this rank has computed. They outlive a step, since CUDA graphs refer to them."""

    def __init__(self) -> None:
        self._of_shard: dict[tuple[int, tuple[int, ...]], torch.Generator] = {}
        self._origin = (0, 0)

    def reseed(self) -> None:
        """Reseeds from the device's own generator, which advances. Its state is in host memory, so nothing waits."""
        default = torch.cuda.default_generators[torch.cuda.current_device()]
        self._origin = default.initial_seed(), default.get_offset()
        default.set_offset(self._origin[1] + _PHILOX_STEP)
        for (_, shard), generator in self._of_shard.items():
            generator.manual_seed(self._seed(shard))

    def _seed(self, shard: tuple[int, ...]) -> int:
        return int.from_bytes(hashlib.blake2b(repr((self._origin, shard)).encode(), digest_size=7).digest(), "little")

    @contextlib.contextmanager
    def standing_in(self, device: torch.device, shard: tuple[int, ...]) -> Iterator[None]:
        """Points the default generator at a shard's state within the context, since the kernels take no generator."""
        if (key := (device.index, shard)) not in self._of_shard:
            self._of_shard[key] = torch.Generator(device).manual_seed(self._seed(shard))
        default = torch.cuda.default_generators[device.index]
        state = default.graphsafe_get_state()
        default.graphsafe_set_state(self._of_shard[key])
        try:
            yield
        finally:
            default.graphsafe_set_state(state)


SHARD_GENERATORS = _Generators()


def _call_kernel(kernel: str, shard: list[int], *arguments: Any) -> tuple[torch.Tensor, ...]:
    op = next(op for op in _SLOTS if op.name() == kernel)
    named = dict(zip(_ARGUMENTS, arguments, strict=True))
    results = op(**{formal.name: named[formal.name] for formal in schema(op).arguments if formal.name in named})
    return tuple(results[slot] for slot in _SLOTS[op])


def _call_on_cuda(kernel: str, shard: list[int], query: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    with SHARD_GENERATORS.standing_in(query.device, tuple(shard)):
        return _call_kernel(kernel, shard, query, *arguments)


_library = torch.library.Library("fxshard", "FRAGMENT")
_library.define(
    "attention_of_shard(str kernel, int[] shard, Tensor query, Tensor key, Tensor value, Tensor? attn_bias, "
    "bool? compute_log_sumexp, float dropout_p, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.needs_exact_strides),
)
_library.impl("attention_of_shard", _call_on_cuda, "CUDA")
torch.library.register_fake("fxshard::attention_of_shard", _call_kernel, lib=_library)
attention_of_shard = torch.ops.fxshard.attention_of_shard.default
