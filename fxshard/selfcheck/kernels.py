"""Each of fxshard's own kernels against plain torch, on odd shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from fxshard.kernels import cross_entropy, linear_cross_entropy, packing, put_rows
from fxshard.kernels.keyed_uniform import keyed_uniform
from fxshard.kernels.softmax_merge import softmax_merge
from fxshard.selfcheck.findings import Check, Finding, difference

_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_ROWS, _CLASSES = 37, 4203
Draw = Callable[..., torch.Tensor]  # Normal numbers of the given shape.
Pair = tuple[Any, Any]  # A kernel's results, and torch's.


def checks(device: torch.device) -> Iterator[Check]:
    for kernel in (_cross_entropy, _linear_cross_entropy, _softmax_merge, _packing, _put_rows, _keyed_uniform):
        for dtype in _TOLERANCES if kernel not in (_softmax_merge, _keyed_uniform) else [torch.float32]:
            name = f"kernel {kernel.__name__.lstrip('_')}, {str(dtype).removeprefix('torch.')}"
            yield Check(name, functools.partial(_check, kernel, dtype, device))


def _check(kernel: Callable[[Draw], Pair], dtype: torch.dtype, device: torch.device) -> Finding:
    return Finding(difference(*kernel(lambda *shape: torch.randn(shape).to(device, dtype))), _TOLERANCES[dtype])


def _losses(statistics: cross_entropy.Statistics) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
    """Returns each row's loss, and what the gradient kernels need for their sum."""
    terms, picked, _ = statistics
    peak, mass = terms.unbind(1)
    return peak + mass.log() - picked, (peak, 1 / mass, -torch.ones_like(peak), torch.zeros_like(peak))


def _eager_losses(function: Callable[..., torch.Tensor], target: torch.Tensor, *inputs: torch.Tensor) -> list[Any]:
    leaves = [tensor.float().requires_grad_() for tensor in map(torch.Tensor.detach, inputs)]
    losses = F.cross_entropy(function(*leaves), target, reduction="none")
    return [losses, *torch.autograd.grad(losses.sum(), leaves)]


def _cross_entropy(draw: Draw) -> Pair:
    logits = 4 * draw(_ROWS, _CLASSES)
    target = torch.randint(_CLASSES, [_ROWS]).to(logits.device)
    losses, rest = _losses(cross_entropy.statistics_op(logits, target, None))
    return [losses, cross_entropy.gradient_op(logits, target, None, *rest)], _eager_losses(torch.clone, target, logits)


def _linear_cross_entropy(draw: Draw) -> Pair:
    inputs = draw(_ROWS, 72) / 8, draw(_CLASSES, 72), draw(_CLASSES)
    target = torch.randint(_CLASSES, [_ROWS]).to(inputs[0].device)
    losses, rest = _losses(linear_cross_entropy.linear_statistics_op(*inputs, target, None))
    gradients = linear_cross_entropy.linear_gradients_op(*inputs, target, None, *rest, True)
    return [losses, *gradients], _eager_losses(F.linear, target, *inputs)


def _softmax_merge(draw: Draw) -> Pair:
    scores = 4 * draw(_ROWS, _CLASSES)
    none = torch.full([_ROWS], -1, device=scores.device)
    terms = softmax_merge([cross_entropy.statistics_op(part, none, None)[0] for part in scores.chunk(3, 1)])
    return terms[:, 0] + terms[:, 1].log(), scores.logsumexp(1)


def _packing(draw: Draw) -> Pair:
    pieces = [draw(2100), draw(5, 7, 3)[:, 2:5], draw(), draw(4, 5).t()] * 9
    flat = packing.pack_op(pieces, torch.float32)
    unpacked = packing.unpack_op(flat, [piece.numel() for piece in pieces], pieces[0].dtype)
    return [flat[:2100], unpacked], [pieces[0], [piece.flatten() for piece in pieces]]


def _put_rows(draw: Draw) -> Pair:
    cache, values = draw(9, 3, 201), draw(4, 3, 201)
    rows, owned = torch.tensor([8, 0, 3, 5]).to(cache.device), torch.tensor([True, False, True, True]).to(cache.device)
    expected = cache.index_put([rows[owned]], values[owned])
    put_rows.put_rows_in_place_op(cache, [0], [rows], owned, values)
    return cache, expected


def _keyed_uniform(draw: Draw) -> Pair:
    """Checks that a part which the device draws equals that part of what the CPU draws."""
    device, seed, shape = draw().device, torch.randint(1 << 62, ()), (_ROWS, _CLASSES)
    rows, columns = map(torch.arange, shape)
    part = keyed_uniform(seed.to(device), 1, shape, [rows[5:].to(device), columns[::3].to(device)])
    return part, keyed_uniform(seed, 1, shape, [rows, columns])[5:, ::3]
