"""Keeps a model with adapters and gradient checkpointing in one graph.

transformers and PEFT hook `requires_grad_()` onto the frozen embeddings' output, and Dynamo breaks the graph there in
every frame up to the model's own. Only reentrant checkpoints need that hook.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.compiling import forward_hooks

_HOOKS = ("make_inputs_require_grads", "make_inputs_require_grad")


def _outside_graphs(hook: Callable[..., Any], *args: Any) -> Any:
    return None if torch.compiler.is_compiling() else hook(*args)


def skip_needless_input_hooks(model: torch.nn.Module) -> None:
    modules = list(model.modules())
    functions = [getattr(module, "_gradient_checkpointing_func", None) for module in modules]
    reentrant = {getattr(function, "keywords", {}).get("use_reentrant") for function in functions if function}
    if reentrant != {False} or not any(parameter.requires_grad for parameter in model.parameters()):
        return
    for hooks in map(forward_hooks, modules):
        for key, hook in list(hooks.items()):
            if getattr(hook, "__name__", None) in _HOOKS:
                hooks[key] = functools.partial(_outside_graphs, hook)
