"""Makes the offloaded caches of `transformers` keep each rank's part of the keys and values on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxshard._torch.dynamo import without_dynamo
from fxshard.distributed.storage import Wrapper
from fxshard.tensor.offloading import part_on


@without_dynamo
def _update_eagerly(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def update(original: Callable[..., Any], cache: Any, *args: Any, **kwargs: Any) -> Any:
    """Ends the graph at a cache that offloads. It copies on a stream of its own, which a plan would not keep to."""
    if cache.offloading:
        return _update_eagerly(original, cache, *args, **kwargs)
    return original(cache, *args, **kwargs)


def offload(original: Callable[..., None], layer: Any) -> None:
    if not (isinstance(layer.keys, Wrapper) and isinstance(layer.values, Wrapper)):
        original(layer)
    elif not layer.keys.is_cpu:
        layer.keys, layer.values = (part_on("cpu", each, non_blocking=True) for each in (layer.keys, layer.values))


def prefetch(original: Callable[..., None], layer: Any) -> None:
    if not (isinstance(layer.keys, Wrapper) and isinstance(layer.values, Wrapper)):
        original(layer)
    elif layer.keys.device != layer.device:
        layer.keys, layer.values = (part_on(layer.device, each, True) for each in (layer.keys, layer.values))
