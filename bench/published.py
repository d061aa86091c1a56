"""Pins the plan of each published run, and sets its predicted step beside the published one. It needs no GPU."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import importlib
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import fxshard
from bench.decoder import Decoder, Scheme
from fxshard.compiler.ahead.planning import plan_on
from fxshard.compiler.ahead.tracing import Trace, trace_model
from fxshard.cost.hardware import BUILT_IN, Hardware
from fxshard.integrations.jobs import Recipe, language_job
from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.planner.pipeline import search
from fxshard.planner.progress import Progress
from fxshard.planner.schemes import weight_sources
from fxshard.planner.solver import memory_search
from fxshard.planner.solver.objective import Objective
from fxshard.rules.kinds import is_elementwise

Run = dict[str, Any]
_ASYNC_TP = 0.6  # The share of a gather or a scatter that its product hides.
_HBM2E_SPEED = 0.63  # Of its products, at 500 W, against those of an H100 at 700 W.
_CONFIG_NAMES = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads", "vocab": "vocab_size",
    "kv_heads": "num_key_value_heads", "ffn": "intermediate_size", "head_dim": "head_dim", "experts": "num_experts",
    "top_k": "num_experts_per_tok",
}  # fmt: skip
_WAYS = {  # For each axis, the way in which it splits attention: which dims of the queries and of the keys.
    "replicate": {(0, 0)}, "fsdp": {(0, 0)}, "tp": {(1, 1), (1, None)}, "cp": {(2, 2), (2, None)},
}  # fmt: skip


def hardware_of(run: Run) -> Hardware:
    """The built-in profile of its GPU, with what the source says of the part and of the network."""
    name = next((name for name in BUILT_IN if name != "cpu" and name in run["gpu"].lower()), None)
    if name is None:
        raise SystemExit(
            f"{run['name']}: there is no profile for {run['gpu']!r}. The built-in ones are {list(BUILT_IN)}."
        )
    hardware = BUILT_IN[name]
    changes: dict[str, Any] = {"product_overlap": _ASYNC_TP * run["async_tp"]}
    if name == "h100" and "hbm2e" in run["gpu"].lower():
        speeds = {
            "flops_per_second": _HBM2E_SPEED,
            **dict.fromkeys(("memory_bytes_per_second", "optimizer_bytes_per_second"), 2400 / 3350),
        }
        changes |= {key: getattr(hardware, key) * share for key, share in speeds.items()}
    if "gb200" in run["gpu"].lower():
        changes["flops_per_second"] = hardware.flops_per_second * 2500 / 2250
    if (network := re.search(r"(\d+) Gbps network", run.get("gpu_note", ""))) and hardware.between_hosts:
        share = int(network[1]) / hardware.ranks_per_host / (200 if name == "a100" else 400)
        timings = {
            way: dataclasses.replace(timing, bytes_per_second=timing.bytes_per_second * share)
            for way, timing in vars(hardware.between_hosts).items()
        }
        changes["between_hosts"] = dataclasses.replace(hardware.between_hosts, **timings)
    return dataclasses.replace(hardware, memory_bytes=None, **changes)


def scheme_of(run: Run) -> Scheme:
    return Scheme(run["mesh"], shards_optimizer=run.get("framework") == "NeMo")


@functools.lru_cache(maxsize=1)
def _traced(described: str) -> Trace:
    run = json.loads(described)
    with torch.device("meta"):
        model = Decoder(run["model"], scheme_of(run), run["recompute"]).bfloat16()
        tokens = [
            torch.empty(run["global_batch"] // (run["passes"] or 1), run["sequence"], dtype=torch.int64)
            for _ in range(2)
        ]
    if run["float8"]:  # As torchtitan does, it leaves the head alone.
        importlib.import_module("torchao.float8").convert_to_float8_training(model.layers)
    return trace_model(model, tokens, {}, "cuda", Progress())


@contextlib.contextmanager
def _held_to(run: Run) -> Iterator[None]:
    """What no option pins: how each axis splits products and attention, and the chunks of an interleaved pipeline."""
    ways = {axis: _WAYS[name] for axis, name in enumerate(run["mesh"]) if name != "pp"}
    tensor_axes = {axis for axis, name in enumerate(run["mesh"]) if name == "tp"}

    def objective(space: Any, **settings: Any) -> Objective:
        shapes = {
            n: edge.value.shape for n, edge in enumerate(space.graph.inputs) if edge.value.dtype.is_floating_point
        }
        rank = run["model"].get("lora_rank")  # Adapters are left to the solver.
        weights = weight_sources(space.graph, [n for n, shape in shapes.items() if rank not in shape])

        def breaches(decision: Any, option: Any) -> int:
            call = decision.node
            if not hasattr(call, "op") or len(call.inputs) < 2 or is_elementwise(call):
                return 0
            dims = [[getattr(placement, "dim", None) for placement in layout.placements] for layout in option.reads]
            if "attention" in str(call.op):
                query, key = (dims[call.input_names.index(name)] for name in ("query", "key"))
                return sum((query[axis], key[axis]) not in allowed for axis, allowed in ways.items())
            matrices = [
                read for read, value in zip(dims, call.inputs, strict=True) if value in weights and value.ndim > 1
            ]
            return sum((read[axis] is not None) != (axis in tensor_axes) for read in matrices for axis in ways)

        price = 10 * space.ideal_seconds * space.costs.mesh.size
        return Objective(space, **settings, penalty=lambda *choice: price * breaches(*choice))

    chunks = functools.partial(search.chunks_of, rounds=[run.get("virtual_stages") or 1])
    with mock.patch.object(memory_search, "Objective", objective), mock.patch.object(search, "chunks_of", chunks):
        yield


def _of_transformers(run: Run) -> fxshard.Plan:
    """Plans decoding or a mixture of experts on the library's own model, with only the weights pinned."""
    sizes, decodes, (axis,) = run["model"], run["kind"] == "decode", run["mesh"]
    config = {new: sizes[old] for old, new in _CONFIG_NAMES.items() if old in sizes}
    if decodes:  # As in gpt-fast, the embedding and the head stay whole.
        config |= {"model_type": "llama"}
        pins = {"*.o_proj.weight": (None, axis), "*.down_proj.weight": (None, axis), "*_proj.weight": (axis, None)}
        options = {"shardings": {**pins, "*.embed_tokens.weight": (None, None), "lm_head.weight": (None, None)}}
        options["mode"] = "reduce-overhead"
    else:
        config |= {"model_type": "qwen3_moe", "moe_intermediate_size": sizes["ffn"]}
        options = {"shardings": {"*.experts.*": (axis, None, None), "*_proj.weight": (axis, None)}}
    batch, checkpoints = run["global_batch"] // run.get("passes", 1), run["recompute"] == "full"
    recipe = Recipe(batch, run["sequence"], "bf16", None, None, checkpoints, decodes, trains=not decodes)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        Path(folder, "config.json").write_text(json.dumps(config))
        with torch.set_grad_enabled(not decodes):
            trace = trace_model(*language_job(folder, recipe), "cuda", Progress())
            return plan_on(trace, Mesh.from_dict(run["mesh"]), hardware_of(run), Options.parse(options)).plan


def step_seconds(run: Run, plan: fxshard.Plan) -> float:
    """A step that accumulates gradients runs its graphs several times, and the optimizer once."""
    update = sum(report.times.optimizer_seconds for report in plan._reports)
    return run.get("passes", 1) * (plan.step_seconds - update) + update


def plan_of(run: Run) -> fxshard.Plan:
    if run.get("kind") in ("decode", "train_moe"):
        return _of_transformers(run)
    keys = ("model", "mesh", "recompute", "global_batch", "sequence", "framework", "float8", "passes")
    traced = {key: run.get(key) for key in keys}
    options = {
        "shardings": scheme_of(run).shardings(),
        "pipeline": "pp" if "pp" in run["mesh"] else None,
        "microbatches": run.get("microbatches") or 1,
        "reduce_dtype": torch.float32 if run.get("framework") == "torchtitan" else torch.bfloat16,
    }
    with _held_to(run), tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        trace, mesh = _traced(json.dumps(traced)), Mesh.from_dict(run["mesh"])
        return plan_on(trace, mesh, hardware_of(run), Options.parse(options)).plan


def bounds_of(run: Run) -> tuple[float, float]:
    """fxshard predicts compiled code. Uncompiled runs are slower than that, unless their kernels are fused by hand."""
    return (0.8, 1.2) if run["compiled"] or "pp" in run["mesh"] else (0.75, 1.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the runs whose names contain one of these")
    parser.add_argument("--runs", type=Path, default=Path(__file__).with_suffix(".json"), help="another file of runs")
    parser.add_argument("--plan", action="store_true", help="print each plan too")
    parser.add_argument("--held-out", action="store_true", help="only the runs that no constant was fitted to")
    flags = parser.parse_args()
    runs = [
        run
        for run in json.loads(flags.runs.read_bytes())["runs"]
        if any(name in run["name"] for name in flags.names or [""]) and (run.get("held_out") or not flags.held_out)
    ]
    if not runs:
        parser.error(f"no run in {flags.runs} has such a name")
    errors, misses = [], 0
    print("| Run | Compiled | Published, s | Predicted, s | Ratio |\n|---|---|---|---|---|")
    for run in runs:
        plan, (lowest, highest) = plan_of(run), bounds_of(run)
        ratio = (seconds := step_seconds(run, plan)) / run["step_seconds"]
        errors += [abs(ratio - 1)] * run["compiled"]
        misses += (is_missed := not lowest <= ratio <= highest)
        figures = f"{run['step_seconds']:.4g} | {seconds:.4g} | {ratio:.2f}{' (out of bounds)' * is_missed}"
        print(f"| [{run['name']}]({run['source']}) | {'Yes' if run['compiled'] else 'No'} | {figures} |", flush=True)
        if flags.plan:
            for entry in plan._contents.entries.values():
                entry.find_rivals = None
            print(plan, flush=True)
    if errors:
        print(f"Compiled runs are off by {statistics.mean(errors):.1%} on average, and by {max(errors):.1%} at most.")
    sys.exit(bool(misses) or statistics.mean(errors or [0]) > 0.1)


if __name__ == "__main__":
    main()
