"""Programs that are not one static graph. Each module returns the mean loss of a batch."""

from __future__ import annotations

import itertools

import torch
from torch import nn


def _mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = [each for sizes in itertools.pairwise(widths) for each in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def _slope(values: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


class Burgers(nn.Module):
    """A physics-informed network for Burgers' equation, on points of space and time."""

    def __init__(self) -> None:
        super().__init__()
        self.field = _mlp(2, 128, 128, 128, 128, 1)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        u = self.field(points := points.detach().requires_grad_())
        u_x, u_t = _slope(u, points).unbind(1)
        return (u_t + u[:, 0] * u_x - 0.01 * _slope(u_x, points)[:, 0] - points[:, 0].sin()).square().mean()


class Critic(nn.Module):
    """The critic of a WGAN, with its gradient penalty."""

    def __init__(self) -> None:
        super().__init__()
        stages = [(nn.Conv2d(*sizes, 4, 2, 1), nn.LeakyReLU(0.2)) for sizes in ((3, 64), (64, 128), (128, 256))]
        self.score = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Flatten(), nn.Linear(4096, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        score = self.score(images := images.detach().requires_grad_())
        return score.mean() + 10 * (_slope(score, images).flatten(1).norm(dim=1) - 1).square().mean()


class Forecaster(nn.Module):
    """An LSTM that predicts the next step of a series."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 256, 2, batch_first=True), nn.Linear(256, 64)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        return (self.head(self.lstm(series[:, :-1])[0]) - series[:, 1:]).square().mean()


class Recommender(nn.Module):
    """As DLRM: eight tables with sparse gradients, whose bags meet dense features in pairwise products."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(100_000, 64, mode="sum", sparse=True) for _ in range(8))
        self.bottom = _mlp(16, 512, 256, 64, activation=nn.ReLU)
        self.top = _mlp(81 + 64, 1024, 512, 256, 1, activation=nn.ReLU)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        ids, dense = (rows[:, 17:].abs() * 1e6).long().remainder(100_000).chunk(8, 1), self.bottom(rows[:, 1:17])
        features = torch.stack([dense, *(table(own) / 16 for table, own in zip(self.tables, ids, strict=True))], 1)
        score = self.top(torch.cat([dense, (features @ features.mT).flatten(1)], 1))
        return nn.functional.binary_cross_entropy_with_logits(score[:, 0], (rows[:, 0] > 0).float())
