"""A loader that shares its rows and a profile, on ranks that have GPUs."""

import json

import torch
from torch.utils.data import DataLoader

import fxshard
from fxshard.distributed.world import world_for
from fxshard.integrations.loaders import global_batches
from tests.cuda.interpret.test_values import on_gpus
from tests.null_gpu.stubs import counted
from tests.support import compiled, slow_arithmetic


@on_gpus
def test_rows_are_exchanged_without_waiting_for_the_gpu(mesh):
    loader, batches = global_batches(DataLoader(range(8), 2), 2, world_for(mesh, torch.device("cuda"))), []
    assert not counted(lambda: batches.extend(loader)).syncs
    assert [batch.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@on_gpus
def test_a_profile_times_passes_and_collectives_with_events(mesh, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.Linear(128, 32)).cuda()
    run, x = compiled(model, mesh), torch.randn(4, 32).cuda()
    with slow_arithmetic(), fxshard.profile(tmp_path) as profile:
        for _ in range(3):
            run(x).sum().backward()
    kinds = {event.get("cat") for event in json.loads(profile.trace.read_text())["traceEvents"]}
    assert {"forward", "backward", "collective"} <= kinds
