"""The `fxshard` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import logging
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fxshard.capture.stand_ins import model_from_config, read_config
from fxshard.compiler.ahead import make_plan
from fxshard.cost.hardware import BUILT_IN, load_profile
from fxshard.errors import ShardingError, UsageError
from fxshard.formats.documents import write_whole
from fxshard.plan import files
from fxshard.selfcheck import check_machine
from fxshard.weights import merge_checkpoint, shard_checkpoint

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _mesh(text: str) -> int | dict[str, int]:
    if "=" in text:
        pairs = [axis.partition("=") for axis in text.split(",")]
        if len(axes := {name.strip(): _count(size.strip()) for name, _, size in pairs}) < len(pairs):
            raise argparse.ArgumentTypeError(f"{text!r} names an axis twice")
        return axes
    sizes = [_count(size.strip()) for size in text.lower().split("x")]
    return sizes[0] if len(sizes) == 1 else {f"axis{index}": size for index, size in enumerate(sizes)}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxshard", description="Shards single-device PyTorch programs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    plan = commands.add_parser("plan", help="plan a model for a cluster, with no ranks, weights or GPU")
    plan.set_defaults(run=_plan)
    plan.add_argument(
        "model",
        help="a Hugging Face language model (its config.json, folder or hub name), or FILE.py:FUNCTION, where the "
        "function returns a module, its args and perhaps its kwargs",
    )
    plan.add_argument("--mesh", type=_mesh, required=True, help="dp=8,tp=8 or 8x8, or a number of devices to arrange")
    plan.add_argument("--hardware", default="h100", help=f"{', '.join(BUILT_IN)} or a profile file (default: h100)")
    plan.add_argument("--batch", type=_count, default=8, help="sequences in a step, over all ranks (default: 8)")
    plan.add_argument("--sequence", type=_count, default=2048, help="tokens in each (default: 2048)")
    plan.add_argument("--dtype", choices=_DTYPES, help="of the weights (default: bf16 on GPUs, else fp32)")
    plan.add_argument("--inference", action="store_true", help="plan forward only")
    plan.add_argument("--memory-limit", help="for each rank, such as 60GiB (default: the device's)")
    plan.add_argument("--optimizer-state-bytes", type=float, help="for each trained element (default: 8)")
    plan.add_argument("--time-limit", type=float, help="seconds for each search (default: 600)")
    plan.add_argument("--pipeline", metavar="AXIS", help="the mesh axis that holds stages, or auto")
    plan.add_argument("--microbatches", type=_count, help="how many parts the batch is cut into (default: the fastest)")
    plan.add_argument("--save", type=Path, metavar="FILE", help="write the plan as JSON, for the option 'plan'")
    plan.add_argument("--html", type=Path, metavar="FILE", help="write a page that explains it")
    plan.add_argument("--code", type=Path, metavar="FILE", help="write the first rank's program")

    kinds = "a Hugging Face folder or hub name, a safetensors file or index, or a distributed or sharded checkpoint"
    shard = commands.add_parser("shard", help="split a checkpoint into one safetensors file for each rank of a plan")
    shard.set_defaults(run=lambda a: shard_checkpoint(a.checkpoint, files.load(a.plan), a.out, not a.quiet))
    shard.add_argument("--plan", type=Path, required=True, help="a saved plan")
    merge = commands.add_parser("merge", help="join a sharded checkpoint into one model.safetensors")
    merge.set_defaults(run=lambda a: merge_checkpoint(a.checkpoint, a.out, not a.quiet))
    check = commands.add_parser(
        "check",
        help="check this machine's devices and links against eager",
        description="Runs each collective, each of fxshard's kernels and small models against eager, and prints a "
        "table for a bug report. Start it with: torchrun --nproc-per-node N -m fxshard check",
    )
    check.set_defaults(run=lambda _: check_machine(), quiet=True)
    serve = commands.add_parser(
        "serve",
        help="serve a language model at an OpenAI-compatible endpoint",
        description="Start it with: torchrun --nproc-per-node N -m fxshard serve MODEL",
    )
    serve.set_defaults(run=_serve)
    serve.add_argument("model", help="a Hugging Face folder or hub name")
    serve.add_argument("--dtype", choices=_DTYPES, help="of the weights and the cache (default: the checkpoint's)")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_count, default=8000, help="(default: 8000)")
    serve.add_argument("--max-length", type=_count, help="tokens in a prompt and its answer (default: the model's)")
    serve.add_argument("--max-requests", type=_count, default=256, help="running or waiting at once (default: 256)")
    serve.add_argument("--cache-tokens", type=_count, help="the size of the cache (default: what memory allows)")
    for command in (shard, merge):
        command.add_argument("checkpoint", help=kinds)
        command.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    for command in (plan, shard, merge, serve):
        command.add_argument("--quiet", action="store_true", help="show no progress")
    return parser


def _job(flags: argparse.Namespace) -> Sequence[Any]:
    """Returns a model, its args and perhaps its kwargs."""
    path, _, name = flags.model.rpartition(":")
    if path.endswith(".py"):
        if not callable(function := runpy.run_path(path).get(name)):
            raise UsageError(f"{path} has no function {name!r}. Name one that returns a module and its args.")
        with torch.device("meta"):
            job = function()
        if not isinstance(job, tuple) or len(job) not in (2, 3):
            raise UsageError(
                f"{flags.model} returned a {type(job).__name__}. Return a module, args and perhaps kwargs."
            )
        return job
    on_gpu = load_profile(flags.hardware).device_type == "cuda"
    try:
        model = model_from_config(read_config(flags.model), _DTYPES[flags.dtype or ("bf16" if on_gpu else "fp32")])
    except (ImportError, OSError, ValueError) as error:
        remedy = "Name a model that the installed transformers knows, or FILE.py:FUNCTION."
        raise UsageError(f"cannot build {flags.model!r}: {str(error).splitlines()[0]} {remedy}") from error
    if model.main_input_name != "input_ids":
        raise UsageError(f"{flags.model!r} does not take tokens. Give its arguments through FILE.py:FUNCTION.")
    tokens = torch.empty(flags.batch, flags.sequence, dtype=torch.int64, device="meta")
    labels = {} if flags.inference else {"labels": tokens.clone()}
    return model, (), {"input_ids": tokens, "use_cache": False, **labels}


def _plan(flags: argparse.Namespace) -> None:
    names = ("hardware", "memory_limit", "optimizer_state_bytes", "time_limit", "pipeline", "microbatches")
    options = {name: getattr(flags, name) for name in names if getattr(flags, name) is not None}
    with torch.set_grad_enabled(not flags.inference):
        plan = make_plan(*_job(flags), mesh=flags.mesh, **options)
    with contextlib.suppress(BrokenPipeError):  # A reader such as `head` must not cost the files.
        print(plan, flush=True)
    if flags.save:
        plan.save(flags.save)
    for path, render in ((flags.html, plan.to_html), (flags.code, plan.code)):
        if path:
            write_whole(path, render().encode())


def _serve(flags: argparse.Namespace) -> None:
    try:
        for package in ("transformers.cli.serving.server", "fastapi", "uvicorn", "openai"):
            importlib.import_module(package)
    except ImportError as error:
        raise UsageError(f"serve: {error}. Install the extra fxshard[serve].") from error
    limits = {name: getattr(flags, name) for name in ("host", "port", "max_length", "max_requests", "cache_tokens")}
    importlib.import_module("fxshard.serving.command").serve(flags.model, _DTYPES.get(flags.dtype), **limits)


def main(arguments: Sequence[str] | None = None) -> None:
    flags, log, handler = _parser().parse_args(arguments), logging.getLogger("fxshard"), logging.StreamHandler()
    level, progress = log.level, logging.getLogger("fxshard.progress")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    progress.disabled = flags.quiet
    try:
        flags.run(flags)
    except (ShardingError, OSError) as error:
        sys.exit(f"fxshard: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        progress.disabled = False
