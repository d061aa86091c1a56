"""Each of fxshard's kernels against its reference: timed at real sizes, and then checked on odd ones."""

from __future__ import annotations

import functools
from typing import Any

import torch

from bench import kernels
from bench.gpu_report import rows
from fxshard.formats.layout_table import dtype_name
from fxshard.formats.units import format_seconds
from fxshard.selfcheck import kernels as odd_shapes
from fxshard.selfcheck.findings import Check, difference

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-4}


def _timed(case: kernels.Case, bytes_per_second: float, tolerance: float) -> list[Any]:
    def results(function: Any) -> list[Any]:
        first = case.args[0].clone() if case.writes else case.args[0]
        return [first] if (made := function(first, *case.args[1:])) is None else made

    verdict = rows.verdict(
        difference(results(case.operator), results(case.reference)) if rows.HAS_VALUES else 0, tolerance
    )
    ours, theirs = case.seconds()
    share = f"{case.moved_bytes / ours / bytes_per_second:.0%}" if case.moved_bytes else "bound by its product"
    return [*verdict, format_seconds(ours), share, format_seconds(theirs), f"{theirs / ours:.2f}x its speed"]


def _checked(check: Check) -> tuple[str, str]:
    return rows.verdict(*check.run()[:2])


def main() -> None:
    flags = rows.parser().parse_args()
    speed = kernels.copy_bytes_per_second(1 << (16 if flags.small else 30))
    rows.append(flags.rows, "A plain copy", "", "", "", f"100% is {speed / 1e9:,.0f} GB/s")
    for dtype, tolerance in list(_TOLERANCES.items())[: 1 if flags.small else None]:
        for case in kernels.cases(dtype, "cuda", 4 if flags.small else 4096):
            name = f"{case.operator.name().removeprefix('fxshard::')}, {dtype_name(dtype)}"
            rows.attempt(flags.rows, [name], functools.partial(_timed, case, speed, tolerance))
    for check in list(odd_shapes.checks(torch.device("cuda")))[-2 if flags.small else 0 :]:
        rows.attempt(
            flags.rows, [f"{check.name.removeprefix('kernel ')}, odd shapes"], functools.partial(_checked, check)
        )


if __name__ == "__main__":
    main()
