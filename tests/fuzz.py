"""Checks many random programs against eager, and goes on after failures: `python -m tests.fuzz --programs 10000`."""

import argparse
import collections
import dataclasses
import gc
import itertools
import re
import sys
import time

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests import programs, straying
from tests.ranks import Pool
from tests.surroundings import surrounded

MESHES = [*[(2,)] * 10, (3,), (2, 2)]  # Mostly the cheapest to run.
PROGRAMS_PER_POOL = 500  # Ranks that have compiled thousands of programs grow large and slow.


def draw_cases(count, number, meshes=MESHES, accepts=bool, dress=lambda case: case):
    """`count` different programs that eager accepts."""
    seen, batch = set(), []

    @settings(
        max_examples=100, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    @given(programs.cases(meshes))
    def collect(case):
        case = dress(case)
        # Hypothesis varies its examples a little at a time. Those that differ only in their numbers count as one.
        key = re.sub(r"[-\d]", "", case.source.rpartition("return")[0])
        if (
            len(seen) < count
            and key not in seen
            and case.source.count("\n") > 1
            and programs.is_defined(case)
            and accepts(case)
        ):
            seen.add(key)
            batch.append(case)

    for round_number in itertools.count():
        seed(f"{number}.{round_number}")(collect)()
        yield from batch
        batch.clear()
        if len(seen) == count:
            return


def _mesh(text):
    return tuple(map(int, text.split("x")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fuse", action="store_true", help="generate fused kernels too (slow)")
    parser.add_argument("--skip", type=int, default=0, help="go on after this many programs of an earlier run")
    parser.add_argument("--stray", action="store_true", help="let one rank stray at a random point")
    parser.add_argument("--pipeline", action="store_true", help="cut each into random stages and microbatches")
    parser.add_argument("--surroundings", action="store_true", help="add random modes, threads, forks, hooks and views")
    parser.add_argument("--meshes", nargs="+", type=_mesh, default=MESHES, help="such as: 2 3 4 2x2")
    options = parser.parse_args()
    gc.set_threshold(50_000)
    pool, failed, started, endings = Pool(), 0, time.monotonic(), collections.Counter()
    try:
        accepts = (
            (lambda case: straying.is_defined(case, straying.draw_stray(case, options.seed))) if options.stray else bool
        )
        dress = surrounded if options.surroundings else lambda case: case
        for done, case in enumerate(
            draw_cases(options.programs, options.seed, options.meshes, accepts, dress), start=1
        ):
            if done <= options.skip:
                continue
            stray = straying.draw_stray(case, options.seed) if options.stray else None
            case = dataclasses.replace(case, fuse=options.fuse, mode="pipeline" if options.pipeline else case.mode)
            try:
                if stray:
                    endings[stray.kind, straying.run(pool, case, stray)] += 1
                else:
                    pool.run(case.mesh, "tests.programs", "check", {"case": case}, seconds=300)
            except pytest.fail.Exception as failure:
                failed += 1
                print(f"FAIL {case!r} {stray or ''}\n{case.source}\n{failure}\n", flush=True)
            if done % 100 == 0:
                print(f"{done} programs, {failed} failed, {time.monotonic() - started:.0f} s", flush=True)
            if done % PROGRAMS_PER_POOL == 0:
                pool.close()
    finally:
        pool.close()
    for (kind, ending), count in sorted(endings.items()):
        print(f"{kind}: {count} ended in {ending}")
    print(f"{options.programs - options.skip - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
