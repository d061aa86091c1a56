import pytest
import torch

from tests.conformance import core_cases, field_cases
from tests.conformance.check import LAYOUTS, check

CASES = {
    name.removeprefix("case_"): case
    for module in (core_cases, field_cases)
    for name, case in vars(module).items()
    if name.startswith("case_")
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_case(mesh, name, layout):
    with torch._inductor.config.patch(fallback_random=True):
        check(CASES[name], layout, mesh, fuse=False)
