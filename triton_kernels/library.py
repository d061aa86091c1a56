"""Registers kernels as operators."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fxshard", "FRAGMENT")
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def is_used_on(device: torch.device) -> bool:
    """Whether lowering calls the operators. Elsewhere it traces their references, which Inductor can fuse."""
    return device.type == "cuda" and _HAS_TRITON


def define(
    schema: str, reference: Callable[..., Any], fake: Callable[..., Any] | None = None, has_triton: bool = True
) -> Any:
    """An operator that runs `reference`, or on CUDA the function of the same name in the `_triton` module."""
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxshard::{name}", fake or reference, lib=_library)

    def launch(*args: Any) -> Any:
        # Triton is imported on first use, since not every platform has it.
        launcher = getattr(importlib.import_module(f"{reference.__module__}_triton"), reference.__name__)
        with torch.cuda.device_of(args[0][0] if isinstance(args[0], list) else args[0]):
            return launcher(*args)

    if has_triton and _HAS_TRITON:
        _library.impl(name, launch, "CUDA")
    return getattr(torch.ops.fxshard, name).default
