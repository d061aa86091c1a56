"""Times fxshard beside its peers, in turns, and checks that their results agree: `scripts/bench steps`."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path

import torch

from bench.meters import build_allocator
from bench.teams import Team, Turn, median_seconds, speedup
from bench.workloads import WORKLOADS

WARM_TURNS = 4  # Compiling, making the optimizer's state, and the checks on the first calls.
_MIB = 1 << 20


def check_agreement(turns: dict[str, Turn]) -> None:
    (first, expected), *others = ((name, torch.as_tensor(turn.result)) for name, turn in turns.items())
    for name, result in others:
        if not (result - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise SystemExit(f"{name} and {first} disagree, by up to {(result - expected).abs().max():.3g}.")


def compare(workload: str, names: list[str], flags: argparse.Namespace, allocator: Path) -> float | None:
    """Prints a table, and returns fxshard's speed as a multiple of the best peer's."""
    with contextlib.ExitStack() as stack:
        teams, turns = {}, dict[str, list[Turn]]()
        for name in names:
            team = Team(1 if name == "single" else flags.ranks, allocator, name, workload, {})
            teams[name] = stack.enter_context(contextlib.closing(team))
            turns[name] = [team.turn(seed) for seed in range(WARM_TURNS)]
        for seed in range(WARM_TURNS, WARM_TURNS + flags.turns):
            for name in names[seed % len(names) :] + names[: seed % len(names)]:
                turns[name].append(teams[name].turn(seed))
        predicted, _, _, plan = teams["fxshard"].ask("plan")[0]
    for row in zip(*turns.values(), strict=True):
        check_agreement(dict(zip(names, row, strict=True)))

    seconds = {name: median_seconds(history[WARM_TURNS:]) for name, history in turns.items()}
    peaks = {name: max(turn.peak_bytes for turn in history[WARM_TURNS:]) for name, history in turns.items()}
    print(f"\n{workload:12} {'ms a step':>10} {'MiB sent':>9} {'peak MiB':>9} {'compile s':>10}")
    for name, history in turns.items():
        compiling = sum(turn.seconds - seconds[name] for turn in history[:WARM_TURNS]) * WORKLOADS[workload].repeats
        sent = "n/a" if torch.cuda.is_available() else f"{history[-1].sent_bytes / _MIB:.2f}"
        print(f"  {name:10} {seconds[name] * 1e3:10.1f} {sent:>9} {peaks[name] / _MIB:9.0f} {compiling:10.0f}")
    print(
        f"  predicted: {predicted / seconds['fxshard']:.2f}x the measured time" + f"\n{plan}" * flags.plan, flush=True
    )
    timed = turns["fxshard"][WARM_TURNS:]
    share = sum(turn.checking_seconds for turn in timed) / sum(turn.seconds for turn in timed)
    print(f"  checking that the ranks agree: {share:.2%} of fxshard's time", flush=True)
    speeds = {name: speedup(turns["fxshard"][WARM_TURNS:], turns[name][WARM_TURNS:]) for name in names[:-1]}
    if not speeds:
        return None
    best, speed = min(speeds.items(), key=lambda item: item[1])
    print(f"  against {best}: {speed:.2f}x the speed, {peaks['fxshard'] / peaks[best]:.2f}x the memory", flush=True)
    if "single" in names:
        print(f"  {speeds['single'] / flags.ranks:.0%} of perfect scaling", flush=True)
    return speed


def parse(description: str | None, parser: argparse.ArgumentParser) -> argparse.Namespace:
    parser.description = description
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--ranks", type=int, default=min(2, torch.cuda.device_count()) or 2)
    parser.add_argument("--turns", type=int, default=15)
    flags = parser.parse_args()
    if unknown := set(flags.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)!r}. Choose from {', '.join(WORKLOADS)}.")
    if flags.turns < 1 or not 1 <= flags.ranks <= (torch.cuda.device_count() or flags.ranks):
        parser.error("--turns and --ranks must be positive, and on GPUs each rank needs its own.")
    flags.workloads = flags.workloads or list(WORKLOADS)
    return flags


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--peers", nargs="*", choices=("single", "ddp", "fsdp2", "tp"), help="only these")
    parser.add_argument("--plan", action="store_true", help="print fxshard's plan too")
    flags, speeds = parse(__doc__, parser), []
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for name in flags.workloads:
            workload = WORKLOADS[name]
            peers = [peer for peer in workload.peers if flags.peers is None or peer in flags.peers]
            peers = [peer for peer in peers if flags.ranks > 1 or peer == "single"]
            if workload.batch[0] % flags.ranks:
                peers = [peer for peer in peers if peer not in ("ddp", "fsdp2")]
            speeds.append(compare(name, [*peers, "fxshard"], flags, allocator))
    if len(speeds) > 1 and all(speeds):
        print(f"\nGeometric mean against the best peers: {statistics.geometric_mean(speeds):.2f}x")  # type: ignore[arg-type]


if __name__ == "__main__":
    main()
