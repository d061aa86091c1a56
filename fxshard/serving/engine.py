"""Loads the model, and runs it behind transformers' runner. Every rank has one, and the first rank's gets requests."""

from __future__ import annotations

import contextlib
import queue
from typing import Any

import torch
import transformers
from transformers.cli.serving.utils import CBGenerateRunner

from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.weights import materialize

_PAGE_TOKENS = 32
_STEP_TOKENS = {"cpu": 256, "cuda": 2048}  # A longer prompt takes several steps, so that other answers keep coming.


def load(name: str, dtype: torch.dtype | None, max_length: int | None, world: World) -> Any:
    """Returns the model, of which no rank has held more than its share. Every rank must call this together."""
    model, _ = world.together("loading the model", lambda: _empty_model(name, dtype, max_length))
    materialize(model, name, device=world.device).eval().requires_grad_(False)
    model.compile(backend="fxshard")
    return model


def _empty_model(name: str, dtype: torch.dtype | None, max_length: int | None) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        transformers.AutoTokenizer.from_pretrained(name)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or config.dtype or torch.float32)
    except (OSError, ValueError) as error:
        remedy = "Name the folder or the hub name of a causal language model with a tokenizer."
        raise UsageError(f"serve: cannot load {name!r}: {str(error).splitlines()[0]} {remedy}") from error
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    if max_length and context and max_length > context:
        raise UsageError(f"serve: --max-length is {max_length}, but {name!r} takes at most {context} tokens. Lower it.")
    with contextlib.suppress(OSError):  # Without such a file, the one made from its config serves.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model


class Engine(CBGenerateRunner):
    def __init__(self, model: Any, max_length: int | None, max_requests: int, cache_tokens: int | None) -> None:
        """Compiles the model, and starts the batching loop. Every rank must call this together."""
        self.results: queue.Queue[tuple[Any, ...]] = queue.Queue()
        settings = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=cache_tokens and -(-cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=_STEP_TOKENS.get(model.device.type, _STEP_TOKENS["cuda"]),
            max_requests_per_batch=max_requests,
            disable_nccl_graph_mixing=False,
        )
        # The library lets a request choose only those settings that the model's config has. Each request gives all.
        model.generation_config.update(do_sample=True, temperature=0.5, top_k=1, top_p=0.5, num_return_sequences=1)
        context = max_length or getattr(model.config.get_text_config(), "max_position_embeddings", None)
        super().__init__(model, None, lambda *message: self.results.put(message), settings, context)
        cache = self.manager.batch_processor.cache  # type: ignore[union-attr]
        self.cache_tokens, self._classes = cache.max_single_request_tokens, model.config.get_text_config().vocab_size
        self.max_length: int = context if context and cache.can_hold_request(context) else self.cache_tokens

    def put(self, message: tuple[Any, ...]) -> None:
        """Takes a message from the server, for which this stands in for a queue to another process."""
        method, request_id, *arguments = message
        try:
            getattr(self, method)(request_id, *arguments)
        except Exception as error:
            self.active_requests.pop(request_id, None)
            self.results.put(([], [], [(request_id, error)]))

    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in generation_kwargs.items() if value is not None}
        draws = bool(given.get("do_sample")) and given.get("temperature") != 0
        sampling = given if draws else {}
        return {
            "max_new_tokens": given["max_new_tokens"],
            "eos_token_id": given.get("eos_token_id"),
            "do_sample": draws,
            "temperature": float(sampling.get("temperature", 1)),
            "top_k": int(sampling.get("top_k") or self._classes),
            "top_p": float(sampling.get("top_p", 1)),
        }
