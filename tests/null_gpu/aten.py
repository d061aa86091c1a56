"""Checks each of ATen's CUDA kernels for races and against its contract, and with `--interpret` gives it its values.

The real kernel is called first. It checks the arguments, allocates the results and advances the generator. The CPU's
kernel then fills the results in.
"""

import functools
import re
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.null_gpu import attention, contracts, mode, races
from tests.null_gpu.stubs import LIBRARY, enqueue, on_host

aten = torch.ops.aten
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_LIBRARY = torch.library.Library("aten", "IMPL")
# These launch no kernel, or only call other ops.
_LEFT_ALONE = re.compile(r"empty|set_$|resize|_resize|record_stream|is_|_local_scalar|_fused_sdp|cudnn_batch|_?pin_")
# These have no kernel for CUDA alone, but launch some.
_GENERIC = ("copy_",)
# The real kernels of these read results back, call libraries that have no stub, or wrap a number on the device, which
# torch cannot hand to a Python kernel.
_CPU_ONLY = re.compile(r"_?linalg_(?!vector_norm|cross)|_fft_|lu_|_?cholesky|triangular|geqrf|ormqr|histc|pow\.Scalar")
_ALWAYS = (aten.gt.Tensor,)  # `all_gather_object` finds the longest pickle on the device.
_WITHOUT_TWIN = (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INTERPRETS = mode() == "interpret"
_inside = threading.local()


def _to_host(item):
    if isinstance(item, torch.device):
        return torch.device("cpu")
    return on_host(item) if isinstance(item, torch.Tensor) else None if isinstance(item, torch.Generator) else item


def _with_tensors(op, args):
    """Torch hands Python kernels a wrapped number as a number, which few ops take back."""
    kinds = (str(formal.type) for formal in op._schema.arguments)
    is_wrapped = [
        kind == "Tensor" and isinstance(arg, int | float | complex) for kind, arg in zip(kinds, args, strict=False)
    ]
    return [torch.tensor(arg, device="cpu") if wrapped else arg for arg, wrapped in zip(args, is_wrapped, strict=True)]


def _call_real(op, kernel, args, kwargs):
    was_inside, _inside.active = getattr(_inside, "active", False), True
    try:
        return kernel.call_boxed(_CUDA, *_with_tensors(op, args), **kwargs)
    finally:
        _inside.active = was_inside


def _seed_source(kwargs, device):
    """Gives a number that follows the generator's seed and offset, which in a CUDA graph are known only at launch."""
    generator = (kwargs.get("generator") or torch.cuda.default_generators[device.index]).graphsafe_get_state()
    place = LIBRARY.null_gpu_captured_so_far()
    return lambda: hash((generator.initial_seed(), generator.get_offset(), place)) % (1 << 31)


def _run(op, kernel, *args, **kwargs):
    if getattr(_inside, "active", False):
        return _call_real(op, kernel, args, kwargs)
    contracts.check(op, args, kwargs)
    if races.in_flight():
        races.check_arguments(op, args, kwargs)
    if _INTERPRETS or op in _ALWAYS or op == aten.pow.Scalar:
        results = _interpret(op, kernel, args, kwargs)
    else:
        results = _call_real(op, kernel, args, kwargs)
    if races.in_flight():
        races.check(op, results, is_write=True)
    return results


def _interpret(op, kernel, args, kwargs):
    if op == aten.pow.Scalar and not _INTERPRETS:
        return torch.full((), args[0], device=args[1].device).pow(args[1])
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
    is_masked = op.overloadpacket in (aten.index, aten._index_put_impl_) and any(
        index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
    )
    is_dynamic = _DATA_DEPENDENT.intersection(op.tags) and op.overloadpacket != aten.index
    if is_masked or is_dynamic or _CPU_ONLY.match(op.__name__):
        return _run_on_cpu_alone(op, tensors[0].device, args, kwargs)

    results = _call_real(op, kernel, args, kwargs)
    made = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    seed = _seed_source(kwargs, (tensors or made)[0].device) if is_random else None
    host_args, host_kwargs, targets = tree_map(_to_host, (args, kwargs, results))
    enqueue(functools.partial(_compute, op, seed, host_args, host_kwargs, targets))
    return results


def _compute(op, seed, args, kwargs, targets):
    with torch.random.fork_rng(devices=[], enabled=seed is not None), torch._C._DisableAutocast(), torch.no_grad():
        if seed is not None:
            torch.default_generator.manual_seed(seed())
        if op in attention.KERNELS:
            attention.compute(op, args, kwargs, targets)
            return
        if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
            args = _with_tensors(op, args)
        twin = torch._decomp.decomposition_table[op] if op in _WITHOUT_TWIN else op
        for target, values in zip(tree_leaves(targets), tree_leaves(twin(*args, **kwargs)), strict=True):
            if isinstance(target, torch.Tensor) and values is not None and target.shape == values.shape:
                target.copy_(values)


def _run_on_cpu_alone(op, device, args, kwargs):
    torch.cuda.current_stream(device).synchronize()
    originals = {}

    def to_host(tensor):
        host = on_host(tensor)
        originals[id(host)] = host, tensor
        return host

    args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
    results = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: originals[id(t)][1] if id(t) in originals else t.to(device), results)


def install():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, local_name = name.partition("::")
        if namespace != "aten" or _LEFT_ALONE.match(packet := local_name.partition(".")[0]):
            continue
        if has_kernel(name, "CUDA") or local_name in _GENERIC:
            op = getattr(getattr(aten, packet), local_name.partition(".")[2] or "default")
            if not op.is_view:
                _LIBRARY.impl(op, functools.partial(_run, op, torch.library.get_kernel(op, "CUDA")), "CUDA")
