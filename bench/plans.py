"""Times the chosen plan beside varied ones, and the predictions beside the measurements: `scripts/bench plans`."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from pathlib import Path

from bench.meters import build_allocator
from bench.steps import WARM_TURNS, check_agreement, parse
from bench.teams import Team, median_seconds, speedup


def survey(workload: str, given: argparse.Namespace, allocator: Path) -> None:
    print(f"\n{workload}\n  plan  time against the chosen  predicted against measured")
    ratios, errors = [], []
    with contextlib.closing(Team(given.ranks, allocator, "fxshard", workload, {})) as chosen:
        for number in range(1, given.plans + 1):
            with contextlib.closing(Team(given.ranks, allocator, "varied", workload, {"seed": number})) as varied:
                pairs = [(chosen.turn(seed), varied.turn(seed)) for seed in range(WARM_TURNS + given.turns)]
                predicted = varied.ask("plan")[0][0]
            if number == 1:  # Later the chosen plan's model has trained for longer than the other.
                check_agreement(dict(zip(("chosen", "varied"), pairs[-1], strict=True)))
            ours, theirs = (list(turns[WARM_TURNS:]) for turns in zip(*pairs, strict=True))
            ratios.append(speedup(ours, theirs))
            errors.append(predicted / median_seconds(theirs))
            print(f"  {number:4} {ratios[-1]:24.2f} {errors[-1]:27.2f}", flush=True)
    print(f"  The chosen plan takes {1 / min(1, *ratios):.2f}x the time of the fastest.")
    print(f"  Predictions are {min(errors):.2f}x to {max(errors):.2f}x the measured times.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--plans", type=int, default=20, choices=range(1, 101), metavar="1..100")
    given = parse(__doc__, parser)
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for workload in given.workloads:
            survey(workload, given, allocator)


if __name__ == "__main__":
    main()
