"""What a model's attention layers meet in a step: a cache that they update, and a function that attends.

The cache hands a layer its keys and values gathered, with a mask, as the library's does. A layer that passes all three
on untouched gets the paged kernel in their place. Nothing then reads them, so the graph drops them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fxshard.errors import UsageError
from fxshard.integrations.batching.inputs import Places
from fxshard.kernels.paged_attention import gathered, is_visible, paged_attention_op

_BEYOND_KERNEL = ("softcap", "position_bias", "s_aux", "dropout", "output_attentions")
_UPDATE = "fxshard_update"  # A layer hands its keyword arguments to the cache, and then to the attention function.


def mask_of(places: Places, dtype: torch.dtype) -> torch.Tensor:
    entries = torch.arange(places.rows.shape[0], device=places.rows.device)
    return torch.where(is_visible(places.spans, entries), 0.0, torch.finfo(dtype).min).to(dtype)[None, None]


@dataclasses.dataclass(frozen=True)
class Layer:
    """What one layer keeps for each token."""

    kind: int  # The position of its type of attention among the model's.
    shapes: tuple[tuple[int, int], ...]  # The heads and the width, of keys and of values.
    dtype: torch.dtype
    query_heads: int = 0  # If the kernel serves it.


class _Update:
    """One layer's new keys and values, and all that it attends to."""

    def __init__(
        self, new: Sequence[torch.Tensor], cached: Sequence[torch.Tensor], places: Places, mask: torch.Tensor
    ) -> None:
        self.places, self.mask, self.cached, self.is_written = places, mask, cached, False
        by_tokens, repeats = [states[0].transpose(0, 1) for states in new], cached[0].shape[1] // new[0].shape[1]
        self.new = [states.repeat_interleave(repeats, 1) for states in by_tokens] if repeats > 1 else by_tokens
        self.states = [
            gathered(states, cache, places.rows)[:, ::repeats].transpose(0, 1)[None]
            for states, cache in zip(self.new, cached, strict=True)
        ]

    def suits_kernel(
        self, module: torch.nn.Module, key: torch.Tensor, value: torch.Tensor, mask: Any, kwargs: Mapping[str, Any]
    ) -> bool:
        is_untouched = key is self.states[0] and value is self.states[1] and mask is self.mask
        extras = [kwargs.get(name) for name in _BEYOND_KERNEL]
        is_plain = not any(isinstance(extra, torch.Tensor) or extra for extra in extras)
        # The library's eager attention reads the sinks from the module.
        return is_untouched and is_plain and not hasattr(module, "sinks") and not self.is_written

    def attend(self, query: torch.Tensor, scale: float) -> torch.Tensor:
        tensors = query[0].transpose(0, 1), *self.new, *self.cached, self.places.rows, self.places.spans
        return paged_attention_op(*tensors, scale)[None]

    def write(self) -> None:
        """Comes after the reads, since a sliding window's new tokens take the slots of old ones."""
        if not self.is_written:
            for states, cache in zip(self.new, self.cached, strict=True):
                cache[self.places.slots] = states
        self.is_written = True


class StepCache:
    """The cache as the model sees it for one step."""

    def __init__(
        self,
        layers: Mapping[int, Layer],
        tensors: Mapping[int, Sequence[torch.Tensor]],
        places: Sequence[Places],
        masks: Sequence[torch.Tensor],
    ) -> None:
        self.layers, self.tensors, self.places, self.masks = layers, tensors, places, masks
        self.updates: dict[int, _Update] = {}

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        kind = self.layers[layer_idx].kind
        update = _Update((key_states, value_states), self.tensors[layer_idx], self.places[kind], self.masks[kind])
        self.updates[layer_idx] = kwargs[_UPDATE] = update
        if not self.layers[layer_idx].query_heads:
            update.write()
        return update.states[0], update.states[1]

    def finish(self) -> None:
        for update in self.updates.values():
            update.write()


class _ProbedUpdate(_Update):
    query_heads = 0

    def attend(self, query: torch.Tensor, scale: float) -> torch.Tensor:
        self.query_heads = query.shape[1]
        return query.new_zeros(1, query.shape[2], query.shape[1], self.cached[1].shape[2])

    def write(self) -> None:
        self.is_written = True


class ProbeCache:
    """Finds out what each layer keeps, and whether the kernel serves it."""

    def __init__(self, kinds: Mapping[int, int], places: Sequence[Places], masks: Sequence[torch.Tensor]) -> None:
        self._kinds, self._places, self._masks = kinds, places, masks
        self._updates: dict[int, _ProbedUpdate] = {}

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx in self._updates:
            raise UsageError(f"continuous batching: layer {layer_idx} updates its cache twice. Use generate().")
        new, kind = (key_states, value_states), self._kinds[layer_idx]
        cached = [states[0].transpose(0, 1) for states in new]
        update = _ProbedUpdate(new, cached, self._places[kind], self._masks[kind])
        self._updates[layer_idx] = kwargs[_UPDATE] = update
        return update.states[0], update.states[1]

    def layers(self) -> dict[int, Layer]:
        return {
            index: Layer(
                self._kinds[index],
                tuple((states.shape[1], states.shape[2]) for states in update.cached),
                update.cached[0].dtype,
                update.query_heads,
            )
            for index, update in self._updates.items()
        }


@functools.cache
def _with_kernel(original: Callable[..., Any]) -> Callable[..., Any]:
    def attend(
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        update = kwargs.pop(_UPDATE, None)
        if update is None or args or not update.suits_kernel(module, key, value, attention_mask, kwargs):
            return original(module, query, key, value, attention_mask, *args, **kwargs)
        scale = kwargs.get("scaling")
        result = update.attend(query, query.shape[-1] ** -0.5 if scale is None else scale)
        update.write()
        return result, None

    return attend


@contextlib.contextmanager
def kernel_offered(implementation: str) -> Iterator[None]:
    """Overrides one of the library's attention functions within the context, through its own table."""
    original = ALL_ATTENTION_FUNCTIONS[implementation]
    ALL_ATTENTION_FUNCTIONS[implementation] = _with_kernel(original)
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[implementation]
        if ALL_ATTENTION_FUNCTIONS[implementation] is not original:
            ALL_ATTENTION_FUNCTIONS[implementation] = original
