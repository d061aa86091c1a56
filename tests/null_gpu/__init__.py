"""Eight H100s for a machine that has none: `python -m tests.null_gpu [--interpret] COMMAND...`.

Torch's CUDA build runs unchanged over stubs of the CUDA runtime, the driver, cuBLAS and NCCL. Dispatch, argument
checks, the caching allocator, ProcessGroupNCCL, CUDA graph capture and Triton's compiler are the real ones. Device
memory is host memory that is never touched unless something is copied, so large models cost little.

By default kernels compute nothing. With `--interpret` they do, on the CPU. Timing means nothing either way.

    __main__.py    builds the stubs, and starts a command over them
    cuda.cpp       the CUDA runtime, the driver and cuBLAS
    nccl.cpp       NCCL's entry points, which hand each call to nccl.py
    stubs.py       the stubs' counters and hooks, from Python
    nccl.py        lists NCCL's calls, and carries them out over gloo
    matching.py    matches each of those with its peers'
    races.cpp      follows the collectives in flight
    races.py       checks each kernel's memory against those
    contracts.py   what the real attention and matmul kernels need of their arguments
    cudnn.py       shape functions in place of cuDNN
    aten.py        checks ATen's CUDA kernels, and with --interpret runs their CPU twins
    attention.py   --interpret: the fused attention kernels, which have no twins
    triton.py      checks Triton kernels, and with --interpret runs them in Triton's interpreter
"""

import importlib
import os
import warnings


def mode():
    """`"null"`, `"interpret"`, or None outside the null GPU."""
    return os.environ.get("NULL_GPU")


def attach():
    """`import torch` calls this through an entry point, so that programs need no change."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # That a kernel is replaced.
        for name in ("nccl", "cudnn", "aten", "triton"):
            importlib.import_module(f"{__name__}.{name}").install()
