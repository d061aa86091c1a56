"""Fused attention, forward and backward: the CPU kernel and CUDA's flash, memory-efficient and cuDNN ones."""

from __future__ import annotations

from typing import Any

import torch

from fxshard.geometry import in_order
from fxshard.graph import Call, Value
from fxshard.layout import REPLICATE, SUM
from fxshard.rules.factors import Along, Factor, NoRule, Use, digit
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten

_FORWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_BACKWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
)
_EFFICIENT = (_FORWARD[2], _BACKWARD[2])

# Tensors are (batch, head, position, ...), with positions of either the queries or the keys. The rest are scalars.
_ROLES = {
    **dict.fromkeys(("query", "out", "logsumexp", "grad_out", "grad_out_", "attn_mask", "attn_bias"), "query"),
    **dict.fromkeys(("key", "value"), "key"),
}
_BIAS_ALIGNMENT = 16


def _flops(call: Call) -> float:
    (batch, heads, queries, width), value = call.arg("query").shape, call.arg("value")
    forward = 2.0 * batch * heads * queries * value.shape[2] * (width + value.shape[3])
    return forward * (2.5 if call.op in _BACKWARD else 1.0)


def _local(call: LocalCall) -> Any:
    if not call.arg("query").numel():
        return call.all_filled()
    # The kernels take the last dim to be contiguous, which it need not be after a change of layout.
    changes: dict[str, Any] = {
        name: call.arg(name).contiguous()
        for name in call.whole.input_names
        if name in _ROLES and (name == "logsumexp" or call.arg(name).stride(-1) != 1)
    }
    if call.whole.op == _FORWARD[0] or call.whole.op == _BACKWARD[0]:
        return call.run(**changes)
    if call.whole.has("max_q"):
        changes["max_q"] = call.arg("query").shape[2]
    if call.whole.op == _BACKWARD[2]:
        changes["out"] = in_order(call.arg("out"), like=(4, 2, 3, 1))  # As its forward kernel wrote it.
    if call.whole.op in _EFFICIENT and (bias := changes.get("attn_bias", call.arg("attn_bias"))) is not None:
        changes["attn_bias"] = _aligned(bias)
    return call.run(**changes)


def _aligned(bias: torch.Tensor) -> torch.Tensor:
    if all(stride * bias.dtype.itemsize % _BIAS_ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    keys = bias.shape[-1]
    return torch.nn.functional.pad(bias, (0, _BIAS_ALIGNMENT - keys % _BIAS_ALIGNMENT))[..., :keys]


@rule(*_FORWARD, *_BACKWARD, local=_local, flops=_flops)
def attention(call: Call) -> list[Factor]:
    if call.arg("dropout_p"):
        raise NoRule("the kernel's dropout would depend on the split")
    query, key = call.arg("query"), call.arg("key")
    if query.ndim != 4:
        raise NoRule("its tensors are not 4-D")
    results = ("query", "query") if call.op in _FORWARD else ("query", "key", "key", "query")
    in_roles = [_ROLES.get(name) for name in call.input_names]
    out_roles = [results[slot] if slot < len(results) else None for slot in call.slots]

    def factor(size: int, of_query: Along, of_key: Along | None) -> Factor:
        def use(value: Value, role: str | None, lacking: Use) -> Use:
            along, model = (of_query, query) if role == "query" else (of_key, key)
            if role is None or value.ndim < 2:
                return REPLICATE
            if along is None:
                return lacking
            dim = along.dim - (2 if value.ndim == 2 else 0)  # A mask may be just (query, key).
            is_broadcast = dim < 0 or value.shape[dim] != model.shape[along.dim]
            return lacking if is_broadcast else Along(dim, along.through)

        return Factor(
            size,
            tuple(use(value, role, REPLICATE) for value, role in zip(call.inputs, in_roles, strict=True)),
            tuple(use(value, role, SUM) for value, role in zip(call.outputs, out_roles, strict=True)),
        )

    key_heads, group = key.shape[1], query.shape[1] // key.shape[1]
    factors = [factor(query.shape[0], Along(0), Along(0)), factor(key_heads, digit(1, 1, key_heads, group), Along(1))]
    if group > 1:
        factors.append(factor(group, digit(1, key_heads, group, 1), None))
    # A causal kernel counts positions from the start of its own queries, and the efficient one pads its statistics.
    if not call.arg("is_causal") and call.op not in _EFFICIENT:
        factors.append(factor(query.shape[2], Along(2), None))
    return factors
