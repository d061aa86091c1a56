"""A Llama in plain torch, and how far its results under autocast are from those in float32."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fxshard


class Sizes(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int


LLAMA_1B = Sizes(16, 2048, 8192, 32, 8, 128256)


def _turned(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.head = sizes.width, sizes.width // sizes.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        widths = (width, *[sizes.key_heads * self.head] * 2, sizes.inner, sizes.inner)
        self.query, self.key, self.value, self.gate, self.up = (nn.Linear(width, n, bias=False) for n in widths)
        self.out, self.down = nn.Linear(width, width, bias=False), nn.Linear(sizes.inner, width, bias=False)
        self.register_buffer("keys", None)
        self.register_buffer("values", None)

    def forward(self, x: torch.Tensor, angles: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        normed, mask = self.attention_norm(x), None
        query, key, value = (
            f(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        query, key = _turned(query, angles), _turned(key, angles)
        if self.keys is not None:
            key, value = self.keys.index_copy_(2, positions, key), self.values.index_copy_(2, positions, value)
            mask = torch.arange(key.shape[2], device=x.device) <= positions[:, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Gives the loss of each token if it has labels, and otherwise the logits."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(sizes.vocabulary, sizes.width), nn.RMSNorm(sizes.width, 1e-5)
        self.layers = nn.ModuleList(Layer(sizes) for _ in range(sizes.layers))
        self.sizes, self.head = sizes, sizes.width // sizes.heads
        nn.init.normal_(self.embedding.weight, std=sizes.width**-0.5)

    def add_cache(self, rows: int, length: int) -> None:
        for layer in self.layers:
            shape = (rows, self.sizes.key_heads, length, self.head)
            layer.keys, layer.values = (self.norm.weight.new_zeros(shape) for _ in range(2))

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, labels: torch.Tensor | None = None
    ) -> torch.Tensor:
        # As transformers 4 has it: a product that must stay in float32, since bfloat16 cannot tell 1,001 from 1,000.
        with torch.autocast(tokens.device.type, enabled=False):
            speeds = 5e5 ** -(torch.arange(0, self.head, 2, device=tokens.device).float() / self.head)
            angles = positions[:, None].float() @ speeds[None]
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, angles, positions)
        logits = F.linear(self.norm(x), self.embedding.weight)
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")


def losses_and_gradients(
    model: nn.Module, run: Callable[..., torch.Tensor], batch: Sequence[torch.Tensor], dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of one step under autocast to `dtype`, if any, each as one plain vector on the CPU."""

    def flat(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.full_tensor() if isinstance(tensor, fxshard.ShardedTensor) else tensor).detach().flatten().cpu()

    model.zero_grad()
    with torch.autocast(batch[0].device.type, dtype, enabled=dtype is not None):
        losses = run(*batch)
    losses.mean().backward()
    return flat(losses), torch.cat([flat(weight.grad) for weight in model.parameters()])


def errors(actual: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> list[float]:
    """For each pair, the length of the difference as a share of the exact one's."""
    return [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(actual, exact, strict=True)]
