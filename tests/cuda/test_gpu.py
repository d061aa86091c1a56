"""Tests that need a GPU: NCCL at world size 1, two gloo ranks sharing a card, and real NCCL ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxshard
from tests import kernel_cases, null_gpu
from tests.models import SMALL_MODELS
from tests.support import assert_same, compiled, fast_links, local, split, whole
from tests.tensor.test_writes import HEADS, WIDTH, paged_cache, write_pages
from tests.workflows.test_models import check_training, held_share

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
NOT_INTERPRETED = pytest.mark.skipif(null_gpu.mode() == "interpret", reason="Inductor cannot time interpreted kernels")
KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


def train(mesh, name):
    model = SMALL_MODELS[name](layers=1).to(mesh.device_type)
    with fast_links():
        optimizer = check_training(model, torch.randint(200, (5, 2, 12)).to(mesh.device_type), {"mesh": mesh})
    assert held_share(model, optimizer) < 1.25 / mesh.size()


def train_under_a_random_plan(mesh, name):
    model = SMALL_MODELS[name](layers=1).to(mesh.device_type)
    check_training(
        model, torch.randint(200, (5, 2, 12)).to(mesh.device_type), {"mesh": mesh, "solver": "random", "fuse": False}
    )
    assert (fxshard.last_plan().comm_bytes > 0) == (mesh.size() > 1)


def attend(mesh, name):
    """Half precision, so the bound is what the same kernel loses on the whole tensors."""
    plain = [torch.randn(2, 4, 64, 64).to(mesh.device_type, torch.bfloat16).requires_grad_() for _ in range(3)]
    exact = [tensor.detach().double().requires_grad_() for tensor in plain]

    def run(function, tensors):
        out = function(*tensors, is_causal=True)
        out.sum().backward()
        return [tensor.double() for tensor in whole([out, *(tensor.grad for tensor in tensors)])]

    truth, sharded = run(F.scaled_dot_product_attention, exact), [split(tensor, mesh, 1) for tensor in plain]
    with sdpa_kernel(KERNELS[name]):
        expected = run(F.scaled_dot_product_attention, plain)
        actual = run(compiled(F.scaled_dot_product_attention, mesh, fuse=True, strict=True), sharded)
    for ours, eager, true in zip(actual, expected, truth, strict=True):
        assert (ours - true).abs().max() <= 2 * (eager - true).abs().max()
    assert local(sharded[0].grad).shape[1] == 4 // mesh.size()


def write(mesh, name):
    plain, cache = paged_cache(8, mesh, name)
    args = (torch.randn(2, HEADS, WIDTH), torch.randn(2, HEADS, WIDTH), torch.tensor([7, 2]), torch.tensor([3, 0]))
    args = [arg.to(mesh.device_type) for arg in args]
    compiled(write_pages, mesh, fuse=True)(cache, *args)
    write_pages(plain, *args)
    assert_same(cache, plain)
    assert local(cache).numel() == plain.numel() // mesh.size()


def drop(mesh, name):
    x, masks = torch.ones(64, 64, device=mesh.device_type), []
    for dim, fuse in ((0, True), (1, False)):
        torch.manual_seed(0)
        masks.append(compiled(F.dropout, mesh, fuse=fuse)(split(x, mesh, dim)))
    assert torch.equal(*masks) and 0.45 < (masks[0] == 0).float().mean() < 0.55


def attend_to_split_keys(mesh, name):
    q, k, v = (torch.randn(1, 2, length, 64).to(mesh.device_type, torch.bfloat16) for length in (2, 4096, 4096))
    truth = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    with sdpa_kernel(KERNELS[name]):
        expected = F.scaled_dot_product_attention(q, k, v)
        actual = compiled(F.scaled_dot_product_attention, mesh, fuse=True)(q, split(k, mesh, 2), split(v, mesh, 2))
    # Each rank's result is rounded once before the merge, and once after.
    assert (actual - truth).abs().max() <= 4 * (expected - truth).abs().max()
    assert fxshard.last_plan().comm_bytes < k.nbytes / 100


def train_in_a_mode(mesh, name):
    model = SMALL_MODELS["llama"](layers=1).to(mesh.device_type)
    if name == "reduce-overhead" and mesh.size() > 1 and torch.distributed.get_backend() == "gloo":
        name = "default"  # CUDA graphs cannot record gloo.
    with fast_links():
        check_training(model, torch.randint(200, (5, 2, 12)).to(mesh.device_type), {"mesh": mesh, "mode": name})


@pytest.mark.parametrize("dtype", kernel_cases.DTYPES, ids=str)
def test_kernels_equal_their_references(dtype):
    for case in kernel_cases.cases(dtype, "cuda"):
        kernel_cases.check(*case)


CHECKS = [
    *((check, name) for check in (train, train_under_a_random_plan) for name in SMALL_MODELS),
    *((check, name) for check in (attend, attend_to_split_keys) for name in KERNELS),
    (train_in_a_mode, "reduce-overhead"),
    pytest.param(train_in_a_mode, "max-autotune-no-cudagraphs", marks=NOT_INTERPRETED),
    (write, "pages"),
    (write, "heads"),
    (drop, "dropout"),
]
each_check = pytest.mark.parametrize(("check", "name"), CHECKS)


@each_check
@pytest.mark.ranks(1, backend="nccl", device_type="cuda")
def test_nccl_alone(mesh, check, name):
    check(mesh, name)


@each_check
@pytest.mark.ranks(2, backend="gloo", device_type="cuda")
def test_gloo_ranks_on_gpus(mesh, check, name):
    check(mesh, name)


@each_check
@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.ranks(2, backend="nccl", device_type="cuda")
def test_nccl_ranks(mesh, check, name):
    check(mesh, name)
