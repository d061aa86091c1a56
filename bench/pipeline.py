"""Times stages beside torch's own 1F1B, or over a slow link beside the best plan without them."""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from bench.hosts import two_hosts
from bench.meters import build_allocator
from bench.steps import WARM_TURNS, check_agreement
from bench.teams import Team, Turn, median_seconds, speedups

_MIB = 1 << 20


def compare(jobs: dict[str, tuple[str, dict[str, Any]]], turns: int, folder: Path, hosts: Sequence[str] = ()) -> None:
    """The first job is set against the second."""
    with contextlib.ExitStack() as stack, mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder)):
        allocator, teams, history = build_allocator(folder), {}, dict[str, list[Turn]]()
        for name, (contender, options) in jobs.items():
            team = Team(2, allocator, contender, "train-deep", options, hosts=hosts)
            teams[name] = stack.enter_context(contextlib.closing(team))
            history[name] = [team.turn(seed) for seed in range(WARM_TURNS)]
        for seed in range(WARM_TURNS, WARM_TURNS + turns):
            for name in list(jobs)[:: 1 if seed % 2 else -1]:
                history[name].append(teams[name].turn(seed))
        plans = {name: team.ask("plan")[0] for name, team in teams.items()}
    for row in zip(*history.values(), strict=True):
        check_agreement(dict(zip(jobs, row, strict=True)))
    timed = {name: done[WARM_TURNS:] for name, done in history.items()}
    peaks = [max(turn.peak_bytes for turn in done) for done in timed.values()]
    for (name, done), peak in zip(timed.items(), peaks, strict=True):
        print(
            f"{name}: {median_seconds(done) * 1e3:.0f} ms a step, {done[-1].sent_bytes / _MIB:.1f} MiB sent,",
            f"peak {peak / _MIB:.0f} MiB",
        )
        if (plan := plans[name]) is not None:
            print(
                f"  {plan.text.splitlines()[1]}\n",
                f" predicted: {plan.seconds * 1e3:.0f} ms, {plan.peak_bytes / _MIB:.0f} MiB",
            )
    low, middle, high = speedups(*timed.values())
    print(f"{middle:.2f}x as fast (quartiles {low:.2f}x to {high:.2f}x), in {peaks[0] / peaks[1]:.2f}x the memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--link", type=int, metavar="MEGABITS", help="put the ranks in two network namespaces (as root)"
    )
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--turns", type=int, default=15)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if flags.link is None:
            staged = {"mesh": {"pp": 2}, "pipeline": "pp", "microbatches": flags.microbatches}
            jobs = {
                "fxshard": ("fxshard", staged),
                "torch's 1F1B": ("pipelining", {"microbatches": flags.microbatches}),
            }
            compare(jobs, flags.turns, Path(folder))
            return
        with two_hosts(flags.link) as hosts:
            jobs = {"pipeline='auto'": ("fxshard", {"pipeline": "auto"}), "no stages": ("fxshard", {})}
            compare(jobs, flags.turns, Path(folder), hosts)


if __name__ == "__main__":
    main()
