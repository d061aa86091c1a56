"""The ops with which a rank's graphs copy offloaded tensors to the GPU and back.

They switch streams, of which Inductor knows nothing. So they get parts of their own, which run op by op.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fxshard._torch import host_memory

_library = torch.library.Library("fxshard", "FRAGMENT")
_library.define("fetch(Tensor self, Device device) -> Tensor")
_library.define("evict(Tensor self) -> Tensor")
_library.define("await_copy(Tensor(a) self) -> Tensor(a)")


@torch.library.register_fake("fxshard::fetch", lib=_library)
@torch.library.register_fake("fxshard::evict", lib=_library)
def _empty_like(tensor: Tensor, device: torch.device | str = "cpu", pin_memory: bool = False) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device, pin_memory=pin_memory)


@torch.library.impl(_library, "fetch", "CompositeExplicitAutograd")
def _fetch(tensor: Tensor, device: torch.device) -> Tensor:
    return host_memory.start_copy(_empty_like(tensor, device), tensor)


@torch.library.impl(_library, "evict", "CompositeExplicitAutograd")
def _evict(tensor: Tensor) -> Tensor:
    return host_memory.start_copy(_empty_like(tensor, pin_memory=True), tensor)


@torch.library.register_fake("fxshard::await_copy", lib=_library)
def _alias(tensor: Tensor) -> Tensor:
    return torch.ops.aten.alias.default(tensor)


@torch.library.impl(_library, "await_copy", "CompositeExplicitAutograd")
def _await_copy(tensor: Tensor) -> Tensor:
    return _alias(host_memory.await_copy(tensor))


fetch, evict = torch.ops.fxshard.fetch.default, torch.ops.fxshard.evict.default
await_copy = torch.fx.node.has_side_effect(torch.ops.fxshard.await_copy.default)


def is_host_copy(node: torch.fx.Node) -> bool:
    return node.target in (fetch, evict, await_copy)
