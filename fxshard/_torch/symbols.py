"""Symbolic sizes and their guards."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch._dynamo
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.interp import sympy_interp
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


def guards_of(mode: FakeTensorMode, sizes: Sequence[Any]) -> list[str]:
    """Returns Python expressions for all that is assumed of `sizes`, which they call `L['t0']` and so on."""
    assert mode.shape_env is not None
    sources = [torch._dynamo.source.LocalSource(f"t{index}") for index in range(len(sizes))]
    return mode.shape_env.produce_guards(list(sizes), sources, ignore_static=False)


@functools.lru_cache(maxsize=1 << 14)
def _compiled_guard(guard: str) -> types.CodeType:
    return compile(guard, "<guard>", "eval")


def guards_hold(guards: Sequence[str], sizes: Sequence[int]) -> bool:
    names = {**symbolic_shapes.SYMPY_INTERP, "L": {f"t{index}": size for index, size in enumerate(sizes)}}
    try:
        return all(eval(_compiled_guard(guard), names) for guard in guards)
    except ZeroDivisionError:
        return False
