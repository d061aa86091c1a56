"""What the training libraries all need done to a model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fxshard._torch.compiling import call_module, own_copy
from fxshard._torch.tensors import tree_map_only
from fxshard.errors import UsageError
from fxshard.options import Options
from fxshard.tensor.sharded import ShardedTensor
from fxshard.weights import materialize

_NOTHING = object()


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns a copy of the options, and refuses a wrong one now and not at the first step."""
    Options.parse(options or {})
    return dict(options or {})


def leave_meta_device(model: torch.nn.Module, device: torch.device, options: Mapping[str, Any]) -> None:
    """Initialises a model on the meta device, unless it names a checkpoint that it may be meant to load."""
    empty = [module for module in model.modules() if any(parameter.is_meta for parameter in module.parameters())]
    if name := next(filter(None, (getattr(module, "name_or_path", None) for module in empty)), None):
        raise UsageError(
            f"the model is on the meta device, and was built from {name!r}. First call fxshard.materialize(model, "
            f"{name!r}) to load those weights, or fxshard.materialize(model) to train it from the start."
        )
    if empty:
        materialize(model, mesh=options.get("mesh"), plan=options.get("plan"), device=device)


def compiled_call(
    model: torch.nn.Module, options: Mapping[str, Any], function: Callable[..., Any] = call_module
) -> Callable[..., Any]:
    """Compiles `function`, which takes the model first. Dynamo counts the recompiles of each such call apart."""
    return torch.compile(own_copy(function).__get__(model), backend="fxshard", options=dict(options))


def loss_of(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Returns the model's output with nothing but its loss, so that a graph need not keep the logits."""
    outputs = call_module(model, *args, **kwargs)
    if isinstance(outputs, dict) and "loss" in outputs:
        return {"loss": outputs["loss"]}
    return outputs


def plain(tree: Any) -> Any:
    """Gathers the sharded tensors in a tree, for code that hands them to NumPy or to one rank."""
    return tree_map_only(ShardedTensor, ShardedTensor.full_tensor, tree)


@contextlib.contextmanager
def attribute_replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on the instance within the context only, so that a copy or a pickle of it is unaffected."""
    before = vars(owner).get(name, _NOTHING)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if before is _NOTHING:
            del vars(owner)[name]
        else:
            vars(owner)[name] = before
