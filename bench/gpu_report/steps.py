"""A training or a decoding step of a Llama on one rank, under fxshard or under plain Inductor."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

import fxshard
from bench.gpu_report import rows
from bench.llama import LLAMA_1B, Llama, Sizes
from fxshard.cost.hardware import BUILT_IN
from fxshard.distributed.world import world_for
from fxshard.formats.units import format_bytes, format_seconds
from fxshard.selfcheck.meters import seconds_of

_WARM_UPS = 4


def _step(flags: argparse.Namespace) -> Callable[[], torch.Tensor]:
    """The step returns the losses or the logits, by which the two backends can be compared."""
    sizes, trains = Sizes(1, 64, 128, 4, 2, 256) if flags.small else LLAMA_1B, flags.step == "training"
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Llama(sizes).bfloat16().requires_grad_(trains)
        tokens, labels = (
            torch.randint(sizes.vocabulary, (2, 16 if flags.small else 2048) if trains else (1, 1)) for _ in range(2)
        )
        positions = torch.arange(tokens.shape[1]) + 500 * (not trains)
    settings: dict[str, Any] = {"mode": "default" if trains else "reduce-overhead"}
    if flags.backend == "fxshard":
        profile = next((name for name in BUILT_IN if name in torch.cuda.get_device_name().lower()), "h100")
        settings = {"options": {**settings, "hardware": profile, "optimizer_state_bytes": 4}}
    if not trains:
        model.add_cache(1, 1024)
    compiled = torch.compile(model, backend=flags.backend, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True) if trains else None

    def step() -> torch.Tensor:
        if optimizer is None:
            with torch.no_grad():
                return compiled(tokens, positions)
        (losses := compiled(tokens, positions, labels)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return losses.detach()

    return step


def _wait_for_turn(lock: IO[str], until: float) -> bool:
    """Returns whether this process has the GPU to itself."""
    fcntl.flock(lock, fcntl.LOCK_UN)
    while time.monotonic() < until:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.1)
    return False


def _measure(flags: argparse.Namespace, lock: IO[str], until: float) -> list[Any]:
    step, started = _step(flags), time.monotonic()
    first = step().float().abs().mean().item()
    first_seconds = time.monotonic() - started
    for _ in range(_WARM_UPS):
        step()
    torch.cuda.synchronize()
    is_alone = _wait_for_turn(lock, until)
    torch.cuda.reset_peak_memory_stats()
    seconds, plan = seconds_of(step, world_for(None, torch.device("cuda"))), fxshard.last_plan()
    notes = [f"its first result averages {first:.4f}"] * rows.HAS_VALUES + ["another job was running"] * (not is_alone)
    return [
        format_seconds(seconds),
        format_seconds(plan.step_seconds) if plan else "",
        format_bytes(torch.cuda.max_memory_allocated()),
        format_bytes(plan.peak_bytes) if plan else "",
        f"{first_seconds:.0f} s",
        "; ".join(notes),
    ]


def main() -> None:
    parser = rows.parser()
    parser.add_argument("step")
    parser.add_argument("backend")
    parser.add_argument("--lock", type=Path, required=True)
    parser.add_argument("--patience", type=float, required=True, help="seconds, after which it is timed beside others")
    flags = parser.parse_args()
    with flags.lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # All hold it while they compile, and each by itself while it is timed.
        until = time.monotonic() + flags.patience
        rows.attempt(flags.rows, (flags.step, flags.backend), lambda: _measure(flags, lock, until))


if __name__ == "__main__":
    main()
