"""Takes functional graphs from AOTAutograd, and stops it before it builds its runtime wrappers."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.fx.traceback
from torch.utils.checkpoint import CheckpointPolicy

from fxshard._torch.autograd import saved_hooks_paused, views_replayed_in_backward
from fxshard._torch.operators import OpOverload, TorchDispatchMode, schema
from fxshard._torch.tracing import aot_function, min_cut_rematerialization_partition, tracing_with
from fxshard.capture.convert import Halves, to_graph
from fxshard.capture.interpreter import TracedRun
from fxshard.capture.marks import connect_pins
from fxshard.capture.results import Result, rebuild_results, sort_results
from fxshard.capture.signature import Signature
from fxshard.capture.writes import written_tensors
from fxshard.errors import Uncapturable
from fxshard.ir.graph import Graph, map_leaves
from fxshard.ir.sizes import Sizes, Symbols, Template
from fxshard.layout import Layout
from fxshard.rules import decomposition_table

_PACKAGE = Path(__file__).parent.parent


@dataclass(frozen=True)
class Capture:
    graph: Graph
    results: tuple[Result, ...]
    leaves_grad_enabled: bool
    template: Template
    visible_bytes: tuple[Any, ...]  # Of each fresh output. These and the results may hold formulas.

    def results_of(
        self, results: Sequence[Result], args: Sequence[Any], roots: Sequence[torch.Tensor], outputs: Sequence[Any]
    ) -> list[Any]:
        """What the Dynamo graph returns. `results` are its own at this call's sizes."""
        returned = rebuild_results(self.graph, results, args, roots, outputs)
        torch.set_grad_enabled(self.leaves_grad_enabled)
        return returned


class _Traced(Exception):
    def __init__(self, halves: Halves) -> None:
        self.halves = halves


class _KeepStrides(TorchDispatchMode):
    """Makes every write a `copy_`, the one whose functional form keeps the strides of its destination.

    After any other, a later `view` could fail, or a later `reshape` copy, where it does not in eager.
    """

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_write = isinstance(func, OpOverload) and schema(func).is_mutable and torch.Tag.inplace_view not in func.tags
        if not is_write or func == torch.ops.aten.copy_.default:
            return func(*args, **kwargs)
        targets = {id(target): target for target in written_tensors(func, args, kwargs) if target.numel()}
        scratch = {key: target.clone() for key, target in targets.items()}
        args, kwargs = map_leaves(torch.Tensor, lambda tensor: scratch.get(id(tensor), tensor), (args, kwargs))
        result = func(*args, **kwargs)
        originals = {id(scratch[key]): target.copy_(scratch[key]) for key, target in targets.items()}
        return map_leaves(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _keep_inference(gm: torch.fx.GraphModule, example_inputs: Any) -> None:
    connect_pins(gm.graph)
    raise _Traced(Halves(gm, gm, None))


def _keep_training(joint: torch.fx.GraphModule, inputs: Any, **settings: Any) -> None:
    connect_pins(joint.graph)
    for node in joint.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "recompute" in node.meta:
            for kept in (node, *(node.users if isinstance(node.meta["val"], tuple) else ())):
                kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # A second draw would differ.
    # What backward saves or recomputes is decided here, on whole tensors, so it is the same on every rank.
    untouched = torch.fx.GraphModule(joint, _copy(joint.graph))
    raise _Traced(Halves(untouched, *min_cut_rematerialization_partition(joint, inputs, **settings)))


def _copy(graph: torch.fx.Graph) -> torch.fx.Graph:
    copy = torch.fx.Graph()
    copy.output(copy.graph_copy(graph, {})).meta.update(graph.output_node().meta)
    return copy


def _is_fxshards_fault(error: Exception) -> bool:
    """Otherwise it is one of torch's own limits. The frames that only pass the program's ops on are never to blame."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [Path(file).relative_to(_PACKAGE) for file in files if Path(file).is_relative_to(_PACKAGE)]
    is_raised_here = Path(files[-1]).is_relative_to(_PACKAGE) and not isinstance(error, RuntimeError)
    return is_raised_here or any(path.parts[0] in ("rules", "kernels") or path.name == "losses.py" for path in ours)


@saved_hooks_paused()  # Those of a `checkpoint` around the call must see only real tensors.
def capture(
    module: torch.fx.GraphModule,
    signature: Signature,
    resolve_mark: Callable[[int, tuple[int, ...]], Layout],
    hints: Sequence[int] = (),
) -> Capture:
    """Traces under the current grad mode and autocast state, which Dynamo's guards hold fixed.

    If `signature` has formulas, `hints` are the numbers for their symbols.
    """
    seen: dict[str, Any] = {}

    def pure(*inputs: Any) -> list[torch.Tensor]:
        roots, sizes = inputs[: len(signature.roots)], Sizes(inputs[len(signature.roots) :])
        run, histories = (
            TracedRun(module, Signature((), sizes.of(signature.arguments)), roots),
            [root.grad_fn for root in roots],
        )
        with torch.set_grad_enabled(torch.is_grad_enabled()), _KeepStrides():
            values = run.results()
            seen["grad_enabled"] = torch.is_grad_enabled()
        seen["unrecorded"] = {
            at for at, root in enumerate(roots) if root.requires_grad and root.grad_fn is histories[at]
        }
        found = sort_results(values, run, roots)
        seen.update(results=tuple(found.results), visible_bytes=found.visible_bytes)
        return found.fresh

    symbols = Symbols(hints)
    mode, symbolic = symbols.mode, symbols.of(signature)
    with mode:
        roots = [root.fake() for root in symbolic.roots]
    traced = aot_function(
        pure,
        fw_compiler=_keep_inference,
        partition_fn=_keep_training,
        decompositions=decomposition_table(),
        keep_inference_input_mutations=True,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(tracing_with(mode))
        stack.enter_context(torch.fx.traceback.preserve_node_meta())
        stack.enter_context(views_replayed_in_backward(True))
        try:
            traced(*roots, *symbols.numbers)
        except _Traced as done:
            halves = done.halves
        except Uncapturable:
            raise
        except Exception as error:  # The rehearsal has shown that the program itself is valid.
            if _is_fxshards_fault(error):
                raise
            raise Uncapturable(f"AOTAutograd cannot trace it: {str(error).strip().splitlines()[0][:200]}") from error
    visible = seen["visible_bytes"]
    graph, template = to_graph(halves, symbolic, visible, seen["unrecorded"], resolve_mark, symbols)
    if hints and symbols.are_all_fixed:
        raise Uncapturable("it needs to know its sizes")
    template.guards += symbols.guards()
    results, visible = symbols.formulas((seen["results"], tuple(visible)))
    return Capture(graph, results, seen["grad_enabled"], template, visible)
