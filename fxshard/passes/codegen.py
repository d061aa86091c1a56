"""Makes a local graph callable: fused by Inductor, or op by op."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fxshard.lowering import LocalGraph
from fxshard.options import Options
from fxshard.passes import in_place, overlap
from fxshard.torch_internals import (
    CustomGraphPass,
    collectives,
    cuda_graph_settings,
    get_hash_for_files,
    inductor_compile,
    inductor_config,
    tree_leaves,
)

aten = torch.ops.aten
Compiled = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class _WriteInPlace(CustomGraphPass):
    """Runs last, because Inductor's other passes take the graph to be functional."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        in_place.write_in_place(graph)

    def uuid(self) -> Any:
        return get_hash_for_files((in_place.__file__, overlap.__file__))


def inductor_settings(local: LocalGraph, mode: str) -> dict[str, Any]:
    has_collectives = bool(local.module.graph.find_nodes(op="call_function", target=collectives.wait_tensor.default))
    return {
        **torch._inductor.list_mode_options(mode),
        # The plan has ordered the collectives and the random draws, and all ranks must keep that order.
        "reorder_for_locality": False,
        "reorder_for_peak_memory": not (local.is_random or has_collectives),
        "fallback_random": True,
        # It would give results strides of its own choosing.
        "comprehensive_padding": False,
        "post_grad_custom_post_pass": _WriteInPlace(),
    }


def compile_halves(
    forward: LocalGraph, backward: LocalGraph | None, options: Options, static: Collection[int]
) -> tuple[Compiled, Compiled | None]:
    """`static` are the inputs of forward that keep their address from call to call, which CUDA graphs need not copy."""
    settings: list[dict[str, Any]] = [{}, {}]
    if options.fuse and inductor_settings(forward, options.mode).get(
        "triton.cudagraphs", inductor_config.triton.cudagraphs
    ):
        graph, shared = forward.module.graph, cuda_graph_settings(True) | {"is_inference": backward is None}
        fixed = {node for at, node in enumerate(graph.find_nodes(op="placeholder")) if at in static}
        saved = tree_leaves(graph.output_node().args)[forward.results :]
        settings[0] = shared | {"static_input_idxs": sorted(static)}
        settings[1] = shared | {
            "static_input_idxs": [at for at, n in enumerate(saved) if n in fixed],
            "is_backward": True,
        }
    first = compile_local(forward, options.fuse, options.mode, **settings[0])
    return first, None if backward is None else compile_local(backward, options.fuse, options.mode, **settings[1])


def compile_local(local: LocalGraph, fuse: bool, mode: str = "default", **settings: Any) -> Compiled:
    module = local.module
    if fuse:
        with inductor_config.patch(inductor_settings(local, mode)), torch.no_grad():
            return inductor_compile(module, local.inputs, local.mode, **settings)
    in_place.write_in_place(module.graph)
    for node in module.graph.nodes:
        # A real kernel's result does not always have the strides of its fake one.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return lambda inputs: module.forward(*inputs)
