"""Small models of the usual kinds. They are smooth and have no needless bias, so that rounding changes little."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

HEAD_WIDTH = 64


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, cache: torch.Tensor | None, position: torch.Tensor | None) -> torch.Tensor:
        projections = self.qkv(self.attention_norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in projections)
        mask = None
        if cache is not None and position is not None:
            key, value = cache.index_copy_(3, position, torch.stack([key, value]))
            mask = torch.arange(cache.shape[3], device=x.device) <= position[:, None]
        attended = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    """With a tied embedding. Called on tokens, it gives its loss."""

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        nn.init.normal_(self.embedding.weight, std=width**-0.5)

    def logits(self, tokens: torch.Tensor, position: torch.Tensor | None = None) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, getattr(block, "cache", None), position)
        return F.linear(x, self.embedding.weight)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.logits(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


class Decoder(Transformer):
    """Called on one token of each sequence and their position, it gives the logits and updates its cache."""

    def __init__(self, vocabulary: int, width: int, layers: int, batch: int, length: int) -> None:
        super().__init__(vocabulary, width, layers)
        for block in self.blocks:
            block.register_buffer("cache", torch.zeros(2, batch, width // HEAD_WIDTH, length, HEAD_WIDTH))

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return self.logits(tokens, position)


class ConvNet(nn.Module):
    """Called on images and their labels, it gives its loss."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels), nn.GELU(), nn.AvgPool2d(2)),
            *(nn.Conv2d(channels, 2 * channels, 3, stride=2), nn.GELU()),
        )
        self.head = nn.Linear(2 * channels, classes)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.features(images).mean((2, 3))), labels)
