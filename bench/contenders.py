"""fxshard and its peers, each set up as an expert would. Every one returns a function for one step on a whole batch."""

from __future__ import annotations

import fnmatch
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

from bench.distortion import distort_the_solver
from bench.workloads import Workload

Step = Callable[[torch.Tensor], torch.Tensor]
CACHE_POSITIONS = 512


def _own_rows(batch: torch.Tensor) -> torch.Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def _loss(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def _loss_over_split_classes(logits: DTensor, ids: torch.Tensor) -> torch.Tensor:
    """Megatron's, which sends three numbers for each token. Unlike `loss_parallel`, it can be compiled."""
    local, mesh = logits.to_local().flatten(0, 1), logits.device_mesh
    places = ids.roll(-1, 1).flatten() - mesh.get_local_rank() * -(-logits.shape[-1] // mesh.size())
    held = places.clamp(0, local.shape[1] - 1)
    shifted = local - funcol.all_reduce(local.detach().amax(1, keepdim=True), "max", mesh)
    terms = torch.stack([shifted.exp().sum(1), shifted.gather(1, held[:, None])[:, 0] * (held == places)])
    mass, picked = DTensor.from_local(terms, mesh, [Partial()]).full_tensor()
    return (mass.log() - picked).mean()


class _Job(torch.nn.Module):
    """The model with its loss, so that each contender can compile both together."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        super().__init__()
        self.trains, self.has_own_loss = workload.job in ("train", "program"), workload.job == "program"
        self.model = workload.model().to(device).train(self.trains)
        self.settings: dict[str, Any] = {}
        if workload.job == "decode":
            config = self.model.config
            cache = transformers.StaticCache(config=config, max_cache_len=CACHE_POSITIONS)
            cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.float32, device)
            self.settings = {"past_key_values": cache, "use_cache": True}

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if self.has_own_loss:
            return self.model(batch)
        logits = self.model(batch, **self.settings).logits
        return _loss(logits, batch) if self.trains else logits


def _step(job: _Job, run: Step) -> Step:
    if not job.trains:
        return torch.no_grad()(run)
    # One fused update cannot mix DTensors and plain tensors.
    groups = [[p for p in job.parameters() if isinstance(p, DTensor) == is_split] for is_split in (False, True)]
    has_sparse = any(getattr(module, "sparse", False) for module in job.modules())
    kind = functools.partial(torch.optim.SGD) if has_sparse else functools.partial(torch.optim.AdamW, fused=True)
    optimizer = kind([{"params": group} for group in groups if group], lr=1e-4)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = run(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def single(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    return _step(job, _with_inductor(job, job))


def threads(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    """One process, with a thread for each of the others' ranks."""
    torch.set_num_threads(options["threads"])
    return single(job, workload, mesh, options)


def _with_inductor(job: _Job, module: torch.nn.Module) -> Step:
    """Leaves a program eager. Inductor takes no second derivative or sparse gradient, and passes an LSTM over."""
    return module if job.has_own_loss else torch.compile(module)


def unbroken(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    """fxshard without the hooks that break the graph."""
    for module in job.modules():
        module._forward_hooks.clear()
    return fxshard(job, workload, mesh, options)


def fxshard(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    return _step(job, torch.compile(job, backend="fxshard", options=options))


def varied(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    distort_the_solver()
    return fxshard(job, workload, mesh, options)


def ddp(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    if job.trains:
        with warnings.catch_warnings():  # Newer releases rename the option.
            warnings.simplefilter("ignore", FutureWarning)
            wrapped = DistributedDataParallel(job, gradient_as_bucket_view=True, broadcast_buffers=False)
        compiled = _with_inductor(job, wrapped)
        return _step(job, lambda batch: compiled(_own_rows(batch)))
    compiled = torch.compile(job)
    return _step(job, lambda batch: DTensor.from_local(compiled(_own_rows(batch)), mesh, [Shard(0)]).full_tensor())


def fsdp2(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    (blocks,) = (module for module in job.modules() if isinstance(module, torch.nn.ModuleList))
    for block in blocks:
        block.compile()
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    inside = set(blocks.modules())
    for module in job.model.modules():  # FSDP2's hooks break the graph, so the rest is compiled layer by layer.
        if module not in inside and not list(module.children()):
            module.compile()
    fully_shard(job.model, mesh=mesh, reshard_after_forward=False)
    loss = torch.compile(_loss)
    return _step(job, lambda batch: loss(job.model(_own_rows(batch)).logits, _own_rows(batch)))


def tp(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    styles = {
        "columns": parallel.ColwiseParallel(),
        "rows": parallel.RowwiseParallel(),
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate()),
        "head": parallel.ColwiseParallel(
            output_layouts=Shard(-1) if job.trains else Replicate(), use_local_output=not job.trains
        ),
    }
    for name, module in job.model.named_modules():
        for pattern, style in workload.styles.items():
            if fnmatch.fnmatchcase(name, pattern):
                parallel.parallelize_module(module, mesh, styles[style])
    if not job.trains:
        return _step(job, torch.compile(job))
    return _step(job, torch.compile(lambda batch: _loss_over_split_classes(job.model(batch).logits, batch)))


class _Stage(torch.nn.Module):
    """Some of a Llama's layers, with what comes before or after all of them. The last stage gives the loss."""

    def __init__(self, model: Any, first: int, stop: int) -> None:
        super().__init__()
        self.layers, self.rotary = model.model.layers[first:stop], model.model.rotary_emb
        self.embedding = None if first else model.model.embed_tokens
        self.head = torch.nn.Sequential(model.model.norm, model.lm_head) if stop == len(model.model.layers) else None

    def forward(self, hidden: torch.Tensor, ids: torch.Tensor | None = None) -> torch.Tensor:
        hidden = hidden if self.embedding is None else self.embedding(hidden)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return hidden if self.head is None or ids is None else _loss(self.head(hidden), ids)


def pipelining(job: _Job, workload: Workload, mesh: DeviceMesh, options: dict[str, Any]) -> Step:
    """Two stages, cut at the layer that balances their products."""
    model, rank, device = job.model, dist.get_rank(), job.model.device
    layers = len(model.model.layers)
    head = model.lm_head.weight.numel() / sum(p.numel() for p in model.model.layers[0].parameters())
    cut = round((layers + head) / 2)
    job.model = stage = _Stage(model, *((cut, layers) if rank else (0, cut)))
    del model
    schedule = Schedule1F1B(
        PipelineStage(torch.compile(stage), rank, 2, device), options["microbatches"], loss_fn=lambda loss, _: loss
    )
    optimizer = torch.optim.AdamW(stage.parameters(), lr=1e-4, fused=True)

    def step(batch: torch.Tensor) -> torch.Tensor:
        losses: list[torch.Tensor] = []
        if rank:
            schedule.step(ids=batch, target=batch, losses=losses, return_outputs=False)
        else:
            schedule.step(batch, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        # Results are averaged over the ranks, and only the last has a loss.
        return 2 * torch.stack(losses).detach().mean() if rank else torch.zeros(())

    return step


PEERS = {function.__name__: function for function in (single, threads, ddp, fsdp2, tp, pipelining, unbroken)}
CONTENDERS = {**PEERS, "fxshard": fxshard, "varied": varied}


def prepare(name: str, workload: Workload, mesh: DeviceMesh, device: torch.device, options: dict[str, Any]) -> Step:
    return CONTENDERS[name](_Job(workload, device), workload, mesh, options)
