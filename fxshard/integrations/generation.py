"""transformers' `generate` on a compiled model: the same draws on every rank, and few graphs for all sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxshard._torch.compiling import is_compiled_in_place, symbolic_sizes
from fxshard.distributed.generators import first_ranks_generators
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import world_for
from fxshard.integrations.models import attribute_replaced, plain
from fxshard.options import Options
from fxshard.runtime.calls import calls_of, compiled_around
from fxshard.runtime.dynamic import FOR_ALL_SIZES


def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_compiled_in_place(model) and (outer := compiled_around(model)) is not None:
        model.compile(backend="fxshard", options=dict(outer.options))  # A wrapper such as PEFT's passes the call on.
    calls = next(filter(None, map(calls_of, model.modules())), None)
    if is_compiled_in_place(model) and model.config.is_encoder_decoder:
        _compile_encoder(model)
    config = kwargs.get("compile_config") or getattr(kwargs.get("generation_config"), "compile_config", None)
    sharded = next((parameter for parameter in model.parameters() if isinstance(parameter, Wrapper)), None)
    if calls is None and sharded is None and getattr(config, "backend", None) != "fxshard":
        return original(model, *args, **kwargs)
    options = Options.parse((calls.options if calls else getattr(config, "options", None)) or {})
    world = world_for(options.mesh, model.device) if sharded is None else store_of(sharded).world
    with contextlib.ExitStack() as stack:
        stack.enter_context(first_ranks_generators(world))
        stack.enter_context(_plain_logits(model))
        if calls is not None and config is None:
            # On a GPU the library would compile the model for Inductor.
            stack.enter_context(attribute_replaced(model, "get_compiled_call", lambda *_: model.__call__))
            stack.enter_context(symbolic_sizes())
            stack.callback(FOR_ALL_SIZES.reset, FOR_ALL_SIZES.set(True))
            stack.enter_context(_always_masked(model))
        return original(model, *args, **kwargs)


def _compile_encoder(model: Any) -> None:
    """The library calls the encoder by itself, once, and passes its result to each call of the model."""
    if (calls := calls_of(model)) is not None and not is_compiled_in_place(encoder := model.get_encoder()):
        encoder.compile(backend="fxshard", options=dict(calls.options))


def _plain_logits(model: Any) -> contextlib.AbstractContextManager[None]:
    """Gathers the logits once, where the library first sees them, since sampling needs whole rows."""
    update = model._update_model_kwargs_for_generation

    def gathering(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(outputs, "logits", None), Wrapper):
            outputs.logits = plain(outputs.logits)
        return update(outputs, *args, **kwargs)

    return attribute_replaced(model, "_update_model_kwargs_for_generation", gathering)


@contextlib.contextmanager
def _always_masked(model: Any) -> Iterator[None]:
    """Always passes an attention mask. The library omits one that hides nothing, which would double the graphs."""
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_mask(input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        is_only_text = kwargs.get("inputs_embeds") is None and not model.config.is_encoder_decoder
        if is_only_text and kwargs.get("attention_mask", False) is None and _is_all_so_far(input_ids, kwargs):
            kwargs["attention_mask"] = torch.ones_like(input_ids, memory_format=torch.contiguous_format)
        return prepare(input_ids, *args, **kwargs)

    with attribute_replaced(model, "prepare_inputs_for_generation", with_mask):
        yield


def _is_all_so_far(input_ids: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """Returns whether `input_ids` are all tokens so far. A cache may hold more, or be static and masked elsewhere."""
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if cache is None or cache.is_compileable:
        return False
    return cache.get_seq_length() + (kwargs.get("next_sequence_length") or input_ids.shape[1]) == input_ids.shape[1]
