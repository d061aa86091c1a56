"""Picks the next tokens from logits that are split along the vocabulary, as one process would from whole ones.

`torch.multinomial` takes the token with the highest ratio of its probability to an exponential draw. So with the same
draws on all ranks, only each rank's best candidate has to travel. The thresholds of top-k and top-p take a few more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import CLASSIC_TO_CB_PROCESSORS_MAP

from fxshard.distributed.generators import default_generator
from fxshard.distributed.world import World
from fxshard.integrations.models import plain

_SETTINGS = {  # In the order in which the library applies them.
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
}
_NAMES = _SETTINGS | {CLASSIC_TO_CB_PROCESSORS_MAP[kind]: name for kind, name in _SETTINGS.items()}
_CANDIDATES, _GROWTH = 64, 8


class Sampler:
    def __init__(self, processors: Any, do_sample: bool, wants_logprobs: bool, world: World) -> None:
        """`processors` are the library's `ContinuousBatchingLogitsProcessorList`."""
        self._processors, self._wants_logprobs = processors, wants_logprobs
        processors.supported_keys["do_sample"] = bool  # Each request may choose.
        self._world, self._generator = world, torch.Generator(world.device)
        listed = processors.logits_processor
        names = [_NAMES.get(type(each)) for each in listed]
        self._is_known = names == [name for name in _SETTINGS.values() if name in names] and all(
            getattr(each, "min_tokens_to_keep", 1) == 1 and getattr(each, "filter_value", -math.inf) == -math.inf
            for each in listed
        )
        self._defaults: dict[str, Any] = {"do_sample": do_sample, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
        self._defaults |= {name: getattr(each, name) for name, each in zip(names, listed, strict=True) if name}

    def __call__(
        self, logits: torch.Tensor, likeliest: torch.Tensor, requests: Sequence[Any], last_tokens: Sequence[int]
    ) -> tuple[list[int], list[float] | None]:
        """Returns a token for each request that predicts one, and their log-probabilities if those are wanted.

        The library draws for one row for each of the `requests`, with those that predict first.
        """
        given = [each.state.logit_processor_kwargs for each in requests if each.has_new_token]
        settings = {name: [each.get(name, usual) for each in given] for name, usual in self._defaults.items()}
        draws = settings.pop("do_sample")
        is_drawn = any(draws) if given else self._defaults["do_sample"]
        noise = self._noise(len(requests), logits.shape[1])[: len(given)] if is_drawn else None
        if not given or (self._is_known and noise is None and not self._wants_logprobs):
            return plain(likeliest).tolist()[: len(given)], [] if self._wants_logprobs else None
        logits = logits[: len(given)]
        scores = _filtered(logits, **settings) if self._is_known else self._processed(logits, requests, last_tokens)
        if noise is not None and not all(draws):
            noise = torch.where(_column(draws, noise.device), noise, 1.0)
        tokens = plain((scores if noise is None else scores - noise.log()).argmax(-1))
        if not self._wants_logprobs:
            return tokens.tolist(), None
        return tokens.tolist(), plain(scores.gather(1, tokens[:, None])[:, 0] - scores.logsumexp(-1)).tolist()

    def _noise(self, rows: int, classes: int) -> torch.Tensor:
        """Draws from the first rank's generator, by way of a copy that no other thread can touch."""
        default = default_generator(self._world.device_type, self._world)
        self._generator.set_state(self._world.from_first_on_host(default.get_state()))
        noise = torch.empty(rows, classes, dtype=torch.float32, device=self._world.device)
        noise.exponential_(generator=self._generator)
        default.set_state(self._generator.get_state())
        return noise

    def _processed(self, logits: torch.Tensor, requests: Sequence[Any], last_tokens: Sequence[int]) -> torch.Tensor:
        """Runs any other processors as the library does, on gathered logits."""
        arguments = torch.zeros(self._processors.tensors_required, len(logits), dtype=torch.int32, device=logits.device)
        self._processors.prepare_tensor_args(requests, arguments)
        return self._processors(torch.tensor(last_tokens, device=logits.device), plain(logits), arguments)


def _column(numbers: Sequence[float], device: torch.device) -> torch.Tensor:
    column = torch.tensor(numbers, device="cpu")[:, None]
    return column if device.type == "cpu" else column.pin_memory().to(device, non_blocking=True)


def _filtered(
    logits: torch.Tensor, temperature: Sequence[float], top_k: Sequence[int], top_p: Sequence[float]
) -> torch.Tensor:
    """Applies each row's settings. A `top_k` of 0 keeps all tokens."""
    classes, device = logits.shape[1], logits.device
    scores = logits / _column(temperature, device)
    limits = [k if 0 < k < classes else 0 for k in top_k]
    open_ended = [not k and p < 1 for k, p in zip(limits, top_p, strict=True)]
    if not any(limits) and not any(open_ended):
        return scores
    ks, ps = _column(limits, device), _column(top_p, device)
    count = min(max(*limits, _CANDIDATES * any(open_ended)), classes)
    while True:
        best = plain(scores.topk(count).values)
        lowest = torch.where(ks > 0, best.gather(1, (ks - 1).clamp(min=0)), -math.inf)
        if min(top_p) >= 1:
            break
        total = plain(scores.masked_fill(scores < lowest, -math.inf).logsumexp(-1, keepdim=True))
        mass = (best - total).exp().cumsum(-1)
        reached = best.gather(1, (mass < ps).sum(-1, keepdim=True).clamp(max=count - 1))
        lowest = torch.where(ps < 1, torch.maximum(lowest, reached), lowest)
        if count == classes or not any(open_ended) or not ((ks == 0) & (ps < 1) & (mass[:, -1:] < ps)).any():
            break
        count = min(count * _GROWTH, classes)
    return scores.masked_fill(scores < lowest, -math.inf)
