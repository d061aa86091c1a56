"""Fused attention, forward and backward: the CPU kernel and CUDA's flash, memory-efficient and cuDNN ones.

To be split along its keys, a forward call returns the terms of its softmax in place of its result and log-sum-exp:
for each query a peak, a mass, and the mass times the result. Those of several ranks can be merged.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from fxshard._torch.attention import aligned_bias, is_aligned
from fxshard.ir import ops
from fxshard.ir.geometry import in_order
from fxshard.ir.graph import Call, Value
from fxshard.layout import REPLICATE, SOFTMAX, SUM
from fxshard.rules.bands import Band
from fxshard.rules.factors import Along, Factor, NoRule, Use, digit, labelled
from fxshard.rules.linearity import linear_in
from fxshard.rules.ops.attention_dropout import needs_own_generator, run_with_own_generator
from fxshard.rules.registry import LocalCall, rule

aten = torch.ops.aten

FORWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
BACKWARD = (
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
)
_EFFICIENT = (FORWARD[2], BACKWARD[2])

# Tensors are (batch, head, position, ...), with positions of either the queries or the keys. The rest are scalars.
_ROLES = {
    **dict.fromkeys(("query", "out", "logsumexp", "grad_out", "grad_out_", "attn_mask", "attn_bias"), "query"),
    **dict.fromkeys(("key", "value"), "key"),
}
MASKS = ("attn_mask", "attn_bias")


def _flops(call: Call) -> float:
    queries, keys = call.arg("query").shape[-2], call.arg("key").shape[-2]
    band = Band(queries, keys, highest=0 if call.arg("is_causal") else None)
    return attention_flops(call, band, call.op in BACKWARD)


def attention_flops(call: Call, band: Band, is_backward: bool) -> float:
    *lanes, _, width = call.arg("query").shape
    forward = 2.0 * math.prod(lanes) * band.pairs(((0, band.queries),)) * (width + call.arg("value").shape[-1])
    return forward * (2.5 if is_backward else 1.0)


def _returns_terms(call: Call) -> bool:
    return call.op in FORWARD and 1 not in call.slots


def _local(call: LocalCall) -> Any:
    if not call.arg("query").numel() or not call.arg("key").numel():
        results = call.all_filled()
        if _returns_terms(call.whole):
            terms = call.filled()
            results[0] = torch.where(torch.arange(terms.shape[-1], device=terms.device) == 0, -math.inf, terms)
        return results
    results = _run_kernel(call)
    return [_terms(call, *results[:2]), *results[1:]] if _returns_terms(call.whole) else results


def _terms(call: LocalCall, result: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    logsumexp = logsumexp.flatten(2).narrow(2, 0, result.shape[2])
    peak, values = logsumexp.unsqueeze(-1), result.to(logsumexp.dtype)
    mass = torch.ones_like(peak)
    masks = [call.arg(name) for name in call.whole.input_names if name in MASKS]
    if masks and call.layout("key").splits(2):
        mask = masks[0].expand(*masks[0].shape[:-1], call.arg("key").shape[2])
        highest = mask.amax(-1, keepdim=True)
        # A huge finite mask swallows the scores and the logarithm alike. The keys that it leaves then weigh the same.
        mass = torch.where(peak + 1 == peak, (mask == highest).sum(-1, keepdim=True), mass)
        # What the kernels give for a query with no keys left would pass for a real result.
        is_blind = highest == -math.inf
        peak, mass = torch.where(is_blind, -math.inf, peak), torch.where(is_blind, 0.0, mass)
        values = torch.where(is_blind, 0.0, values * mass)
    terms = torch.cat([peak, mass, values], -1)
    if not call.output_layouts[0].is_partial:
        terms.attention_results = result, logsumexp  # type: ignore[attr-defined]
    return terms


def _local_results(call: LocalCall) -> tuple[torch.Tensor, torch.Tensor]:
    terms = call.arg("terms")
    if hasattr(terms, "attention_results"):
        return terms.attention_results  # Nothing was merged or moved, so the terms are never computed.
    is_blind = terms[..., 1:2] == 0
    mass = torch.where(is_blind, 1.0, terms[..., 1:2])
    logsumexp = torch.where(is_blind, 0.0, terms[..., :1]) + mass.log()
    return (terms[..., 2:] / mass).to(call.arg("dtype")), logsumexp.squeeze(-1)


@rule(ops.attention_results, local=_local_results, is_view=True)
def attention_results(call: Call) -> list[Factor]:
    labels = ["batch", "head", "query"]
    return labelled(call, [[*labels, None]], [[*labels, None], labels])


def _run_kernel(call: LocalCall) -> Any:
    # The kernels take the last dim to be contiguous, which it need not be after a change of layout.
    changes: dict[str, Any] = {
        name: call.arg(name).contiguous()
        for name in call.whole.input_names
        if name in _ROLES and (name == "logsumexp" or call.arg(name).stride(-1) != 1)
    }
    if call.whole.op == FORWARD[0] or call.whole.op == BACKWARD[0]:
        return call.run(**changes)
    for name in (name for name in call.whole.input_names if name in _ROLES and name not in MASKS):
        # A part of a bucket may start anywhere. Inductor would remove a plain copy that changes only the address.
        tensor = changes.get(name, call.arg(name))
        if not is_aligned(tensor.view(-1) if name == "logsumexp" else tensor):
            changes[name] = ops.fresh(tensor)
    if call.whole.has("max_q"):
        changes["max_q"], changes["max_k"] = call.arg("query").shape[2], call.arg("key").shape[2]
    if call.whole.has("compute_log_sumexp") and _returns_terms(call.whole):
        changes["compute_log_sumexp"] = True
    if call.whole.op == BACKWARD[2]:
        changes["out"] = in_order(call.arg("out"), like=(4, 2, 3, 1))  # As its forward kernel wrote it.
    if call.whole.op in _EFFICIENT and (bias := changes.get("attn_bias", call.arg("attn_bias"))) is not None:
        changes["attn_bias"] = aligned_bias(bias)
    return run_with_own_generator(call, changes) if needs_own_generator(call) else call.run(**changes)


@rule(*FORWARD, *BACKWARD, local=_local, flops=_flops)
def attention(call: Call) -> list[Factor]:
    if call.arg("dropout_p") and not call.draws_by_shard:
        raise NoRule("the kernel's dropout mask equals eager's only if it is drawn whole")
    query, key = call.arg("query"), call.arg("key")
    if query.ndim != 4:
        raise NoRule("its tensors are not 4-D")
    if _is_misreported(call):
        raise NoRule("this release of torch gives its statistics the wrong dtype in float64")
    results = ("query", "query") if call.op in FORWARD else ("query", "key", "key", "query")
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
    if can_split_keys(call) and (call.op in BACKWARD or _returns_terms(call)):
        factors.append(_keys(call))
    return factors


def can_split_keys(call: Call) -> bool:
    """Returns whether there are more keys than queries. Otherwise moving keys costs no more than merging."""
    query, key = call.arg("query"), call.arg("key")
    is_plain = query.ndim == 4 and not call.arg("dropout_p") and not call.arg("is_causal")
    return is_plain and key.shape[2] > query.shape[2] and 0 not in query.shape and not _is_misreported(call)


def _is_misreported(call: Call) -> bool:
    """Returns whether torch 2.11 misreports the log-sum-exp as float32, so that it can only be passed on untouched."""
    statistics = call.arg("logsumexp") if call.op in BACKWARD else call.outputs[0 if _returns_terms(call) else 1]
    return statistics.dtype.itemsize < call.arg("query").dtype.itemsize


def _keys(call: Call) -> Factor:
    keys = call.arg("key").shape[2]

    def use(value: Value, name: str, lacking: Use) -> Use:
        if name in ("key", "value"):
            return Along(2)
        return Along(value.ndim - 1) if name in MASKS and value.shape[-1] == keys else lacking

    inputs = tuple(use(value, name, REPLICATE) for value, name in zip(call.inputs, call.input_names, strict=True))
    if call.op in FORWARD:
        return Factor(keys, inputs, (SOFTMAX, *[REPLICATE] * (len(call.outputs) - 1)))
    names = [("query", "key", "value", "attn_bias")[slot] for slot in call.slots]
    return Factor(keys, inputs, tuple(use(value, name, SUM) for value, name in zip(call.outputs, names, strict=True)))


linear_in("grad_out grad_out_", *BACKWARD)
