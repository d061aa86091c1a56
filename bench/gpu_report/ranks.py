"""One of several ranks that share the GPU. Each case trains a small Llama beside an eager copy."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fxshard
from bench.gpu_report import rows
from bench.llama import Llama, Sizes, errors, losses_and_gradients
from fxshard.cost.hardware import BUILT_IN, Link, save_profile
from fxshard.distributed.world import world_for
from fxshard.formats.units import format_bytes
from fxshard.selfcheck import dropout
from fxshard.selfcheck.findings import Check

_MOST_DIFFERENCE, _MOST_ERROR_RATIO = 1e-4, 1.5
_CALLS = 4  # The last of them replays a CUDA graph.


def _cases(ranks: int, has_nccl: bool) -> dict[str, tuple[torch.dtype | None, dict[str, Any]]]:
    """The most telling ones come first, in case the time runs out."""
    mesh, bf16 = (
        {"mesh": {"rank": ranks}} if ranks % 2 or ranks == 2 else {"mesh": {"dp": 2, "tp": ranks // 2}},
        torch.bfloat16,
    )
    graphs = {"autocast, CUDA graphs": (bf16, {**mesh, "mode": "reduce-overhead"})} if has_nccl else {}
    return {
        "float32, random plan": (None, {**mesh, "solver": "random", "fuse": False}),
        **graphs,
        "float32": (None, mesh),
        "autocast, sharded weights": (
            bf16,
            {"mesh": {"dp": ranks}, "shardings": {"layers.*[!m].weight": ("dp", None)}},
        ),
        "autocast, stages": (bf16, {"mesh": {"pp": ranks}, "pipeline": "pp", "microbatches": 4, "fuse": False}),
    }


def _train(sizes: Sizes, length: int, dtype: torch.dtype | None, options: dict[str, Any]) -> list[Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, tokens = Llama(sizes).cuda(), torch.randint(sizes.vocabulary, (2, 8, length)).cuda()
    batch, reference = (
        (tokens[0].clone(), torch.arange(1024, 1024 + length).cuda(), tokens[1].clone()),
        copy.deepcopy(model),
    )
    compiled, exact = (
        torch.compile(model, backend="fxshard", options=options),
        losses_and_gradients(reference, reference, batch, None),
    )
    calls = [errors(losses_and_gradients(model, compiled, batch, dtype), exact) for _ in range(_CALLS)]
    scales = [1.0, 1.0] if dtype is None else errors(losses_and_gradients(reference, reference, batch, dtype), exact)
    ratios = [error / (scale or math.nan) for call in calls for error, scale in zip(call, scales, strict=True)]
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, max(math.inf if math.isnan(ratio) else ratio for ratio in ratios))

    held = sum((w.to_local() if isinstance(w, fxshard.ShardedTensor) else w).numel() for w in model.parameters())
    share, sent = held / sum(weight.numel() for weight in model.parameters()), fxshard.last_plan().comm_bytes
    note = f"holds {share:.0%} of the weights, sends {format_bytes(sent)}"
    if share == 1 or not sent:
        return ["FAILED", "nothing was split", note]
    return [*rows.verdict(max(everyones), _MOST_DIFFERENCE if dtype is None else _MOST_ERROR_RATIO), note]


def _checked(check: Check) -> list[Any]:
    finding = check.run()
    return [*rows.verdict(finding.difference, finding.tolerance), finding.note * rows.HAS_VALUES]


def main() -> None:
    parser = rows.parser()
    parser.add_argument("--way", required=True)
    parser.add_argument("--store", type=Path, required=True)
    flags, rank, ranks = parser.parse_args(), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_nccl, leading = flags.way != "gloo", (ranks, flags.way)
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl" if has_nccl else "gloo", store=dist.FileStore(str(flags.store), ranks), rank=rank, world_size=ranks
    )
    sent, received = torch.full((ranks,), rank + 1).cuda(), torch.zeros(ranks, dtype=torch.int64).cuda()
    dist.all_to_all_single(received, sent)
    dist.all_reduce(received)
    if received.tolist() != [ranks * (peer + 1) for peer in range(ranks)]:
        raise SystemExit(f"The first collectives gave {received.tolist()}.")
    rows.append(flags.rows, *leading, "first collectives", "ok", 0)

    # On these links splitting pays for a small model, and no plan depends on the timing of a shared card.
    hardware = dataclasses.replace(BUILT_IN["h100"], links=(Link.uniform(1e-12, 1e14),), dispatch_seconds=0.0)
    save_profile(hardware, profile := flags.store.with_suffix(f".{rank}.json"))
    sizes = Sizes(1, 64, 128, 4, 4, 203) if flags.small else Sizes(4, 512, 1408, 8, 4, 8003)
    for name, (dtype, options) in list(_cases(ranks, has_nccl).items())[: 2 if flags.small else None]:
        train = functools.partial(_train, sizes, 16 if flags.small else 128, dtype, options | {"hardware": profile})
        rows.attempt(flags.rows, (*leading, name), train)
    device = torch.device("cuda", 0)
    for check in () if flags.small else dropout.checks(world_for(None, device), device):
        rows.attempt(flags.rows, (*leading, check.name), functools.partial(_checked, check))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
