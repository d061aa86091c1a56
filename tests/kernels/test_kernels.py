"""The kernels at shard boundaries without a GPU, and their place in compiled graphs."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import get_code

import fxshard
from fxshard.kernels.cross_entropy import gradient
from fxshard.kernels.keyed_uniform import keyed_uniform
from fxshard.kernels.softmax_merge import softmax_merge
from tests.support import (
    assert_same,
    assuming,
    bytes_allocated,
    bytes_per_call,
    compiled,
    fast_links,
    last_graph_plan,
    profiled,
    split,
    with_links,
)


def run_cases(interpret, folder):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "TRITON_CACHE_DIR": str(folder)}
    done = subprocess.run([sys.executable, "-m", "tests.kernel_cases"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.core
def test_kernels_equal_their_references_in_the_interpreter(tmp_path):
    assert int(*run_cases(True, tmp_path)) > 30


@pytest.mark.core
@pytest.mark.slow
def test_kernels_build_for_sm_80_and_sm_90(tmp_path):
    assert run_cases(False, tmp_path) == ["_copy", "_gradient", "_put_rows", "_statistics"]


def keyed_dropout(x, seed):
    return x * (keyed_uniform(seed, 1, (99, 77), [torch.arange(50, 99), torch.arange(77)]) >= 0.1) / 0.9


FUSED_REFERENCES = {
    "dropout": lambda: (keyed_dropout, torch.randn(49, 77), torch.tensor(5)),
    "merge": lambda: (lambda terms: softmax_merge(terms.unbind()), torch.randn(3, 5, 67)),
    "gradient": lambda: (gradient, torch.randn(5, 67), torch.arange(5), torch.randn(67), *torch.randn(4, 5)),
}


@pytest.mark.parametrize("name", FUSED_REFERENCES)
def test_inductor_makes_one_kernel_of_the_references_that_lowering_traces(name):
    function, *args = FUSED_REFERENCES[name]()
    with (
        torch._inductor.config.patch(cpu_backend="triton", fx_graph_cache=False),
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="none"),
    ):
        code = get_code(torch.compile(function, fullgraph=True), *args)[0]
    assert code.count("async_compile.triton(") == 1


def losses_and_gradients(function, tensors, *rest):
    loss = function(*tensors, *rest)
    (loss * torch.arange(1, loss.numel() + 1).view(loss.shape)).sum().backward()
    return loss, [tensor.grad for tensor in tensors]


SETTINGS = [
    {},
    {"ignore_index": 3, "reduction": "sum", "label_smoothing": 0.2},
    {"ignore_index": 3, "weight": True, "label_smoothing": 0.1},
    {"ignore_index": 3, "weight": True, "reduction": "none"},
]


@pytest.mark.core
@pytest.mark.ranks(3)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.sampled(2)
def test_cross_entropy_never_gathers_the_logits(mesh, settings, chunked):
    def loss(hidden, weight, bias, target):
        return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, 1), target, **settings)

    settings = settings | ({"weight": torch.rand(6001)} if "weight" in settings else {})
    plain = [torch.randn(shape, requires_grad=True) for shape in ((2, 32, 4), (6001, 4), (6001,))]
    sharded = [plain[0].detach().requires_grad_(), split(plain[1], mesh), split(plain[2], mesh)]
    target = torch.cat([torch.tensor([3, 0, 6000]), torch.randint(6001, (61,))])
    function = compiled(loss, mesh, strict=True)
    with (
        mock.patch("fxshard.capture.losses.CHUNKED_BYTES", 1 if chunked else 1 << 30),
        mock.patch.multiple("fxshard.kernels.linear_cross_entropy", CHUNK_ELEMENTS=10_000, FEWEST_CLASSES=16),
        assuming(lambda device: with_links(1e-6, 1e9)),
    ):
        actual, expected = losses_and_gradients(function, sharded, target), losses_and_gradients(loss, plain, target)
        # Each of these gradients adds up thousands of terms, so they are compared on their common scale.
        scale = max(gradient.abs().max() for gradient in expected[1])
        assert_same((actual[0], [g / scale for g in actual[1]]), (expected[0], [g / scale for g in expected[1]]))
        with profiled(profile_memory=True) as events:
            losses_and_gradients(function, sharded, target)
    assert fxshard.last_plan().comm_bytes < 64 * 6001 * 4 / 100
    assert (max(event.self_cpu_memory_usage for event in events) < 64 * 2000 * 4 / 4) == chunked


@pytest.mark.ranks(2)
def test_cross_entropy_at_the_edges(mesh):
    def loss(logits, target):
        return F.cross_entropy(logits, target, reduction="none"), F.cross_entropy(logits, target)

    logits, function = torch.randn(4, 7) + torch.tensor([[1e6], [0], [0], [0]]), compiled(loss, mesh)
    logits[1, :4], logits[2, 5] = -torch.inf, torch.inf
    for target in ([0, 6, 1, -100], [5, 0, -100, 2], [-100] * 4):
        assert_same(function(split(logits, mesh, 1), torch.tensor(target)), loss(logits, torch.tensor(target)))
    with pytest.raises(RuntimeError, match=r"a target is not in \[0, 7\)"):
        function(split(logits, mesh, 1), torch.tensor([0, 7, 0, 0]))


@pytest.mark.ranks(2)
def test_logits_may_be_written_to_before_backward(mesh):
    def program(x, target):
        logits = x * 2
        return logits, F.cross_entropy(logits, target)

    plain, target = torch.randn(4, 6, requires_grad=True), torch.tensor([0, 5, 2, 2])
    sharded = split(plain, mesh, 1)
    for function, x in ((program, plain), (compiled(program, mesh), sharded)):
        logits, loss = function(x, target)
        logits.detach().zero_()
        loss.backward()
    assert_same(sharded.grad, plain.grad)


@pytest.mark.core
@pytest.mark.ranks(3)
def test_attention_to_split_keys_sends_only_its_results(mesh):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    plain = [torch.randn(1, heads, length, 16, requires_grad=True) for heads, length in ((4, 2), (2, 6001), (2, 6001))]
    sharded = [plain[0].detach().requires_grad_(), split(plain[1], mesh, 2), split(plain[2], mesh, 2)]
    mask, function = torch.arange(6001) < torch.tensor([[10], [5000]]), compiled(attend, mesh, strict=True)
    for run, tensors in ((attend, plain), (function, sharded)):
        run(*tensors, mask).sin().sum().backward()
    assert_same((function(*sharded, mask), [t.grad for t in sharded]), (attend(*plain, mask), [t.grad for t in plain]))
    assert bytes_per_call(function, (*sharded, mask)) < plain[1].nbytes / 100
    assert last_graph_plan().rank_flops < 0.34 * last_graph_plan().flops


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.sampled(3)
def test_graphs_that_call_the_operators_as_on_cuda(mesh, fuse):
    """On CPU tensors each operator runs its reference, so this checks all that lies around the Triton code."""

    def program(cache, rows, logits, target, parts):
        cache[rows, -1] = logits[:2, :8].sum()
        return F.cross_entropy(logits.float(), target), [part.sum(0) for part in parts]

    cache, logits, parts = torch.randn(4096, 3, 8), torch.randn(4, 10).half(), torch.randn(10, 400, 3).round().unbind()
    logits, rows, target = logits.round(), torch.tensor([4000, -4090]), torch.tensor([9, 0, -100, 4])
    cache = cache.half()
    sharded = (split(cache, mesh), rows, split(logits, mesh, 1), target, [split(part, mesh) for part in parts])
    function = compiled(program, mesh, fuse=fuse)
    with mock.patch("fxshard.kernels.library.is_used_on", return_value=True), assuming(lambda _: with_links(1e-6, 1e9)):
        assert_same((function(*sharded), sharded[0]), (program(cache, rows, logits, target, parts), cache))
    function(*sharded)
    with profiled(profile_memory=True) as events:
        function(*sharded)
    called = {event.name.removeprefix("fxshard::") for event in events}
    assert {"put_rows_", "cross_entropy_statistics", "pack", "unpack"} <= called, fxshard.last_plan()
    assert bytes_allocated(events) < cache.nbytes / 8


@pytest.mark.core
@pytest.mark.ranks(2)
def test_the_gradient_reuses_the_logits_memory_unless_the_graph_is_retained(mesh):
    def program(hidden, weight, target):
        return F.cross_entropy(hidden @ weight.t(), target)

    hidden, plain, target = torch.randn(256, 4), torch.randn(4096, 4, requires_grad=True), torch.randint(4096, (256,))
    weight, (expected,) = split(plain, mesh), torch.autograd.grad(program(hidden, plain, target), plain)
    with fast_links():
        loss = compiled(program, mesh, fuse=True)(hidden, weight, target)
    for retain in (True, True, False):
        with profiled(profile_memory=True) as events:
            assert_same(torch.autograd.grad(loss, weight, retain_graph=retain)[0], expected)
        assert (bytes_allocated(events) >= 256 * 2048 * 4) == retain
