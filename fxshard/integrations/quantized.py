"""Brings in the code for a quantization library once the program has imported that library."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import torch


def _for_bitsandbytes(name: str) -> Any:
    return importlib.import_module(f"fxshard.integrations.bitsandbytes.{name}")


def prepare_layer(module: torch.nn.Module) -> None:
    if "bitsandbytes.nn" in sys.modules and isinstance(module, torch.nn.Linear):
        _for_bitsandbytes("layers").take_over(module)
    if type(module).__module__.startswith("torchao.float8"):
        importlib.import_module("fxshard.integrations.torchao").unwrap_weight(module)


def attached_parts(weight: torch.Tensor) -> dict[str, torch.Tensor]:
    return _for_bitsandbytes("layers").attached_parts(weight) if "bitsandbytes.nn" in sys.modules else {}


def adapt_optimizers() -> None:
    """Called before each step, since a program may import its optimizer last."""
    if "bitsandbytes.optim" in sys.modules:
        _for_bitsandbytes("optimizers").hook_optimizers()
    if "torchao.optim" in sys.modules:
        importlib.import_module("fxshard.integrations.torchao").hook_optimizers()
