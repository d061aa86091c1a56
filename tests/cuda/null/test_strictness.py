"""The null GPU refuses what a real one would punish."""

import contextlib
import ctypes
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fxshard
from fxshard._torch import attention
from fxshard.distributed import transport
from fxshard.plan.actions import Start
from tests.cuda.null.test_torchrun import launch, own_gpu
from tests.cuda.support import one_rank_of
from tests.null_gpu import nccl, races
from tests.null_gpu.contracts import Breach
from tests.support import compiled, fast_links, last_graph_plan, slow_arithmetic
from tests.workflows.test_launch import run

aten, collectives = torch.ops.aten, torch.ops._c10d_functional


@pytest.fixture
def job():
    with one_rank_of(4, rank=-1), fast_links():
        yield dist.group.WORLD.group_name


def test_memory_in_flight_may_only_be_read_where_it_is_read(job):
    sent = torch.ones(1024, device="cuda")
    gathered = collectives.all_gather_into_tensor(sent[:512], 4, job)
    sent[512:].add_(sent[:512])
    with pytest.raises(races.Race, match=r"add_.* writes \[2\], which a\(n\) all_gather in flight reads"):
        sent[511:513].add_(1)
    with pytest.raises(races.Race, match=r"reads .* in flight writes"):
        gathered.neg()
    collectives.wait_tensor(gathered).neg()
    sent.add_(1)
    assert not races.in_flight()


def test_memory_that_is_freed_in_flight_is_found_when_it_is_used_again(job):
    sent = torch.ones(1 << 22, device="cuda")
    gathered = collectives.all_gather_into_tensor(sent, 4, job)
    sent.untyped_storage().resize_(0)
    with pytest.raises(races.Race, match="in flight reads"):
        torch.ones(1 << 22, device="cuda")
    collectives.wait_tensor(gathered)


PLANS = {
    "FSDP": ({"*.weight": ("rank", None)}, ("rank", None)),
    "tensor parallelism": ({"[02].weight": ("rank", None), "[13].weight": (None, "rank")}, (None, None)),
}


class Layers(torch.nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = F.gelu(layer(x))
        return x.float().square().mean()


def train(name, fuse):
    model, (shardings, spec) = Layers(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(4))).cuda(), PLANS[name]
    rows = 1 << 15 if name == "FSDP" else 64
    x = fxshard.mark_sharding(torch.empty(rows, 1024, device="cuda"), {"rank": 4}, spec)
    compiled(model, {"rank": 4}, fuse=fuse, shardings=shardings, hardware="h100")(x).backward()
    return {a.bucket.collective for half in last_graph_plan().actions for a in half if isinstance(a, Start)}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("fuse", [False, True])
def test_a_real_plan_has_no_race_until_a_wait_is_removed(job, name, fuse):
    """test_clusters.py has context, expert and pipeline parallelism, under the same checker."""
    assert train(name, fuse) >= ({"all_gather", "reduce_scatter"} if name == "FSDP" else {"all_reduce"})
    torch.compiler.reset()
    skipped, wait = [], transport.wait_tensor

    def all_but_the_first(tensor):
        return wait(tensor) if skipped else skipped.append(tensor) or tensor

    removed = mock.patch.dict(transport._STAND_INS, {collectives.wait_tensor.default: all_but_the_first})
    with removed, pytest.raises(races.Race, match="in flight writes"):
        train(name, fuse)
    wait(skipped[0])


def heads(*shape, offset=0):
    return torch.empty(offset + torch.Size(shape).numel(), dtype=torch.bfloat16, device="cuda")[offset:].view(shape)


def test_attention_kernels_assert_their_contracts():
    with pytest.raises(Breach, match="`key` in aligned vectors"):
        aten._scaled_dot_product_flash_attention(heads(1, 2, 8, 64), heads(1, 2, 8, 64, offset=3), heads(1, 2, 8, 64))
    with pytest.raises(Breach, match="other sizes"):
        aten._scaled_dot_product_cudnn_attention(heads(1, 2, 8, 64), heads(1, 2, 1, 64), heads(1, 2, 1, 64), None, True)


@pytest.mark.parametrize(
    ("keys", "width", "offset", "has_bias"),
    [
        (64, 64, 3, False),
        (64, 64, 3, True),
        (64, 36, 0, False),
        (64, 20, 0, True),
        (1, 64, 0, False),
        (64, 256, 0, False),
    ],
)
def test_tiles_of_attention_keep_to_the_kernels_contracts(keys, width, offset, has_bias):
    query, key = heads(1, 4, 33, width, offset=offset), heads(1, 2, keys, width, offset=offset)
    tensors = (query, key, key, heads(1, 1, 33, keys, offset=offset) if has_bias else None, False, None)
    result, logsumexp = attention.forward(*tensors)
    gradients = attention.backward(*tensors, query, result, logsumexp)
    assert [tensor.shape for tensor in (result, *gradients)] == [query.shape, query.shape, key.shape, key.shape]


@pytest.mark.parametrize("fuse", [False, True])
def test_attention_on_a_part_of_a_bucket_is_aligned(job, fuse):
    """The three numbers travel ahead of the keys in one collective."""

    def attend(odd, query, key):
        odd, key = (fxshard.mark_sharding(tensor * 2, {"rank": 4}, (None,) * tensor.ndim) for tensor in (odd, key))
        return odd + 1, F.scaled_dot_product_attention(query, key, key)

    odd, query, key = heads(12), heads(8, 4, 512, 64), heads(8, 4, 64, 64)
    marked = [
        fxshard.mark_sharding(t.clone(), {"rank": 4}, ("rank", *[None] * (t.ndim - 1))) for t in (odd, query, key)
    ]
    with slow_arithmetic():
        compiled(attend, {"rank": 4}, fuse=fuse)(*marked)
    assert last_graph_plan().rank_flops == last_graph_plan().flops / 4


def test_a_buffer_on_another_gpu_is_refused(job):
    dist.all_reduce(torch.ones(4, device="cuda"))
    communicator, elsewhere = (
        dist.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr(),
        torch.ones(4, device="cuda:1"),
    )
    arguments = [ctypes.c_void_p(n) for n in (elsewhere.data_ptr(), elsewhere.data_ptr(), 4, 7, 0, communicator, 0)]
    assert nccl.LIBRARY.ncclAllReduce(*arguments) == 4  # ncclInvalidArgument


def test_gpus_differ_in_their_timings():
    script = (
        "import torch; a, b = (torch.cuda.Event(True) for _ in 'ab'); a.record(); b.record(); print(a.elapsed_time(b))"
    )
    assert len({run("env", f"CUDA_VISIBLE_DEVICES={gpu}", "python", "-c", script, cwd=".") for gpu in (0, 1)}) == 2


def misuse_nccl():
    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl")
    with pytest.raises(dist.DistBackendError, match="invalid usage"):
        dist.all_reduce(torch.ones(8, device="cuda:0"), group=dist.new_group())
    torch.cuda.set_device(own_gpu())
    dist.barrier(group=(group := dist.new_group()))
    time.sleep(0.5 * rank)
    with pytest.raises(dist.DistBackendError, match="invalid usage") if rank else contextlib.nullcontext():
        dist.all_reduce(torch.ones(8 + rank, device="cuda"), group=group)
    print("done ", end="", flush=True)
    os._exit(0)


def test_nccl_refuses_a_shared_gpu_and_calls_that_do_not_match(tmp_path):
    launch(misuse_nccl, 2, tmp_path)
