"""Products that go to oneDNN, which is chosen here whatever the CPU."""

import copy
from unittest import mock

import pytest
import torch

from fxshard.lowering.cpu import products
from tests.support import assert_same, compiled, fast_links, profiled

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_large_products_go_to_onednn_and_equal_eager(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(256, 1030), torch.nn.Linear(1030, 250, bias=False))
    model.append(torch.nn.Linear(250, 4))
    reference, x = copy.deepcopy(model), torch.randn(257, 256)
    expected = reference(x)
    expected.square().mean().backward()
    with fast_links(), mock.patch.object(products, "is_onednn_faster", return_value=True):
        step = compiled(model, mesh, fuse=True)
        step(x)
        with profiled(record_shapes=True) as events:
            (result := step(x)).square().mean().backward()
    assert_same([result, *(p.grad for p in model.parameters())], [expected, *(p.grad for p in reference.parameters())])
    shapes = [event.input_shapes for event in events if event.name == "mkldnn::_linear_pointwise"]
    assert len(shapes) >= 3  # Two layers' results, and the gradient between them.
    assert all(left[0] * left[1] * weight[0] < 0.6 * 257 * 256 * 1030 for left, weight, *_ in shapes)


@pytest.mark.parametrize("bias_shape", [None, (48,), (32, 1), ()])
def test_a_product_takes_any_strides(bias_shape):
    bias = None if bias_shape is None else torch.randn(bias_shape)

    def variants(rows, columns):
        dense = [torch.randn(rows, columns), torch.randn(columns, rows).t(), torch.randn(rows + 3, columns)[3:]]
        return [*dense, torch.randn(rows, 2 * columns)[:, 1::2], torch.randn(columns).expand(rows, -1)]

    for left in variants(32, 20):
        for right in variants(20, 48):
            result = products.product(left, right, bias)
            assert_same(result, left @ right + (0 if bias is None else bias))
            assert result.is_contiguous()


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions_of_one_pixel_go_to_onednn_and_equal_eager(mesh, memory_format):
    Conv = torch.nn.Conv2d
    model = torch.nn.Sequential(Conv(96, 160, 1, padding=1), torch.nn.Tanh(), Conv(160, 320, 1, stride=2, bias=False))
    reference, x = copy.deepcopy(model), torch.randn(5, 96, 37, 40).contiguous(memory_format=memory_format)
    (expected := reference(x)).square().mean().backward()
    with fast_links(), mock.patch.object(products, "is_onednn_faster", return_value=True):
        step = compiled(model, mesh, fuse=True)
        step(x)
        with profiled() as events:
            (result := step(x)).square().mean().backward()
    assert_same([result, *(p.grad for p in model.parameters())], [expected, *(p.grad for p in reference.parameters())])
    assert result.stride() == expected.stride()
    assert [event.name for event in events].count("mkldnn::_convolution_pointwise") == 2


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "is_transposed", "way"),
    [(300, 20, 257, True, "_in_blocks"), (300, 200, 17, True, "_transposed"), (300, 20, 257, False, "_in_blocks")],
)
def test_each_way_to_onednn_gives_the_product(rows, depth, columns, is_transposed, way):
    left = torch.randn(depth, rows).t() if is_transposed else torch.randn(rows, depth)
    with mock.patch.multiple(products, _BLOCK_BYTES=1 << 15, FRESH_BYTES=1 << 15):
        for right in (torch.randn(depth, columns), torch.randn(columns, depth).t()):
            assert products._way(left, right, None) is getattr(products, way)
            for bias in (None, torch.randn(columns)):
                result = products.product(left, right, bias)
                assert_same(result, left @ right + (0 if bias is None else bias))
                assert result.is_contiguous()
