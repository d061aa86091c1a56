"""`local_map`: a function that each rank runs on its own parts."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxshard._torch.dynamo import without_dynamo
from fxshard._torch.operators import TorchDispatchMode
from fxshard._torch.tensors import version
from fxshard.capture import Root
from fxshard.checks.history import history_of, record_plain, recorded_if_sending
from fxshard.checks.ledger import new_identity
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import LocalShard, ShardedStorage, Wrapper, shard_of
from fxshard.distributed.world import World, shape_of, world_for
from fxshard.errors import UsageError
from fxshard.ir.geometry import Geometry, dense_strides
from fxshard.ir.graph import leaves
from fxshard.layout import REPLICATE, SUM, Layout, Mesh
from fxshard.layout.spec import Spec, layout_from_spec, parse_spec
from fxshard.options import MeshLike, parse_mesh
from fxshard.tensor.marking import layout_of_parts
from fxshard.tensor.sharded import FromLocal, wrapped
from fxshard.tensor.state import adopt_open

# While `make_plan` traces, this is told the layouts of each call's weights and results.
RECORDER = contextvars.ContextVar[Callable[[Mesh, torch.Tensor, Layout], None] | None]("RECORDER", default=None)


@without_dynamo
def local_map(
    function: Callable[..., Any], mesh: MeshLike, in_specs: Sequence[Spec | None], out_specs: Spec | Sequence[Spec]
) -> Callable[..., Any]:
    """Returns a function of whole tensors that runs `function` on each rank's parts of them. Differentiable.

    `in_specs` has a spec for each argument, or None for one that is passed as it is. `out_specs` is the spec of the
    result, or a list of them if `function` returns several. It says how the ranks' results make up a whole tensor.
    """
    if not callable(function):
        raise UsageError(f"local_map: expected a function, but got {type(function).__name__}.")
    mesh, has_run = parse_mesh(mesh), False

    @without_dynamo
    @functools.wraps(function)
    def mapped(*args: Any) -> Any:
        nonlocal has_run
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if len(args) != len(in_specs) or not tensors:
            raise UsageError(
                f"local_map: in_specs has {len(in_specs)} entries, and the call has {len(args)} arguments, of which "
                f"{len(tensors)} are tensors. Give one spec or None for each argument, and at least one tensor."
            )
        record = RECORDER.get()
        world = World.described(shape_of(mesh), "cpu") if record else world_for(mesh, tensors[0].device)
        layouts = [_layout(*pair, world.mesh, number) for number, pair in enumerate(zip(args, in_specs, strict=True))]
        weights = {
            f"argument {number} of a local_map": (arg, layout)
            for number, (arg, layout) in enumerate(zip(args, layouts, strict=True))
            if isinstance(arg, torch.nn.Parameter) and layout and not (layout.is_replicated or layout.is_partial)
        }
        if record:
            for weight, layout in weights.values():
                record(world.mesh, weight, layout)
            return _without_ranks(function, args, layouts, out_specs, world, record)
        adopt_open(weights, world)
        parts = [_part(*pair, world, number) for number, pair in enumerate(zip(args, layouts, strict=True))]
        is_watched = not has_run and any(isinstance(part, torch.Tensor) and part.requires_grad for part in parts)
        versions = {number: version(part) for number, part in enumerate(parts) if isinstance(part, torch.Tensor)}
        with _RefusesUnseenCollectives() if is_watched else contextlib.nullcontext():
            results = function(*parts)
        has_run |= is_watched
        # Whether a part is the caller's own memory depends on the layout that the tensor happens to have.
        written = [number for number, before in versions.items() if version(parts[number]) != before]
        if isinstance(results, torch.Tensor):
            return _wholes([results], [out_specs], written, world)[0]
        return tuple(_wholes(results, out_specs, written, world))

    return mapped


class _RefusesUnseenCollectives(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in leaves(torch.Tensor, args))
        if getattr(func, "namespace", "") == "c10d" and is_differentiated:
            raise UsageError(
                f"local_map: {user_line()} passes a tensor that needs a gradient to a collective that autograd does "
                "not see. Use one of torch.distributed.nn.functional, or return a Partial()."
            )
        return func(*args, **(kwargs or {}))


def _layout(arg: Any, spec: Spec | None, mesh: Mesh, number: int) -> Layout | None:
    where = f"local_map: argument {number}"
    if isinstance(arg, torch.Tensor):
        return layout_from_spec((None,) * arg.ndim if spec is None else spec, tuple(arg.shape), mesh, where)
    if spec is not None:
        raise UsageError(f"{where} is a {type(arg).__name__}. Give it the spec None.")
    return None


def _part(arg: Any, layout: Layout | None, world: World, number: int) -> Any:
    if layout is None:
        return arg
    if not isinstance(arg, Wrapper):
        record_plain((world.watchdog.count, number), arg, f"argument {number}", "calls a local_map", world)
    return _Part.apply(arg, layout, world)


class _Part(torch.autograd.Function):
    """Where ranks each get all of a tensor, each one's gradient is a term of the whole gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, layout: Layout, world: World) -> torch.Tensor:
        ctx.layout, ctx.world = layout, world
        with recorded_if_sending("calls a local_map", history_of(tensor) if isinstance(tensor, Wrapper) else 0, world):
            return shard_of(tensor, world).to(layout, world).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        placements = (SUM if p == REPLICATE else REPLICATE if p == SUM else p for p in ctx.layout.placements)
        terms = Layout(ctx.layout.shape, tuple(placements))
        local = LocalShard(gradient.contiguous(), terms).to(terms.reduced(), ctx.world)
        return wrapped(LocalShard(local, terms.reduced()), dense_strides(terms.shape), ctx.world), None, None


class _Shared(torch.autograd.Function):
    """Ranks that each have all of a result share its gradient between them."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, copies: int) -> torch.Tensor:
        ctx.copies = copies
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient / ctx.copies, None


def _parsed(results: Any, specs: Any, written: Sequence[int], mesh: Mesh) -> list[Any]:
    if written:
        raise UsageError(f"local_map: the function writes to argument {written[0]}. Return the new values instead.")
    if not isinstance(results, list | tuple) or not all(isinstance(r, torch.Tensor) for r in results):
        raise UsageError("local_map: the function must return a tensor, or a tuple of tensors.")
    if not isinstance(specs, list | tuple) or len(specs) != len(results):
        raise UsageError(f"local_map: the function returns {len(results)} tensors. Give a list of as many specs.")
    return [parse_spec(spec, r.ndim, mesh, "local_map: out_specs") for r, spec in zip(results, specs, strict=True)]


def _without_ranks(
    function: Callable[..., Any],
    args: Sequence[Any],
    layouts: Sequence[Layout | None],
    specs: Any,
    world: World,
    record: Callable[[Mesh, torch.Tensor, Layout], None],
) -> Any:
    """Returns fake results of the whole shapes. The function runs on fake parts, once for each size that a rank has."""

    @functools.cache
    def run(*shapes: tuple[int, ...] | None) -> Any:
        pairs = zip(args, shapes, strict=True)
        parts = [
            arg if shape is None else arg.new_empty(shape).requires_grad_(arg.requires_grad) for arg, shape in pairs
        ]
        try:
            return function(*parts)
        except Exception as error:
            raise UsageError(
                f"make_plan: the function of a local_map cannot run without ranks or data ({error}). Run the model "
                "once with the backend, and save fxshard.last_plan()."
            ) from error

    by_rank = {at: run(*(layout and layout.local_shape(at) for layout in layouts)) for at in world.mesh.coordinates()}
    is_single, wholes = isinstance(first := next(iter(by_rank.values())), torch.Tensor), []
    results, specs = ([first], [specs]) if is_single else (first, specs)
    for number, (axes, partial) in enumerate(_parsed(results, specs, (), world.mesh)):
        shapes = {at: tuple((made if is_single else made[number]).shape) for at, made in by_rank.items()}
        layout, local = layout_of_parts(shapes, axes, dict(partial), world, "local_map"), results[number]
        wholes.append(Root(Geometry.dense(layout.shape, local.dtype), local.device, local.requires_grad, False).fake())
        record(world.mesh, wholes[-1], layout.reduced())
    return wholes[0] if is_single else tuple(wholes)


def _wholes(results: Any, specs: Any, written: Sequence[int], world: World) -> list[torch.Tensor]:
    parsed = functools.partial(_parsed, results, specs, written, world.mesh)
    all_parsed, reports = world.together(
        "local_map", parsed, share=lambda _: [tuple(r.shape) for r in results], is_brief=True
    )
    wholes = []
    for number, (local, (axes, partial)) in enumerate(zip(results, all_parsed, strict=True)):
        shapes = dict(zip(world.mesh.coordinates(), (report[number] for report in reports), strict=True))
        layout = layout_of_parts(shapes, axes, dict(partial), world, "local_map")
        copies = math.prod(n for n, p in zip(world.mesh.shape, layout.placements, strict=True) if p == REPLICATE)
        local = (_Shared.apply(local, copies) if copies > 1 else local).contiguous()
        if not layout.is_replicated:
            geometry = Geometry.dense(layout.shape, local.dtype)
            local = FromLocal.apply(
                local, ShardedStorage(local.detach(), layout, geometry, world, history=new_identity(world))
            )
        wholes.append(local.clone() if layout.is_partial else local)
    return wholes
