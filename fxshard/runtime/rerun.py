"""The backward of a compiled call where the compiled one cannot serve, as for `create_graph=True`.

It runs the call again: in the form of `second_order.py`, which later calls then take from the start, or else op by op
on sharded tensors.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxshard._torch.ambient import Ambient, Neutral
from fxshard._torch.inductor import inductor_config
from fxshard._torch.tensors import is_transformed, version
from fxshard.capture import Signature, View, capture
from fxshard.capture.interpreter import Run
from fxshard.capture.marks import Pins
from fxshard.capture.results import sort_results
from fxshard.capture.tape import Tape
from fxshard.compiler.branching import Compiler
from fxshard.distributed.generators import default_generator, first_ranks_generators
from fxshard.distributed.world import World
from fxshard.errors import ShardingError, Uncapturable
from fxshard.ir.graph import SMALL_BYTES, Graph
from fxshard.layout import Layout
from fxshard.runtime.second_order import SecondOrder
from fxshard.runtime.unversioned import Touched, Watch

_log = logging.getLogger("fxshard")
_NEEDS = "create_graph=True, batched gradients and a write through .data before backward run a graph again"


def needs_rerun(tangents: Sequence[torch.Tensor | None]) -> bool:
    return torch.is_grad_enabled() or any(tangent is not None and is_transformed(tangent) for tangent in tangents)


class _Keep(torch.autograd.Function):
    """Saves tensors apart from those that the compiled backward reads, so that a write to one matters only here."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


@functools.cache
def _anchor() -> torch.Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


def _written_roots(graph: Graph) -> dict[int, bool]:
    """Returns for each written root whether its old value reaches an output. Batch norm's running statistics do not."""
    needed = {output.value for output in graph.outputs}
    for call in reversed(graph.calls):
        needed.update(call.inputs if needed.intersection(call.outputs) else ())
    replaced = {output.replaces for output in graph.outputs}
    edges = enumerate(graph.inputs)
    return {root: edge.value in needed for root, edge in edges if edge.written is not None or root in replaced}


@dataclass
class KeptInputs:
    """What one call needs in order to run again."""

    rerun: Rerun
    held: list[torch.Tensor]
    versions: list[int]
    saved: Any  # The output of a `_Keep`.
    generator_states: list[torch.Tensor]
    watch: Watch

    def gradients(self, tangents: Sequence[torch.Tensor | None], wanted: Sequence[int]) -> list[torch.Tensor | None]:
        return self.rerun.gradients(self, tangents, wanted)


class Rerun:
    """For one graph with given sizes and aliasing."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        signature: Signature,
        graph: Graph,
        world: World,
        draws_on: frozenset[str],
        compiler: Callable[[], Compiler],
    ) -> None:
        """`compiler` returns what compiles the graphs of a second derivative, or raises `Uncapturable`."""
        self.second_order: SecondOrder | None = None
        self._compiler, self._setback = compiler, ""
        self._module, self._signature, self._graph, self._world = module, signature, graph, world
        self._has_eagers_draws = inductor_config.fallback_random
        self._ambient, self._written, self._has_warned = Ambient.now(), _written_roots(graph), False
        self._generators = [default_generator(kind, world) for kind in sorted(draws_on)]
        roots = dict(enumerate(signature.roots))
        self._held = [number for number, root in roots.items() if root.is_parameter and number not in self._written]
        self._saved = sorted(roots.keys() - self._written.keys() - set(self._held))
        self._copied = [
            number
            for number, is_read in self._written.items()
            if is_read and roots[number].geometry.byte_range[1] <= SMALL_BYTES
        ]
        self._numbers = [*self._held, *self._saved, *self._copied]

    def keep(self, roots: Sequence[torch.Tensor]) -> KeptInputs | None:
        held, others = [roots[number] for number in self._held], [roots[number] for number in self._saved]
        if any(tensor.is_inference() for tensor in others):
            return None
        watch = Watch(self._numbers, [*held, *others, *map(roots.__getitem__, self._copied)])
        others += [roots[number].clone() for number in self._copied]
        states = [each.get_state() for each in self._generators]
        saved = _Keep.apply(_anchor(), *others) if others else None
        return KeptInputs(self, held, list(map(version, held)), saved, states, watch)

    def gradients(
        self, kept: KeptInputs, tangents: Sequence[torch.Tensor | None], wanted: Sequence[int]
    ) -> list[torch.Tensor | None]:
        changed, is_batched = kept.watch.changed(), any(each is not None and is_transformed(each) for each in tangents)
        if changed or is_batched or (second_order := self._second_order()) is None:
            return self._op_by_op(kept, tangents, changed)
        roots = self._roots(kept)
        roots = [root.clone() if number in self._written else root for number, root in enumerate(roots)]
        with self._as_in_forward(kept):
            results = second_order.results(roots)
        return second_order.gradients(roots, results, tangents, wanted)

    def _second_order(self) -> SecondOrder | None:
        """Returns the compiled form for second derivatives, if there can be one."""
        if self.second_order is None and not self._setback:
            try:
                if any(output.replaces is not None for output in self._graph.outputs):
                    raise Uncapturable("it writes values with a gradient to an argument")
                with self._ambient.installed():
                    compiler, tape = self._compiler(), Tape(self._module, self._signature)
                    self._require_same_draws(tape)
                    self.second_order = SecondOrder(tape, compiler)
            except Uncapturable as reason:
                self._setback = f", because {reason}"
        return self.second_order

    def _require_same_draws(self, tape: Tape) -> None:
        def draws(graph: Graph) -> list[Any]:
            return [c.signature for c in graph.calls if not c.is_backward and (c.is_random or graph.seed in c.inputs)]

        if self._generators:
            signature = Signature(self._signature.roots, tuple(map(View, range(len(self._signature.roots)))))
            with Neutral():
                recorded = capture(tape.forward, signature, lambda _, shape: Layout(shape, ())).graph
            if draws(recorded) != draws(self._graph):
                raise Uncapturable("its record draws other random numbers")

    def _op_by_op(
        self, kept: KeptInputs, tangents: Sequence[torch.Tensor | None], changed: Mapping[int, Touched]
    ) -> list[torch.Tensor | None]:
        if self._generators and not self._has_eagers_draws:
            raise ShardingError(
                f"{_NEEDS} op by op{self._setback}, where this one would draw other random numbers. Set "
                "torch._inductor.config.fallback_random = True, or run that part eagerly."
            )
        if not self._has_warned and not self._world.number:
            _log.warning("%s op by op%s. Its tensors stay sharded, but nothing is fused.", _NEEDS, self._setback)
        self._has_warned, creates_graph = True, torch.is_grad_enabled()
        with torch.enable_grad():
            # Each input gets an alias, since one may have been computed from another, and each may have hooks.
            inputs = [root.view_as(root) if root.requires_grad else root for root in self._roots(kept)]
            copied = self._written.keys() | changed.keys()
            roots = [root.clone() if number in copied else root for number, root in enumerate(inputs)]
            for number in changed.keys() - self._written.keys():
                roots[number].data.copy_(changed[number].values)
            with self._as_in_forward(kept):
                run = Run(self._module, self._signature, roots, Pins(emits=False))
                fresh = iter(sort_results(run.results(), run.arguments, roots, run.owners).fresh)
        for number, touched in changed.items():
            touched.repeat_on(roots[number])
        outputs = [next(fresh) if output.replaces is None else roots[output.replaces] for output in self._graph.outputs]
        pairs = [pair for pair in zip(outputs, tangents, strict=True) if pair[1] is not None and pair[0].requires_grad]
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        if not pairs:
            return [None] * len(inputs)
        ends, directions = zip(*pairs, strict=True)
        with Neutral(default_dtype=self._ambient.default_dtype):
            made = iter(torch.autograd.grad(ends, wanted, directions, create_graph=creates_graph, allow_unused=True))
        return [next(made) if tensor.requires_grad else None for tensor in inputs]

    def _roots(self, kept: KeptInputs) -> list[torch.Tensor]:
        if sum(self._written.values()) > len(self._copied):
            raise ShardingError(f"{_NEEDS}, but this one has overwritten a large argument. Run that part eagerly.")
        if list(map(version, kept.held)) != kept.versions:
            raise ShardingError(f"{_NEEDS}, but a parameter has been modified by an inplace operation since the call.")
        try:
            saved = () if kept.saved is None else kept.saved.grad_fn.saved_tensors
        except RuntimeError as error:
            raise ShardingError(f"{_NEEDS}, and so need its arguments as they were: {error}") from error
        known = dict(zip(self._numbers, [*kept.held, *saved], strict=True))
        return [
            known[number] if number in known else root.geometry.empty(root.device).zero_()
            for number, root in enumerate(self._signature.roots)
        ]

    @contextlib.contextmanager
    def _as_in_forward(self, kept: KeptInputs) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._ambient.installed())
            for generator, state in zip(self._generators, kept.generator_states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            if self._generators:
                stack.enter_context(first_ranks_generators(self._world))
            yield
