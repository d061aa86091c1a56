"""The operators that fxshard adds to graphs. Lowering replaces all but `fresh` and `hold_`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

_library = torch.library.Library("fxshard", "DEF")
# `mark` numbers a mesh and a spec. The note has no result, so that tracing keeps it without touching aliasing.
_library.define("note_pin(Tensor self, int mark) -> ()")
_library.define("pin(Tensor self, int mark) -> Tensor")
_library.define("uniform(Tensor seed, int stream, int[] size) -> Tensor")
# Attention's result and its log-sum-exp, from the terms of its softmax.
_library.define("attention_results(Tensor terms, ScalarType dtype) -> (Tensor, Tensor)")
# The two passes of a subgraph. `watched` are the tensors that its backward reads in eager.
_library.define("block(int number, Tensor[] inputs) -> Tensor[]")
_library.define("block_backward(int number, Tensor[] tangents, Tensor[] watched) -> Tensor[]")
# A copy that Inductor can neither remove nor fuse, for values that a write must not reach.
_library.define("fresh(Tensor self) -> Tensor")
_library.impl("fresh", torch.clone, "CompositeExplicitAutograd")
# Does nothing. Since it claims to write, Inductor must finish the tensor in memory before anything after it reads it.
_library.define("hold_(Tensor(a!) self) -> ()")
_library.impl("hold_", lambda tensor: None, "CompositeExplicitAutograd")


# Not only a fake kernel, since tracing really runs ops on one-element constants.
@torch.library.impl(_library, "note_pin", "CompositeExplicitAutograd")
def _note_pin(tensor: torch.Tensor, mark: int) -> None:
    return None


@torch.library.register_fake("fxshard::fresh", lib=_library)
@torch.library.register_fake("fxshard::pin", lib=_library)
def _alike(tensor: torch.Tensor, *ignored: int) -> torch.Tensor:
    return torch.empty_like(tensor)


@torch.library.register_fake("fxshard::uniform", lib=_library)
def _uniform(seed: torch.Tensor, stream: int, size: Sequence[int]) -> torch.Tensor:
    return seed.new_empty(size, dtype=torch.float32)


note_pin = torch.fx.node.has_side_effect(torch.ops.fxshard.note_pin.default)
pin = torch.ops.fxshard.pin.default
uniform = torch.ops.fxshard.uniform.default
attention_results = torch.ops.fxshard.attention_results.default
block = torch.fx.node.has_side_effect(torch.ops.fxshard.block.default)  # Its body may draw, or check.
block_backward = torch.ops.fxshard.block_backward.default
fresh = torch.ops.fxshard.fresh.default
hold_ = torch.ops.fxshard.hold_.default
