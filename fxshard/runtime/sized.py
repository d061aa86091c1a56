"""One Dynamo graph at fixed sizes. Each call picks, or compiles, the specialization for its aliasing and layouts."""

from __future__ import annotations

import copy
import dataclasses
import gc
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fxshard._torch.autograd import has_tangents
from fxshard._torch.dynamo import has_static_address, outermost_module
from fxshard._torch.operators import is_inside_functorch
from fxshard.capture import Mutations
from fxshard.capture.marks import MARKS
from fxshard.capture.names import Names, argument_names, describe_parameters
from fxshard.checks.calls import CallCheck
from fxshard.checks.consistency import require_same
from fxshard.checks.ledger import settle as settle_ledger
from fxshard.compiler.ahead.tracing import Traced
from fxshard.compiler.binding import Binding
from fxshard.compiler.posing import Residence, Roots
from fxshard.distributed.storage import Wrapper, is_root, layout_of, store_of
from fxshard.distributed.world import World, world_for
from fxshard.errors import Uncapturable, UsageError
from fxshard.ir.graph import PLAIN_BYTES
from fxshard.layout import Layout
from fxshard.layout.spec import spread
from fxshard.options import parse_mesh
from fxshard.plan.contents import refuse_if_for_another
from fxshard.runtime import residence as host
from fxshard.runtime.bystanders import WATCHING
from fxshard.runtime.dynamic import FOR_ALL_SIZES, DynamicSpecialization, specialize_for_sizes
from fxshard.runtime.eager_graph import CHECKED_CALLS, REORDERED, TRANSFORMED, EagerGraph, require_same_inputs
from fxshard.runtime.enclosing import ENCLOSING
from fxshard.runtime.placing import stages_for
from fxshard.runtime.program import CallInfo
from fxshard.runtime.rerun import Rerun
from fxshard.runtime.result_hooks import guard_results
from fxshard.runtime.specialization import Specialization, specialize
from fxshard.runtime.steady import SteadyCall
from fxshard.runtime.step import RECORDING, GraphCall
from fxshard.runtime.verifying import Verification
from fxshard.runtime.wrappers import refuse_wrappers
from fxshard.tensor.state import adopt, free_tensors, is_open, pinned_among, provisional_among, settle
from fxshard.tensor.swap import reshard_in_place

if TYPE_CHECKING:
    from fxshard.runtime.compiled import CompiledGraph

_MOST_SETBACKS = 3
_log = logging.getLogger("fxshard")


class SizedGraph:
    def __init__(self, graph: CompiledGraph, args: Sequence[Any], live: Sequence[int]) -> None:
        self.graph, self.options, self.live = graph, graph.context.options, live
        self.dynamic_specializations: list[tuple[World, DynamicSpecialization]] = []  # These serve other sizes too.
        self.setbacks: list[str] = []  # Why there could not be another.
        self.has_compiled, self.defers_sums = False, torch.is_grad_enabled() and graph.context.accumulates
        refuse_wrappers(outermost_module())
        self.state, self.device = graph.state(args), graph.device(args)
        self.static = {position for position in graph.tensors if has_static_address(args[position])}
        self.specializations: dict[tuple[Hashable, ...], Specialization] = {}
        self.steady: SteadyCall | None = None
        self.is_piece = False  # It has been planned with the other graphs of a step.
        self.is_checked = self.options.check_inputs != "first"
        self.pieces: dict[str, Callable[..., Any] | None] = {}  # For each reason why it cannot be captured whole.
        self.refusals: dict[Hashable, str] = {}
        self.reruns: dict[Hashable, Rerun] = {}
        self.refusal, self.mutations = "", Mutations(frozenset(), (), frozenset(), ())
        try:
            if is_inside_functorch():
                raise Uncapturable(TRANSFORMED)
            self.mutations = graph.find_writes(args)
        except Uncapturable as reason:
            self.refusal = str(reason)
        written = self.mutations.written
        self.storable = self.state | graph.updated(args, self.mutations)
        # An optimizer's graph sees neither the model nor the gradient's origin, so it has no say on a weight's layout.
        updated = frozenset(position for position in written & self.state if args[position].requires_grad)
        self.optimized = updated and updated - graph.feeding_arguments
        self.eagerly = EagerGraph(graph, graph.context, self.state, self.state - self.optimized)
        self.mark_worlds = {mark: world_for(parse_mesh(MARKS[mark][0]), self.device) for mark in self.mutations.marks}

    def resized(self) -> SizedGraph:
        """Returns a copy for other sizes, at which the graph writes to the same arguments."""
        other = copy.copy(self)
        other.specializations, other.refusals, other.reruns, other.has_compiled = {}, {}, {}, False
        other.steady = None
        return other

    def __call__(self, args: Sequence[Any]) -> Any:
        if self.device.type != "cuda":
            return self._run(args)
        with torch.cuda.device(self.device):  # Each thread has a current device of its own.
            return self._run(args)

    def _run(self, args: Sequence[Any]) -> Any:
        graph = self.graph
        names = _once(lambda: argument_names(graph.sources, args))
        steady = self.steady if self.steady and self.steady.matches(args) else None
        world = steady.world if steady else self._world(args, names)
        if is_inside_functorch() or has_tangents(args):
            return self.eagerly(args, TRANSFORMED, names, world)
        if not steady and graph.is_reordered(names, self.state, world):
            return self.eagerly(args, REORDERED, names, world)
        if (enclosing := ENCLOSING.get()) is not None:
            enclosing.prepare(graph.context, world)
            steady = steady if steady and steady.matches(args) else None
        if self.options.shardings:
            graph.context.shardings.apply({position: args[position] for position in self.state}, names, world)
            steady = steady if steady and steady.matches(args) else None
        plain = steady.plain if steady else self._shardable(args, world)
        candidates = {position: args[position] for position in plain}
        free = free_tensors(candidates, self.state.__contains__, lambda position: names()[position], world)
        for position in free & self.optimized:
            settle(args[position], is_trained=True)
        free = free if steady else free | {position for position in self.state if is_open(args[position])}
        free -= self.optimized
        try:
            if self.refusal:
                raise Uncapturable(self.refusal)
            binding = graph.bind(args, self.mutations.written)
            if steady and not free and not binding.pattern:
                specialization = steady.specialization
            else:
                specialization = self._specialization(args, binding, free, names, world)
                is_settled = specialization.calls[0] >= CHECKED_CALLS and self.options.check_inputs != "always"
                if is_settled and not free and not binding.pattern:
                    self.steady = SteadyCall.of(args, plain, world, specialization)
        except Uncapturable as reason:
            if str(reason) not in self.pieces:
                self.pieces[str(reason)] = graph.around_untraceable(args)
            pieces = self.pieces[str(reason)]
            return self.eagerly(args, str(reason), names, world) if pieces is None else pieces(*args)

        graph.context.use_plan(world.mesh)
        if graph.context.has_traced and specialization.calls[0] and world.device_type == "cuda":
            # Dynamo leaves a traced frame's tensors in cyclic garbage, and tuning leaves blocks of odd sizes.
            graph.context.has_traced = False
            gc.collect()
            torch.cuda.empty_cache()
        if free or (not steady and any(specialization.residence[1:])):
            self._adopt(args, binding, free, specialization, names, world)
        is_recorded = RECORDING and ENCLOSING.get() is None  # The pieces of control flow have been planned together.
        recorded = self._for_step(args, binding, specialization, names) if is_recorded else None
        rerun = None if specialization.program.backward is None else self._rerun(args, binding, specialization, world)
        if rerun is not None and rerun.second_order is not None:
            specialization.calls[0] += 1
            outputs = rerun.second_order.outputs(binding.roots)
            results = specialization.captured.results_of(specialization.results, args, binding.roots, outputs)
        else:
            results = self._call(args, binding, specialization, rerun, names, world)
        if graph.feeding and rerun is not None:
            guard_results(results, graph.feeding)
        if WATCHING:
            WATCHING[0].compiled_flops += specialization.entry.report.flops
        if recorded is not None and RECORDING:
            chosen = {root for root, position in enumerate(binding.alone) if position in free}
            RECORDING[0].note(recorded, binding.roots, chosen, results, world)
        return results

    def _rerun(self, args: Sequence[Any], binding: Binding, specialization: Specialization, world: World) -> Rerun:
        graph, program = self.graph, specialization.program
        if (key := (world, binding.pattern)) not in self.reruns:
            described = graph.module, binding.signature(args, graph.numbers), program.graph
            self.reruns[key] = Rerun(*described, world, program.forward.draws_on, graph.second_order_compiler)
        return self.reruns[key]

    def _call(
        self,
        args: Sequence[Any],
        binding: Binding,
        specialization: Specialization,
        rerun: Rerun | None,
        names: Names,
        world: World,
    ) -> list[Any]:
        """Runs the compiled code, with the checks around it."""
        graph, checked = self.graph, (*args, *specialization.program.constants)
        if self.is_checked and not specialization.checks:
            specialization.checks.append(self._call_check(checked, binding, specialization, names, world))
        call = self._enter(specialization.checks[0], checked, world) if self.is_checked else CallInfo()
        if specialization.calls[0] < self.options.verify:
            signature, root_names = binding.signature(args, graph.numbers), binding.root_names(names())
            Verification(graph.module, signature, specialization, binding.roots, root_names).run()
        call = call if rerun is None else call._replace(kept=rerun.keep(binding.roots))
        results = specialization(args, binding.roots, call, [args[at] for at in self.mutations.versioned])
        if call.identity:
            specialization.checks[0].after(call.identity, checked, results)
        return results

    def _for_step(self, args: Sequence[Any], binding: Binding, chosen: Specialization, names: Names) -> GraphCall:
        state = {root for root, position in enumerate(binding.alone) if position in self.state}
        updated = {root for root, position in enumerate(binding.alone) if position in self.storable} - state
        signature, root_names = binding.signature(args, self.graph.numbers), binding.root_names(names())
        traced = Traced(chosen.captured, signature, root_names, state, updated, {}, {})
        return GraphCall(traced, chosen, self.graph.context, self._follow_step)

    def _follow_step(self, is_suited: bool) -> None:
        self.is_piece = True
        if not is_suited:
            self.specializations, self.steady = {}, None
            self.dynamic_specializations.clear()

    def _shardable(self, args: Sequence[Any], world: World) -> list[int]:
        """Returns the positions of the plain tensors that may be laid out anew."""
        return [
            position
            for position in (self.storable if world.mesh.size > 1 or self.options.offload else ())
            if not isinstance(args[position], Wrapper)
            and (position in self.state or args[position].nbytes > PLAIN_BYTES)
        ]

    def _call_check(
        self, checked: Sequence[Any], binding: Binding, specialization: Specialization, names: Names, world: World
    ) -> CallCheck:
        program = specialization.program
        return CallCheck(
            program.name,
            checked,
            [*names(), *["a constant of the graph"] * len(program.constants)],
            world,
            state={*self.state, *range(len(names()), len(checked))},
            written=self.mutations.written,
            unread=_unread(binding, specialization),
        )

    def _enter(self, check: CallCheck, args: Sequence[Any], world: World) -> CallInfo:
        call = CallInfo(check.before(args), is_strict=self.options.check_inputs == "always")
        if call.is_strict:
            settle_ledger(world)
        return call

    def _world(self, args: Sequence[Any], names: Names) -> World:
        """Returns the world of the `mesh` option, or else of the marks and sharded arguments, or else of all ranks."""
        marked = dict.fromkeys(self.mark_worlds.values(), "mark_sharding")
        stores = {
            store_of(args[position]): position for position in self.graph.tensors if isinstance(args[position], Wrapper)
        }
        owners = {store.world: position for store, position in stores.items() if not store.is_provisional}
        world = next(iter(marked | owners), None) or next((store.world for store in stores), None)
        if world is None or self.options.mesh is not None:
            world = world_for(self.options.mesh, self.device)
        for other in marked | owners:
            if not other.matches(world):
                raise UsageError(
                    f"{marked.get(other) or names()[owners[other]]} uses the mesh {other.mesh} of ranks "
                    f"{list(other.ranks)}, but "
                    f"the graph runs on {world.mesh} of ranks {list(world.ranks)}. Use one mesh for both."
                )
        for store, position in stores.items():
            if store.is_provisional and not store.world.matches(world):
                root = args[position] if is_root(args[position]) else args[position]._over(store)
                reshard_in_place(root, spread(store.layout.shape, world.mesh), world, is_provisional=True)
        return world

    def _specialization(
        self, args: Sequence[Any], binding: Binding, free: frozenset[int], names: Names, world: World
    ) -> Specialization:
        layouts = tuple([layout_of(root) if isinstance(root, Wrapper) else None for root in binding.roots])
        homes = self._homes(args, binding, free, world) if free and self.options.pipeline else {}
        residence = self._residence(binding, free, world)
        key = (world, binding.pattern, layouts, free, residence, *homes.items())
        if key in self.refusals:
            raise Uncapturable(self.refusals[key])

        def suits(known: Specialization) -> bool:
            return homes in ({}, known.homes) and host.suits(known.residence, residence)

        specialization = self.specializations.get(key)
        if specialization is None:
            stored = [
                None
                if root_number < len(binding.alone) and binding.alone[root_number] in free
                else layout or world.replicated(tuple(root.shape))
                for root_number, (root, layout) in enumerate(zip(binding.roots, layouts, strict=True))
            ]
            alike = (known for its_key, known in self.specializations.items() if its_key[:2] == key[:2])
            specialization = next((known for known in alike if _fits(known, stored) and suits(known)), None)
        if specialization is None and self.dynamic_specializations and not binding.pattern:
            signature, sizes = binding.signature(args, self.graph.numbers), [args[position] for position in self.live]
            fitting = (
                dynamic.at_sizes(sizes, signature, stored)
                for its_world, dynamic in self.dynamic_specializations
                if its_world is world and suits(dynamic.specialization)
            )
            specialization = next(filter(None, fitting), None)
        is_checked = specialization is None or specialization.calls[0] < CHECKED_CALLS
        is_checked |= self.options.check_inputs == "always"
        if is_checked:  # What the call writes to may be uninitialised, so it waits until the graph shows what is read.
            inputs = [position for position in range(len(args)) if position not in self.state]
            require_same_inputs(args, names, world, inputs, shapes_only=self.mutations.written)
        if specialization is None:
            try:
                roots = dataclasses.replace(self._roots(args, binding, stored, homes, names), residence=residence)
                specialization = self._build(args, binding, roots, names, world)
            except Uncapturable as reason:
                self.refusals[key] = str(reason)
                raise
            self._record(args, binding, specialization, names, world)
        if is_checked and (read := self.mutations.written - self.state - _unread(binding, specialization)):
            plain = sorted(position for position in read if not isinstance(args[position], Wrapper))
            require_same([(f"input {names()[position]}", args[position]) for position in plain], world)
        self.specializations[key] = specialization
        return specialization

    def _residence(self, binding: Binding, free: frozenset[int], world: World) -> Residence:
        if world.device_type != "cuda":
            return Residence()
        state, opened = ({root for root, at in enumerate(binding.alone) if at in some} for some in (self.state, free))
        return host.residence_of(binding.roots, state, opened)

    def _homes(self, args: Sequence[Any], binding: Binding, free: frozenset[int], world: World) -> dict[int, int]:
        weights = {root: args[at] for root, at in enumerate(binding.alone) if isinstance(args[at], torch.nn.Parameter)}
        if not any(binding.alone[root] in free for root in weights):
            return {}
        homes = stages_for(weights, self.graph.context, world)
        return {root: stage for root, stage in homes.items() if binding.alone[root] in free}

    def _roots(
        self,
        args: Sequence[Any],
        binding: Binding,
        stored: Sequence[Layout | None],
        homes: dict[int, int],
        names: Names,
    ) -> Roots:
        return Roots(
            binding.signature(args, self.graph.numbers),
            binding.root_names(names()),
            stored,
            kept=[root for root, position in enumerate(binding.alone) if position in self.storable],
            spread=provisional_among(binding.roots),
            pinned=pinned_among(binding.roots),
            static=[root for root, at in enumerate(binding.alone) if at in self.storable or at in self.static],
            defers_sums=self.defers_sums,
            homes=homes,
            is_piece=self.is_piece or ENCLOSING.get() is not None,
        )

    def _build(self, args: Sequence[Any], binding: Binding, roots: Roots, names: Names, world: World) -> Specialization:
        graph, signature = self.graph, roots.signature
        graph.find_mutations(signature)
        meshes = {mark: other.mesh for mark, other in self.mark_worlds.items()}
        self._identify_model(args, names, world)
        may_generalise = self.live and not binding.pattern and len(self.setbacks) < _MOST_SETBACKS
        if may_generalise and (general := graph.dimensions.generalised(signature, args)):
            sizes, known = tuple(args[position] for position in self.live), self.dynamic_specializations
            has_outgrown = not all(dynamic.specialization.peaks.fits(sizes) for _, dynamic in known)
            symbolic = dataclasses.replace(
                roots, signature=general, hints=sizes, serves_all_sizes=FOR_ALL_SIZES.get(), has_outgrown=has_outgrown
            )
            try:
                for dynamic in specialize_for_sizes(graph, symbolic, meshes, graph.context, world):
                    if specialization := dynamic.at_sizes(sizes, signature, roots.stored):
                        known.append((world, dynamic))
                        return specialization
                self.setbacks.append("its sizes are not those that Dynamo has found")
            except Exception as error:
                # It is raised on every rank, and again below if it has nothing to do with sizes.
                self.setbacks.append(f"{type(error).__name__}: {error}")
                _log.debug("Tracing with symbolic sizes failed.", exc_info=True)
            if not world.number:
                _log.info("A graph is compiled for the sizes %s alone: %s", list(sizes), self.setbacks[-1])
        self.has_compiled = True
        return specialize(graph.module, graph.cache_key("capture", signature), roots, meshes, graph.context, world)

    def _identify_model(self, args: Sequence[Any], names: Names, world: World) -> None:
        context, model = self.graph.context, outermost_module()
        read = (
            (names()[position], args[position])
            for position in sorted(self.state)
            if isinstance(args[position], torch.nn.Parameter)
        )
        parameters = describe_parameters([*(() if model is None else model.named_parameters()), *read])
        if context.saved is not None:
            refuse_if_for_another(context.saved, world.mesh, parameters, is_whole_model=model is not None)
        context.use_plan(world.mesh).parameters |= parameters

    def _adopt(
        self,
        args: Sequence[Any],
        binding: Binding,
        free: frozenset[int],
        specialization: Specialization,
        names: Names,
        world: World,
    ) -> None:
        residence = specialization.residence
        # What moves to the host goes first, which makes room for the rest.
        for root, position in sorted(enumerate(binding.alone), key=lambda pair: pair[0] not in residence.on_host):
            if position in free:
                adopt(args[position], specialization.layouts[root], world, position in self.state)
            if position in free or root in residence.on_host or root in residence.state_on_host:
                host.settle(args[position], root, residence, world)
        if world.device_type == "cuda" and any(isinstance(args[position], Wrapper) for position in free & self.state):
            torch.cuda.empty_cache()  # It would keep the whole tensors' memory, in blocks that suit no shard.
        self._record(args, binding, specialization, names, world)

    def _record(
        self, args: Sequence[Any], binding: Binding, specialization: Specialization, names: Names, world: World
    ) -> None:
        stored = {
            names()[position]: specialization.entry.stored(
                root, args[position].dtype, specialization.layouts[root], root in specialization.trained
            )
            for root, position in enumerate(binding.alone)
            if position in self.state or (position in self.storable and not specialization.layouts[root].is_replicated)
        }
        self.graph.context.use_plan(world.mesh).record((self, binding.pattern), specialization.entry, stored)


def _unread(binding: Binding, specialization: Specialization) -> set[int]:
    """Returns the positions of the arguments whose values play no part."""
    graph = specialization.program.graph
    read = {value for call in graph.calls for value in call.inputs}
    read |= {value for is_backward in (False, True) for _, value, _ in graph.results(is_backward)}
    return {position for position, edge in zip(binding.alone, graph.inputs, strict=False) if edge.value not in read}


def _once(find: Names) -> Names:
    """Caches the result of `find`. `functools.cache` takes longer to set up than a call has to spare."""
    names: list[str] = []

    def remembered() -> list[str]:
        names[:] = names or find()
        return names

    return remembered


def _fits(specialization: Specialization, stored: Sequence[Layout | None]) -> bool:
    """Returns whether a specialization was compiled for these layouts, or chose its own for those that are open."""
    return all(
        root_number in specialization.free if layout is None else layout == planned
        for root_number, (layout, planned) in enumerate(zip(stored, specialization.layouts, strict=True))
    )
