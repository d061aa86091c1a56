"""Runs Triton kernels, Inductor's and fxshard's own, in Triton's interpreter straight on device memory."""

import inspect

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_map_only
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests.null_gpu.stubs import enqueue, on_host

# Where torch's name is not libdevice's.
_TORCH_NAMES = {"nearbyint": "round", "llrint": "round"}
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
        with np.errstate(all="ignore"):
            run(executor, *args, **kwargs)

    enqueue(work)


def _with_large_blocks(run, tuner, *args, **kwargs):
    """Inductor's kernels take any block sizes that their masks allow."""
    sizes, blocks = dict(zip(tuner.fn.arg_names, args, strict=False)), tuner.configs[0].kwargs
    if tuner.inductor_meta["grid_type"] == "Grid1D" and "XBLOCK" in blocks:
        rows, width = sizes["xnumel"], triton.next_power_of_2(sizes.get("r0_numel", 1))
        blocks.update({"R0_BLOCK": min(width, 2048)} if "R0_BLOCK" in blocks else {})
        is_masked = "xmask = xindex < xnumel" in inspect.getsource(tuner.fn.fn)
        most = triton.next_power_of_2(rows) if is_masked else rows & -rows
        blocks["XBLOCK"] = max(1, min(most, _BLOCK_ELEMENTS // width))
    return run(tuner, *args, **kwargs)


def install():
    for name in dir(libdevice):
        if not name.startswith("_") and callable(getattr(torch, _TORCH_NAMES.get(name, name), None)):
            setattr(libdevice, name, _elementwise(name))
    executor = interpreter.GridExecutor
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *copies: None
    launch, run = executor.__call__, CachingAutotuner.run
    executor.__call__ = lambda *args, **kwargs: _launch(launch, *args, **kwargs)
    CachingAutotuner.run = lambda *args, **kwargs: _with_large_blocks(run, *args, **kwargs)
