"""Lists the Python state that a custom function's backward reads, which the trace takes as it is in forward."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import (
    higher_order_ops,
    misc,
)

from fxshard._torch.dynamo import (
    BackwardRead,
    backward_reads,
    expression_of,
)
from fxshard.hooks.dynamo.scope import wrap_own

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


def note_backward_reads() -> None:
    wrap_own(higher_order_ops.AutogradFunctionApplyVariable, "trace_backward_graph", _trace_backward)


def _trace_backward(trace: Callable[..., Any], self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    with _loads_noted(backward_reads()):
        return trace(self, tx, *args, **kwargs)


@contextlib.contextmanager
def _loads_noted(reads: set[BackwardRead]) -> Iterator[None]:
    original = InstructionTranslatorBase.step

    def step(tx: Any) -> bool:
        name = "" if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer].opname
        owner = tx.stack[-1] if name in _LOADS[2:] else None
        goes_on = original(tx)
        if name in _LOADS and (source := tx.stack[-1].source) and not (owner is not None and owner.is_tensor()):
            reads.add(BackwardRead(expression_of(source), isinstance(owner, misc.AutogradFunctionContextVariable)))
        return goes_on

    InstructionTranslatorBase.step = step  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        InstructionTranslatorBase.step = original  # type: ignore[method-assign]
