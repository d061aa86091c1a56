"""Grouped products, as in a mixture of experts: `offs` says where each expert's stretch of the tokens ends.

Where experts are split, a rank multiplies only their tokens and leaves zeros for the rest, so shapes never depend on
the routing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fxshard.ir.graph import Call
from fxshard.layout import Layout
from fxshard.rules.factors import Along, Factor, NoRule, labelled
from fxshard.rules.linearity import linear_in
from fxshard.rules.registry import RULES, LocalCall, Rule

aten = torch.ops.aten
_ALIGNMENT_BYTES = 16  # Of the rows of torch's operands.
_EQUATIONS = {  # By the number of dims of each tensor argument.
    (2, 3, 1): "tk ekn _ -> tn",
    (2, 2, 1): "mt tn _ -> emn",
    (3, 2, 1): "emk kt _ -> mt",
    (3, 3): "bmk bkn -> bmn",
    (2, 3, 1, 2): "tk ekn _ tn -> tk ekn",  # Both gradients of the first.
}


def _terms(call: Call) -> list[list[str]]:
    equation = _EQUATIONS.get(tuple(value.ndim for value in call.inputs))
    if equation is None or "bias" in call.input_names:
        raise NoRule("it has a bias")
    return [side.split() for side in equation.split("->")]


def grouped(call: Call) -> list[Factor]:
    inputs, outputs = ([[None if name == "_" else name for name in term] for term in side] for side in _terms(call))
    terms, factors = inputs + outputs, labelled(call, inputs, outputs)

    def is_in_stretches(factor: Factor) -> bool:
        """Experts and their tokens are. The other dims may be split by segment, as a fused gate and up projection."""
        uses = zip(factor.inputs + factor.outputs, terms, strict=True)
        return any(isinstance(use, Along) and term[use.dim] in ("e", "t") for use, term in uses)

    return [dataclasses.replace(factor, most_runs=1) if is_in_stretches(factor) else factor for factor in factors]


def _flops(call: Call) -> float:
    sizes: dict[str, int] = {}
    for term, value in zip(_terms(call)[0], call.inputs, strict=True):
        sizes.update(zip(term, value.shape, strict=True))
    return 2.0 * len(call.outputs) * math.prod(size for name, size in sizes.items() if name not in "e_")


def _local(call: LocalCall) -> Any:
    (reads, makes), names = _terms(call.whole), call.whole.input_names
    tensors = {name: (call.arg(name), term) for name, term in zip(names, reads, strict=True) if name != "offs"}
    if not all(tensor.numel() for tensor, _ in tensors.values()):
        return call.all_filled()
    if "offs" not in names:
        return _multiply(call, tensors, makes)
    layouts = list(zip(reads + makes, call.input_layouts + call.output_layouts, strict=True))
    (first, last), (low, high) = (_stretch(name, layouts, call) for name in "et")
    ends = F.pad(call.arg("offs"), (1, 0)).clamp(low, high) - low
    start, positions = ends[first], torch.arange(high - low, device=ends.device)

    def shifted(tensor: torch.Tensor, term: str, by: torch.Tensor) -> torch.Tensor:
        if "t" not in term or first == 0:
            return tensor
        return tensor.index_select(term.index("t"), (positions + by).clamp(0, high - low - 1))

    tensors = {name: (shifted(tensor, term, start), term) for name, (tensor, term) in tensors.items()}
    results = _multiply(call, tensors, makes, offs=ends[first + 1 : last + 1] - start)
    is_own = (positions >= start) & (positions < ends[last])  # Torch leaves the rest uninitialised.
    return [
        torch.where(is_own[:, None] if term[0] == "t" else is_own, shifted(result, term, -start), 0)
        if "t" in term
        else result
        for result, term in zip(results, makes, strict=True)
    ]


def _stretch(name: str, layouts: Sequence[tuple[str, Layout]], call: LocalCall) -> tuple[int, int]:
    return next(layout.held(term.index(name), call.coordinate)[0] for term, layout in layouts if name in term)


def _multiply(
    call: LocalCall, tensors: dict[str, tuple[torch.Tensor, str]], makes: Sequence[str], **more: torch.Tensor
) -> list[torch.Tensor]:
    if call.whole.op != aten._grouped_mm.default:
        results = call.run(**{name: tensor for name, (tensor, _) in tensors.items()}, **more)
        return list(results) if len(makes) > 1 else [results]
    result = call.run(**{name: _aligned(tensor, term) for name, (tensor, term) in tensors.items()}, **more)
    return [result[tuple(map(slice, call.output_shape()))]]


def _aligned(tensor: torch.Tensor, term: str) -> torch.Tensor:
    """Pads an operand with zeros. The tokens are never innermost in memory, as each group would need aligning."""
    step = _ALIGNMENT_BYTES // tensor.element_size()
    padding = [n for name, size in zip(term, tensor.shape, strict=True) for n in (-size % step * (name in "mkn"), 0)]
    padded = F.pad(tensor, padding[::-1]) if any(padding) else tensor
    is_transposed = term[-1] == "t" or (term[-2] != "t" and padded.stride(-2) == 1)
    return _dense(padded.mT).mT if is_transposed else _dense(padded)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a dense tensor. Torch checks the stride of a dim of size 1 too, which `contiguous` leaves as it is."""
    return tensor.clone(memory_format=torch.contiguous_format) if 1 in tensor.shape else tensor.contiguous()


# By name, what `transformers` calls in place of torch's op for any dtype but bfloat16. It need not be imported yet.
_OPS = (aten._grouped_mm.default, "transformers::grouped_mm_fallback", "transformers::grouped_mm_fallback_backward")
RULES.update(dict.fromkeys(_OPS, Rule(grouped, _local, _flops, is_view=False)))


linear_in("self bias | mat2 bias", _OPS[0])
linear_in("input | weight", _OPS[1])
linear_in("grad_output", _OPS[2])
