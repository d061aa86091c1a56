"""What the process from which ranks are forked does once, so that no rank has to. It must start no thread."""

import importlib

import torch
import tqdm
from torch._inductor.cpu_vec_isa import pick_vec_isa

for name in ("tests.ranks", "tests.models", "torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
pick_vec_isa()  # It builds and loads a program for each instruction set.
tqdm.tqdm.monitor_interval = 0
# A process's first compile imports and builds much.
importlib.import_module("fxshard.backend")
importlib.import_module("fxshard.rules").decomposition_table()
# A CUDA build refuses to run backward in a process that was forked after one.
torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(torch.ones(2, requires_grad=not torch.version.cuda))
torch.compiler.reset()
