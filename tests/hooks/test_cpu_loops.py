"""Fused loops whose index is divided by a constant."""

import pytest
import torch

from tests.support import assert_same, compiled


@pytest.mark.parametrize("shape", [(1, 3, 64), (1, 3, 72)], ids=["whole blocks", "a part of a block"])
def test_scales_for_blocks_reach_every_element_beside_a_dim_of_size_one(shape):
    def scaled(x, scales):
        return x * scales.repeat_interleave(16, -1)[..., : x.shape[-1]]

    x, scales = torch.randn(shape), torch.randn(*shape[:-1], 5)
    assert_same(compiled(scaled, None, fuse=True)(x, scales), scaled(x, scales))
