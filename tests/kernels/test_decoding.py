"""The kernels of a decoding step on CPUs, against dense attention and products in float64."""

import pytest
import torch
import torch.nn.functional as F

from fxshard.kernels import paged_attention
from fxshard.lowering.cpu import decoding
from tests.kernel_cases import paged_arguments

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_close(actual, exact):
    torch.testing.assert_close(actual.double(), exact, rtol=TOLERANCES[actual.dtype], atol=TOLERANCES[actual.dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_thin_products(dtype):
    assert decoding._kernels() is not None
    for rows in (0, 1, 2, 5, 7, 13, 24, 32, 37):
        for columns, depth in ((1, 3), (7, 100), (64, 192)):
            left, weight, bias = (torch.randn(n).to(dtype) / 3 for n in ((rows, depth), (columns, depth), (columns,)))
            assert_close(decoding.thin_product(left, weight, None), F.linear(left.double(), weight.double()))
            exact = F.linear(left.double(), weight.double(), bias.double())
            assert_close(decoding.thin_product(left.t().contiguous().t(), weight, bias), exact)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("window", [1000, 7])
@pytest.mark.parametrize("widths", [(64, 64), (16, 80), (5, 3)])
def test_paged_attention(dtype, window, widths):
    query, key, value, keys, values, rows, spans, scale = arguments = paged_arguments(dtype, "cpu", window, *widths)
    named = (torch.cat([cached, new.flip(0)])[rows.long()] for cached, new in ((keys, key), (values, value)))
    mask = paged_attention.is_visible(spans, torch.arange(len(rows)))
    by_heads = (tensor.double().transpose(0, 1) for tensor in (query, *named))
    exact = F.scaled_dot_product_attention(*by_heads, mask, scale=scale, enable_gqa=True).transpose(0, 1)
    assert_close(paged_attention.paged_attention(*arguments), exact)
    assert_close(paged_attention.paged_attention_op(*arguments), exact)
    rows[0] = len(keys)
    with pytest.raises(IndexError):
        paged_attention.paged_attention_op(*arguments)
