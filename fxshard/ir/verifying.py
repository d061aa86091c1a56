"""Checks what later stages take for granted of a global graph, so that a fault shows where it was made."""

from __future__ import annotations

from dataclasses import replace

from fxshard.errors import InternalError
from fxshard.ir.graph import Call, Graph, Value
from fxshard.ir.sizes import hinted


def verify_graph(graph: Graph) -> None:
    for body in graph.subgraphs():
        verify_graph(body)
    defined = {edge.value for edge in graph.inputs} | set(graph.constants)
    if [call.is_backward for call in graph.calls] != sorted(call.is_backward for call in graph.calls):
        raise InternalError("capture", "a call of forward comes after one of backward")
    for is_backward in (False, True):
        defined.update(edge.tangent for edge in graph.outputs if is_backward and edge.tangent is not None)
        for number, call in enumerate(graph.calls):
            if call.is_backward == is_backward:
                if not defined.issuperset(call.inputs):
                    raise InternalError("capture", f"call {number}, {call.op}, reads a value before it is made")
                if not defined.isdisjoint(call.outputs):
                    raise InternalError("capture", f"call {number}, {call.op}, makes a value a second time")
                defined.update(call.outputs)
                if call.body is not None:
                    _verify_subgraph_call(call, call.body, number)
        for kind, value, edge in graph.results(is_backward):
            if value not in defined:
                raise InternalError("capture", f"nothing makes the {kind} {_describe(value)}")
            is_widened = kind == "gradient" and value.dtype.itemsize > edge.value.dtype.itemsize  # By `grad_dtype`.
            if _describe(replace(value, dtype=edge.value.dtype) if is_widened else value) != _describe(edge.value):
                raise InternalError("capture", f"the {kind} {_describe(value)} is for {_describe(edge.value)}")


def _verify_subgraph_call(call: Call, body: Graph, number: int) -> None:
    results = [value for _, value, _ in body.results(call.is_backward)]
    for outer, inner in ((call.inputs, body.arguments(call.is_backward)), (call.outputs, results)):
        if list(map(_describe, outer)) != list(map(_describe, inner)):
            raise InternalError("capture", f"call {number} does not fit its subgraph")


def _describe(value: Value) -> str:
    return f"{value.dtype}{list(hinted(value.shape))}"
