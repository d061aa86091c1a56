"""Runs all checks, and prints each one's line as it ends, so that a hang shows where it is."""

from __future__ import annotations

import collections
import importlib.metadata
import itertools
import logging
import math
import platform
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from fxshard.distributed.launch import backend_names, own_device
from fxshard.distributed.naming import list_ranks
from fxshard.distributed.world import World, world_for
from fxshard.errors import ShardingError
from fxshard.formats.units import counted
from fxshard.kernels.library import is_used_on
from fxshard.selfcheck import collectives, dropout, jobs, kernels, symmetric_memory
from fxshard.selfcheck.findings import HEADER, Check, Finding, line_of, worst

_log = logging.getLogger("fxshard")


def check_machine() -> None:
    """Runs all checks. Every rank must call this, and all raise if a result is not eager's on any."""
    started, device = time.monotonic(), own_device(None)
    world = world_for(None, device)

    def say(text: str) -> None:
        if not world.number:
            print(text, flush=True)

    say("\n".join([*_describe(world, device), "", HEADER]))
    checks = itertools.chain(
        collectives.checks(world, device),
        kernels.checks(device),
        dropout.checks(world, device),
        jobs.checks(world, device),
        symmetric_memory.checks(world),  # Last, since it ends the process if it hangs.
    )
    verdicts = {}
    for check in checks:
        finding = _run(check, world)
        verdicts[check.name] = finding.is_right
        say(line_of(check.name, finding))
    if failed := [name for name, is_right in verdicts.items() if not is_right]:
        raise ShardingError(
            f"{len(failed)} of {len(verdicts)} checks failed, first {failed[0]!r}. Report that, with the table above."
        )
    say(f"\nAll {len(verdicts)} checks passed, in {time.monotonic() - started:.0f} s.")


def _run(check: Check, world: World) -> Finding:
    torch.manual_seed(0)
    try:
        finding = check.run()
    except Exception as error:  # The later checks may still tell which part is at fault.
        _log.error("The check %r raised on rank %d.", check.name, world.ranks[world.number], exc_info=True)
        reason = " ".join(str(error).split())[:200]  # A line break would end the table's row.
        finding = Finding(math.inf, 0.0, note=f"{type(error).__name__}: {reason}")
    findings = world.gather(finding, f"has checked {check.name}")
    finding = worst(findings)
    wrong = [rank for rank, theirs in zip(world.ranks, findings, strict=True) if not theirs.is_right]
    return finding._replace(note=f"On {list_ranks(wrong)}. {finding.note}") if wrong else finding


def _describe(world: World, device: torch.device) -> Iterator[str]:
    versions = [f"fxshard {importlib.metadata.version('fxshard')}", f"torch {torch.__version__}"]
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
        versions += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        versions += [f"Triton {importlib.import_module('triton').__version__}"] if is_used_on(device) else []
        versions += [f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"] if dist.is_nccl_available() else []
    else:
        name = f"CPU ({torch.backends.cpu.get_cpu_capability()}, {counted(torch.get_num_threads(), 'thread')})"
    yield ", ".join([*versions, f"Python {platform.python_version()}", platform.platform()])
    devices = ", ".join(
        f"{count} x {kind}" for kind, count in collections.Counter(world.gather(name, "names its device")).items()
    )
    if world.mesh.size == 1:
        yield f"{devices}. No link is checked with one rank: use `torchrun --nproc-per-node N -m fxshard check`."
    else:
        yield f"{devices}, as the mesh {world.mesh} over {backend_names().get(device.type, 'gloo')}"
