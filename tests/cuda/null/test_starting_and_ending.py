"""Jobs on GPUs that start with a slip, call from several threads, or end with an error."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import fxshard
from tests.cuda.null.test_torchrun import launch, own_gpu
from tests.null_gpu import nccl, stubs
from tests.support import fast_links, local, on_all_ranks


def on_first_gpu_and_then_in_a_thread():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout()), torch.ones(8, 64)
    compiled = torch.compile(model.requires_grad_(False), backend="fxshard", options={"fuse": False})
    model.cuda()
    with pytest.raises(fxshard.ShardingError, match=r"ranks 0 and 1 both have their tensors on cuda:0.*LOCAL_RANK"):
        compiled(x.cuda())
    assert not nccl.calls

    def generate():
        before = torch.cuda.current_device()
        part = fxshard.from_local(x.to(own_gpu()), {"rank": 2}, ("rank", None))
        results = compiled(part), torch.rand_like(part), fxshard.full_state_dict(model)
        assert torch.cuda.current_device() == before
        return results

    model.to(own_gpu())
    with fast_links(), ThreadPoolExecutor(1) as other_thread:
        compiled(x.to(own_gpu()))
        nccl.calls.clear()
        other_thread.submit(generate).result()
    assert len({call.communicator for call in nccl.calls}) == 1 and local(model[0].weight).numel() == 64 * 128

    # Gloo has connected nobody so far, and does now.
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 2


def test_a_shared_gpu_is_refused_before_nccl_starts_and_any_thread_may_call(tmp_path):
    launch(on_first_gpu_and_then_in_a_thread, 2, tmp_path)


def without_gloo_on_one_host():
    if os.environ["RANK"] == "1":
        os.environ["GLOO_SOCKET_IFNAME"] = "absent"
    part = fxshard.mark_sharding(torch.arange(4).to(own_gpu()), {"x": 1, "y": 2}, ("y",))
    assert local(part).shape == (2,) and on_all_ranks(dist.get_backend_config()) == ["cuda:nccl"] * 2
    assert stubs.devices_used() == [own_gpu().index]


def test_a_job_starts_where_gloo_cannot(tmp_path):
    launch(without_gloo_on_one_host, 2, tmp_path)


RAISING = """
import os, sys, time, torch, fxshard
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
if sys.argv[1] != "fxshard's group":
    torch.distributed.init_process_group("nccl")
x = fxshard.mark_sharding(torch.ones(64, 64).cuda(), {"x": 2}, ("x", None))
try:
    for step in range(6):
        time.sleep(600 * (step == 5 and rank == 0))
        x.full_tensor()
    print(f"raises at {time.time()}", flush=True)
    raise KeyError("no such batch")
finally:
    if sys.argv[1] == "finally":
        torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("kind", ["fxshard's group", "finally", pytest.param("own group", marks=pytest.mark.slow)])
def test_a_rank_that_raises_with_a_collective_queued_ends_the_job(tmp_path, kind):
    (tmp_path / "script.py").write_text(RAISING)
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *flags, "script.py", kind]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    seconds = time.time() - float(re.search(r"raises at (\S+)", done.stdout)[1])
    print(f"{seconds:.1f} s")
    assert done.returncode and "KeyError: 'no such batch'" in done.stderr and seconds < 10, done.stderr
