"""transformers' `generate` on a compiled model: the same draws on every rank, and few graphs for all sizes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fxshard._torch.compiling import is_compiled_in_place, symbolic_sizes
from fxshard.distributed.generators import first_ranks_generators
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import World, world_for
from fxshard.errors import UsageError
from fxshard.integrations.models import attribute_replaced, plain
from fxshard.options import Options
from fxshard.runtime.calls import Calls, calls_of, compiled_around
from fxshard.runtime.dynamic import FOR_ALL_SIZES

_READ_ONLY_TOKENS = ("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria")


def generate(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    calls = _calls_for(model)
    if is_compiled_in_place(model) and model.config.is_encoder_decoder:
        _compile_encoder(model)
    config = kwargs.get("compile_config") or getattr(kwargs.get("generation_config"), "compile_config", None)
    asked = (getattr(config, "options", None) or {}) if getattr(config, "backend", None) == "fxshard" else None
    if (world := _world_of(model, calls.options if calls else asked)) is None:
        return original(model, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.enter_context(first_ranks_generators(world))
        stack.enter_context(_plain_logits(model))
        stack.enter_context(_stopped_by_first_rank(model, world))
        if calls is not None and config is None:
            # On a GPU the library would compile the model for Inductor.
            stack.enter_context(attribute_replaced(model, "get_compiled_call", lambda *_: model.__call__))
            stack.enter_context(symbolic_sizes())
            stack.callback(FOR_ALL_SIZES.reset, FOR_ALL_SIZES.set(True))
            stack.enter_context(_always_masked(model))
        return original(model, *args, **kwargs)


def init_continuous_batching(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Has the library make fxshard's manager, for a model that is compiled or sharded."""
    calls = _calls_for(model)
    if (world := _world_of(model, calls.options if calls else None)) is None:
        return original(model, *args, **kwargs)
    try:  # Only now, since it imports transformers.
        manager = importlib.import_module("fxshard.integrations.batching.manager").Manager
    except ImportError as error:
        raise UsageError(f"continuous batching needs transformers 5.27 or later ({error}). Upgrade it.") from error
    bound = functools.partialmethod(manager.__init__, options=calls.options if calls else {}, world=world)
    library = sys.modules[original.__module__]
    if isinstance(getattr(model, "_cached_continuous_batching_manager", None), library.ContinuousBatchingManager):
        return original(model, *args, **kwargs)
    with attribute_replaced(library, "ContinuousBatchingManager", type("Manager", (manager,), {"__init__": bound})):
        return original(model, *args, **kwargs)


def _calls_for(model: Any) -> Calls | None:
    if not is_compiled_in_place(model) and (outer := compiled_around(model)) is not None:
        model.compile(backend="fxshard", options=dict(outer.options))  # A wrapper such as PEFT's passes the call on.
    return next(filter(None, map(calls_of, model.modules())), None)


def _world_of(model: Any, options: Mapping[str, Any] | None) -> World | None:
    """Returns the ranks that run the model, or None if it is neither sharded nor compiled with `options`."""
    store = next((store_of(weight) for weight in model.parameters() if isinstance(weight, Wrapper)), None)
    if store is not None and not (store.is_provisional and options and options.get("mesh") is not None):
        return store.world
    return None if options is None else world_for(Options.parse(options).mesh, model.device)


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


def _stopped_by_first_rank(model: Any, world: World) -> contextlib.AbstractContextManager[None]:
    """Leaves to the first rank each stopping criterion that may read a clock, a queue or anything else of its own."""
    collect, library = model._get_stopping_criteria, sys.modules["transformers.generation.stopping_criteria"]
    alike = [getattr(library, name) for name in _READ_ONLY_TOKENS]

    def collecting(*args: Any, **kwargs: Any) -> Any:
        criteria = collect(*args, **kwargs)
        own = library.StoppingCriteriaList(each for each in criteria if type(each) not in alike)
        if world.mesh.size == 1 or not world.from_first_on_host(torch.tensor([bool(own)], device="cpu").byte()):
            return criteria

        def first_ranks(*args: Any, **kwargs: Any) -> torch.Tensor:
            return world.from_first(own(*args, **kwargs))

        for each in (each for each in own if hasattr(each, "eos_token_id")):
            vars(first_ranks)["eos_token_id"] = each.eos_token_id  # The library then pads the rows that have ended.
        return library.StoppingCriteriaList([*(each for each in criteria if type(each) in alike), first_ranks])

    return attribute_replaced(model, "_get_stopping_criteria", collecting)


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
