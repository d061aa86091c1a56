"""transformers' endpoints for one model. A request that they would fail on, or partly ignore, is refused here."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import pydantic
from pydantic import Field, StrictBool, StrictInt, StrictStr
from transformers import PreTrainedTokenizerBase
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import BaseHandler, GenerationState

from fxshard.serving.engine import Engine

_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health")
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {  # Each with the values that ask for nothing.
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "echo"), (0,)),
    **dict.fromkeys(("stop", "logit_bias", "functions", "function_call", "audio", "generation_config"), ([], {})),
    **dict.fromkeys(("n", "best_of"), (1,)),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto",),
}
# A request must not set these, one of which is the template's own code.
_NOT_VARIABLES = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys()
_COLDEST = 1e-5  # Dividing by a lower temperature could overflow, and the likeliest token wins all the same.
_Count = Annotated[StrictInt, Field(gt=0)]


class _Settings(pydantic.BaseModel):
    model: StrictStr | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2, strict=True)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    seed: Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | None = None
    stream: StrictBool | None = None
    stream_options: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Text(pydantic.BaseModel):
    type: Annotated[StrictStr, Field(pattern="^text$")]
    text: StrictStr


class _Message(pydantic.BaseModel):
    role: StrictStr
    content: StrictStr | list[_Text] | None = None


class _Chat(_Settings):
    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None


class _Completion(_Settings):
    prompt: Annotated[StrictStr, Field(min_length=1)]
    suffix: StrictStr | None = None


class _Checked(BaseHandler):
    """The library answers a `ValueError` with the status 400."""

    schema: type[_Settings]

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request(body)
        try:
            settings = self.schema.model_validate(body)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}.") from None
        for name, harmless in _UNSUPPORTED.items():
            if body.get(name) is not None and body[name] not in harmless:
                raise ValueError(f"{name}: continuous batching does not support this. Leave it out.")
        for name in _NOT_VARIABLES & (settings.chat_template_kwargs or {}).keys():
            raise ValueError(f"chat_template_kwargs: {name!r} is not a variable of the template. Leave it out.")

    async def run_in_thread(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Tokenizes. Whatever a template or a tokenizer raises is about this request."""
        try:
            return await super().run_in_thread(function, *args, **kwargs)
        except Exception as error:
            raise ValueError(f"The prompt cannot be made into tokens: {error!a}"[:500]) from None

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> dict[str, Any]:
        settings = super()._build_generation_kwargs(body, model_generation_config)
        if body.get("temperature") is not None:  # The library would ignore it for a model that is greedy by default.
            settings["do_sample"] = body["temperature"] > _COLDEST
        return settings

    def _log_request(self, request_id: str, engine: Any, inputs: Any, settings: Any, stream: bool, body: Any) -> None:  # type: ignore[override]
        """Also fits the answer into the context. Only here does the library pass both the prompt and the settings."""
        prompt, limit = len(inputs["input_ids"]), engine.requests_queue.max_length
        asked = body.get("max_completion_tokens") or body.get("max_tokens")
        if not prompt or prompt + (asked or 1) > limit:
            raise ValueError(
                f"The prompt has {prompt} tokens and asks for {asked or 'at least 1'} more, but a request may have "
                f"2 to {limit} in all. Shorten the prompt, or lower max_tokens."
            )
        settings["max_new_tokens"] = min(settings["max_new_tokens"], limit - prompt)


class _ChatHandler(_Checked, ChatCompletionHandler):
    schema = _Chat


class _CompletionHandler(_Checked, CompletionHandler):
    schema = _Completion


def application(name: str, engine: Engine) -> Any:
    """Returns the ASGI application. It has no route that loads or unloads a model."""
    state = GenerationState(continuous_batching=True, max_model_len=engine.max_length)
    models = ModelManager(ModelLoader(), state, force_model=name, engine_connection=(engine, engine.results, 0))
    unused: Any = None
    app = build_server(models, _ChatHandler(models, state), _CompletionHandler(models, state), unused, unused, unused)
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) in _PATHS]
    return app
