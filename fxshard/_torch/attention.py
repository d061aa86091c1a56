"""Torch's fused attention kernels behind one signature, with a log-sum-exp of `[batch, heads, queries]` for all."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

aten = torch.ops.aten
_BIAS_ALIGNMENT = 16
_STATISTICS_ALIGNMENT = 32  # The memory-efficient kernel pads its queries to this.
_FLASH, _CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value


def aligned_bias(bias: torch.Tensor) -> torch.Tensor:
    if all(stride * bias.dtype.itemsize % _BIAS_ALIGNMENT == 0 for stride in bias.stride()[:-1]):
        return bias
    keys = bias.shape[-1]
    return F.pad(bias, (0, _BIAS_ALIGNMENT - keys % _BIAS_ALIGNMENT)).narrow(-1, 0, keys)


def forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    query, key, value = map(_by_rows, (query, key, value))
    if query.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=_for_cpu(bias, query, key), scale=scale
        )
    if (kernel := _kernel(query, key, value, bias, is_causal)) == _FLASH:
        results = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)
    elif kernel == _CUDNN:
        results = aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, 0.0, is_causal, scale=scale)
    else:
        tensors = _for_efficient(query, key, value, bias)
        results = aten._scaled_dot_product_efficient_attention(*tensors, True, 0.0, is_causal, scale=scale)
    return results[0], results[1].flatten(2)[..., : query.shape[2]]


def backward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    gradient: torch.Tensor,
    result: torch.Tensor,
    logsumexp: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    query, key, value, gradient, result = map(_by_rows, (query, key, value, gradient, result))
    tensors = (gradient, query, key, value, result, logsumexp.contiguous())
    if query.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *tensors, 0.0, is_causal, attn_mask=_for_cpu(bias, query, key), scale=scale
        )
    lengths, unused = (None, None, query.shape[2], key.shape[2]), query.new_empty((), dtype=torch.int64)
    if (kernel := _kernel(query, key, value, bias, is_causal)) == _FLASH:
        seeds = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
        return aten._scaled_dot_product_flash_attention_backward(
            *tensors, *lengths, 0.0, is_causal, *seeds, scale=scale
        )
    if kernel == _CUDNN:
        return aten._scaled_dot_product_cudnn_attention_backward(
            *tensors[:5], tensors[5][..., None], unused, unused, None, *lengths, 0.0, is_causal, scale=scale
        )
    result = result.transpose(1, 2).contiguous().transpose(1, 2)  # As its forward kernel would have written it.
    padded = F.pad(tensors[5], (0, -query.shape[2] % _STATISTICS_ALIGNMENT), value=math.inf)
    settings = (unused, unused, 0.0, [True, True, True, False], is_causal)
    of_query, *of_heads, _ = aten._scaled_dot_product_efficient_attention_backward(
        gradient, *_for_efficient(query, key, value, bias), result, padded, *settings, scale=scale
    )
    is_grouped = key.shape[1] != query.shape[1]
    return of_query, *(term.unflatten(1, (key.shape[1], -1)).sum(2) if is_grouped else term for term in of_heads)


def _by_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any, is_causal: bool) -> int | None:
    """That which `scaled_dot_product_attention` would take, where there is no mask and no padding to do."""
    if bias is not None or query.shape[3] % 8:
        return None
    return torch._fused_sdp_choice(query, key, value, None, 0.0, is_causal, enable_gqa=key.shape[1] != query.shape[1])


def _for_cpu(bias: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
    if bias is None:
        return None
    return bias[(None,) * (4 - bias.ndim)].expand(-1, -1, query.shape[2], key.shape[2])


def _for_efficient(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: Any) -> tuple[Any, ...]:
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (tensor.repeat_interleave(group, 1) for tensor in (key, value))
    if bias is not None:
        bias = aligned_bias(_by_rows(bias.expand(*bias.shape[:-1], key.shape[2]))).expand(*query.shape[:3], -1)
    return query, key, value, bias
