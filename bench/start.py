"""Seconds until the first step is done, in new processes with warm caches: `scripts/bench start`."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from bench.meters import build_allocator
from bench.steps import parse
from bench.teams import Team
from bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--starts", type=int, default=3, help="after one that fills the caches")
    flags = parse(__doc__, parser)
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for workload in flags.workloads:
            seconds: dict[str, list[float]] = {"single": [], "fxshard": []}
            for _ in range(1 + flags.starts):
                for name, samples in seconds.items():
                    # Plain Inductor runs on every rank too, so that both have the same share of the machine.
                    with contextlib.closing(Team(flags.ranks, allocator, name, workload, {})) as team:
                        samples.append(team.turn(0).seconds * WORKLOADS[workload].repeats)
            plain, ours = (statistics.median(samples[1:]) for samples in seconds.values())
            print(f"{workload:12} Inductor {plain:.1f} s, fxshard {ours:.1f} s: {ours / plain:.2f}x", flush=True)


if __name__ == "__main__":
    main()
