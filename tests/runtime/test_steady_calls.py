"""What later calls skip, to spend less time in Python, never changes a result."""

import concurrent.futures
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxshard
from fxshard._torch import pages
from fxshard.runtime.sized import SizedGraph
from tests.support import assert_same, compiled, fast_links, local, profiled, split
from tests.workflows.test_models import flops_share

pytestmark = pytest.mark.core


@pytest.mark.ranks(2)
def test_a_change_to_a_weight_ends_the_steady_calls(mesh):
    model, x = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)), torch.randn(3, 6)
    twin, weight = copy.deepcopy(model), model[0].weight
    function = compiled(model, mesh, shardings={"0.weight": ("x", None)})

    def new_data():
        weight.data, twin[0].weight.data = split(values := torch.randn(8, 6), mesh, 1), values

    changes = (lambda: None, new_data, lambda: fxshard.clear_sharding(weight))
    with torch.no_grad():
        for change, shape in zip(changes, ((4, 6), (8, 3), None), strict=True):
            change()
            for _ in range(5):
                assert_same(function(x), twin(x))
            assert shape is None or local(weight).shape == shape
            if change is changes[0]:
                with mock.patch.object(SizedGraph, "_specialization", side_effect=AssertionError):
                    assert_same(function(x), twin(x))


def chain(x, w):
    hidden = (x @ w).softmax(-1)
    return (hidden @ w).tanh() @ w, hidden[1:]


def test_kept_buffers_reach_no_result_and_no_other_thread():
    w, inputs = torch.randn(8, 8, requires_grad=True), list(torch.randn(40, 4, 8))
    function = torch.compile(chain, backend="fxshard")
    with mock.patch.object(pages, "empty_strided_cpu", wraps=pages.empty_strided_cpu) as allocate, torch.no_grad():
        results, counts = [], []
        for x in inputs[:5]:
            allocate.reset_mock()
            results.append(function(x, w))
            counts.append(allocate.call_count)
    assert counts[-1] < counts[1]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results += pool.map(torch.no_grad()(lambda x: function(x, w)), inputs[5:])
    assert_same(results, [chain(x, w) for x in inputs])
    gradients = [torch.autograd.grad(sum(f(x, w)[0].sum() for x in inputs[:6]), w) for f in (function, chain)]
    assert_same(*gradients)


@pytest.mark.ranks(2)
def test_attention_for_one_query_fuses_and_equals_eager(mesh):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    tensors, mask = (
        [torch.randn(3, heads, length, 16) for heads, length in ((4, 1), (2, 9), (2, 9))],
        torch.rand(3, 1, 1, 9),
    )
    mask = (mask > 0.4) & (torch.arange(3) > 0).view(3, 1, 1, 1)  # The first row sees nothing.
    parts = [split(tensor.requires_grad_(), mesh, 1) for tensor in tensors]
    function = compiled(attend, mesh, fuse=True)
    with fast_links():
        function(*parts, mask)
    with profiled() as events:
        result = function(*parts, mask)
    assert flops_share() == 0.5 and not [event for event in events if "flash" in event.name]
    expected = attend(*tensors, mask)
    assert_same(result, expected)
    assert_same(
        torch.autograd.grad(result.square().sum(), parts), torch.autograd.grad(expected.square().sum(), tensors)
    )


def test_a_write_to_a_few_rows_is_priced_by_those_rows():
    def seconds(rows):
        cache, positions, values = torch.empty(rows, 256), torch.arange(2), torch.empty(2, 256)
        function = lambda cache, positions, values: cache.index_copy_(0, positions, values)  # noqa: E731
        return fxshard.make_plan(function, (cache, positions, values), mesh={"x": 2}, hardware="cpu").step_seconds

    assert seconds(1 << 16) < 1.5 * seconds(1 << 12)
