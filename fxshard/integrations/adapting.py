"""Makes `save_pretrained` and `generate` work on sharded models. Neither library has a hook for that.

A method is wrapped once its library is in use and fxshard has been given something. Other models notice nothing.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from fxshard.integrations.checkpoints import adapter_weights
from fxshard.integrations.generation import generate
from fxshard.tensor.saving import gathered_to_save
from fxshard.tensor.storage import Wrapper, store_of

_ADAPTED: set[tuple[str, str, str]] = set()


def _state_to_save(model: torch.nn.Module, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """None if nothing in it is sharded."""
    if given is None and not any(isinstance(t, Wrapper) for t in (*model.parameters(), *model.buffers())):
        return None
    state = model.state_dict() if given is None else given
    return state if any(isinstance(value, Wrapper) for value in state.values()) else None


def _save_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    if (state := _state_to_save(model, call.arguments.get("state_dict"))) is not None:
        writes = call.arguments.get("is_main_process", True)
        if hasattr(model, "should_save_on_this_rank"):
            writes = model.should_save_on_this_rank(writes)
        call.arguments["state_dict"] = gathered_to_save(state, state, is_kept=writes)
    return original(*call.args, **call.kwargs)


def _save_adapters(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (state := _state_to_save(model, kwargs.get("state_dict"))) is not None:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        embeddings = call.arguments.get("save_embedding_layers", "auto")
        stores = set(map(store_of, adapter_weights(model, state, embeddings)))
        names = [name for name, value in state.items() if isinstance(value, Wrapper) and store_of(value) in stores]
        kwargs["state_dict"] = gathered_to_save(state, names)
    return original(model, *args, **kwargs)


_WRAPPERS: dict[tuple[str, str, str], Callable[..., Any]] = {
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_model,
    ("transformers.generation.utils", "GenerationMixin", "generate"): generate,
    ("peft.peft_model", "PeftModel", "save_pretrained"): _save_adapters,
}


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def adapt_libraries() -> None:
    for key, wrapper in _WRAPPERS.items():
        module, name, method = key
        if key not in _ADAPTED and (cls := getattr(sys.modules.get(module), name, None)) is not None:
            _ADAPTED.add(key)
            setattr(cls, method, _wrapped(getattr(cls, method), wrapper))
