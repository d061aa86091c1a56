"""States `cross_entropy` through a few statistics for each row. Nothing else crosses ranks if classes are split."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxshard._torch.numbers import hint
from fxshard._torch.operators import is_inside_functorch
from fxshard._torch.tensors import version
from fxshard.ir.samples import difference, objection, sample
from fxshard.kernels.cross_entropy import gradient, statistics_op, wide
from fxshard.kernels.linear_cross_entropy import linear_gradients_op, linear_statistics_op

# Logits that nothing else reads are computed in chunks from this size on, at the price of one more product.
CHUNKED_BYTES = 1 << 30
_KEEPS_ROWS = ("view", "reshape", "flatten", "contiguous", "float")


class Projection(NamedTuple):
    """A call of `linear`, with the versions that its tensors had afterwards."""

    tensors: tuple[Any, ...]  # The result, the input, the weight, and the bias or None.
    versions: tuple[int, ...]

    @staticmethod
    def of(*tensors: torch.Tensor | None) -> Projection:
        return Projection((*tensors, None)[:4], tuple(version(tensor) for tensor in tensors if tensor is not None))

    def gives(self, logits: torch.Tensor) -> bool:
        """Returns whether computing the matmul again now would give the rows of `logits`, and their gradient."""
        made, _, weight, bias = self.tensors
        return (
            Projection.of(*self.tensors).versions == self.versions
            and weight.shape[:-1] == logits.shape[1:]
            and (bias is None or bias.shape == logits.shape[1:])
            and made.dtype.itemsize <= logits.dtype.itemsize
            and made.requires_grad == logits.requires_grad == torch.is_grad_enabled()
        )


def projection_behind(loss: Node) -> Node | None:
    """Returns the `linear` whose result reaches `loss`, and nothing else, unchanged but for its shape and precision."""
    node = loss.args[0] if loss.target is F.cross_entropy and loss.args else None
    while isinstance(node, Node) and sum(not _is_unread_copy(user) for user in node.users) == 1:
        if node.target is F.linear and not node.kwargs:
            return node
        is_retyped = any(isinstance(argument, torch.dtype) for argument in (*node.args, *node.kwargs.values()))
        node = node.args[0] if node.op == "call_method" and node.target in _KEEPS_ROWS and not is_retyped else None
    return None


def _is_unread_copy(node: Node) -> bool:
    """Returns whether a node is a copy that nothing reads, such as mixed precision makes of each output."""
    return node.op == "call_method" and node.target in (*_KEEPS_ROWS, "to") and not node.users


def cross_entropy(
    expected: torch.Tensor, projection: Projection | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.Tensor:
    """Returns cross-entropy in ops that split, or torch's own result `expected` for the forms not covered here."""
    bound = inspect.signature(F.cross_entropy).bind(*args, **kwargs)
    bound.apply_defaults()
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = bound.args
    is_covered = logits.ndim == 2 and logits.numel() and target.dtype == torch.int64 and target.ndim == 1
    is_plain = size_average is None and reduce is None and isinstance(smoothing, int | float) and 0 <= smoothing <= 1
    if not (is_covered and is_plain) or (weight is not None and weight.requires_grad) or is_inside_functorch():
        return expected

    is_large = hint(logits.numel()) * logits.element_size() >= CHUNKED_BYTES
    projection = projection if projection is not None and is_large and projection.gives(logits) else None
    form = (
        weight is not None,
        projection and projection.tensors[3] is not None,
        hint(ignore_index),
        reduction,
        smoothing,
    )
    if objection("cross_entropy", form, lambda: _difference(*form)):
        return expected
    return _restated(logits, projection, target, weight, ignore_index, reduction, smoothing).to(expected.dtype)


def _difference(has_weight: bool, has_bias: bool | None, ignored: int, reduction: str, smoothing: float) -> str:
    """Compares the rewrite with torch's loss on samples. `has_bias` is None unless it includes the projection."""
    rows, classes, width = 9, 7, 5
    target = sample((rows,), torch.int64, below=classes)
    target[2], weight = ignored, sample((classes,), torch.float32).abs() + 0.5 if has_weight else None
    shapes = [(rows, width), (classes, width), *[(classes,)] * bool(has_bias)]

    def original(*tensors: torch.Tensor) -> torch.Tensor:
        settings: Any = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(F.linear(*tensors), target, weight, **settings)

    def replacement(*tensors: torch.Tensor) -> torch.Tensor:
        logits = F.linear(*tensors)
        projection = None if has_bias is None else Projection.of(logits, *tensors)
        return _restated(logits, projection, target, weight, ignored, reduction, smoothing)

    return difference(original, replacement, [sample(shape, torch.float32, seed) for seed, shape in enumerate(shapes)])


def _restated(
    logits: torch.Tensor,
    projection: Projection | None,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> torch.Tensor:
    classes, dtype = logits.shape[1], wide(logits.dtype)
    counts = target != ignore_index
    target = torch.where(counts, target, 0)
    weight = weight if weight is None else weight.to(dtype)
    # The sum of large logits nearly cancels against their peak, so it is taken in float64.
    spread = None if not smoothing else (logits.new_ones(classes) if weight is None else weight).double()
    peak, mass, picked, total = _statistics_of(logits, projection)(target, spread)

    # The peak is taken from the logit first, since their difference is exact where both are large.
    shares = torch.ones_like(peak) if weight is None else weight.index_select(0, target)
    losses = shares * (mass.log() + (peak - picked))
    if spread is not None:
        smoothed = spread.sum() * mass.log() + (spread.sum() * peak - total)
        losses = (1 - smoothing) * losses + smoothing / classes * smoothed.to(dtype)
    losses = torch.where(counts, losses, 0.0)
    if reduction != "none":
        losses = losses.sum() / torch.where(counts, shares, 0.0).sum() if reduction == "mean" else losses.sum()
    return losses


def _statistics_of(logits: torch.Tensor, projection: Projection | None) -> Callable[..., Any]:
    if projection is not None:
        # Under autocast the product has another dtype than its arguments.
        made, hidden, *others = projection.tensors
        tensors = [t if t is None else t.to(made.dtype) for t in (hidden.reshape(logits.shape[0], -1), *others)]
        return lambda *rest: _ProjectedStatistics.apply(*tensors, *rest)
    # Eager lets the logits be written to before backward. The copy costs nothing unless they can be.
    return lambda *rest: _Statistics.apply(logits.clone(), *rest)


def _unpacked(ctx: Any, statistics: tuple[torch.Tensor, ...], inputs: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    terms, picked, total = statistics
    peak, mass = terms[:, 0].clone(), terms[:, 1].clone()
    ctx.save_for_backward(*inputs, peak)
    ctx.mark_non_differentiable(peak)  # The loss is the same for any shift.
    return peak, mass, picked, total


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return _unpacked(ctx, statistics_op(*inputs), inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return gradient(*ctx.saved_tensors, *gradients[1:]), None, None


class _ProjectedStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return _unpacked(ctx, linear_statistics_op(*inputs), inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        computed = linear_gradients_op(*ctx.saved_tensors, *gradients[1:], ctx.needs_input_grad[1])
        return (
            *(gradient if needed else None for gradient, needed in zip(computed, ctx.needs_input_grad, strict=False)),
            None,
            None,
        )
