"""The memory that loading and converting a large checkpoint take: `scripts/bench loading`. Linux and CPU only."""

from __future__ import annotations

import argparse
import math
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers

import fxshard
from fxshard import cli

_MIB = 1 << 20


def resident_bytes(kind: str) -> int:
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def watch_memory() -> Callable[[], int]:
    """A function that gives the most that this process has held beyond what it holds now, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")
    idle = resident_bytes("VmRSS")
    return lambda: resident_bytes("VmHWM") - idle


def tokens() -> torch.Tensor:
    return torch.arange(16)[None] * 97


def generate(_: int, folder: Path, gigabytes: float) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=max(1, math.ceil((gigabytes - 0.524) / 0.176)), **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    fxshard.materialize(model, device="cpu").save_pretrained(folder / "whole", max_shard_size="1GB")
    del model
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "whole")
    with torch.no_grad():
        torch.save(model(input_ids=tokens(), use_cache=False).logits, folder / "logits.pt")


def load(rank: int, ranks: int, folder: Path, name: str, options: dict) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": str(folder / "cache")}
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"{name}.store"), ranks), rank=rank, world_size=ranks
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder / name)).eval()
    sizes, peak, started = [parameter.nbytes for parameter in model.parameters()], watch_memory(), time.monotonic()
    fxshard.materialize(model, folder / name, device="cpu")
    loading, seconds = peak(), time.monotonic() - started
    with torch.no_grad():
        logits = torch.compile(model, backend="fxshard", options=options)(input_ids=tokens(), use_cache=False).logits
    peaks = torch.tensor([loading, peak()])
    dist.all_reduce(peaks, dist.ReduceOp.MAX)
    torch.testing.assert_close(
        fxshard.clear_sharding(logits.clone()), torch.load(folder / "logits.pt"), rtol=1e-4, atol=1e-4
    )
    if rank == 0:
        fxshard.last_plan().save(folder / "plan.json")
        bound = 1.3 * sum(sizes) / ranks + max(sizes)
        print(f"{name}: {sum(sizes) / 1e9:.2f} GB loaded in {seconds:.1f} s; the logits equal eager's")
        for what, nbytes in zip(("loading", "and the first call"), peaks.tolist(), strict=True):
            print(f"  {what:20} {nbytes / _MIB:6.0f} MiB, {nbytes / bound:.2f}x of 1.3 shares and the largest tensor")
    dist.destroy_process_group()


def convert(_: int, largest: int, *arguments: object) -> None:
    peak, started = watch_memory(), time.monotonic()
    cli.main([*map(str, arguments), "--quiet"])
    seconds = time.monotonic() - started
    print(
        f"fxshard {arguments[0]}: {peak() / _MIB:.0f} MiB, {peak() / largest:.2f}x the largest tensor, {seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.0)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--no-fuse", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, options, largest = Path(name), {"fuse": not flags.no_fuse}, 32000 * 2048 * 4
        mp.spawn(generate, (folder, flags.gigabytes))
        mp.spawn(load, (flags.ranks, folder, "whole", options), flags.ranks)
        plan = folder / "plan.json"
        mp.spawn(convert, (largest, "shard", folder / "whole", "--plan", plan, "--out", folder / "shards"))
        mp.spawn(load, (flags.ranks, folder, "shards", {**options, "plan": plan}), flags.ranks)
        mp.spawn(convert, (largest, "merge", folder / "shards", "--out", folder / "merged"))


if __name__ == "__main__":
    main()
