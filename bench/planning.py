"""Plans large Llamas for H100s in this one process: `scripts/bench planning`."""

from __future__ import annotations

import argparse
import os
import resource
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxshard
from fxshard.capture.stand_ins import model_from_config
from fxshard.compiler.ahead.planning import plan_on, plan_trace
from fxshard.compiler.ahead.tracing import Trace, trace_model
from fxshard.cost.hardware import BUILT_IN
from fxshard.exporting.running import rename_groups
from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.planner.progress import Progress

_GIB = 1 << 30
_SEQUENCE = 8192
# Width, MLP width, heads, layers, sequences in a batch, and the mesh.
MODELS = {
    "8b": (4096, 14336, 32, 32, 16, {"dp": 8, "tp": 8}),
    "8b-8-layers": (4096, 14336, 32, 8, 16, {"dp": 8, "tp": 8}),
    "8b-80-layers": (4096, 14336, 32, 80, 16, {"dp": 8, "tp": 8}),
    "70b": (8192, 28672, 64, 80, 16, {"dp": 8, "tp": 8}),
    "405b": (16384, 53248, 128, 126, 64, {"outer": 8, "dp": 8, "tp": 8}),
}


def _trace(name: str) -> Trace:
    width, inner, heads, layers, batch, _ = MODELS[name]
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        num_hidden_layers=layers,
        vocab_size=128256,
        max_position_embeddings=_SEQUENCE,
    )
    tokens = {key: torch.empty(batch, _SEQUENCE, dtype=torch.int64, device="meta") for key in ("input_ids", "labels")}
    return trace_model(
        model_from_config(config, torch.bfloat16), (), {**tokens, "use_cache": False}, "cuda", Progress()
    )


def hand_written(mesh: Mesh) -> dict[str, dict[str, Any]]:
    """The stored layouts of the usual schemes. The last axis lies within a host."""
    *outer, tp = mesh.names

    def megatron(rest: Any) -> dict[str, Any]:
        columns = dict.fromkeys(("*[qkv]_proj.weight", "*gate_proj.weight", "*up_proj.weight"), (tp, rest))
        rows = dict.fromkeys(("*o_proj.weight", "*down_proj.weight"), (rest, tp))
        return {**columns, **rows, "*norm.weight": (rest,), "*.weight": (tp, rest)}

    return {
        "DDP": {"*norm.weight": (None,), "*.weight": (None, None)},
        "FSDP": {"*norm.weight": (mesh.names,), "*.weight": (mesh.names, None)},
        "Megatron": megatron(None),
        "FSDP + Megatron": megatron(tuple(outer)),
    }


def run_on_fakes(plan: fxshard.Plan, mesh: Mesh) -> int:
    """Runs the first rank's forward and backward in a fake process group, and returns the number of their ops."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=mesh.size)
    try:
        device_mesh = dist.init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names)
        groups, count = {name: device_mesh.get_group(name).group_name for name in mesh.names}, 0
        for entry in plan._contents.entries.values():
            for module in entry.modules():
                rename_groups(module, groups)
                ends = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
                examples, wanted = ([node.meta["val"] for node in nodes] for nodes in ends)
                with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
                    results = module(*(torch.empty_strided(t.shape, t.stride(), dtype=t.dtype) for t in examples))
                if [tensor.shape for tensor in results] != [tensor.shape for tensor in wanted]:
                    raise SystemExit("the program's results do not have the planned shapes.")
                count += len(module.graph.nodes)
        return count
    finally:
        dist.destroy_process_group()


def _row(name: str, plan: fxshard.Plan) -> str:
    sizes = f"{plan.peak_bytes / _GIB:5.1f} GiB at the peak, {plan.comm_bytes / _GIB:6.1f} GiB sent"
    return f"  {name:16} {plan.step_seconds:7.3f} s a step, {sizes}, gap {plan.gap:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--hand-written", action="store_true", help="price DDP, FSDP, Megatron and their mix too")
    parser.add_argument("--plan", action="store_true", help="print the plan too")
    flags = parser.parse_args()
    mesh, hardware, trace = Mesh.from_dict(MODELS[flags.model][-1]), BUILT_IN["h100"], _trace(flags.model)
    plan = plan_trace(trace, [mesh], hardware, Options(), Progress())
    timings, memory = plan.timings, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{flags.model} on {mesh}:", *(f"{stage} {seconds:.0f} s," for stage, seconds in timings.items()), end=" ")
    print(f"{(timings['solve'] + timings['lower']) / timings['trace']:.2f}x the tracing time, in {memory:.1f} GB")
    print(_row("fxshard", plan) + f"\n{plan}" * flags.plan, flush=True)
    started = time.perf_counter()
    print(f"  {run_on_fakes(plan, mesh)} ops ran on fake tensors in {time.perf_counter() - started:.0f} s", flush=True)
    for name, shardings in hand_written(mesh).items() if flags.hand_written else ():
        pinned = plan_on(trace, mesh, hardware, Options.parse({"shardings": shardings})).plan
        fits = hardware.memory_bytes is None or pinned.peak_bytes <= hardware.memory_bytes
        print(_row(name, pinned) + ", and does not fit" * (not fits), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder  # So that it searches.
        main()
