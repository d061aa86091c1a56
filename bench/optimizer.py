"""Times optimizers on sharded parameters beside plain ones, local and whole, in turns: `scripts/bench optimizer`."""

from __future__ import annotations

import argparse
import functools
import statistics
import tempfile

import torch

import fxshard
from bench.steps import parse
from bench.teams import joined, timed
from bench.workloads import WORKLOADS

FORMS = {
    "single": functools.partial(torch.optim.AdamW, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "Adafactor": torch.optim.Adafactor,
    "Muon": lambda tensors: torch.optim.Muon([tensor for tensor in tensors if tensor.ndim == 2]),
}


def _measure(rank: int, flags: argparse.Namespace, store: str) -> None:
    with joined(rank, flags.ranks, store) as device:
        for name in (name for name in flags.workloads if WORKLOADS[name].job == "train"):
            sharded = list(WORKLOADS[name].model().to(device).parameters())
            for parameter in sharded:
                parameter.grad = torch.ones_like(parameter)
                if parameter.ndim > 1:  # Plans leave vectors whole.
                    fxshard.mark_sharding(parameter, {"x": flags.ranks}, ("x", *[None] * (parameter.ndim - 1)))
            plain = [(p.to_local() if p.ndim > 1 else p).detach().clone().requires_grad_() for p in sharded]  # type: ignore[attr-defined]
            whole = [torch.randn(p.shape, device=device, requires_grad=True) for p in sharded]
            for tensor in (*plain, *whole):
                tensor.grad = torch.ones_like(tensor)
            for form, make in FORMS.items():
                steps = [make(tensors).step for tensors in (sharded, plain, whole)]
                turns = [[timed(step, device)[0] for step in steps] for _ in range(flags.turns + 1)][1:]
                ours, *theirs = map(statistics.median, zip(*turns, strict=True))
                if rank == 0:
                    ratios = f"{ours / theirs[0]:.2f}x the step on local sizes, {ours / theirs[1]:.2f}x on whole ones"
                    print(f"{name:12} {form:10} {ours * 1e3:7.1f} ms, {ratios}", flush=True)


if __name__ == "__main__":
    arguments = parse(__doc__, argparse.ArgumentParser())
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_measure, (arguments, f"{folder}/store"), arguments.ranks)
