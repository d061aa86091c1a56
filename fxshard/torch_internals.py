"""Every private torch API that fxshard uses, so that a new torch release is checked in one place."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch._inductor.config as inductor_config
import torch.distributed._functional_collectives  # Registers the collectives' fake kernels.
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxshard.errors import Uncapturable

__all__ = [
    "CustomGraphPass",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "aot_function",
    "core_aten_decompositions",
    "descriptors",
    "enable_python_dispatcher",
    "get_decompositions",
    "get_hash_for_files",
    "inductor_config",
    "make_fx",
    "min_cut_rematerialization_partition",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

collectives = torch.ops._c10d_functional
assert_async = torch.ops.aten._assert_async.msg
real_tensors = torch.utils._python_dispatch._disable_current_modes
untraced = proxy_tensor.disable_proxy_modes_tracing
torch_functions_skipped = torch._C.DisableTorchFunction
source_deferred = _use_lazy_graph_module  # A traced graph gets its Python source only when it is run.
saved_hooks_paused = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing
autocast_disabled = torch._C._DisableAutocast
is_inside_functorch = torch._C._are_functorch_transforms_active
autograd_skipped = torch._C._AutoDispatchBelowAutograd
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
views_replayed_in_backward = torch.autograd._force_original_view_tracking
no_torch_function: Any = torch._C._disabled_torch_function_impl
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
CustomFunctionNode = torch.autograd.function.BackwardCFunction


def schema(op: OpOverload) -> Any:
    return op._schema


def sole_overload(op: Any) -> OpOverload | None:
    """The operator that an overload, a packet of just one or a `custom_op` stands for."""
    if isinstance(op, torch._ops.OpOverloadPacket) and len(names := op.overloads()) == 1:
        op = getattr(op, names[0])
    op = op._opoverload if isinstance(op, torch.library.CustomOpDef) else op
    return op if isinstance(op, OpOverload) else None


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines `op` only in terms of other ops."""
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, even empty, fake or wrapper ones."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _references(tensor: torch.Tensor) -> tuple[int, ...]:
    """Counts of what holds a tensor's memory, and of what holds its base."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata)
    return (holders,) if (base := tensor._base) is None else (holders, base._use_count(), sys.getrefcount(base))  # type: ignore[attr-defined]


def has_live_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor can reach this one's memory. The base of a view counts only if something else holds it."""
    with torch.inference_mode(False):
        alone = torch.empty(1) if tensor._base is None else torch.empty(1).view(1)
    return _references(tensor) != _references(alone)


def is_held_by_autograd(tensor: torch.Tensor) -> bool:
    """Whether anything but its Python object refers to the tensor, as a live autograd graph does."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_held_by_profiler(tensor: torch.Tensor) -> bool:
    """A profiler that records shapes keeps weak references to each op's inputs, and torch swaps no such tensor."""
    tensor.detach()  # One that is running would see the ops that prepare a swap.
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return True
    return False


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchanges what two objects are. `torch.utils.swap_tensors` refuses those that Dynamo has weak references to."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, Parameter)` true for a tensor subclass."""
    tensor._is_param = True


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own parameters and buffers, and the names of those buffers that a state dict leaves out."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def reattach_hooks(tensor: torch.Tensor) -> None:
    """After a swap the Python object still has its hooks, but autograd no longer knows of them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def set_geometry(
    tensor: torch.Tensor, like: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> None:
    """Points a wrapper tensor at the (empty) storage of `like`, without reaching `__torch_dispatch__`."""
    with torch.utils._mode_utils.no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(tensor, like.untyped_storage(), offset, shape, strides)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)


def _tracer() -> Any:
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


def current_graph() -> torch.fx.Graph:
    """The one that `make_fx` is tracing."""
    return _tracer().graph


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    slot = proxy_tensor.get_proxy_slot(tensor, _tracer(), None)
    return None if slot is None else slot.proxy.node


def stand_for(tensor: torch.Tensor, node: torch.fx.Node) -> None:
    """Makes the trace take `tensor` for the result of `node`."""
    node.meta["val"] = tensor
    proxy_tensor.track_tensor(tensor, torch.fx.Proxy(node, _tracer()), constant=None, tracer=_tracer())


def new_fake_mode() -> FakeTensorMode:
    """A mode for static shapes in which an op whose result depends on data raises."""
    shape_env = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    return FakeTensorMode(shape_env=shape_env, static_shapes=True, allow_non_fake_inputs=True)


def new_size(mode: FakeTensorMode, name: str, hint: int) -> Any:
    """A symbolic int of at least 2."""
    assert mode.shape_env is not None
    source = torch._dynamo.source.LocalSource(name)
    size = mode.shape_env.create_symbol(hint, source, dynamic_dim=symbolic_shapes.DimDynamic.DYNAMIC)
    return mode.shape_env.create_symintnode(size, hint=hint, source=source)


def size_named(like: Any, symbol: Any) -> Any:
    """The symbolic int for a symbol that belongs with the size `like`."""
    shape_env = like.node.shape_env
    values = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return shape_env.create_symintnode(symbol, hint=int(values[symbol]))


def hint_of(number: Any) -> Any:
    """What a symbolic number is in the call that is being traced."""
    if number.node.hint is None:
        raise Uncapturable("a size in it depends on data")
    return number.node.hint


def expression_of(number: Any) -> Any:
    return number.node.expr


def evaluate_formula(numbers: dict[Any, Any], formula: Any) -> Any:
    return sympy_interp(PythonReferenceAnalysis, numbers, formula)


def guards_of(mode: FakeTensorMode, sizes: Sequence[Any]) -> list[str]:
    """Python for all that has been assumed of them, in which they are `L['t0']` and so on."""
    assert mode.shape_env is not None
    sources = [torch._dynamo.source.LocalSource(f"t{at}") for at in range(len(sizes))]
    return mode.shape_env.produce_guards(list(sizes), sources, ignore_static=False)


@functools.lru_cache(maxsize=1 << 14)
def _compiled_guard(guard: str) -> types.CodeType:
    return compile(guard, "<guard>", "eval")


def guards_hold(guards: Sequence[str], sizes: Sequence[int]) -> bool:
    names = {**symbolic_shapes.SYMPY_INTERP, "L": {f"t{at}": size for at, size in enumerate(sizes)}}
    try:
        return all(eval(_compiled_guard(guard), names) for guard in guards)
    except ZeroDivisionError:
        return False


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


@contextlib.contextmanager
def tracing_with(mode: FakeTensorMode) -> Iterator[None]:
    with tracing(TracingContext(mode)):
        yield


TracingErrors = (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError)
DataDependentErrors = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
    torch._subclasses.fake_tensor.UnsupportedOperatorException,
    torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
)


def source_of(placeholder: torch.fx.Node) -> str:
    """The Python expression through which Dynamo reached a graph input."""
    return _expression(getattr(placeholder.meta.get("grapharg"), "source", None), placeholder.name)


def _expression(source: Any, default: str) -> str:
    name = getattr(source, "name", default)
    return name() if callable(name) else name


def is_wrapped_number(placeholder: torch.fx.Node) -> bool:
    """Whether a graph input is a Python float that Dynamo passes as a 0-d tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


def has_static_address(tensor: torch.Tensor) -> bool:
    """Whether `mark_static_address` has been called on it."""
    return getattr(tensor, "_dynamo_static_input_type", None) is not None


def compile_call_site() -> Any | None:
    """An object that lives as long as the `torch.compile` callable whose graph is being compiled."""
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), torch._TorchCompileWrapper):
            return frame.f_locals["self"]
    return None


def outermost_module() -> torch.nn.Module | None:
    """The first module on the call stack, as it was before `torch.compile` wrapped it."""
    frame, module = sys._getframe(), None
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            module = frame.f_locals["self"]
    return getattr(module, "_orig_mod", module)


def without_dynamo(function: _Function) -> _Function:
    """Dynamo neither traces `function` nor compiles the frames under it."""
    return torch._dynamo.disable(function)


@contextlib.contextmanager
def compiled_once(
    model: Any, backend: Callable[[torch.fx.GraphModule], Any], is_pure: bool = False
) -> Iterator[Callable[..., Any]]:
    """`model` under a backend whose graphs Dynamo then forgets, so that they count towards no recompile limit.

    If it `is_pure`, it must be one graph, and what it does to Python objects is left undone.
    """
    codes, limits = [], {"recompile_limit": 1024, "accumulated_recompile_limit": 4096}

    def compile_graph(module: torch.fx.GraphModule, example_inputs: Any) -> Any:
        codes.append(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().f_code)
        return backend(module)

    try:
        with torch._dynamo.config.patch({**limits, "replay_side_effects": not is_pure}):
            yield torch.compile(model, backend=compile_graph, dynamic=False, fullgraph=is_pure)
    finally:
        for code in codes:
            torch._dynamo.reset_code(code)


def changed_objects() -> list[str]:
    """Expressions for the Python objects that the frame being compiled changes and did not make.

    The globals of other modules are left out. Libraries set those during a call, and put them back.
    """
    frame = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    effects, keywords = frame.output.side_effects, f"L[{inspect.getargs(frame.f_code).varkw!r}]"  # Each call's own.
    base = torch._dynamo.variables.base
    older = (base.AttributeMutationExisting, base.ValueMutationExisting)
    names = (
        _expression(own.source, "") for own in effects._get_modified_vars() if isinstance(own.mutation_type, older)
    )
    return [name for name in names if name != keywords and not name.startswith("G['__import_")]


def materialised(tensor: torch.Tensor) -> torch.Tensor:
    """Makes Inductor put the values in memory, contiguously."""
    prims = importlib.import_module("torch._inductor.inductor_prims")
    return prims.force_stride_order(tensor, torch._prims_common.make_contiguous_strides_for(tensor.shape))


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


# Inductor takes seconds to import, which a program that never fuses should not pay.
def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    importlib.import_module("torch._inductor.lowering")  # Some decompositions use it without importing it.
    return dict(select_decomp_table())


def has_inductor_setting(name: str) -> bool:
    return name in inductor_config._config  # type: ignore[attr-defined]


def cuda_graph_settings() -> dict[str, Any]:
    """What a forward and its backward share, so that Inductor records them into one pool of memory."""
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.utils import BoxedBool

    return {"cudagraphs": BoxedBool(True), "boxed_forward_device_index": BoxedDeviceIndex(None)}


@functools.cache
def release_cuda_graphs_before_shutdown() -> None:
    """NCCL waits, for ever, to destroy a communicator that a CUDA graph has captured (pytorch#115388).

    `destroy_process_group` has no hook, so this goes ahead of its first step, and of the interpreter's exit.
    """
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    group_type: Any = torch.distributed.ProcessGroup
    shutdown = group_type.shutdown

    def release_and_shut_down(group: Any) -> None:
        if sys._getframe(1).f_locals.get("pg") is torch.distributed.group.WORLD:  # Other groups may come and go.
            reset_cudagraph_trees()
        shutdown(group)

    group_type.shutdown = release_and_shut_down
    atexit.register(reset_cudagraph_trees)


def can_capture_any_generator() -> bool:
    """Before torch 2.14, a CUDA graph must be told in advance of each generator but the default one."""
    return torch.__version__ >= "2.14"  # It compares as a version.


def _run_joint_passes(module: torch.fx.GraphModule) -> None:
    """Those that Inductor runs before it splits forward from backward. They pad products, and fuse attention."""
    from torch._inductor.compile_fx import record_original_output_strides
    from torch._inductor.fx_passes.joint_graph import joint_graph_passes

    record_original_output_strides(module)
    # Folding would turn `x + zeros` into `x`, where lowering has seen to it that results share no memory with inputs.
    with inductor_config.patch(joint_graph_constant_folding=False):
        joint_graph_passes(module)


def inductor_compile(
    module: torch.fx.GraphModule, inputs: list[Any], mode: FakeTensorMode, donated: Sequence[int], **settings: Any
) -> Callable[[list[Any]], Any]:
    """Compiles a functional ATen graph whose results keep their traced strides.

    The callable empties its list, and a backward may overwrite the inputs that are `donated`.
    """
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.virtualized import V

    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(tree_leaves(output.args))))
    with tracing_with(mode), V.set_fake_mode(mode), enable_python_dispatcher():
        if any(isinstance(tensor, torch.Tensor) and tensor.is_cuda for tensor in inputs):
            _run_joint_passes(module)
        if donated:
            TracingContext.get().fw_metadata = types.SimpleNamespace(bw_donated_idxs=list(donated))  # type: ignore[assignment]
        return compile_fx_inner(module, inputs, layout_opt=False, **{"is_inference": True, **settings})


def with_cpu_allocator(compiled: Any, allocate: Callable[..., torch.Tensor]) -> Any:
    """Makes the code that Inductor has generated call `allocate` in place of `empty_strided_cpu`."""
    scope = getattr(getattr(compiled, "current_callable", None), "__globals__", {})
    if "empty_strided_cpu" in scope:
        scope["empty_strided_cpu"] = allocate
    return compiled


def is_cacheable(module: torch.fx.GraphModule) -> bool:
    """By AOTAutograd's own test, and unless the user has turned torch's caches off."""
    from torch._functorch._aot_autograd import autograd_cache

    try:
        autograd_cache.check_cacheable(module)
    except autograd_cache.BypassAOTAutogradCache:
        return False
    return not torch.compiler.config.force_disable_caches


def tracing_state() -> Any:
    """The global settings that tracing and compiling depend on."""
    cuda = torch.backends.cuda
    kernels = (cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled)
    configs = (inductor_config, torch._functorch.config)
    return (
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        [is_enabled() for is_enabled in kernels],
        (torch.is_inference_mode_enabled(), torch.get_default_device(), torch._C._get_sdp_priority_order()),
        (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.backends.cpu.get_cpu_capability()),
        torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        [config.save_config_portable() for config in configs],
    )


def inductor_key(compiled: Any) -> str | None:
    """Under which Inductor has cached what `inductor_compile` gave."""
    return getattr(compiled, "_fx_graph_cache_key", None)


def inductor_lookup(key: str, is_backward: bool) -> Callable[[list[Any]], Any] | None:
    from torch._inductor.codecache import FxGraphCache
    from torch._inductor.output_code import CompiledFxGraphConstants
    from torch._inductor.utils import BoxedBool

    constants = CompiledFxGraphConstants()
    with tracing_with(new_fake_mode()):
        compiled, _ = FxGraphCache._lookup_graph(key, [], True, None, constants)
        if compiled is not None:
            compiled.post_compile([], constants, {"cudagraphs": BoxedBool(False), "is_backward": is_backward})
    return compiled


def allow_foreach(cls: type) -> None:
    """Lets optimizers and `clip_grad_norm_` use their `foreach` forms on a tensor subclass, as DTensor does."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        if cls not in (supported := importlib.import_module(module)._foreach_supported_types):
            supported.append(cls)


def edit_next_step(optimizer: Any, edit: Callable[[dict[str, Any], list[list[Any]]], None]) -> None:
    """Calls `edit` with each group, and the lists that torch's optimizer fills: parameters, gradients, state, steps."""

    def fill(group: dict[str, Any], *lists: Any) -> Any:
        if group is optimizer.param_groups[-1]:
            del optimizer._init_group
        result = type(optimizer)._init_group(optimizer, group, *lists)
        if TracingContext.try_get() is None:  # A step that failed leaves this in place, and Dynamo calls it too.
            edit(group, [own for own in lists if own])
        return result

    optimizer._init_group = fill


def allow_split_points() -> torch.library.Library:
    """Lets `tensor_split` take a tensor subclass as its indices, for as long as the result is kept.

    Its C++ form reads their memory before any subclass is asked. Its Python form calls `item`.
    """
    op: Any = torch.ops.aten.tensor_split.tensor_indices_or_sections

    def split(tensor: torch.Tensor, points: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
        if type(points) is torch.Tensor:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, points, dim)
        return op.decompose(tensor, points, dim)

    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(op, split, key)
    return library


def gather_in_state_dicts(cls: type, gather: Callable[[Any], torch.Tensor]) -> None:
    """Makes `StateDictOptions(full_state_dict=True)` gather a tensor subclass, as it does DTensor. It has no hook."""
    utilities: Any = importlib.import_module("torch.distributed._state_dict_utils")
    original = utilities._gather_state_dict

    def gathering(state_dict: Any, **settings: Any) -> Any:
        ranks = settings.get("ranks_only")
        is_kept = not ranks or torch.distributed.get_rank(settings.get("pg")) in ranks

        def one(tensor: torch.Tensor) -> torch.Tensor | None:
            full = gather(tensor)
            return None if not is_kept else full.cpu() if settings.get("cpu_offload") else full

        return original(tree_map_only(cls, one, state_dict), **settings)

    for module in (utilities, sys.modules.get("torch.distributed.checkpoint.state_dict")):
        if getattr(module, "_gather_state_dict", None) is original:
            vars(module)["_gather_state_dict"] = gathering


@contextlib.contextmanager
def quiet_fake_mode() -> Iterator[None]:
    """A fake mode that raises its errors without also logging them."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with FakeTensorMode():
            yield
    finally:
        logger.disabled = was_disabled


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares the memory of `tensor` until something asks to write to either."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Not every allocator's memory can be shared in this way.
        return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *_place_of(tensor))


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def read_only_alias(tensor: torch.Tensor) -> torch.Tensor:
    """For a tensor that is copied on write. Generated code asks to write to all its inputs. It keeps nothing alive."""
    nbytes, address = tensor.untyped_storage().nbytes(), torch._C._data_address(tensor)  # type: ignore[attr-defined]
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, nbytes)
    return tensor.new_empty(0).set_(storage, *_place_of(tensor))


def saved_unchecked(ctx: Any) -> list[torch.Tensor]:
    """The saved tensors, even if they have been written to since."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def release_saved_tensors(ctx: Any) -> None:
    """Unless the graph is retained, lets each saved tensor be freed at its last use within backward."""
    ctx.maybe_clear_saved_tensors()
