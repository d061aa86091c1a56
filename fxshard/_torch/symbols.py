"""Symbolic sizes and their guards."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
import torch._dynamo
import torch.fx.experimental._config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxshard.errors import Uncapturable


def new_size(mode: FakeTensorMode, name: str, hint: int) -> Any:
    """Returns a symbolic int of at least 2."""
    assert mode.shape_env is not None
    source = torch._dynamo.source.LocalSource(name)
    size = mode.shape_env.create_symbol(hint, source, dynamic_dim=symbolic_shapes.DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(size, hint=hint, source=source)


def size_named(like: Any, symbol: Any) -> Any:
    """Returns the symbolic int for a symbol that belongs with the size `like`."""
    shape_env = like.node.shape_env
    values = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return shape_env.create_symintnode(symbol, hint=int(values[symbol]))


def hint_of(number: Any) -> Any:
    """Returns what a symbolic number is in the call that is being traced."""
    if number.node.hint is None:
        raise Uncapturable("a size in it depends on data")
    return number.node.hint


def expression_of(number: Any) -> Any:
    return number.node.expr


def evaluate_formula(numbers: dict[Any, Any], formula: Any) -> Any:
    return sympy_interp(PythonReferenceAnalysis, numbers, formula)


def guards_of(sizes: Sequence[Any]) -> list[str]:
    """Returns Python expressions for all that is assumed of `sizes`, which they call `L['t0']` and so on."""
    sources = [torch._dynamo.source.LocalSource(f"t{index}") for index in range(len(sizes))]
    return sizes[0].node.shape_env.produce_guards(list(sizes), sources, ignore_static=False) if sizes else []


@functools.lru_cache(maxsize=1 << 14)
def _compiled_guard(guard: str) -> types.CodeType:
    return compile(guard, "<guard>", "eval")


def guards_hold(guards: Sequence[str], sizes: Sequence[int]) -> bool:
    names = _names(sizes)
    try:
        return all(eval(_compiled_guard(guard), names) for guard in guards)
    except ZeroDivisionError:
        return False


def _names(sizes: Sequence[int]) -> dict[str, Any]:
    return {**symbolic_shapes.SYMPY_INTERP, "L": {f"t{index}": size for index, size in enumerate(sizes)}}


def source_of_formula(formula: Any, numbers: dict[Any, int]) -> str:
    """Returns a formula as a Python expression, which names each symbol by its number as a guard does."""
    names = {symbol: sympy.Symbol(f"L['t{index}']", integer=True) for symbol, index in numbers.items()}
    return PythonPrinter().doprint(formula.xreplace(names))


def evaluate_source(source: str, sizes: Sequence[int]) -> int:
    return eval(_compiled_guard(source), _names(sizes))


def ones_as_symbols() -> AbstractContextManager[Any]:
    """Makes Dynamo's symbols stand for sizes of 1 too, so that code which tells those apart leaves a guard."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def guarded_names() -> list[str]:
    """Returns expressions for all that the frame being compiled has read."""
    return [guard.name for guard in torch._guards.TracingContext.get().guards_context.dynamo_guards]


@contextlib.contextmanager
def dims_marked(tensor: torch.Tensor, dims: Sequence[int]) -> Iterator[None]:
    """Makes Dynamo trace some sizes of a tensor as symbols, within the context."""
    before = dict(vars(tensor))
    vars(tensor).pop("_dynamo_static_input_type", None)  # It would fix all of them.
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))
    try:
        yield
    finally:
        for name in [name for name in vars(tensor) if name not in before]:
            del vars(tensor)[name]
        vars(tensor).update(before)
