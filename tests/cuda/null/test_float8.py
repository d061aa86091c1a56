"""Float8 training, as one rank of 8 sees it."""

import pytest
import torch
from torch import nn

import fxshard
from tests.cuda.support import one_rank_of, steady

WIDTH, INNER, RANKS = 4096, 14336, 8


def gathered_bytes(is_float8):
    """What a steady step gathers, when the batch and the weights are both split."""
    from torchao.float8 import convert_to_float8_training

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(WIDTH, INNER, False), nn.SiLU(), nn.Linear(INNER, WIDTH, False)).bfloat16()
    model = (convert_to_float8_training(model) if is_float8 else model).to_empty(device="cuda")
    with one_rank_of(RANKS):
        x = torch.empty(RANKS * 16384, WIDTH, dtype=torch.bfloat16, device="cuda")
        x = fxshard.mark_sharding(x, {"rank": RANKS}, ("rank", None)).requires_grad_()
        options = {"hardware": "h100", "shardings": {"*.weight": ("rank", None)}}
        compiled = torch.compile(model, backend="fxshard", options=options)
        counts, calls = steady(lambda: compiled(x).sum().backward())
        assert not counts.syncs and not fxshard.last_plan().fallbacks
    sizes = [call.count * call.dtype.itemsize for call in calls if "gather" in call.name.lower()]
    return sum(size for size in sizes if size > 64)  # The others hold the maxima for the scales.


@pytest.mark.slow
def test_float8_training_gathers_half_the_bytes():
    assert 2 * gathered_bytes(is_float8=True) == gathered_bytes(is_float8=False) == 2 * 2 * WIDTH * INNER // RANKS
