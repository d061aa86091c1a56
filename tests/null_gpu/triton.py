"""Checks each launch of a Triton kernel, and with `--interpret` runs it in Triton's interpreter on device memory."""

import contextlib
import functools
import inspect
import re
import types
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_map_only
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests.null_gpu import mode, races
from tests.null_gpu.contracts import Breach
from tests.null_gpu.stubs import enqueue, on_host

# Where torch's name is not libdevice's.
_TORCH_NAMES = {"nearbyint": "round", "llrint": "round"}
_source_of = functools.cache(inspect.getsource)
_PATCH_LANGUAGE = interpreter._patch_lang
_BLOCK_ELEMENTS = 1 << 18  # The interpreter's time goes by programs and loop trips, hardly by elements.


def _elementwise(name):
    """The interpreter has no libdevice."""

    def apply(*args):
        arrays = [torch.from_numpy(np.array(arg.handle.data)) if isinstance(arg, tl.tensor) else arg for arg in args]
        result = getattr(torch, _TORCH_NAMES.get(name, name))(*arrays)
        model = max((arg for arg in args if isinstance(arg, tl.tensor)), key=lambda arg: len(arg.shape))
        dtype = tl.int1 if result.dtype == torch.bool else model.dtype
        kind = tl.block_type(dtype, list(result.shape)) if model.shape else dtype
        return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), kind)

    return apply


def _launch(run, executor, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))

    def work():
        # Called from a kernel, a function leaves the language patched, and Triton's compiler could not run any more.
        with np.errstate(all="ignore"), contextlib.ExitStack() as patches:

            def patch_language(function):
                patches.callback(_PATCH_LANGUAGE(function).restore)
                return types.SimpleNamespace(restore=lambda: None)

            with mock.patch.object(interpreter, "_patch_lang", patch_language):
                run(executor, *args, **kwargs)

    enqueue(work)


def _launch_users_kernel(tuner, args):
    """Inductor interprets only its own kernels. It leaves a user's constants out, and passes the grid last."""
    names = [name for name, kind in tuner.triton_meta["signature"].items() if kind != "constexpr"]
    constants = tuner.triton_meta["constants"] | tuner.configs[0].kwargs
    return tuner.fn[tuple(args[-3:])](**dict(zip(names, args, strict=False)), **constants)


def _with_large_blocks(run, tuner, *args, **kwargs):
    """Inductor's kernels take any block sizes that their masks allow."""
    if tuner.inductor_meta["grid_type"] == "FixedGrid":
        return _launch_users_kernel(tuner, args)
    sizes, blocks = dict(zip(tuner.fn.arg_names, args, strict=False)), tuner.configs[0].kwargs
    if tuner.inductor_meta["grid_type"] == "Grid1D" and "XBLOCK" in blocks:
        rows, width = sizes["xnumel"], triton.next_power_of_2(sizes.get("r0_numel", 1))
        blocks.update({"R0_BLOCK": min(width, 2048)} if "R0_BLOCK" in blocks else {})
        is_masked = "xmask = xindex < xnumel" in inspect.getsource(tuner.fn.fn)
        most = triton.next_power_of_2(rows) if is_masked else rows & -rows
        blocks["XBLOCK"] = max(1, min(most, _BLOCK_ELEMENTS // width))
    return run(tuner, *args, **kwargs)


@functools.cache
def _stored_through(source):
    """The names of the parameters at which a kernel's source stores."""
    return set(re.findall(r"tl\.(?:store|atomic_\w+)\(\s*\(?(\w+)", source))


def _check(kernel, args, kwargs):
    while not isinstance(kernel, triton.JITFunction | interpreter.InterpretedFunction):
        kernel = kernel.fn
    # One from Inductor's cache has only its text.
    source = kernel.src if isinstance(kernel, triton.JITFunction) else _source_of(kernel.fn)
    title = re.search(r"def (\w+)", source)[1]
    for name, given in [*zip(kernel.arg_names, args, strict=False), *kwargs.items()]:
        if isinstance(given, torch.Tensor) and given.is_cuda and given.device.index != torch.cuda.current_device():
            raise Breach(f"null GPU: {title} is launched on another GPU than that of `{name}`.")
        if isinstance(given, torch.Tensor) and given.numel() and not torch._C._data_address(given):
            raise Breach(f"null GPU: {title} is given a null pointer for `{name}`.")
        if races.in_flight():
            races.check(title, given, name in _stored_through(source))


def _checked(run):
    @functools.wraps(run)
    def checked_run(kernel, *args, **kwargs):
        if not kwargs.get("warmup"):
            _check(kernel, args, kwargs)
        return run(kernel, *args, **kwargs)

    return checked_run


def _cast(cast, builder, source, target):
    """The interpreter keeps bfloat16 as integers, and would truncate where a GPU rounds."""
    if tl.bfloat16 not in (source.dtype.scalar, target.scalar):
        return cast(builder, source, target)
    values = torch.from_numpy(np.array(source.data))
    values = values.view(torch.bfloat16) if source.dtype.scalar == tl.bfloat16 else values
    if target.scalar == tl.bfloat16:
        return interpreter.TensorHandle(values.bfloat16().view(torch.uint16).numpy(), target.scalar)
    return cast(builder, interpreter.TensorHandle(values.float().numpy(), tl.float32), target)


def install():
    if mode() == "interpret":
        _install_interpreter()
    for kind in (CachingAutotuner, triton.JITFunction, interpreter.InterpretedFunction):
        kind.run = _checked(kind.run)


def _install_interpreter():
    # Dynamo traces only a `JITFunction`, which a test can make by that name.
    triton.JITFunction.run = lambda kernel, *args, **given: interpreter.InterpretedFunction(kernel.fn).run(
        *args, **given
    )
    cast = interpreter.InterpreterBuilder.cast_impl
    interpreter.InterpreterBuilder.cast_impl = lambda *args: _cast(cast, *args)
    for name in dir(libdevice):
        if not name.startswith("_") and callable(getattr(torch, _TORCH_NAMES.get(name, name), None)):
            setattr(libdevice, name, _elementwise(name))
    executor = interpreter.GridExecutor
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *copies: None
    launch, run = executor.__call__, CachingAutotuner.run
    executor.__call__ = lambda *args, **kwargs: _launch(launch, *args, **kwargs)
    CachingAutotuner.run = lambda *args, **kwargs: _with_large_blocks(run, *args, **kwargs)
