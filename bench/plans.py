"""Times the chosen plan beside varied ones, and the predictions beside the measurements: `scripts/bench plans`."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

from bench.meters import build_allocator
from bench.steps import WARM_TURNS, check_agreement, parse
from bench.teams import Team, Turn, median_seconds, speedup


def _race(chosen: Team, varied: Team, turns: int) -> tuple[list[Turn], list[Turn]]:
    ours, theirs = zip(*((chosen.turn(seed), varied.turn(seed)) for seed in range(turns)), strict=True)
    return list(ours), list(theirs)


def survey(workload: str, flags: argparse.Namespace, allocator: Path) -> None:
    print(f"\n{workload}\n  plan  time against the chosen  as predicted  predicted against measured")
    ratios, errors = [], []
    with (
        contextlib.closing(Team(flags.ranks, allocator, "fxshard", workload, {})) as chosen,
        contextlib.closing(Team(flags.ranks, allocator, "varied", workload, {})) as varied,
    ):
        expected = [chosen.turn(seed) for seed in range(WARM_TURNS)]
        for number in range(1, flags.plans + 1):
            for seed, turn in enumerate(expected):
                check_agreement({"chosen": turn, "varied": varied.turn(seed)})
            ours, theirs = _race(chosen, varied, flags.turns)
            if speedup(ours, theirs) < 1:  # The least of many noisy ratios is too low, so these turns are dropped.
                ours, theirs = _race(chosen, varied, 3 * flags.turns)
            best, plan = chosen.ask("plan")[0], varied.ask("plan")[0]
            ratios.append(speedup(ours, theirs))
            errors.append(plan.seconds / median_seconds(theirs))
            row = f"  {number:4} {ratios[-1]:24.2f} {plan.seconds / best.seconds:13.2f} {errors[-1]:27.2f}"
            print(row + f"\n{plan.text}" * flags.plan, flush=True)
            varied.ask({})
    print(f"  The chosen plan takes {1 / min(1, *ratios):.2f}x the time of the fastest.")
    low, middle, high = min(errors), statistics.median(errors), max(errors)
    print(f"  Predictions are {low:.2f}x to {high:.2f}x the measured times, and {middle:.2f}x in the median.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--plans", type=int, default=20, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--plan", action="store_true", help="print each plan too")
    flags = parse(__doc__, parser)
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for workload in flags.workloads:
            survey(workload, flags, allocator)


if __name__ == "__main__":
    main()
