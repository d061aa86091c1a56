"""Whether backward may run before its tangent is known. It must be linear in that, to be scaled afterwards."""

from __future__ import annotations

import torch

from fxshard.formats.layout_table import dtype_name
from fxshard.ir.graph import Call, Graph, Value, freeze, map_leaves
from fxshard.ir.samples import difference, objection, sample
from fxshard.rules.kinds import is_elementwise, is_view
from fxshard.rules.linearity import is_linear

aten = torch.ops.aten
_SCALE = 4.0  # A power of two, so that scaling rounds nothing.


def why_backward_must_wait(graph: Graph) -> str:
    """Completes "because ...". Empty if it need not."""
    differentiable = [output for output in graph.outputs if output.tangent is not None]
    if len(differentiable) != 1 or (loss := differentiable[0]).value.ndim or loss.value.dtype.is_complex:
        return "the call returns more than a loss that needs a gradient"
    backward = [call for call in graph.calls if call.is_backward]
    if any(edge.written_in_backward for edge in graph.inputs) or any(call.is_random for call in backward):
        return "its backward writes to an argument, or draws random numbers"
    scaled, zeros = set(graph.arguments(backward=True)), set[Value]()
    for call in graph.calls:
        if not scaled.isdisjoint(call.inputs):
            if narrow := next((value.dtype for value in call.outputs if _underflows_early(value.dtype)), None):
                return f"its {dtype_name(narrow)} gradients would underflow without the loss's scale"
            if not _is_linear(call, scaled, zeros):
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


def _underflows_early(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point or dtype.is_complex) and torch.finfo(dtype).tiny > torch.finfo(torch.float32).tiny


def _is_linear(call: Call, scaled: set[Value], zeros: set[Value]) -> bool:
    """Returns whether a call is linear, as its op declares. One that can be made small is also tried on samples."""
    are_floats = all(value.dtype.is_floating_point or value.dtype.is_complex for value in call.outputs)
    if not are_floats or not is_linear(call, scaled, zeros):
        return False
    if is_view(call) or not is_elementwise(call):
        return True
    roles = {value: (value.dtype, min(1, value.ndim), value in scaled, value in zeros) for value in call.inputs}
    key = call.op, freeze((call.args, call.kwargs), roles.__getitem__)
    return not objection("backward to run before its loss's scale is known", key, lambda: _difference(call, roles))


def _difference(call: Call, roles: dict[Value, tuple[torch.dtype, int, bool, bool]]) -> str:
    def run(inner: float, outer: float) -> torch.Tensor:
        tensors = {}
        for seed, (value, (dtype, ndim, is_scaled, is_zero)) in enumerate(roles.items()):
            tensor = sample((16,) * ndim, dtype, seed)
            tensors[value] = torch.zeros_like(tensor) if is_zero else tensor * inner if is_scaled else tensor
        args, kwargs = map_leaves(torch.device, lambda _: torch.device("cpu"), (call.args, call.kwargs))
        args, kwargs = map_leaves(Value, tensors.__getitem__, (args, kwargs))
        return call.op(*args, **kwargs) * outer

    return difference(lambda: run(_SCALE, 1.0), lambda: run(1.0, _SCALE), [])
