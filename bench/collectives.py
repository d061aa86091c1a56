"""Times each collective through fxshard's transport and through the process group: `scripts/bench collectives`."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from bench.teams import joined, timed
from fxshard.compiler.calibration import hardware_for
from fxshard.distributed import transport
from fxshard.distributed.world import world_for
from fxshard.formats.units import format_bytes

_SIZES = (8 << 10, 512 << 10, 16 << 20)


def _pairs(tensor: torch.Tensor, group: str) -> dict[str, tuple[Callable[[], Any], Callable[[], Any]]]:
    """The process group gets its fastest form: called directly, into a buffer that it has already."""
    ranks, other = dist.get_world_size(), torch.empty_like(tensor)
    parts = [len(tensor) // ranks] * ranks
    return {
        "all_reduce": (lambda: transport.all_reduce_(tensor, "sum", group), lambda: dist.all_reduce(tensor)),
        "all_to_all": (
            lambda: transport.all_to_all_single(tensor, parts, parts, group),
            lambda: dist.all_to_all_single(other, tensor),
        ),
    }


def _seconds(collective: Callable[[], Any], repeats: int, device: torch.device) -> float:
    def work() -> None:
        for _ in range(repeats):
            if (result := collective()) is not None:
                transport.wait_tensor(result)

    dist.barrier()
    return timed(work, device)[0] / repeats


def _run(rank: int, flags: argparse.Namespace, store: str) -> None:
    if flags.pin:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    with joined(rank, flags.ranks, store) as device:
        hardware_for(world := world_for(None, device))  # On GPUs, this chooses the transport.
        (group,) = world.rank.group_names
        for nbytes in _SIZES:
            tensor, repeats = (
                torch.zeros(nbytes // 4 // flags.ranks * flags.ranks, device=device),
                4 + (1 << 21) // nbytes,
            )
            for name, pair in _pairs(tensor, group).items():
                turns = [[_seconds(way, repeats, device) for way in pair] for _ in range(flags.turns + 1)][1:]
                ours, theirs = (statistics.median(column) * 1e6 for column in zip(*turns, strict=True))
                low, middle, high = statistics.quantiles([peer / own for own, peer in turns], method="inclusive")
                if not rank:
                    print(
                        f"{name:11}{format_bytes(nbytes):>10}: {ours:8.1f} us against {theirs:8.1f}, "
                        f"{middle:.1f}x as fast (quartiles {low:.1f}x to {high:.1f}x)"
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 65), metavar="2..64")
    parser.add_argument("--turns", type=int, default=15, choices=range(2, 1001), metavar="2..1000")
    parser.add_argument("--pin", action="store_true", help="give each rank a core of its own")
    flags = parser.parse_args()
    if flags.pin and flags.ranks > len(os.sched_getaffinity(0)):
        parser.error("--pin needs a core for each rank.")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_run, (flags, f"{folder}/store"), flags.ranks)


if __name__ == "__main__":
    main()
