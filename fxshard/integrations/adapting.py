"""Makes other libraries' ways to save, generate and count work on sharded models. None has a hook for that.

A function is wrapped once its library is in use and fxshard has been given something. Other models notice nothing.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import safetensors.torch  # noqa: F401  A script may import it only when it saves.
import torch

from fxshard._torch.subclasses import with_parts
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.errors import ShardingError
from fxshard.hooks.patching import wrap
from fxshard.integrations import offloaded_cache, quantized
from fxshard.integrations.checkpoints import adapter_weights, whole_state_dict
from fxshard.integrations.generation import generate, init_continuous_batching
from fxshard.integrations.metrics import sync_unless_alike
from fxshard.integrations.models import attribute_replaced
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import map_leaves
from fxshard.job import per_job
from fxshard.tensor.saving import check_before_saving, gathered_to_save, sharded_among


def _state_to_save(model: torch.nn.Module, given: dict[str, Any] | None) -> dict[str, Any] | None:
    """Returns the state dict to gather, or None if nothing in it is sharded."""
    if given is not None or sharded_among(dict(with_parts([*model.named_parameters(), *model.named_buffers()]))):
        state = model.state_dict() if given is None else given
        if sharded_among(state):
            return state
    check_before_saving([])
    return None


def _save_model(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    if (state := _state_to_save(model, call.arguments.get("state_dict"))) is not None:
        writes = call.arguments.get("is_main_process", True)
        if hasattr(model, "should_save_on_this_rank"):
            writes = model.should_save_on_this_rank(writes)
        whole = call.arguments["state_dict"] = gathered_to_save(state, state, is_kept=writes)
        with attribute_replaced(model, "state_dict", lambda *_, **__: dict(whole)):  # A quantizer asks for it anew.
            return original(*call.args, **call.kwargs)
    return original(*call.args, **call.kwargs)


def _save_adapters(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if (state := _state_to_save(model, kwargs.get("state_dict"))) is not None:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        embeddings = call.arguments.get("save_embedding_layers", "auto")
        stores = set(map(store_of, adapter_weights(model, state, embeddings)))
        names = [name for name, value in state.items() if isinstance(value, Wrapper) and store_of(value) in stores]
        kwargs["state_dict"] = gathered_to_save(state, names)
    return original(model, *args, **kwargs)


def _save_own_state(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Saves a model through a method that takes no state dict."""
    with contextlib.nullcontext() if _state_to_save(model, None) is None else whole_state_dict(model, is_kept=True):
        return original(model, *args, **kwargs)


def _flatten_tensors(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathers sharded tensors for safetensors, all of whose ways to save come here before they open a file."""
    if isinstance(tensors, dict) and any(isinstance(value, Wrapper) for value in tensors.values()):
        tensors = gathered_to_save(tensors, tensors)
    else:
        check_before_saving([])
    return original(tensors, *args, **kwargs)


def _find_tied_names(original: Callable[..., Any], state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Finds tied tensors for safetensors, which goes by addresses. Untouched memory stands in for sharded tensors."""
    memory_of = functools.cache(lambda store: store.geometry.empty("cpu"))

    def stand_in(tensor: Wrapper) -> torch.Tensor:
        shape, strides, offset, dtype = Geometry.of(tensor)
        return torch.empty(0, dtype=dtype).set_(memory_of(store_of(tensor)).untyped_storage(), offset, shape, strides)

    return original(map_leaves(Wrapper, stand_in, state), *args, **kwargs)


def _refuse_script(original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Refuses to save TorchScript with sharded weights, whose memory its C++ code would read, and crash."""
    if any(isinstance(tensor, Wrapper) for tensor in (*module.parameters(), *module.buffers())):
        raise ShardingError(
            "torch.jit cannot save a model with sharded weights. Load fxshard.full_state_dict(model) into a new "
            "model, and trace or script that."
        )
    return original(module, *args, **kwargs)


def _name_array_library(original: Callable[..., Any], cls: type) -> Any:
    """Tells opt_einsum that sharded tensors are torch's. It goes by the package that defines a tensor's class."""
    return "torch" if issubclass(cls, Wrapper) else original(cls)


# By module, class and function. The class is empty for a module's own function.
_WRAPPERS: dict[tuple[str, str, str], Any] = {
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"): _save_model,
    ("transformers.generation.utils", "GenerationMixin", "generate"): generate,
    ("transformers.generation.utils", "GenerationMixin", "init_continuous_batching"): init_continuous_batching,
    ("transformers.cache_utils", "Cache", "update"): offloaded_cache.update,
    ("transformers.cache_utils", "CacheLayerMixin", "offload"): offloaded_cache.offload,
    ("transformers.cache_utils", "CacheLayerMixin", "prefetch"): offloaded_cache.prefetch,
    ("transformers.modeling_utils", "ModuleUtilsMixin", "num_parameters"): quantized.count_parameters,
    ("peft.peft_model", "PeftModel", "get_nb_trainable_parameters"): quantized.count_with_adapters,
    ("peft.peft_model", "PeftModel", "save_pretrained"): _save_adapters,
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained"): _save_own_state,
    ("safetensors.torch", "", "_flatten"): _flatten_tensors,
    ("safetensors.torch", "", "_flatten_as_ptr"): _flatten_tensors,
    ("safetensors.torch", "", "_remove_duplicate_names"): _find_tied_names,
    ("torch.jit._script", "ScriptModule", "save"): _refuse_script,
    ("torch.jit._script", "ScriptModule", "save_to_buffer"): _refuse_script,
    ("torch.jit._script", "RecursiveScriptModule", "save"): _refuse_script,
    ("torch.jit._script", "RecursiveScriptModule", "save_to_buffer"): _refuse_script,
    ("opt_einsum.contract", "", "_infer_backend_class_cached"): _name_array_library,
    ("torchmetrics.metric", "Metric", "sync"): sync_unless_alike,
}


_wrap_once = per_job(wrap)


def adapt_libraries() -> None:
    """Wraps the functions of those libraries that have been imported."""
    for (module, cls, name), wrapper in _WRAPPERS.items():
        owner = getattr(sys.modules.get(module), cls, None) if cls else sys.modules.get(module)
        if hasattr(owner, name):
            _wrap_once(owner, name, wrapper)
