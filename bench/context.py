"""Times causal attention on one head, split along its sequence over 2 ranks, beside one process."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxshard
from bench.teams import joined, timed

_WARM_TURNS = 3


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def _run(rank: int, store: str, flags: Any) -> None:
    with joined(rank, 2, store) as device:
        torch.manual_seed(0)
        tensors = [torch.randn(1, 1, flags.tokens, flags.width).to(device).requires_grad_() for _ in range(3)]
        compiled, ratios, floors = torch.compile(_attend, backend="fxshard"), [], []

        def step(function: Any) -> list[torch.Tensor]:
            result = function(*tensors)
            return [result, *torch.autograd.grad(result.square().sum(), tensors)]

        def on_both(function: Any) -> tuple[float, list[torch.Tensor]]:
            dist.barrier()
            seconds, results = timed(lambda: step(function), device)
            slowest = torch.tensor(seconds, device=device)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            return slowest.item(), results

        for _ in range(_WARM_TURNS + flags.turns):
            (side_by_side, _), (split, results) = on_both(_attend), on_both(compiled)
            results = [t.full_tensor() if isinstance(t, fxshard.ShardedTensor) else t for t in results]
            if not rank:  # The other rank sleeps meanwhile.
                alone, expected = timed(lambda: step(_attend), device)
                torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
                ratios.append(split / alone)
                floors.append(side_by_side / 2 / alone)
        if not rank:
            low, middle, high = statistics.quantiles(ratios[_WARM_TURNS:], method="inclusive")
            print(str(fxshard.last_plan()).splitlines()[1])
            print(f"The slower rank takes {middle:.2f} of one process's time (quartiles {low:.2f} to {high:.2f}).")
            floor = statistics.median(floors[_WARM_TURNS:])
            print(f"A perfect split would take {floor:.2f}, going by two eager processes side by side.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8190)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--turns", type=int, default=15)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (f"{folder}/store", parser.parse_args()), nprocs=2)


if __name__ == "__main__":
    main()
