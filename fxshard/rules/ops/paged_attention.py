"""Attention over a paged cache, which splits by the heads of its keys."""

from __future__ import annotations

from fxshard.ir.graph import Call
from fxshard.kernels.paged_attention import paged_attention_op
from fxshard.layout import REPLICATE
from fxshard.rules.factors import Along, Factor, digit
from fxshard.rules.registry import rule


def _flops(call: Call) -> float:
    """The lengths of the requests are data. Each entry is read by one token when all decode, and by more otherwise."""
    _, heads, width = call.arg("query").shape
    return 2.0 * call.arg("rows").shape[0] * heads * (width + call.arg("value").shape[2])


@rule(paged_attention_op, flops=_flops)
def paged_attention(call: Call) -> list[Factor]:
    heads = call.arg("key").shape[1]
    of_query = digit(1, 1, heads, call.arg("query").shape[1] // heads)
    return [Factor(heads, (of_query, *[Along(1)] * 4, REPLICATE, REPLICATE), (of_query,))]
