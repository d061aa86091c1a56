"""Takes `DTensor`s as sharded tensors over the same memory, so their placements are pins and they keep training."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fxshard._torch.compiling import hooks_removed, parameters_replaced
from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.tensors import has_dtensor_calls
from fxshard.errors import UsageError
from fxshard.tensor.marking import as_dtensor, from_dtensor

_PARALLEL_STYLES = "torch.distributed.tensor"


def has_dtensors(model: torch.nn.Module) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in (*model.parameters(), *model.buffers()))


@contextlib.contextmanager
def as_one_device_program(model: torch.nn.Module) -> Iterator[None]:
    """Takes the hooks of `parallelize_module` out for one call, as they would hand the model each rank's own part."""
    with hooks_removed(model, _PARALLEL_STYLES), parameters_replaced(model, DTensor, from_dtensor):
        yield


def taking_dtensors(module: torch.fx.GraphModule, graph: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """Wraps `graph` so that it takes and returns `DTensor`s wherever Dynamo has traced them."""
    inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    if not any(isinstance(example, DTensor) for example in inputs):
        return graph
    examples = [getattr(node, "meta", {}).get("example_value") for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
    specs = [(e.device_mesh, e.placements) if isinstance(e, DTensor) else None for e in examples]
    has_local_code = has_dtensor_calls(module)

    @without_dynamo
    def call(*args: Any) -> list[Any]:
        if has_local_code:
            raise UsageError(
                "compiled code calls to_local(), from_local() or redistribute() on a DTensor, or runs the hooks of "
                "parallelize_module. Compile the model itself, and use fxshard.mark_sharding or fxshard.local_map."
            )
        converted = [from_dtensor(arg) if isinstance(arg, DTensor) else arg for arg in args]
        originals = dict(zip(map(id, converted), args, strict=True))
        pairs = zip(graph(*converted), specs, strict=True)
        return [originals[id(r)] if id(r) in originals else as_dtensor(r, *spec) if spec else r for r, spec in pairs]

    return call
