"""Makes a local graph callable: fused by Inductor, or op by op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard.lowering import LocalGraph
from fxshard.passes import in_place, overlap
from fxshard.torch_internals import CustomGraphPass, get_hash_for_files, inductor_compile, inductor_config

aten = torch.ops.aten
Compiled = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


class _WriteInPlace(CustomGraphPass):
    """Runs last, because Inductor's other passes take the graph to be functional."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        in_place.write_in_place(graph)

    def uuid(self) -> Any:
        return get_hash_for_files((in_place.__file__, overlap.__file__))


def inductor_settings(local: LocalGraph) -> dict[str, Any]:
    return {
        # Ranks compile different graphs, and all must keep collectives and random draws in the order given.
        "reorder_for_locality": False,
        "reorder_for_peak_memory": not local.is_random,
        "fallback_random": True,
        # It would give results strides of its own choosing.
        "comprehensive_padding": False,
        "post_grad_custom_post_pass": _WriteInPlace(),
    }


def compile_local(local: LocalGraph, fuse: bool) -> Compiled:
    module = local.module
    if fuse:
        with inductor_config.patch(inductor_settings(local)), torch.no_grad():
            return inductor_compile(module, local.inputs, local.mode)
    in_place.write_in_place(module.graph)
    for node in module.graph.nodes:
        # A real kernel's result does not always have the strides of its fake one.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    return lambda inputs: module.forward(*inputs)
