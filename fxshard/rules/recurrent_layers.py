"""One layer of an RNN as two ops, forward and backward, which run torch's own fused kernels on a rank's rows.

Those kernels keep a workspace whose size no trace can know. So forward holds on to its autograd graph, and returns a
*ticket*, with a number for each row, under which backward finds it. Given other rows, backward recomputes.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fxshard._torch.autograd import autograd_restored
from fxshard._torch.tracing import real_tensors

_Tensors = list[torch.Tensor]
_GRAPHS: dict[int, tuple[_Tensors, _Tensors]] = {}  # The inputs and the results, by a ticket's first number.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_tickets = itertools.count(secrets.randbits(62), 1 << 32)  # No other rank's is found here.


def _native(kind: str, tensors: Sequence[torch.Tensor], directions: int, autocast: torch.dtype | None) -> _Tensors:
    """Runs the layer on its input, states and weights. The input has time first."""
    x, states, weights = tensors[0], tensors[1 : 1 + _states(kind)], tensors[1 + _states(kind) :]
    has_biases, is_trained = any(weight.ndim == 1 for weight in weights), torch.is_grad_enabled()
    with torch.autocast(x.device.type, autocast, autocast is not None, cache_enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        settings = has_biases, 1, 0.0, is_trained, directions == 2, False
        return list(getattr(torch, kind)(x, states if len(states) > 1 else states[0], weights, *settings))


def _states(kind: str) -> int:
    return 2 if kind == "lstm" else 1


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Lets autograd record within an op, apart from the hooks of a checkpoint around it."""
    with autograd_restored(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        yield


def _recorded(kind: str, tensors: _Tensors, *settings: Any) -> tuple[_Tensors, _Tensors]:
    """Runs the layer on copies, since compiled code reuses the memory of what it has passed."""
    with _recording():
        inputs = [tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_() for tensor in tensors]
        return inputs, _native(kind, inputs, *settings)


@torch.library.custom_op("fxshard::recurrent_layer", mutates_args=(), tags=_TAGS)
def recurrent_layer(
    tensors: list[torch.Tensor], kind: str, directions: int, autocast: torch.dtype | None, is_trained: bool
) -> list[torch.Tensor]:
    """Returns the output, the last states and the ticket."""
    first, rows = next(_tickets), tensors[0].shape[1]
    ticket = torch.arange(rows, device=tensors[0].device) + first
    if not is_trained:
        return [*(result.contiguous() for result in _native(kind, tensors, directions, autocast)), ticket]
    _GRAPHS[first] = _recorded(kind, tensors, directions, autocast)
    weakref.finalize(ticket.untyped_storage(), _GRAPHS.pop, first, None)
    return [*(result.detach().clone(memory_format=torch.contiguous_format) for result in _GRAPHS[first][1]), ticket]


@torch.library.custom_op("fxshard::recurrent_layer_backward", mutates_args=(), tags=_TAGS)
def recurrent_layer_backward(
    tensors: list[torch.Tensor],
    gradients: list[torch.Tensor],
    ticket: torch.Tensor,
    kind: str,
    directions: int,
    autocast: torch.dtype | None,
) -> list[torch.Tensor]:
    """Returns the gradient of each of `tensors`."""
    numbers = ticket.tolist()
    if not numbers:
        return [tensor.new_zeros(tensor.shape) for tensor in tensors]
    kept = _GRAPHS.get(numbers[0])
    if kept is None or numbers != list(range(numbers[0], numbers[0] + kept[0][0].shape[1])):
        kept = _recorded(kind, tensors, directions, autocast)
    with autograd_restored():
        made = torch.autograd.grad(kept[1], kept[0], gradients, retain_graph=True)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in made]


@recurrent_layer.register_fake
def _(tensors: _Tensors, kind: str, directions: int, autocast: torch.dtype | None, is_trained: bool) -> _Tensors:
    x, states = tensors[0], tensors[1 : 1 + _states(kind)]
    shapes = [(*x.shape[:2], directions * states[0].shape[2]), *(state.shape for state in states)]
    kinds = tuple(tensor.dtype for tensor in tensors[: 2 + len(states)])
    dtypes = [x.dtype] * len(shapes) if autocast is None else _autocast_dtypes(kind, kinds, x.device, autocast)
    results = (x.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
    return [*results, x.new_empty(x.shape[1], dtype=torch.int64)]


@functools.cache
def _autocast_dtypes(
    kind: str, dtypes: tuple[torch.dtype, ...], device: torch.device, autocast: torch.dtype
) -> list[torch.dtype]:
    """Returns the results' dtypes, from a tiny layer. They depend on the kernel that torch picks for the device."""
    gates = {"lstm": 4, "gru": 3}.get(kind, 1)
    with real_tensors(), torch.no_grad():
        tensors = [torch.zeros(2, 1, 1, dtype=dtypes[0], device=device)]
        tensors += [torch.zeros(1, 1, 1, dtype=dtype, device=device) for dtype in dtypes[1:-1]]
        tensors += [torch.zeros(gates, 1, dtype=dtypes[-1], device=device) for _ in range(2)]
        return [result.dtype for result in _native(kind, tensors, 1, autocast)]


@recurrent_layer_backward.register_fake
def _(tensors: _Tensors, *_: Any) -> _Tensors:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Tensors) -> None:
    ctx.save_for_backward(*inputs[0], output[-1])
    ctx.settings = inputs[1:4]


def _backward(ctx: Any, gradients: _Tensors) -> tuple[Any, ...]:
    *tensors, ticket = ctx.saved_tensors
    return recurrent_layer_backward(tensors, gradients[:-1], ticket, *ctx.settings), None, None, None, None


recurrent_layer.register_autograd(_backward, setup_context=_save)
