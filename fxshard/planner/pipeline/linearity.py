"""Whether backward may run before its tangent is known. It must be linear in that, to be scaled afterwards."""

from __future__ import annotations

import torch

from fxshard.ir import ops
from fxshard.ir.graph import Call, Graph, Value
from fxshard.kernels.linear_cross_entropy import linear_gradients_op
from fxshard.rules.kinds import is_view
from fxshard.rules.registry import rule_for

aten, prims = torch.ops.aten, torch.ops.prims
# Linear in all their floating inputs together.
_ADDITIVE = (
    aten.add, aten.sub, aten.neg, aten.cat, aten.sum, prims.sum, aten.cumsum, aten.flip, prims.rev, aten.clone,
    aten.where, aten.slice_scatter, aten.index, aten.index_select, aten.gather, aten.index_put, aten.index_add,
    aten.scatter, aten.scatter_add, aten.embedding, aten.constant_pad_nd, aten.masked_fill, aten._to_copy,
    prims.convert_element_type,
)  # fmt: skip
# Linear in each by itself.
_MULTIPLICATIVE = (aten.mul, aten.mm, aten.bmm, aten.convolution, aten._grouped_mm)
_FILLS = ("value", "other")


def why_backward_must_wait(graph: Graph) -> str:
    """Completes "because ...". Empty if it need not."""
    differentiable = [output for output in graph.outputs if output.tangent is not None]
    if len(differentiable) != 1 or (loss := differentiable[0]).value.ndim or loss.value.dtype.is_complex:
        return "the call returns more than a loss that needs a gradient"
    backward = [call for call in graph.calls if call.is_backward]
    if any(edge.written_in_backward for edge in graph.inputs) or any(call.is_random for call in backward):
        return "its backward writes to an argument, or draws random numbers"
    if any(value.dtype == torch.float16 for call in backward for value in call.outputs):
        return "its float16 gradients would underflow without the loss's scale"
    scaled, zeros = {loss.tangent}, set[Value]()
    for call in graph.calls:
        if not scaled.isdisjoint(call.inputs):
            if not _is_linear(call, [value in scaled for value in call.inputs], zeros):
                return f"{call.op} in its backward may not be linear in the gradient"
            scaled.update(call.outputs)
        elif _makes_zeros(call, zeros):
            zeros.update(call.outputs)
    gradients = (edge.gradient for edge in graph.inputs if edge.gradient is not None)
    return "" if all(value in scaled or value in zeros for value in gradients) else "a gradient ignores the loss's"


def _makes_zeros(call: Call, zeros: set[Value]) -> bool:
    if call.op in (aten.full.default, aten.scalar_tensor.default):
        return bool(call.args[call.op == aten.full.default] == 0)
    return (is_view(call) or call.op == aten._to_copy.default) and call.inputs[0] in zeros


def _is_linear(call: Call, is_scaled: list[bool], zeros: set[Value]) -> bool:
    family = getattr(call.op, "overloadpacket", None)
    if rule_for(call.op) is None or not all(v.dtype.is_floating_point or v.dtype.is_complex for v in call.outputs):
        return False
    if is_view(call) or call.op == ops.pin:
        return call.op != aten.view.dtype
    if family in _ADDITIVE:
        others = [value for value, scaled in zip(call.inputs, is_scaled, strict=True) if not scaled]
        numbers = [call.arg(name) for name in _FILLS if call.has(name) and not isinstance(call.arg(name), Value)]
        terms = others if family in (aten.add, aten.sub, aten.cat) else [v for v in others if v.dtype.is_floating_point]
        return zeros.issuperset(terms) and not any(numbers) and not call.has("reduce")
    if family in _MULTIPLICATIVE:
        return sum(is_scaled) == 1 and "bias" not in call.input_names
    if family == aten.div:
        return is_scaled[0] and sum(is_scaled) == 1 and not call.has("rounding_mode")
    is_kernel = "backward" in str(call.op) or call.op == linear_gradients_op
    are_gradients = [name.startswith(("grad", "of_")) for name in call.input_names]
    rows = zip(call.inputs, is_scaled, are_gradients, strict=True)
    return is_kernel and all(scaled == is_gradient or (is_gradient and v in zeros) for v, scaled, is_gradient in rows)
