"""Predicted and measured memory and bytes sent, under ever tighter limits: `scripts/bench memory`."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from pathlib import Path

from bench.meters import build_allocator
from bench.steps import WARM_TURNS, check_agreement, parse
from bench.teams import Team

_MIB = 1 << 20


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--shares", type=float, nargs="*", default=[0.8, 0.6], help="of the peak with no limit")
    parser.add_argument("--no-fuse", action="store_true")
    parser.add_argument("--plan", action="store_true", help="print the plans too")
    flags = parse(__doc__, parser)
    with tempfile.TemporaryDirectory() as folder:
        allocator = build_allocator(Path(folder))
        for workload in flags.workloads:
            print(f"\n{workload:12} {'limit':>6} {'peak MiB':>9} {'predicted':>10} {'MiB sent':>9} {'predicted':>10}")
            turns, unlimited = {}, 0
            for share in (None, *flags.shares):
                options = {"memory_limit": share and share * unlimited, "fuse": not flags.no_fuse}
                with contextlib.closing(Team(flags.ranks, allocator, "fxshard", workload, options)) as team:
                    try:
                        turn = turns[str(share)] = [team.turn(seed) for seed in range(WARM_TURNS + 1)][-1]
                    except EOFError:
                        break  # The ranks have said why.
                    plan = team.ask("plan")[0]
                unlimited = unlimited or plan.peak_bytes
                peak = f"{turn.peak_bytes / _MIB:9.0f} {plan.peak_bytes / turn.peak_bytes:9.2f}x"
                sent = f"{turn.sent_bytes / _MIB:9.2f} {plan.comm_bytes / max(1, turn.sent_bytes):9.2f}x"
                limit = f"{share * unlimited / _MIB:.0f}" if share else "none"
                print(f"{limit:>19} {peak} {sent}" + f"\n{plan.text}" * flags.plan, flush=True)
            check_agreement(turns)


if __name__ == "__main__":
    main()
