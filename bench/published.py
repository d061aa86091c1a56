"""Predicts published runs on clusters, each with constants that were fitted to the other runs. It needs no GPU."""

from __future__ import annotations

import argparse
import collections
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bench import runs
from bench.runs import Constants, Run
from fxshard.compiler.driver import Planned

# The fit stays near these where the runs say little. docs/predictions.md says where they come from.
PRIORS = Constants(0.8, 0.87, 0.42, 0.72, 0.15, 0.8, 2e-6, 0.75, 0.5, 0.7)
_PRIOR_ERRORS = Constants(0.1, 0.1, 0.3, 0.3, 0.6, 0.2, 0.6, 0.2, 0.4, 0.4)  # As shares of them.
_RUN_ERRORS = {True: 0.03, False: 0.1}  # By whether the source states its hardware in full.
_BOUNDS = {"decode": 0.15}, 0.1
_STEP = 0.05


class Priced:
    """A run with its published layout, whose predicted step is close to linear in the constants."""

    def __init__(self, run: Run, planned: Planned) -> None:
        self.run, self._planned, self._ratios = run, planned, dict[object, float]()
        self._start = np.array(Constants())
        self._base = self.ratio(self._start)
        moved = self._start * (1 + _STEP * np.eye(len(self._start)))
        self.slopes = np.array([self.ratio(row) - self._base for row in moved]) / (_STEP * self._start)

    def ratio(self, constants: np.ndarray) -> float:
        """Predicted over published time."""
        chosen = Constants(*constants.tolist())
        costs = runs.costs_of(self.run, chosen)
        key = costs.hardware, chosen.eager_traffic * (not self.run["compiled"])
        if key not in self._ratios:
            self._ratios[key] = runs.step_seconds(self.run, self._planned, costs) / self.run["step_seconds"]
        return self._ratios[key]

    def error_at(self, constants: np.ndarray) -> float:
        return self._base + float(self.slopes @ (constants - self._start)) - 1


def fitted(priced: Sequence[Priced]) -> np.ndarray:
    """Least squares, in which each run and each prior counts by its expected error."""
    priors, usable = np.array(PRIORS), [each for each in priced if not each.run.get("unknown_limit")]
    scales, errors = priors * _PRIOR_ERRORS, np.array([_RUN_ERRORS[is_stated(each.run)] for each in usable])
    slopes = np.array([each.slopes * scales for each in usable]).reshape(len(usable), len(priors)) / errors[:, None]
    misses = np.array([each.error_at(priors) for each in usable]) / errors
    return priors - scales * np.linalg.solve(slopes.T @ slopes + np.eye(len(priors)), slopes.T @ misses)


def is_stated(run: Run) -> bool:
    return bool(run.get("hardware_stated"))


def kind_of(run: Run) -> str:
    if run.get("kind") in ("decode", "train_moe"):
        return "Decoding" if run["kind"] == "decode" else "Mixture of experts"
    return f"Dense training, hardware {'fully' if is_stated(run) else 'partly'} stated"


def leave_one_out(priced: Sequence[Priced]) -> bool:
    """Prints each run's error, and returns whether those with stated hardware are within their bounds."""
    kinds, is_within = collections.defaultdict[str, list[float]](list), True
    print("| Run | Hardware stated | Published, s | Predicted over published |\n|---|---|---|---|")
    for each in priced:
        run, ratio = each.run, each.ratio(fitted([other for other in priced if other is not each]))
        kinds[kind_of(run)] += [ratio] * (not run.get("unknown_limit"))
        is_within &= not is_stated(run) or abs(ratio - 1) <= _BOUNDS[0].get(run.get("kind", ""), _BOUNDS[1])
        cells = f"{'Yes' if is_stated(run) else 'No'} | {run['step_seconds']:.4g} | {ratio:.2f}"
        print(f"| [{run['name']}]({run['source']}) | {cells} |", flush=True)
    print("\n| Kind | Runs | Predicted over published | Mean error |\n|---|---|---|---|")
    for kind, ratios in ((kind, ratios) for kind, ratios in kinds.items() if ratios):
        error = statistics.mean(abs(ratio - 1) for ratio in ratios)
        print(f"| {kind} | {len(ratios)} | {min(ratios):.2f} to {max(ratios):.2f} | {error:.0%} |")
    print("\nFitted to all:", ", ".join(f"{n} {v:.3g}" for n, v in zip(PRIORS._fields, fitted(priced), strict=True)))
    return is_within


def beside_own_plan(run: Run, pinned: Planned) -> bool:
    """Prints the solver's plan beside the published layout, and returns whether it fits and is no slower."""
    costs, (own,) = runs.costs_of(run, Constants(), is_published=False), runs.own_plan(run).graphs
    seconds, note = runs.step_seconds(run, own, costs), ""
    ratio = seconds / runs.step_seconds(run, pinned, costs)
    if round(ratio, 2) > 1 and pinned.entry.report.memory.peak_bytes > runs.memory_bytes(run):
        (fitted,) = runs.pinned_plan(run, runs.memory_bytes(run)).graphs
        ratio, note = seconds / runs.step_seconds(run, fitted, costs), f" ({ratio:.2f} before that is made to fit)"
    peaks = [each.entry.report.memory.peak_bytes / 2**30 for each in (own, pinned)]
    sizes = " | ".join(f"{size:.0f}" for size in (*peaks, runs.memory_bytes(run) / 2**30))
    print(f"| {run['name']} | {own.entry.report.scheme} | {ratio:.2f}{note} | {sizes} |", flush=True)
    return round(ratio, 2) <= 1 and peaks[0] <= runs.memory_bytes(run) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the runs whose names contain one of these")
    parser.add_argument("--runs", type=Path, default=Path(__file__).with_suffix(".json"), help="another file of runs")
    parser.add_argument("--own", action="store_true", help="set the solver's own plan beside each published layout")
    flags = parser.parse_args()
    listed = json.loads(flags.runs.read_bytes())["runs"]
    if not (chosen := [run for run in listed if any(name in run["name"] for name in flags.names or [""])]):
        parser.error(f"no run in {flags.runs} has such a name")
    pinned = ((run, *runs.pinned_plan(run).graphs) for run in chosen)
    if flags.own:
        print("| Run | The solver's scheme | Its time over the layout's | Its peak, GiB | The layout's | The GPU's |")
        print("|---|---|---|---|---|---|")
        sys.exit(not all([beside_own_plan(*pair) for pair in pinned]))  # noqa: C419 (Each prints its row.)
    sys.exit(not leave_one_out([Priced(*pair) for pair in pinned]))


if __name__ == "__main__":
    main()
