import pytest
import torch._inductor.config


@pytest.fixture(autouse=True)
def one_build_of_each_kernel(request):
    """Nothing can be timed here. The slow tests still let Inductor build and try its several configurations."""
    is_slow = request.node.get_closest_marker("slow") is not None
    with torch._inductor.config.patch({"triton.autotune_pointwise": is_slow}):
        yield
