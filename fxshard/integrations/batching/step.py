"""One compiled graph that serves every mix of prefill and decoding, and the tensors of the cache that it writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type

from fxshard._torch.compiling import call_module, mark_dynamic
from fxshard.checks.ledger import new_identity
from fxshard.distributed.storage import LocalShard
from fxshard.distributed.world import World
from fxshard.errors import UsageError
from fxshard.integrations.batching.attention import Layer, ProbeCache, StepCache, kernel_offered, mask_of
from fxshard.integrations.batching.inputs import Inputs, Padding, inputs_of
from fxshard.integrations.models import compiled_call
from fxshard.ir.geometry import Geometry
from fxshard.layout import Layout
from fxshard.layout.spec import marked_layout
from fxshard.runtime.dynamic import FOR_ALL_SIZES
from fxshard.tensor.sharded import wrapped

Caches = dict[int, tuple[torch.Tensor, ...]]  # Each layer's keys and values, as (slot, head, width).
_PLANNED_TOKENS, _PLANNED_SLOTS = 8, 256  # The plan is for decoding, where a collective's latency counts most.
_LEAST_ENTRIES = {"cpu": 1 << 13, "cuda": 1 << 17}  # The kernel reads only those in use.


def _logits(model: Any, inputs: Inputs, kinds: Sequence[str], cache_for: Any) -> tuple[torch.Tensor, Any]:
    masks = [mask_of(each, model.dtype) for each in inputs.places]
    cache, keeps = cache_for(inputs.places, masks), {"logits_to_keep": inputs.last}
    takes_last = model._supports_logits_to_keep()
    logits = call_module(
        model,
        input_ids=inputs.ids[None],
        position_ids=inputs.positions[None],
        attention_mask=masks[0] if len(kinds) == 1 else dict(zip(kinds, masks, strict=True)),
        cache=cache,
        use_cache=False,
        is_causal=False,
        **(keeps if takes_last else {}),
    ).logits[0]
    return (logits if takes_last else logits[inputs.last]).float(), cache


def _step(
    model: Any, inputs: Inputs, caches: Caches, layers: Mapping[int, Layer], kinds: Sequence[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    by_tokens = [inputs.ids, inputs.positions, *(each for at in inputs.places for each in (at.slots, at.spans))]
    for first, *others in (by_tokens, [tensor for pair in caches.values() for tensor in pair]):
        for other in others:
            if other.shape[0] != first.shape[0]:  # Tracing this also tells Dynamo which of its symbols are one.
                raise ValueError(f"a step got the shapes {first.shape} and {other.shape}, whose first sizes differ")
    logits, cache = _logits(model, inputs, kinds, lambda *both: StepCache(layers, caches, *both))
    cache.finish()
    return logits, logits.argmax(-1)


class _Steps(dict[str, "Step"]):
    """They refer to their model, which therefore holds them. A copy or a pickle of it starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class Step:
    """Of one model. It outlives a manager, so that generating between training steps compiles once."""

    def __init__(self, model: Any, options: Mapping[str, Any], world: World) -> None:
        """Compiles the step, which gives the weights their layouts. Every rank must call this together."""
        self.world, self._model = world, model
        self._axis = next((name for name in reversed(world.mesh.names) if name != options.get("pipeline")), None)
        of_kinds = group_layers_by_attn_type(model.config.get_text_config())
        self._kinds = list(of_kinds)
        self.layers = self._probe(model, {i: kind for kind, indices in enumerate(of_kinds.values()) for i in indices})
        has_kernel = all(layer.query_heads for layer in self.layers.values())
        least = _LEAST_ENTRIES.get(world.device_type, 1) if has_kernel else _PLANNED_TOKENS
        self.padding = Padding(1 if world.device_type == "cuda" else 4, least)
        self._compiled = compiled_call(model, options, _step)
        inputs, caches = self._padding_alone(self.padding, _PLANNED_TOKENS), self.new_caches(_PLANNED_SLOTS)
        self(inputs, caches)

    @staticmethod
    def of(model: Any, options: Mapping[str, Any], world: World) -> Step:
        key = repr((options, model.config.get_text_config()._attn_implementation, model.dtype, id(world)))
        steps = vars(model)["_fxshard_steps"] = _Steps(vars(model).get("_fxshard_steps", {}))
        if key not in steps:
            steps[key] = Step(model, options, world)
        return steps[key]

    def __call__(self, inputs: Inputs, caches: Caches) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits, and the likeliest token for each row of them. Rows that pad come last."""
        with self._running():
            return self._compiled(inputs.map(self._on_device), caches, self.layers, self._kinds)

    def bytes_per_slot(self) -> int:
        """Returns what one token takes in the cache of the fullest rank."""
        return sum(
            layout.largest_numel * layer.dtype.itemsize
            for layer in self.layers.values()
            for layout in self._layouts(layer, 1)
        )

    def new_caches(self, slots: int) -> Caches:
        with torch.inference_mode(False):
            return {
                index: tuple(self._zeros(layout, layer.dtype) for layout in self._layouts(layer, slots))
                for index, layer in self.layers.items()
            }

    def _layouts(self, layer: Layer, slots: int) -> Iterator[Layout]:
        """Splits by heads. Each is repeated until all ranks have one, as far as its query heads can be shared out."""
        mesh = self.world.mesh
        ranks = mesh.shape[mesh.names.index(self._axis)] if self._axis else 1
        for heads, width in layer.shapes:
            group = max(layer.query_heads // heads, 1)
            repeats = next((n for n in range(1, group) if not group % n and n * heads >= ranks), group)
            is_split = ranks > 1 and repeats * heads > 1
            spec = (None, self._axis if is_split else None, None)
            yield marked_layout(spec, (slots, repeats * heads, width), mesh, "the paged cache")

    def _zeros(self, layout: Layout, dtype: torch.dtype) -> torch.Tensor:
        local = torch.zeros(layout.local_shape(self.world.rank.coordinate), dtype=dtype, device=self.world.device)
        strides = Geometry.dense(layout.shape, dtype).strides
        tensor = wrapped(LocalShard(local, layout), strides, self.world, new_identity(self.world))
        mark_dynamic(tensor, 0, has_static_address=True)
        return tensor

    def _probe(self, model: Any, kinds: Mapping[int, int]) -> dict[int, Layer]:
        inputs = self._padding_alone(Padding(1, 1), 2).map(self._on_device)
        with self._running(), torch.compiler.set_stance("force_eager"):
            layers = _logits(model, inputs, self._kinds, lambda *both: ProbeCache(kinds, *both))[1].layers()
        if missing := sorted(kinds.keys() - layers.keys()):
            raise UsageError(
                f"continuous batching: layer {missing[0]} of {type(model).__name__} keeps no keys and values in the "
                "library's paged cache. Use generate()."
            )
        return layers

    def _padding_alone(self, padding: Padding, tokens: int) -> Inputs:
        return inputs_of([], self._kinds, padding._replace(least_tokens=tokens))

    def _on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.world.device_type != "cpu":
            tensor = tensor.pin_memory().to(self.world.device, non_blocking=True)
        mark_dynamic(tensor, 0)
        return tensor

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token, implementation = FOR_ALL_SIZES.set(True), self._model.config.get_text_config()._attn_implementation
        try:
            with torch.inference_mode(False), torch.no_grad(), kernel_offered(implementation):
                yield
        finally:
            FOR_ALL_SIZES.reset(token)
