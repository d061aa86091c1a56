"""Programs that are split in space, beside one process and DTensor, in turns: `scripts/bench space`."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import fxshard
from bench import meters
from bench.teams import joined, timed

_WARM_TURNS = 3
_SWEEPS = 5  # In one turn.
_MIB = 1 << 20


def five_point(u: torch.Tensor) -> None:
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


class UNet(nn.Module):
    """Two levels down and up again, one by a transposed convolution and one by upsampling. It returns its loss."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()

        def block(inputs: int, outputs: int) -> nn.Module:
            first = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
            return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU())

        self.down = nn.ModuleList([block(3, width), block(width, 2 * width), block(2 * width, 4 * width)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), nn.Upsample(scale_factor=2)])
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        skipped: list[torch.Tensor] = []
        for level, block in enumerate(self.down):
            skipped.append(block(nn.functional.max_pool2d(skipped[-1], 2) if level else image))
        hidden = skipped.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            hidden = block(torch.cat([skipped.pop(), grow(hidden)], 1))
        return nn.functional.mse_loss(self.head(hidden), target)


def _take_turns(
    steps: dict[str, Callable[[], Any]], turns: int, device: torch.device, take_peak: Callable[[], int]
) -> None:
    """The first of `steps` runs on rank 0 alone. Memory is what a step needs beyond what stays between steps."""
    samples: dict[str, list[torch.Tensor]] = {name: [] for name in steps}
    for _ in range(_WARM_TURNS + turns):
        for number, (name, step) in enumerate(steps.items()):
            dist.barrier()
            take_peak()
            resting, written = take_peak(), meters.bytes_written()
            seconds, _ = timed(step if number or not dist.get_rank() else lambda: None, device)
            figures = torch.tensor([seconds, meters.bytes_written() - written, take_peak() - resting], device=device)
            dist.all_reduce(figures, dist.ReduceOp.MAX)
            samples[name].append(figures)
    alone = torch.stack(next(iter(samples.values()))[_WARM_TURNS:])
    if not dist.get_rank():
        print(f"  {'':12} {'ms a turn':>10} {'speed':>7} {'KiB sent':>10} {'MiB':>7}")
        for name, rows in samples.items():
            measured = torch.stack(rows[_WARM_TURNS:])
            (seconds, sent, peak), speed = measured.median(0).values.tolist(), (alone[:, 0] / measured[:, 0]).tolist()
            line = f"{seconds * 1e3:10.1f} {statistics.median(speed):6.2f}x {sent / 1024:10.1f} {peak / _MIB:7.0f}"
            print(f"  {name:12} {line}", flush=True)


def _stencil(flags: argparse.Namespace, mesh: Any, device: torch.device, take_peak: Callable[[], int]) -> None:
    grid = torch.randn(flags.grid, flags.grid, device=device)
    grids = {
        "one process": (torch.compile(five_point), grid.clone()),
        "DTensor": (five_point, distribute_tensor(grid.clone(), mesh, [Shard(0)])),
        "fxshard": (torch.compile(five_point, backend="fxshard"), fxshard.mark_sharding(grid.clone(), mesh, (0, None))),
    }
    steps = {name: lambda pair=pair: [pair[0](pair[1]) for _ in range(_SWEEPS)] for name, pair in grids.items()}
    if not dist.get_rank():
        print(f"\n{_SWEEPS} five-point sweeps in place over {flags.grid} x {flags.grid}")
    _take_turns(steps, flags.turns, device, take_peak)  # type: ignore[arg-type]
    for _ in range(_SWEEPS * (_WARM_TURNS + flags.turns)):
        five_point(grid)
    torch.testing.assert_close(grids["fxshard"][1].full_tensor(), grid)  # type: ignore[attr-defined]
    error = (grids["DTensor"][1].full_tensor() - grid).abs().max()  # type: ignore[attr-defined]
    if not dist.get_rank():
        print(f"  fxshard equals eager. DTensor differs from it by up to {error:.2g}.")


def _unet(flags: argparse.Namespace, mesh: Any, device: torch.device, take_peak: Callable[[], int]) -> None:
    batch = [torch.randn(1, 3, flags.image, flags.image, device=device) for _ in range(2)]
    parts = [fxshard.mark_sharding(tensor.clone(), mesh, (None, None, 0, None)) for tensor in batch]
    steps, losses = {}, {}
    for name, backend in (("eager", None), ("Inductor", "inductor"), ("fxshard", "fxshard")):
        torch.manual_seed(0)
        model = UNet().to(device)
        forward = torch.compile(model, backend=backend) if backend else model

        def step(name: str = name, forward: Any = forward) -> None:
            loss = forward(*(parts if name == "fxshard" else batch))
            loss.backward()
            losses[name] = loss.item()

        steps[name] = step if name != "Inductor" or not dist.get_rank() else lambda: None
    if not dist.get_rank():
        print(f"\nForward and backward of a U-Net on one image of {flags.image} x {flags.image}")
    _take_turns(steps, flags.turns, device, take_peak)
    if not dist.get_rank():
        torch.testing.assert_close(losses["fxshard"], losses["eager"], rtol=1e-4, atol=0)


def _measure(rank: int, flags: argparse.Namespace, store: str, allocator: Path) -> None:
    with joined(rank, flags.ranks, store) as device:
        take_peak, mesh = meters.peak_meter(device, allocator), dist.init_device_mesh(device.type, (flags.ranks,))
        for name, job in (("stencil", _stencil), ("unet", _unet)):
            if flags.only in (None, name):
                torch.manual_seed(0)
                job(flags, mesh, device, take_peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=("stencil", "unet"))
    for option, default in (("--ranks", 2), ("--turns", 9), ("--grid", 4096), ("--image", 1024)):
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = (arguments, f"{folder}/store", meters.build_allocator(Path(folder)))
        torch.multiprocessing.spawn(_measure, job, arguments.ranks)
