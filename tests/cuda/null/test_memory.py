"""What a GPU has room for, and what a plan counts."""

import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton

import fxshard
from fxshard.compiler.calibration import device_bytes
from fxshard.distributed.world import world_for
from fxshard.kernels import linear_cross_entropy
from tests.cuda.support import one_rank_of, steady
from tests.null_gpu.stubs import counted
from tests.support import compiled, last_graph_plan

MIB = 1 << 20


def test_what_a_plan_may_use_is_free_once_nccl_has_its_buffers():
    with one_rank_of(8):
        usable = device_bytes(world_for(None, torch.device("cuda")))
        torch.distributed.all_to_all_single(*torch.empty(2, 8, device="cuda"))
        torch.empty(usable - torch.cuda.memory_reserved(), dtype=torch.uint8, device="cuda")
        assert usable > 0.93 * torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()


def held_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def test_the_pool_of_cuda_graphs_counts_while_the_optimizer_runs():
    with one_rank_of(1):
        before = held_bytes()
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(3))).to("meta")
        model.to_empty(device="cuda")
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.empty(8192, 8192, device="cuda")
        torch._dynamo.mark_static_address(x)
        run = compiled(lambda: model(x).sum(), None, fuse=True, mode="reduce-overhead")

        def step():
            run().backward()
            optimizer.step()
            optimizer.zero_grad()

        assert steady(step, warm_ups=4)[0].graph_launches == 2
        held_bytes()
        torch.cuda.reset_peak_memory_stats()
        step()
        assert 0.9 <= (torch.cuda.max_memory_reserved() - before) / fxshard.last_plan().peak_bytes <= 1.0


def loss_of(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight).float(), labels)


def head_of(rows):
    hidden, weight = (
        torch.empty(n, 1024, dtype=torch.bfloat16, device="cuda", requires_grad=True) for n in (rows, 128256)
    )
    return hidden, weight, torch.zeros(rows, dtype=torch.int64, device="cuda")


def test_the_chunks_of_a_loss_are_in_its_plan(monkeypatch, tmp_path):
    with one_rank_of(1):
        before, args, run = held_bytes(), head_of(32768), compiled(loss_of, None, fuse=True)
        steady(lambda: torch.autograd.grad(run(*args), args[:2]), warm_ups=2)
        assert 0.85 <= (torch.cuda.max_memory_allocated() - before) / fxshard.last_plan().peak_bytes <= 1.0
        with_chunks = last_graph_plan().step_seconds
        torch.compiler.reset()
        monkeypatch.setattr("fxshard.planner.planning.cache_folder", lambda: tmp_path)
        with mock.patch("fxshard.cost.model.scratch_of", lambda *_: fxshard.rules.registry.Scratch()):
            compiled(loss_of, None, fuse=True)(*args)
        assert with_chunks > 1.2 * last_graph_plan().step_seconds


@pytest.mark.parametrize("rows", [1000, 8192, 65536])
def test_a_chunked_loss_reads_its_weight_once_in_few_products(rows):
    hidden, weight, labels = head_of(rows)
    with mock.patch.object(linear_cross_entropy, "linear", wraps=F.linear) as products, torch.no_grad():
        counts = counted(linear_cross_entropy.linear_statistics_op, hidden, weight, None, labels, None)
    assert sum(len(call.args[1]) for call in products.call_args_list) == len(weight) and counts.products <= 16


def test_one_build_of_the_loss_kernels_serves_every_length():
    def step(rows):
        hidden, weight, labels = (tensor.detach() for tensor in head_of(rows))
        vectors = torch.empty(4, 4096, device="cuda")[:, :rows]
        linear_cross_entropy.linear_gradients_op(hidden, weight, None, labels, None, *vectors, True)
        linear_cross_entropy.linear_statistics_op(hidden, weight, None, labels, None)

    step(4000)
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError("it compiles again")):
        assert all(counted(step, rows).triton_launches for rows in (3001, 2500, 1234, 777))
