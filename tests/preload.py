"""What the process from which ranks are forked does once, so that no rank has to. It must start no thread."""

import importlib

from torch._inductor.cpu_vec_isa import pick_vec_isa

for name in ("tests.ranks", "tests.models", "torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
pick_vec_isa()  # It builds and loads a program for each instruction set.
