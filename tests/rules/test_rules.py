"""Every strategy that a rule offers gives eager's result, with uneven and empty shards too."""

import functools
import importlib

import pytest
import torch
import torch.nn.functional as F

from fxshard.layout import Layout
from fxshard.rules import RULES, Strategy, analyse
from fxshard.rules.checking import MESHES, check_strategy, strategies_of
from fxshard.rules.execute import execute
from fxshard.rules.registry import rule_for
from tests.offline import graph_of

CHECKED = set()  # Programs share many calls.
pytestmark = pytest.mark.core
# Torch 2.11 traces float64 attention wrongly, so it has no rule there.
ATTENTION_DTYPE = torch.float32 if torch.__version__ < "2.12" else torch.float64


def f(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def g(*shape):
    return torch.randn(shape, dtype=ATTENTION_DTYPE, requires_grad=True)


def i(*values):
    return torch.tensor(values)


def attend(**settings):
    return lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **settings)


def hiding_mask():
    """Queries that see only the first keys, only the last, none, and all through the lowest finite number."""
    mask = torch.full((4, 7), -torch.inf, dtype=ATTENTION_DTYPE)
    mask[0, :2], mask[1, 6:], mask[3] = 0.0, 0.0, torch.finfo(ATTENTION_DTYPE).min
    return mask


def written(write):
    def program(x, *args):
        x = x.clone()
        write(x, *args)
        return x

    return program


def with_experts():
    importlib.import_module("transformers.integrations.moe")  # It registers the op.
    return lambda x, weight, ends: torch.ops.transformers.grouped_mm_fallback(x, weight, ends.int())


def packed_int4():
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (192, 64), dtype=torch.int32), 1)
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    return lambda x, codes, scales: product(x, codes, 32, scales), torch.randn(5, 64), packed, torch.randn(2, 192, 2)


PROGRAMS = {
    "int_mm": lambda: (torch._int_mm, *(torch.randint(9, shape, dtype=torch.int8) for shape in ((5, 8), (8, 48)))),
    "int4_mm": packed_int4,
    "experts": lambda: (with_experts(), f(9, 3), f(4, 3, 5), i(2, 2, 7, 9)),
    "pointwise": lambda: (lambda a, b, c: torch.where(a > 0, F.gelu(a * b), F.silu(a - c) / 3), f(5, 4), f(5, 1), f(4)),
    "linear chain": lambda: (lambda a, b: (-(a @ b) * 2 + (a @ b).t()).view(-1)[2:].sum(), f(4, 5), f(5, 4)),
    "reductions": lambda: (
        lambda a: (a.sum(0), a.mean((0, 2), keepdim=True), a.amax(1), a.min(), a.var(-1)),
        f(5, 2, 4),
    ),
    "logical reductions": lambda: (
        lambda a: ((a > 1).any(0), (a > -2).all(), (a * 9).long().amin(0), (a > 0).sum()),
        f(2, 5),
    ),
    "norms": lambda: (lambda a: (a.norm(), a.norm(1, dim=0), a.norm(float("inf"), dim=1), a.logsumexp(0)), f(5, 4)),
    "along dims": lambda: (lambda a: (a.cumsum(1), a.argmax(0), *a.topk(2), *a.sort(0), a.flip(0), *a.max(1)), f(5, 4)),
    "linear": lambda: (F.linear, f(2, 5, 4), f(7, 4), f(7)),
    "bmm": lambda: (torch.bmm, f(2, 5, 4), f(2, 4, 2)),
    "reshape": lambda: (
        lambda a: (a.view(4, 6).sin(), a.view(-1).cos(), a.view(2, 3, 1, 4).tanh(), a.t().reshape(2, 12)),
        f(6, 4),
    ),
    "expand": lambda: (lambda a: (a.expand(2, 5, 4).sin(), a.repeat(2, 3)), f(5, 1)),
    "retype": lambda: (lambda a: (a.detach().view(torch.int32) + 1, a.detach().view(torch.int64) + 1), f(5, 4)),
    "complex": lambda: (lambda a: torch.view_as_real(torch.view_as_complex(a.detach()) * 2j), f(5, 4, 2)),
    "slices": lambda: (lambda a: (a[1::3].sin(), a[:, 2:4].cos(), a[3].tanh(), a[2:2] * 2), f(8, 5)),
    "cat and split": lambda: (
        lambda a, b: [x.sin() for x in torch.cat([a, b, a], 1).split([3, 7], 1)],
        f(2, 4),
        f(2, 2),
    ),
    "window write": lambda: (written(lambda x, y: x[1:7:2, 1:].copy_(y)), f(8, 5), f(3, 4)),
    "pad": lambda: (lambda a: F.pad(a, (3, 1, 0, 2), value=1.5), f(2, 5)),
    "factories": lambda: (lambda a: a + torch.arange(3, 18, 3)[:, None] * torch.ones(5, 4) + torch.eye(5, 4), f(5, 4)),
    "layer norm": lambda: (lambda x, w, b: F.layer_norm(x, (5,), w, b), f(2, 4, 5), f(5), f(5)),
    "rms norm": lambda: (lambda x, w: F.rms_norm(x, (5,), w), f(4, 5), f(5)),
    "group norm": lambda: (lambda x, w, b: F.group_norm(x, 2, w, b), f(2, 4, 5), f(4), f(4)),
    "batch norm": lambda: (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), f(4, 2, 5), f(2), f(2)),
    "softmax": lambda: (lambda a: (a.softmax(0), a.log_softmax(1)), f(5, 4)),
    "cross-entropy": lambda: (
        lambda a, t, w: F.cross_entropy(a, t, w.detach().abs(), ignore_index=-1, label_smoothing=0.1),
        f(4, 7),
        i(6, -1, 0, 3),
        f(7),
    ),
    "embedding": lambda: (lambda w, ids: F.embedding(ids, w, padding_idx=1), f(7, 4), i([1, 5, 6], [0, 5, 1])),
    "index": lambda: (
        lambda a, r, c: (a[r], a[:, c], a[r, :, c], a[r[:, None], c], a.index_select(1, c)),
        f(5, 4, 4),
        i(4, -5),
        i(3, 3),
    ),
    "index put": lambda: (
        written(lambda x, y, r, c: x.__setitem__((r, slice(None), c), y)),
        f(5, 2, 4),
        f(3, 2),
        i(4, -5, 2),
        i(3, 3, 0),
    ),
    "repeated index put": lambda: (
        written(lambda x, y, r: x.__setitem__(r, y)),
        f(5, 2).detach(),
        f(4, 2).detach(),
        i(1, 4, 1, 0),
    ),
    "index add": lambda: (written(lambda x, y, r: x.index_add_(1, r, y)), f(2, 5), f(2, 4), i(4, 0, 4, 2)),
    "gather": lambda: (lambda a, index: a.gather(1, index), f(5, 4), i([3, 0], [1, 1], [2, 3])),
    "scatter": lambda: (
        lambda a, b, index: (a.scatter(1, index, b), a.scatter(0, index, 2.0), a.scatter_add(0, index, b)),
        f(5, 4),
        f(3, 2),
        i([3, 0], [1, 2], [2, 3]),
    ),
    "scatter reduce": lambda: (
        lambda a, b: a.scatter_reduce(0, i([1, 0, 1]), b, "amax"),
        f(2, 3).detach(),
        f(1, 3).detach(),
    ),
    "attention": lambda: (attend(), g(2, 4, 5, 4), g(2, 4, 3, 4), g(2, 4, 3, 4)),
    "causal grouped attention": lambda: (
        attend(is_causal=True, enable_gqa=True),
        g(2, 6, 5, 4),
        g(2, 2, 5, 4),
        g(2, 2, 5, 4),
    ),
    "masked attention": lambda: (attend(), g(2, 3, 5, 4), g(2, 3, 6, 4), g(2, 3, 6, 4), g(2, 1, 5, 6).detach()),
    "attention with a 2-D mask": lambda: (attend(), g(2, 5, 5, 4), g(2, 5, 6, 4), g(2, 5, 6, 4), g(5, 6).detach()),
    "attention to many keys": lambda: (attend(enable_gqa=True), g(2, 4, 2, 4), g(2, 2, 7, 4), g(2, 2, 7, 4)),
    "attention to masked keys": lambda: (attend(), g(1, 2, 4, 4), g(1, 2, 7, 4), g(1, 2, 7, 4), hiding_mask()),
    "convolution": lambda: (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1), f(2, 4, 5, 5), f(5, 4, 3, 3), f(5)),
    "grouped convolution": lambda: (lambda x, w, b: F.conv1d(x, w, b, groups=4), f(2, 8, 5), f(12, 2, 3), f(12)),
    "transposed convolution": lambda: (
        lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2),
        f(2, 4, 5),
        f(4, 5, 3),
        f(5),
    ),
    "pooling": lambda: (lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)), f(2, 4, 4, 4)),
    "dilated convolution": lambda: (
        lambda x, w: (F.conv1d(x, w, dilation=3, padding=2), F.conv1d(x, w, stride=4, padding=5)),
        f(1, 1, 14),
        f(1, 1, 3),
    ),
    "3-D convolution": lambda: (
        lambda x, w: F.conv3d(x, w, stride=(1, 2, 3), padding=(1, 0, 1)),
        f(1, 1, 4, 5, 7),
        f(1, 1, 3, 2, 2),
    ),
    "sparse transposed convolution": lambda: (
        lambda x, w, b: (
            F.conv_transpose1d(x, w, b, stride=4, padding=1, output_padding=3),
            F.conv_transpose1d(x, w, b, padding=2, output_padding=2, dilation=3),
        ),
        f(1, 1, 6),
        f(1, 1, 2),
        f(1),
    ),
    "overlapping pooling": lambda: (
        lambda x: (
            *F.max_pool2d(x, 3, 2, 1, dilation=(1, 2), ceil_mode=True, return_indices=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, (4, 1), 3, (2, 0), ceil_mode=True),
        ),
        f(1, 8, 9),
    ),
    "3-D pooling": lambda: (
        lambda x: (F.max_pool3d(x, 2, 1), F.avg_pool3d(x, 3, 1, 1), F.adaptive_avg_pool3d(x, (2, 1, 3))),
        f(1, 4, 3, 3),
    ),
    "scans": lambda: (
        lambda a: (
            a.cumsum(0),
            a.detach().cumprod(1),
            a.detach().logcumsumexp(0),
            a.detach().prod(0),
            (a > 0).cumsum(1),
            a.detach().histc(4, -1, 1).cumsum(0, dtype=torch.int32),
        ),
        f(7, 2),
    ),
    "ties and NaN": lambda: (
        lambda a: (*a.cummax(1), *a.cummin(1), a.argmax(1), a.argmin(), *a.max(1), *a.min(1, True), *(a > 1).max(1)),
        torch.tensor([[1.0, 3, 0, 3, 0, 2, 3], [2, 1, torch.nan, 5, torch.nan, 0, 5]]),
    ),
    "top": lambda: (lambda a: (*a.topk(3), *a.topk(1, 0, largest=False)), f(2, 8)),
    "shifts": lambda: (lambda a: (a.roll((2, -1), (0, 1)), a.roll(3), a.diff(2, 0), a.unfold(0, 3, 2) * 2), f(7, 2)),
    "reflection": lambda: (
        lambda a: [F.pad(a, (3, 2), mode) for mode in ("reflect", "replicate", "circular")],
        f(1, 7),
    ),
    "upsampling": lambda: (
        lambda a: (F.interpolate(a, scale_factor=2), F.interpolate(a, (7, 2), mode="bilinear")),
        f(1, 1, 4, 3),
    ),
    "patches": lambda: (lambda a: F.unfold(a, 2, padding=1, stride=2), f(1, 1, 5, 3)),
    "known indices": lambda: (
        lambda a, b: (a.index_select(0, i(5, 0, 0, 2)), a.index_put((i(4, -1, 0),), b), a[i(1, 3), i(1, 0)]),
        f(6, 2),
        f(3, 2),
    ),
    "diagonals": lambda: (
        lambda a: (a.diagonal(1, 2, 0) * 2, a.diagonal_scatter(a[0, :, :2].cos(), -1, 0, 2)),
        f(3, 2, 4),
    ),
    "matrices": lambda: (
        lambda a, b: (a.det(), a.mT.slogdet()[1], torch.linalg.solve_ex(a, b)[0], torch.linalg.svdvals(a)),
        f(4, 2, 2),
        f(4, 2),
    ),
    "signals": lambda: (lambda a: torch.fft.irfft(torch.fft.rfft(a, dim=0) * 1j, dim=0), f(4, 5)),
    "sampling": lambda: (lambda a, b: F.grid_sample(a, b, align_corners=True), f(4, 1, 2, 2, 2), f(4, 1, 1, 2, 3)),
    "searching": lambda: (
        lambda a, b: (torch.searchsorted(a.sort()[0], b), torch.bucketize(b, a[0].sort()[0])),
        f(4, 3),
        f(4, 2),
    ),
    "index reduce": lambda: (lambda a, b: a.index_reduce(0, i(1, 1), b, "amax"), f(2, 4).detach(), f(2, 4).detach()),
    "dropout": lambda: (lambda x: F.dropout(x, 0.3) + torch.rand(5, 4), f(5, 4)),
}


def run_whole(graph, tensors, tangents):
    values = dict(zip((given.value for given in graph.inputs), (tensor.detach() for tensor in tensors), strict=True))
    values |= graph.constants | tangents
    for call in graph.calls:
        layouts = ([Layout.replicated(value.shape, 1) for value in side] for side in (call.inputs, call.outputs))
        results = execute(call, analyse(call), Strategy(*map(tuple, layouts)), [values[v] for v in call.inputs], (0,))
        values.update(zip(call.outputs, results, strict=True))
    return values


@functools.cache
def traced(name):
    torch.manual_seed(0)
    function, *args = PROGRAMS[name]()
    graph, tensors = graph_of(function, *args)
    tangents = {
        o.tangent: torch.randn(o.value.shape, dtype=o.value.dtype) for o in graph.outputs if o.tangent is not None
    }
    return graph, function, args, tensors, tangents, run_whole(graph, tensors, tangents)


@pytest.mark.parametrize("name", PROGRAMS)
def test_graph_equals_eager(name):
    graph, function, args, tensors, tangents, values = traced(name)
    assert [str(call.op) for call in graph.calls if analyse(call).rule is None] == []
    if name == "dropout":
        return  # Its numbers are its own. test_compiled.py covers them.
    expected = torch.utils._pytree.tree_leaves(function(*args))
    torch.testing.assert_close([values[output.value] for output in graph.outputs], expected, equal_nan=True)
    if tangents:
        torch.autograd.backward([e for e in expected if e.requires_grad], list(tangents.values()))
        torch.testing.assert_close([values.get(given.gradient) for given in graph.inputs], [t.grad for t in tensors])


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(2)
def test_every_strategy_equals_the_whole_op(name):
    graph, values = traced(name)[0], traced(name)[-1]
    divided = 0
    for call in graph.calls:
        if call.is_random or not call.outputs or (divided and call.signature in CHECKED):
            continue
        CHECKED.add(call.signature)
        inputs, outputs = ([values[value] for value in side] for side in (call.inputs, call.outputs))
        for mesh in MESHES:
            for strategy in strategies_of(call, mesh):
                check_strategy(call, strategy, mesh, inputs, outputs)
                divided += strategy.share < 1
    assert divided


def test_the_programs_reach_every_rule():
    reached = {rule_for(call.op) for name in PROGRAMS for call in traced(name)[0].calls}
    missed = {rule for op, rule in RULES.items() if rule not in reached and getattr(op, "namespace", "") != "custom"}
    missed = {rule for rule in missed if ".integrations." not in rule.factors.__module__}
    # test_marking.py has pins, test_kernels.py the chunked cross-entropy, test_transforms.py float8 products, and
    # test_higher_order.py flex attention. Experts, long attention, microbatches and control flow have files too.
    others = {"experts", "tiled_attention", "microbatch", "stacked", "total", "uniform_part", "control_flow"}
    others |= {"layer", "paged_attention"}  # In test_any_program.py, of an RNN, and in test_batching.py.
    assert {rule.factors.__name__ for rule in missed} == {
        "pin",
        "statistics",
        "gradients",
        "scaled_mm",
        "flex",
        *others,
    }
