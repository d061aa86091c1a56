"""Builds the job and the plan of a published run, and the cost model for the software that ran it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from bench.decoder import Decoder, Scheme
from fxshard.compiler.ahead.planning import MeshCandidate, plan_on
from fxshard.compiler.ahead.tracing import Trace, trace_model
from fxshard.compiler.driver import Planned
from fxshard.cost.hardware import BUILT_IN, GPU_OVERLAP, RATED_WATTS, REPLAY_SECONDS, STATIC_POWER, Hardware
from fxshard.cost.model import CallCost, CostModel, SendingCost
from fxshard.integrations.jobs import Recipe, language_job
from fxshard.ir.garbage import collecting_seldom
from fxshard.ir.graph import Call
from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.planner.assembly import assemble
from fxshard.planner.pipeline import search
from fxshard.planner.pipeline.assembly import Assembled
from fxshard.planner.pipeline.posing import staged_problem
from fxshard.planner.progress import Progress
from fxshard.planner.schemes import weight_sources
from fxshard.planner.solver import memory_search
from fxshard.planner.solver.objective import Objective
from fxshard.rules import Analysis, Strategy
from fxshard.rules.kinds import is_elementwise, is_view
from fxshard.rules.strategies import Sending

Run = dict[str, Any]
_CONFIG_NAMES = {
    "layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads", "vocab": "vocab_size",
    "kv_heads": "num_key_value_heads", "ffn": "intermediate_size", "head_dim": "head_dim", "experts": "num_experts",
    "top_k": "num_experts_per_tok",
}  # fmt: skip
_MEMORY_SPEEDS = ("memory_bytes_per_second", "optimizer_bytes_per_second")
_WAYS = {  # For each axis, the way in which it splits attention: which dims of the queries and of the keys.
    "replicate": {(0, 0)}, "fsdp": {(0, 0)}, "tp": {(1, 1), (1, None)}, "cp": {(2, 2), (2, None)},
}  # fmt: skip


class Constants(NamedTuple):
    """All that is fitted to published runs. The first seven are in the built-in profiles."""

    hopper_products: float = BUILT_IN["h100"].product_share
    ampere_products: float = BUILT_IN["a100"].product_share
    hopper_attention: float = BUILT_IN["h100"].attention_speed
    ampere_attention: float = BUILT_IN["a100"].attention_speed
    static_power: float = STATIC_POWER
    overlap: float = GPU_OVERLAP
    replay_seconds: float = REPLAY_SECONDS
    engine_attention: float = 0.71  # Transformer Engine's, which is cuDNN's.
    async_tp: float = 0.64  # The share of a gather or a scatter that its product hides.
    eager_traffic: float = 0.73  # Of the values that fusion keeps out of memory, the share that eager kernels do not.


def hardware_of(run: Run, constants: Constants) -> Hardware:
    """The built-in profile of its GPU, with what the source says of the part and of the network."""
    name = next((name for name in RATED_WATTS if name in run["gpu"].lower()), None)
    if name is None:
        raise SystemExit(f"{run['name']}: there is no profile for {run['gpu']!r}, only for {list(RATED_WATTS)}.")
    hardware, note = BUILT_IN[name], run.get("gpu_note", "")
    products, attention = constants[1:4:2] if name == "a100" else constants[0:4:2]
    flops = hardware.flops_per_second * products / hardware.product_share
    changes: dict[str, Any] = {
        "flops_per_second": flops * (2500 / 2250 if "gb200" in run["gpu"].lower() else 1),
        "attention_speed": constants.engine_attention if _has_engine(run) else attention,
        "product_overlap": constants.async_tp * run["async_tp"],
        "overlap": constants.overlap,
    }
    if has_hbm2e := name == "h100" and "hbm2e" in run["gpu"].lower():
        changes |= {key: getattr(hardware, key) * 2400 / 3350 for key in _MEMORY_SPEEDS}
    if (network := re.search(r"(\d+) Gbps network", note)) and hardware.between_hosts:
        share = int(network[1]) / hardware.ranks_per_host / (200 if name == "a100" else 400)
        timings = {
            way: dataclasses.replace(timing, bytes_per_second=timing.bytes_per_second * share)
            for way, timing in vars(hardware.between_hosts).items()
        }
        changes["between_hosts"] = dataclasses.replace(hardware.between_hosts, **timings)
    hardware = dataclasses.replace(hardware, memory_bytes=None, **changes)
    watts = int(limit[1]) if (limit := re.search(r"(\d+) W\b", note)) else 500 if has_hbm2e else RATED_WATTS[name]
    return hardware.at_power(watts / RATED_WATTS[name], constants.static_power)


def _has_engine(run: Run) -> bool:
    """Whether it ran on Transformer Engine, whose kernels are fused by hand."""
    return run.get("framework") == "NeMo" or run.get("kind") == "train_moe"


def costs_of(run: Run, constants: Constants, is_published: bool = True) -> CostModel:
    """The cost model for the software that ran it, or else for fxshard on its hardware."""
    run = run if is_published else run | {"compiled": True}
    unfused = constants.eager_traffic * (not run["compiled"] and not _has_engine(run))

    class Costs(CostModel):
        routing_spread = 0.0 if run.get("even_routing") else CostModel.routing_spread

        def _sending_cost(self, call: Call, strategy: Strategy, sending: Sending) -> SendingCost:
            if is_published and sending.kind == "dispatch":
                nbytes = sending.comm_bytes * _share_of_distinct_ranks(run["model"], self.mesh.shape[sending.axis])
                sending = sending._replace(comm_bytes=round(nbytes))
            return super()._sending_cost(call, strategy, sending)

        def dispatch_overlap(self, call: Call, strategy: Strategy) -> float:
            return super().dispatch_overlap(call, strategy) * (not is_published)  # Its tokens travel in one piece.

        def call_cost(self, call: Call, analysis: Analysis, strategy: Strategy, passes: Sequence[float]) -> CallCost:
            if _has_engine(run) and _accumulates(call):  # Its matmuls add to the float32 gradients themselves.
                passes = [0.0] * len(passes)
            elif is_elementwise(call) and not is_view(call):
                passes = [count + unfused * max(0.0, 1 - count) for count in passes]
            return super().call_cost(call, analysis, strategy, passes)

    hardware = hardware_of(run, constants)
    hardware = hardware.in_cuda_graph(constants.replay_seconds) if run.get("kind") == "decode" else hardware
    return Costs(Mesh.from_dict(run["mesh"]), hardware, "cpu", _options_of(run).get("reduce_dtype"), "cuda")


def _share_of_distinct_ranks(model: Run, ranks: int) -> float:
    """DeepEP sends a token to a rank once, however many of that rank's experts it has chosen."""
    experts, chosen = model["experts"], model["top_k"]
    return (1 - math.comb(experts - experts // ranks, chosen) / math.comb(experts, chosen)) * ranks / chosen


def _accumulates(call: Call) -> bool:
    dtypes = [value.dtype for value in call.inputs if value.ndim == 2]
    return call.op == torch.ops.aten.add.Tensor and dtypes == [torch.float32, torch.bfloat16] and not call.source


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
    """What no option pins: how each axis splits products and attention, and the schedule of a pipeline."""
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
    schedule = mock.patch.multiple(search, chunks_of=chunks, _with_best_backward=lambda whole, *_: whole)
    with mock.patch.object(memory_search, "Objective", objective), schedule:
        yield


def _trace_of(run: Run, is_pinned: bool) -> Trace:
    """A job that is not pinned has no marks and no checkpoints, since the solver decides on those."""
    sizes, decodes = run["model"], run.get("kind") == "decode"
    if not decodes and run.get("kind") != "train_moe":
        keys = ("model", "mesh", "recompute", "global_batch", "sequence", "framework", "float8", "passes")
        changes = {} if is_pinned else {"mesh": {}, "recompute": "none", "framework": None}
        return _traced(json.dumps({key: run.get(key) for key in keys} | changes))
    config = {new: sizes[old] for old, new in _CONFIG_NAMES.items() if old in sizes}
    config |= {"model_type": "llama"} if decodes else {"model_type": "qwen3_moe", "moe_intermediate_size": sizes["ffn"]}
    batch, checkpoints = run["global_batch"] // run.get("passes", 1), is_pinned and run["recompute"] == "full"
    recipe = Recipe(batch, run["sequence"], "bf16", None, None, checkpoints, decodes, trains=not decodes)
    with tempfile.TemporaryDirectory() as folder, torch.set_grad_enabled(not decodes):
        Path(folder, "config.json").write_text(json.dumps(config))
        return trace_model(*language_job(folder, recipe), "cuda", Progress())


def _options_of(run: Run) -> dict[str, Any]:
    if run.get("kind") in ("decode", "train_moe"):
        return {"mode": "reduce-overhead"} if run["kind"] == "decode" else {}
    return {
        "pipeline": "pp" if "pp" in run["mesh"] else None,
        "microbatches": run.get("microbatches") or 1,
        "reduce_dtype": torch.float32 if run.get("framework") == "torchtitan" else torch.bfloat16,
    }


def _pins_of(run: Run) -> dict[str, Any]:
    axis = next(iter(run["mesh"]))
    if run.get("kind") == "decode":  # As in gpt-fast, the embedding and the head stay whole.
        pins = {"*.o_proj.weight": (None, axis), "*.down_proj.weight": (None, axis), "*_proj.weight": (axis, None)}
        return {**pins, "*.embed_tokens.weight": (None, None), "lm_head.weight": (None, None)}
    if run.get("kind") == "train_moe":
        return {"*.experts.*": (axis, None, None), "*_proj.weight": (axis, None)}
    return scheme_of(run).shardings()


def _planned(run: Run, trace: Trace, hardware: Hardware, options: dict[str, Any]) -> MeshCandidate:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
        return plan_on(trace, Mesh.from_dict(run["mesh"]), hardware, Options.parse(options))


def pinned_plan(run: Run, limit_bytes: float | None = None) -> MeshCandidate:
    """Plans the published layout. Of transformers' own models, only the weights are pinned."""
    trace, options = _trace_of(run, is_pinned=True), {**_options_of(run), "shardings": _pins_of(run)}
    with contextlib.nullcontext() if run.get("kind") in ("decode", "train_moe") else _held_to(run):
        hardware = dataclasses.replace(hardware_of(run, Constants()), memory_bytes=limit_bytes)
        return _planned(run, trace, hardware, options)


def own_plan(run: Run) -> MeshCandidate:
    """Lets the solver plan the same job on a mesh of the same shape, within the GPU's memory."""
    hardware = dataclasses.replace(hardware_of(run, Constants()), memory_bytes=memory_bytes(run))
    return _planned(run, _trace_of(run, is_pinned=False), hardware, _options_of(run))


def memory_bytes(run: Run) -> float:
    size = re.search(r"(\d+)GB", run["gpu"])
    return (int(size[1]) - 1) * 2**30 if size else BUILT_IN["b200"].memory_bytes or 0


def step_seconds(run: Run, planned: Planned, costs: CostModel) -> float:
    """Prices a plan. A step that accumulates gradients runs its graph several times, and the optimizer once."""
    problem, entry = dataclasses.replace(planned.problem, costs=costs), planned.entry
    assert entry.assignment is not None
    with collecting_seldom():
        if entry.staging is None:
            plan = assemble(problem.graph, entry.assignment, costs, problem.boundary.trained)
        else:
            plan = Assembled(staged_problem(problem, entry.staging), entry.assignment).plan
    return run.get("passes", 1) * plan.timeline.now + plan.optimizer_seconds
