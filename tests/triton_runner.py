"""Builds, or under TRITON_INTERPRET=1 runs, the Triton kernels of the Inductor modules in a folder."""

import contextlib
import json
import math
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxshard  # noqa: F401  Registers its ops.


@contextlib.contextmanager
def mirror_group():
    """Rank 1 of 2, whose peer always sends what it is sent. Gives the group's name."""

    def all_to_all(tensor, received, sent, group):
        return tensor.repeat(math.ceil(sum(received) / len(tensor)))[: sum(received)].clone()

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_to_all_single", all_to_all, "CPU")
        library.impl("all_gather_into_tensor", lambda tensor, size, group: torch.cat([tensor] * size), "CPU")
        library.impl("reduce_scatter_tensor", lambda tensor, op, size, group: tensor.chunk(size)[1] * 2, "CPU")
        library.impl("all_reduce", lambda tensor, op, group: tensor * 2, "CPU")
        library.impl("all_reduce_", lambda tensor, op, group: tensor.mul_(2), "CPU")
        yield dist.group.WORLD.group_name
    dist.destroy_process_group()


class Kernel:
    """One kernel, without the decorator that would tune and launch it on a device."""

    def __init__(self, name, source, path, interpret):
        self.signature = eval(re.search(r"'signature': (\{.*?\})", source)[1])
        self.constants = eval(re.search(r"'constants': (\{.*?\})", source)[1])
        source = re.sub(
            r"@triton_heuristics\..*?(?=@triton\.jit)|triton_helpers\.set_driver_to_\w+\(\)",
            "",
            source,
            flags=re.DOTALL,
        )
        if interpret:  # The interpreter has no libdevice.
            source = source.replace("libdevice.isnan(", "(lambda x: x != x)(").replace("libdevice.", "tl.math.")
        path.write_text(source)
        self.function = runpy.run_path(str(path))[name]
        # The interpreter is slow for each program, and for each element of a block that it reduces.
        is_wide = interpret and "R0_BLOCK" not in source
        self.blocks = {name: 256 if is_wide else 16 for name in self.signature if name.endswith("BLOCK")}

    def compile(self):
        import triton
        from triton.backends.compiler import GPUTarget

        source = triton.compiler.ASTSource(self.function, self.signature, self.constants | self.blocks)
        assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"].startswith(b"\x7fELF")

    def run(self, *args, stream):
        named = dict(zip(self.signature, args, strict=False))
        grid = [
            math.ceil(named[f"{axis}numel"] / self.blocks.get(f"{axis.upper()}BLOCK", 1))
            for axis in "xyz"
            if f"{axis}numel" in named
        ]
        self.function[tuple(grid)](*args, **self.blocks)


def check(folder, half, interpret):
    kernels = []

    def load(self, name, source, device_str):
        kernels.append(Kernel(name, source, folder / f"{half}_{name}.py", interpret))
        return kernels[-1]

    with mock.patch("torch._inductor.async_compile.AsyncCompile.triton", load):
        module = runpy.run_path(str(folder / f"{half}.py"))
    if interpret:
        inputs, expected = torch.load(folder / f"{half}.pt")
        torch.manual_seed(0)
        torch.testing.assert_close(list(module["call"](inputs)), list(expected), rtol=1e-4, atol=1e-5)
    else:
        for kernel in kernels:
            kernel.compile()
    return len(kernels)


if __name__ == "__main__":
    with mirror_group():
        interpreting = os.environ.get("TRITON_INTERPRET") == "1"
        print(json.dumps({half: check(Path(sys.argv[1]), half, interpreting) for half in ("forward", "backward")}))
