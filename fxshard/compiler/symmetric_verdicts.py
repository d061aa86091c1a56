"""Gives a job symmetric memory where `fxshard check` has found it right and faster on the very same GPUs.

A job never tries it by itself: a rank that failed inside one of its kernels would leave the others waiting for ever.
"""

from __future__ import annotations

import hashlib
import logging
import platform

import torch

from fxshard._torch.symmetric import rendezvous, symmetric_buffer
from fxshard.compiler import cache
from fxshard.distributed import transport
from fxshard.distributed.launch import backend_names
from fxshard.distributed.transport import Thresholds, segments
from fxshard.distributed.transport.symmetric_memory import BUFFER_BYTES, SymmetricMemory
from fxshard.distributed.world import World

_log = logging.getLogger("fxshard")
_WHAT = "looks up what is known of symmetric memory"


def is_allowed() -> bool:
    return segments.is_wanted() and "nccl" in backend_names().get("cuda", "nccl")


def verdict_key(world: World, axis: int) -> str:
    """Names, in the cache, the GPUs of this rank's group along `axis`. Every rank must call it."""
    place = (*world.rank.coordinate[:axis], *world.rank.coordinate[axis + 1 :])
    reports = world.gather((place, platform.node(), str(torch.cuda.get_device_properties(world.gpu).uuid)), _WHAT)
    gpus = sorted(tuple(gpu) for other, *gpu in reports if other == place)
    return hashlib.sha256(repr(("symmetric memory", gpus, torch.__version__)).encode()).hexdigest()


def connect(world: World, group: str, thresholds: Thresholds) -> SymmetricMemory:
    """Sets up symmetric memory for a group. Every rank must call it, and all raise if it fails on any."""
    if isinstance(earlier := transport.transport_of(group, is_cpu=False), SymmetricMemory):
        return SymmetricMemory(group, earlier.buffer, thresholds)  # A CUDA graph may have captured that buffer.
    buffer, _ = world.together("setting up symmetric memory", lambda: symmetric_buffer(BUFFER_BYTES))
    world.together("setting up symmetric memory", lambda: rendezvous(buffer, group))
    return SymmetricMemory(group, buffer, thresholds)


def adopt_symmetric_memory(world: World) -> None:
    """Switches to symmetric memory where `fxshard check` has approved it. Every rank must call this together."""
    for axis, group in enumerate(world.rank.group_names):
        if world.mesh.shape[axis] == 1:
            continue
        key = verdict_key(world, axis)
        verdicts = world.gather((is_allowed() and cache.recall(key)) or Thresholds(), _WHAT)
        one_shot, gathered, scattered = zip(*verdicts, strict=True)
        if (thresholds := Thresholds(min(one_shot), max(gathered), max(scattered))) == Thresholds():
            continue
        try:
            transport.use(connect(world, group, thresholds), is_cpu=False)
        except RuntimeError as error:
            if getattr(world.watchdog, "has_failed", False):
                raise
            if not world.number:
                _log.warning("The group %s uses NCCL alone, since symmetric memory failed: %s", group, error)
