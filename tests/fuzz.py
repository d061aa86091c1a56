"""Checks many random programs against eager, and goes on after failures: `python -m tests.fuzz --programs 10000`."""

import argparse
import dataclasses
import sys
import time

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests import programs
from tests.ranks import Pool

MESHES = [(2,), (3,), (2, 2)]


def draw_cases(count, number, meshes=MESHES, **kinds):
    """`count` different programs that eager accepts."""
    found = {}

    @settings(max_examples=200, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(programs.cases(meshes, **kinds))
    def collect(case):
        key = (case.source, case.calls, case.shapes)
        # Hypothesis starts with its simplest examples, and a program of no steps shows little.
        if len(found) < count and key not in found and case.source.count("\n") > 1 and programs.reference(case):
            found[key] = case

    batch = 0
    while len(found) < count:
        seed(f"{number}.{batch}")(collect)()
        batch += 1
    return list(found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fuse", action="store_true", help="generate fused kernels too (slow)")
    options = parser.parse_args()
    pool, failed, started = Pool(), 0, time.monotonic()
    try:
        for done, case in enumerate(draw_cases(options.programs, options.seed), start=1):
            case = dataclasses.replace(case, fuse=options.fuse)
            try:
                pool.run(case.mesh, "tests.programs", "check", {"case": case})
            except pytest.fail.Exception as failure:
                failed += 1
                print(f"FAIL {case!r}\n{case.source}\n{failure}\n", flush=True)
            if done % 100 == 0:
                print(f"{done} programs, {failed} failed, {time.monotonic() - started:.0f} s", flush=True)
    finally:
        pool.close()
    print(f"{options.programs - failed} passed, {failed} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
