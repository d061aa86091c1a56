"""States torch's RNNs as one op for each layer. Torch would trace each step of time, and compile for each length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.autograd import has_tangents
from fxshard._torch.operators import is_inside_functorch
from fxshard._torch.tracing import is_fake
from fxshard.ir.graph import leaves
from fxshard.rules.recurrent_layers import recurrent_layer


def lstm(*args: Any) -> Any:
    return _run("lstm", args)


def gru(*args: Any) -> Any:
    return _run("gru", args)


def rnn_tanh(*args: Any) -> Any:
    return _run("rnn_tanh", args)


def rnn_relu(*args: Any) -> Any:
    return _run("rnn_relu", args)


RECURRENT: dict[Any, Callable[..., Any]] = {getattr(torch, f.__name__): f for f in (lstm, gru, rnn_tanh, rnn_relu)}


def _run(kind: str, args: Sequence[Any]) -> Any:
    """Leaves the call to torch if it runs op by op, is transformed, or has packed sequences."""
    tensors = leaves(torch.Tensor, args)
    if not is_fake(args[0]) or args[0].ndim != 3 or is_inside_functorch() or has_tangents(tensors):
        return getattr(torch, kind)(*args)
    return layer_by_layer(kind, *args)


def layer_by_layer(
    kind: str,
    x: torch.Tensor,
    state: Any,
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    states, directions, count = leaves(torch.Tensor, state), 1 + is_bidirectional, len(weights) // layers
    autocast = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None
    x, lasts = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, is_training) if layer and dropout else x
        own = [each[layer * directions : (layer + 1) * directions] for each in states]
        tensors = [x, *own, *weights[layer * count : (layer + 1) * count]]
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        x, *last, _ = recurrent_layer(tensors, kind, directions, autocast, is_trained)
        lasts.append(last)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.cat, zip(*lasts, strict=True))
