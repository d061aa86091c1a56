"""A user's program as of release 2dcd623, which also wrote the folder `2dcd623/`. It must keep working unchanged.

In a checkout of that commit: torchrun --nproc-per-node 2 PATH/program.py FOLDER
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import fxshard

MESH = {"tp": 2}


def pattern(*shape):
    """Values that no release of torch's generator can change."""
    return (torch.arange(torch.Size(shape).numel()) * 0.37).sin().view(shape) / 4


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(8, 12), torch.nn.Linear(12, 7)
        for weight in self.parameters():
            weight.data = pattern(*weight.shape)

    def forward(self, x, target):
        hidden = fxshard.mark_sharding(self.up(x), MESH, (None, "tp"))
        return F.cross_entropy(self.down(hidden.relu()), target)


def eager_loss(model, x, target):
    return F.cross_entropy(model.down(model.up(x).relu()), target)


def batch(rows):
    return pattern(rows, 8), torch.arange(rows) % 7


def train(model, run):
    """One step for each of three lengths. The second makes Dynamo's size symbolic."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for rows in (6, 10, 14):
        (loss := run(*batch(rows))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, optimizer


def compiled(model, **options):
    shardings = {"up.weight": ("tp", None), "down.weight": (None, "tp")}
    return torch.compile(
        model, backend="fxshard", options={"mesh": MESH, "shardings": shardings, "fuse": False, **options}
    )


def serve(cache, rows, values, logits, target, hidden, weight, pages, parts):
    """Its export calls each of fxshard's operators that an export can."""
    cache[rows] = values
    logits[1:] = logits[:-1] * 0.5
    losses = F.cross_entropy(logits, target), F.cross_entropy(F.linear(hidden, weight), target)
    return (
        target.clone(),
        pages.index_put([rows], values.repeat(1, 64)).sum(0),
        *losses,
        *(part.sum(0) for part in parts),
    )


def serving_arguments():
    named = (pattern(6, 4), torch.tensor([4, 1]), pattern(2, 4) + 1, pattern(3, 10), torch.tensor([9, 0, 4]))
    return *named, pattern(3, 4), pattern(10, 4), pattern(600, 256), [pattern(400, 3) + n for n in range(10)]


def write(folder):
    from fxshard.hardware import Link, load_profile, save_profile

    from fxshard.weights import shard_checkpoint

    model = Model()
    _, optimizer = train(model, compiled(model))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=folder / "checkpoint",
    )
    if dist.get_rank() == 0:
        fxshard.last_plan().save(folder / "plan.json")
        shutil.copy(next(fxshard.documents.cache_folder().glob("cpu-2-*.json")), folder / "measured_profile.json")
        save_profile(load_profile("h100"), folder / "h100_profile.json")
        with tempfile.TemporaryDirectory() as scratch:
            save_file(Model().state_dict(), f"{scratch}/model.safetensors")
            shard_checkpoint(
                f"{scratch}/model.safetensors", fxshard.last_plan()._contents, folder / "presharded", False
            )

    slow_links = Path(tempfile.mkdtemp(), "profile.json")  # On these, summing parts where they are pays.
    save_profile(
        dataclasses.replace(load_profile("cpu"), dispatch_seconds=0.0, links=(Link.uniform(1e-6, 1e9),)), slow_links
    )
    shardings = {"cache": ("tp", None), "logits": (None, "tp"), "weight": ("tp", None), "pa*": ("tp", None)}
    with (  # So that it calls the operators that an export for CUDA would.
        mock.patch("fxshard.kernels.library.is_used_on", return_value=True),
        mock.patch("fxshard.capture.losses.CHUNKED_BYTES", 1),
    ):
        fxshard.export(
            serve, serving_arguments(), out=folder / "export", mesh=MESH, shardings=shardings, hardware=slow_links
        )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
