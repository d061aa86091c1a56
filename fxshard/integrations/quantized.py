"""Brings in the code for a quantization library once the program has imported that library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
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


def _packed_beside(model: torch.nn.Module) -> int:
    """Returns how many more values than elements the 4-bit weights hold whose layers have been taken over."""
    packed = (p for p in model.parameters() if type(p).__name__ != "Params4bit" and "absmax" in attached_parts(p))
    return sum(2 * weight.numel() * weight.element_size() - weight.numel() for weight in packed)


def count_parameters(
    original: Callable[..., int], model: Any, only_trainable: bool = False, *args: Any, **kwargs: Any
) -> int:
    """For transformers, which knows a packed weight by its class. `Trainer` counts FLOPs from this."""
    is_packed = getattr(model, "is_loaded_in_4bit", False) and not only_trainable
    return original(model, only_trainable, *args, **kwargs) + (_packed_beside(model) if is_packed else 0)


def count_with_adapters(original: Callable[..., tuple[int, int]], model: Any) -> tuple[int, int]:
    """The same for PEFT."""
    trained, total = original(model)
    return trained, total + _packed_beside(model)
