"""The operators that fxshard adds to graphs. Lowering replaces all but the copies, `hold_` and those of a shard."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("fxshard", "DEF")
# `mark` numbers a mesh and a spec. The note has no result, so that tracing keeps it without touching aliasing.
_library.define("note_pin(Tensor self, int mark) -> ()")
_library.define("pin(Tensor self, int mark) -> Tensor")
_library.define("uniform(Tensor seed, int stream, int[] size) -> Tensor")
# Attention's result and its log-sum-exp, from the terms of its softmax.
_library.define("attention_results(Tensor terms, ScalarType dtype) -> (Tensor, Tensor)")
# Attention in tiles. `band` is a `Band`'s two offsets, and `mask` a recipe for the rest of the mask from `operands`.
_TILED = "Tensor query, Tensor key, Tensor value, Tensor[] operands, str mask, SymInt?[] band, float? scale"
_library.define(f"tiled_attention({_TILED}) -> (Tensor, Tensor)")
_library.define(
    f"tiled_attention_backward({_TILED}, Tensor grad_out, Tensor out, Tensor logsumexp) -> (Tensor, Tensor, Tensor)"
)
# A mixture of experts: a row for each of each token's choices, and two tensors that only its backward may read.
_EXPERTS = "Tensor tokens, Tensor choices, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, str activation"
_OF_EXPERTS = (
    "Tensor gradient, Tensor choices, Tensor up, Tensor down, Tensor received, Tensor hidden, str activation, "
    "bool[] wanted"
)
_library.define(f"experts({_EXPERTS}) -> (Tensor, Tensor, Tensor)")
_library.define(f"experts_backward({_OF_EXPERTS}) -> Tensor[]")
# One rank's part. For each of the `groups` that it dispatches along, `owners` has the rank of each expert.
_WAY, _TAGS = "int[] held, int[] owners, str[] groups", (torch.Tag.needs_exact_strides,)
_library.define(f"experts_of_shard({_EXPERTS}, {_WAY}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(f"experts_of_shard_backward({_OF_EXPERTS}, {_WAY}) -> Tensor[]", tags=_TAGS)
# One microbatch's index of a dim, all microbatches' tensors stacked along a dim, and their sum or the like.
_library.define("microbatch(Tensor self, int dim) -> Tensor")
_library.define("stacked(Tensor self, int dim) -> Tensor")
_library.define("total(Tensor self, str fold) -> Tensor")
# `uniform` at the positions `index` of a dim that is `parts` times as long.
_library.define("uniform_part(Tensor seed, Tensor index, int stream, int dim, int parts) -> Tensor")
_library.define("add_product_(Tensor(a!) self, Tensor first, Tensor second) -> ()")
# The two passes of a subgraph. `watched` are the tensors that its backward reads in eager.
_library.define("block(int number, Tensor[] inputs) -> Tensor[]")
_library.define("block_backward(int number, Tensor[] tangents, Tensor[] watched) -> Tensor[]")
# A copy that Inductor can neither remove nor fuse, for values that a write must not reach.
_library.define("fresh(Tensor self) -> Tensor")
_library.impl("fresh", torch.clone, "CompositeExplicitAutograd")
# The same with given strides, which may leave gaps or repeat elements.
_library.define("restrided(Tensor self, int[] strides) -> Tensor")
# Does nothing. Since it claims to write, Inductor must finish the tensor in memory before anything after it reads it.
_library.define("hold_(Tensor(a!) self) -> ()")
_library.impl("hold_", lambda tensor: None, "CompositeExplicitAutograd")


@torch.library.impl(_library, "add_product_", "CompositeExplicitAutograd")
def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    total.addmm_(first, second)


@torch.library.impl(_library, "restrided", "CompositeExplicitAutograd")
def _restrided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    result = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct].copy_(tensor[distinct])
    return result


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


@torch.library.register_fake("fxshard::experts", lib=_library)
@torch.library.register_fake("fxshard::experts_of_shard", lib=_library)
def _experts(tokens: Tensor, choices: Tensor, up: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    rows, *kept = (tokens.new_empty((*choices.shape, width)) for width in (down.shape[2], *up.shape[1:]))
    is_dispatched = isinstance(rest[-1], list) and rest[-1]
    return rows, *(tensor.as_strided(tensor.shape, (0, 0, 0)) if is_dispatched else tensor for tensor in kept)


@torch.library.register_fake("fxshard::experts_backward", lib=_library)
@torch.library.register_fake("fxshard::experts_of_shard_backward", lib=_library)
def _experts_backward(gradient: Tensor, choices: Tensor, up: Tensor, down: Tensor, *rest: Any) -> list[Tensor]:
    return [gradient.new_empty((*choices.shape, up.shape[1])), *empty_gradients_of_experts(up, down, rest[3])]


def empty_gradients_of_experts(up: Tensor, down: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Returns the `wanted` ones of those for the two weights and the two biases."""
    weights = (w for w, is_wanted in zip((up, down), wanted, strict=False) if is_wanted)
    return [
        *(w.new_empty(w.mT.shape).mT if w.stride(1) < w.stride(2) else w.new_empty(w.shape) for w in weights),
        *(w.new_empty((len(w), w.shape[2])) for w in itertools.compress((up, down), wanted[2:])),
    ]


def waves_of_experts(held: int, device_type: str) -> int:
    """Returns in how many groups a rank runs the experts that tokens travel to. A CPU cannot compute while it sends."""
    return min(held, 2 if device_type == "cuda" else 1)


def counts_on_host(node: torch.fx.Node) -> bool:
    """Returns whether a node reads its experts' counts of tokens: to send those, or for lack of a grouped kernel."""
    if node.target not in (experts, experts_backward, experts_of_shard, experts_of_shard_backward):
        return False
    weights = [source.meta["val"] for source in node.args[2:4] if isinstance(source, torch.fx.Node)]
    is_grouped = all(w.dtype == torch.bfloat16 and w.numel() and not any(n % 8 for n in w.shape[1:]) for w in weights)
    return dispatches(node) or not is_grouped


def dispatches(node: torch.fx.Node) -> bool:
    """Returns whether a node sends tokens to their experts, and so communicates and makes the host wait."""
    return node.target in (experts_of_shard, experts_of_shard_backward) and bool(node.args[-1])


experts, experts_backward = torch.ops.fxshard.experts.default, torch.ops.fxshard.experts_backward.default
experts_of_shard = torch.ops.fxshard.experts_of_shard.default
experts_of_shard_backward = torch.ops.fxshard.experts_of_shard_backward.default
note_pin = torch.fx.node.has_side_effect(torch.ops.fxshard.note_pin.default)
pin = torch.ops.fxshard.pin.default
uniform = torch.ops.fxshard.uniform.default
attention_results = torch.ops.fxshard.attention_results.default
tiled_attention = torch.ops.fxshard.tiled_attention.default
tiled_attention_backward = torch.ops.fxshard.tiled_attention_backward.default
microbatch, stacked = torch.ops.fxshard.microbatch.default, torch.ops.fxshard.stacked.default
total, uniform_part = torch.ops.fxshard.total.default, torch.ops.fxshard.uniform_part.default
add_product_ = torch.ops.fxshard.add_product_.default
block = torch.ops.fxshard.block.default
torch.fx.node.has_side_effect(block)  # Its body may draw, or check.
block_backward = torch.ops.fxshard.block_backward.default
fresh, restrided = torch.ops.fxshard.fresh.default, torch.ops.fxshard.restrided.default
hold_ = torch.ops.fxshard.hold_.default
