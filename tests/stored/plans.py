"""Wrote the plans and the profile in `abe4c0f/` and `7a6e863/`. It must keep working unchanged.

In a checkout of either commit: torchrun --nproc-per-node 2 -m tests.stored.plans FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import fxshard
from fxshard.cost.hardware import load_profile, save_profile
from tests.stored import program


class Layers(torch.nn.Sequential):
    def __init__(self):
        super().__init__(*(torch.nn.Linear(8, 8) for _ in range(4)))
        for weight in self.parameters():
            weight.data = program.pattern(*weight.shape)


def rows():
    return program.pattern(4, 8)


def staged(model, **options):
    options = {"mesh": {"pp": 2}, "pipeline": "pp", "microbatches": 2, "fuse": False, **options}
    return torch.compile(model, backend="fxshard", options=options)


def write(folder):
    model = program.Model()
    program.train(model, program.compiled(model))
    written = {"plan.json": fxshard.last_plan()}
    if folder.name == "7a6e863":
        staged(Layers())(rows())
        written["stages.json"] = fxshard.last_plan()
    for name, plan in written.items() if dist.get_rank() == 0 else ():
        plan.save(folder / name)
    if folder.name == "7a6e863" and dist.get_rank() == 0:
        save_profile(load_profile("h100"), folder / "h100_profile.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
