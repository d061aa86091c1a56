"""Seconds until the second training step is done, in new processes with empty caches: `scripts/bench cold`."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

from bench.meters import build_allocator
from bench.teams import Team
from bench.workloads import BY_DEPTH


def cold_start(contender: str, workload: str, ranks: int, allocator: Path) -> tuple[float, dict[str, float]]:
    """Also gives the slowest rank's seconds in each of fxshard's stages."""
    with tempfile.TemporaryDirectory() as caches:
        # Inductor keeps its precompiled headers under TMPDIR, wherever the rest of its cache is.
        folders = ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        with mock.patch.dict(os.environ, dict.fromkeys(folders, caches)):
            team = Team(ranks, allocator, contender, workload, {})
        with contextlib.closing(team):
            seconds = sum(team.turn(seed).seconds for seed in range(2))
            timings = team.ask("timings")
    return seconds, {stage: max(rank[stage] for rank in timings) for stage in timings[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["24-layers"], help=f"any of {', '.join(BY_DEPTH)}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--alone", action="store_true", help="leave out plain Inductor")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(BY_DEPTH):
        parser.error(f"there is no workload {min(unknown)!r}. Choose from {', '.join(BY_DEPTH)}.")
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for workload in arguments.workloads:
            ours, stages = cold_start("fxshard", workload, arguments.ranks, allocator)
            parts = ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in stages.items())
            print(f"{workload:10} fxshard {ours:.1f} s ({parts})", flush=True)
            if not arguments.alone:
                # It runs on every rank too, so that both have the same share of the machine.
                plain, _ = cold_start("single", workload, arguments.ranks, allocator)
                print(f"{workload:10} Inductor {plain:.1f} s, of which fxshard needs {ours / plain:.2f}", flush=True)


if __name__ == "__main__":
    main()
