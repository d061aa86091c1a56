"""Dropout inside CUDA's fused attention, split over heads. The masks are read off the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxshard.distributed.storage import whole
from fxshard.distributed.world import World
from fxshard.selfcheck.findings import Check, Finding, difference
from fxshard.tensor.marking import mark_sharding

_KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
}
_LENGTH, _CHANCE = 64, 0.25
_FEWEST_MASKS = 160  # The result is then large enough to stay split.
_TOLERANCE = 1e-2  # In float16.


def checks(world: World, device: torch.device) -> Iterator[Check]:
    if device.type != "cuda" or world.mesh.size == 1:
        return
    sample = torch.empty(1, 2, _LENGTH, _LENGTH, dtype=torch.float16, device=device, requires_grad=True)
    for name, (backend, is_usable) in _KERNELS.items():
        usable = is_usable(cuda.SDPAParams(sample, sample, sample, None, _CHANCE, False, False))
        if all(world.gather(usable, "asks for attention kernels")):
            yield Check(f"{name} attention with dropout", functools.partial(check_dropout, backend, world, device))


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, key, value, dropout_p=_CHANCE)


def check_dropout(backend: SDPBackend, world: World, device: torch.device) -> Finding:
    """Checks attention's dropout. With the identity for values, the result is the weights that were kept."""
    heads, mesh = 2 * world.mesh.size, world.mesh.axes
    shape = (1 + _FEWEST_MASKS // heads, heads, _LENGTH, _LENGTH)
    plain = [torch.randn(shape) / 2, torch.randn(shape) / 2, torch.eye(_LENGTH).expand(shape)]
    plain, tangent = [tensor.to(device, torch.float16).contiguous() for tensor in plain], torch.randn(shape).to(device)
    inputs = [mark_sharding(tensor.clone().requires_grad_(), mesh, (None, tuple(mesh), None, None)) for tensor in plain]
    with sdpa_kernel(backend):
        options = {"mesh": mesh, "fuse": False, "strict": True}
        result = torch.compile(_attend, backend="fxshard", options=options)(*inputs)  # type: ignore[arg-type]
    gradients = torch.autograd.grad(result, inputs, tangent.half())

    kept = whole(result.detach()) != 0
    query, key, value = leaves = [tensor.float().requires_grad_() for tensor in plain]
    expected = ((query @ key.mT / math.sqrt(_LENGTH)).softmax(-1) * kept / (1 - _CHANCE)) @ value
    largest = difference([result, *gradients], [expected, *torch.autograd.grad(expected, leaves, tangent)])
    masks, dropped = kept.flatten(0, 1).flatten(1).cpu(), 1 - kept.float().mean().item()
    if len(masks.unique(dim=0)) < len(masks):
        return Finding(math.inf, _TOLERANCE, note="two heads have the same mask")
    return Finding(largest if abs(dropped - _CHANCE) < 0.02 else math.inf, _TOLERANCE, note=f"{dropped:.1%} dropped")
