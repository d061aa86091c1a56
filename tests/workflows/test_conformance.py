import pytest
import torch

import fxshard
from tests.conformance import core_cases, field_cases, more_cases
from tests.conformance.check import LAYOUTS, check

CASES = {
    name.removeprefix("case_"): case
    for module in (core_cases, field_cases, more_cases)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


def run(mesh, name, layout, **options):
    with torch._inductor.config.patch(fallback_random=True):
        check(CASES[name], layout, mesh, **options)
    plan = fxshard.last_plan()
    if plan is not None and name not in ("diagonal_and_unfolded_writes", "exchanged_memory"):
        assert "the whole graph" not in [fallback.op for fallback in plan.fallbacks]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", ["inside-0", "stored-0", pytest.param("stored-last", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_case(mesh, name, layout):
    run(mesh, name, layout, fuse=False)


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["plain", "stored-0"])
@pytest.mark.parametrize("name", ["five_point_stencil", "shift_in_place", "overlapping_args", "thin_slices"])
@pytest.mark.sampled(3)
def test_fusion_never_reads_what_it_has_overwritten(mesh, name, layout):
    run(mesh, name, layout, fuse=True)


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_case_fused(mesh, name, layout):
    run(mesh, name, layout, fuse=True)
