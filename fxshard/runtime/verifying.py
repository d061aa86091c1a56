"""The option `verify`: runs a call on copies of its arguments, compiled and op by op, and compares the two."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from fxshard._torch.ambient import Ambient, Neutral
from fxshard._torch.autograd import saved_hooks_paused
from fxshard.capture import Signature
from fxshard.capture.interpreter import Run
from fxshard.capture.marks import Pins
from fxshard.capture.results import sort_results
from fxshard.checks.plain_ops import without_rules
from fxshard.distributed.generators import default_generator, first_ranks_generators
from fxshard.distributed.storage import Wrapper, is_root, whole
from fxshard.errors import ShardingError
from fxshard.ir.geometry import Geometry
from fxshard.ir.graph import Value
from fxshard.ir.samples import sample
from fxshard.runtime.locating import Judge, evaluate, first_wrong_call
from fxshard.runtime.program import CallInfo
from fxshard.runtime.specialization import Specialization

_log = logging.getLogger("fxshard")
_NOISE = 0.02  # Of the largest gradient. One that is zero in theory, as a key bias's is, holds only rounding.
Tensors = Sequence[torch.Tensor]


class _Observed(NamedTuple):
    outputs: Tensors
    gradients: Sequence[torch.Tensor | None]  # For each root.
    roots: Tensors


def _copy(root: torch.Tensor) -> torch.Tensor:
    if not isinstance(root, Wrapper):
        is_expanded = Geometry.of(root).repeats_elements
        return root.detach() if is_expanded else Geometry.of(root)._replace(offset=0).empty(root.device).copy_(root)
    if not is_root(root):
        return root.detach()
    return root._over(dataclasses.replace(root._store, local=root._store.local.clone(), is_borrowed=False))


class Verification:
    """Of one call. It leaves the arguments, their gradients and the generators as they are."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        signature: Signature,
        specialization: Specialization,
        roots: Tensors,
        names: Sequence[str],
    ) -> None:
        self._module, self._signature, self._roots, self._names = module, signature, roots, names
        self._specialization, self._program = specialization, specialization.program
        self._graph, self._world = self._program.graph, self._program.world
        self._judge, self._tangents = Judge(self._graph, self._world), dict[int, torch.Tensor]()
        self._is_at_planned_sizes = self._program.forward.sizes == tuple(specialization.captured.template.hints)
        written = {*self._program.written, *self._program.written_in_backward}
        self._copied = [at for at, root in enumerate(signature.roots) if at in written or not root.is_parameter]

    def run(self) -> None:
        """Compares the two runs. Every rank must call it, and all raise on a mismatch."""
        is_keyed = self._graph.seed is not None  # Eager would draw other numbers.
        if any(call.draws_by_shard for call in self._graph.calls) or (is_keyed and not self._is_at_planned_sizes):
            if not self._world.number:
                _log.warning("verify skips a call whose random numbers it cannot draw again. Set fallback_random.")
            return
        with saved_hooks_paused():
            actual = self._observe(lambda roots: self._program(roots, CallInfo()))
            with without_rules():
                expected = self._of_global_graph() if is_keyed else self._observe(self._op_by_op)
            if fault := self._first_fault(actual, expected):
                raise ShardingError(self._explained(*fault))

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for kind in sorted({"cpu", self._world.device_type}):
                generator = default_generator(kind, self._world)
                stack.callback(generator.set_state, generator.get_state())
            yield

    def _observe(self, run: Callable[[Tensors], Tensors]) -> _Observed:
        with torch.no_grad():
            leaves = [_copy(root) if at in self._copied else root.detach() for at, root in enumerate(self._roots)]
        replaced = {output.replaces for output in self._graph.outputs}
        for leaf, root in zip(leaves, self._signature.roots, strict=True):
            if root.requires_grad:
                leaf.requires_grad_()
        roots = [leaf.clone() if at in replaced else leaf for at, leaf in enumerate(leaves)]
        gradients: list[torch.Tensor | None] = [None] * len(roots)
        with self._same_draws(), torch.set_grad_enabled(torch.is_grad_enabled()):
            outputs = run(roots)
            ends = [at for at, output in enumerate(self._graph.outputs) if output.tangent and outputs[at].requires_grad]
            if ends:
                tangents = [self._tangent(at, outputs[at]) for at in ends]
                wanted = [leaf for leaf in leaves if leaf.requires_grad]
                with Neutral():
                    made = iter(torch.autograd.grad([outputs[at] for at in ends], wanted, tangents, allow_unused=True))
                gradients = [next(made) if leaf.requires_grad else None for leaf in leaves]
        return _Observed(outputs, gradients, roots)

    def _tangent(self, position: int, like: torch.Tensor) -> torch.Tensor:
        if position not in self._tangents:
            self._tangents[position] = (1 + sample(like.shape, like.dtype, position) / 2).to(like.device)
        return self._tangents[position]

    def _op_by_op(self, roots: Tensors) -> Tensors:
        draws = first_ranks_generators(self._world) if self._program.forward.draws_on else contextlib.nullcontext()
        with Ambient.now().installed(), draws:
            run = Run(self._module, self._signature, roots, Pins(emits=False))
            fresh = iter(sort_results(run.results(), run.arguments, roots, run.owners).fresh)
        return [next(fresh) if output.replaces is None else roots[output.replaces] for output in self._graph.outputs]

    def _given(self) -> dict[Value, torch.Tensor]:
        given = dict(zip(self._graph.arguments(backward=False), self._roots, strict=True))
        for position, output in enumerate(self._graph.outputs):
            given |= {output.tangent: self._tangents[position]} if output.tangent else {}
        return given

    def _of_global_graph(self) -> _Observed:
        with self._same_draws():
            values = evaluate(self._graph, self._given(), self._world)
        edges = self._graph.inputs
        return _Observed(
            [values[output.value] for output in self._graph.outputs],
            [None if edge.gradient is None else values[edge.gradient] for edge in edges],
            [values[edge.written_in_backward or edge.written or edge.value] for edge in edges],
        )

    def _first_fault(self, actual: _Observed, expected: _Observed) -> tuple[str, Value | None, float] | None:
        """Returns what differs, the value that the graph has for it, and by how much."""
        graph, names, replaced = self._graph, self._names, {output.replaces for output in self._graph.outputs}
        rows: list[tuple[str, Value | None, torch.Tensor | None, torch.Tensor | None, float]] = []
        for at, output in enumerate(graph.outputs):
            rows.append((f"output {at}", output.value, actual.outputs[at], expected.outputs[at], 0.0))
        for at in set(self._copied) - replaced:
            value = graph.inputs[at].written_in_backward or graph.inputs[at].written
            rows.append((f"what the call leaves in {names[at]}", value, actual.roots[at], expected.roots[at], 0.0))
        sizes = (
            whole(each).abs().double().mean().item() for each in expected.gradients if each is not None and each.numel()
        )
        floor = _NOISE * max((size for size in sizes if size < torch.inf), default=0.0)
        for at, edge in enumerate(graph.inputs):
            pair = actual.gradients[at], expected.gradients[at]
            rows.append((f"the gradient of {names[at]}", edge.gradient, *pair, floor))
        errors = self._judge.errors([row[2:] for row in rows])
        return next(((row[0], row[1], error) for row, error in zip(rows, errors, strict=True) if error), None)

    def _explained(self, what: str, value: Value | None, error: float) -> str:
        culprit = None
        if self._specialization.entry.staging is None and self._is_at_planned_sizes:
            culprit = first_wrong_call(self._specialization, self._given(), self._judge, self._same_draws)
        maker = culprit or next((call for call in self._graph.calls if value in call.outputs), None)
        lead = "The first op that differs is" if culprit else "No single op differs by itself. It is the result of"
        place = f" {lead} {maker.name}{' in backward' * maker.is_backward}, at {maker.source or '?'}." if maker else ""
        return (
            f"verify: {what} differs from the same call run op by op, by {error:.2g} of its length.{place} Please "
            "report this. Until it is mended, try fuse=False, or keep that line out of compiled code."
        )
