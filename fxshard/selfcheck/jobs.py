"""Small models under solved and random plans, each beside an eager copy."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fxshard._torch.tensors import tree_leaves
from fxshard.compiler.context import last_plan
from fxshard.distributed.storage import Wrapper, store_of
from fxshard.distributed.world import World
from fxshard.formats.units import format_bytes
from fxshard.selfcheck.findings import Check, Comparison, Finding, difference
from fxshard.selfcheck.meters import peak_bytes_of, seconds_of
from fxshard.selfcheck.models import ConvNet, Decoder, Transformer

_TOLERANCE = 1e-3
_STEPS = 4  # The last of them replays a CUDA graph.
_RANDOM_SEEDS = (1, 2)
Job = tuple[torch.nn.Module, list[tuple[torch.Tensor, ...]]]  # A model, and the arguments of each step.


class Scale(NamedTuple):
    width: int
    layers: int
    batch: int
    length: int
    vocabulary: int
    image_side: int


# Large enough that splitting pays. Random plans send nearly everything, so their models are tiny.
SCALES = {"cpu": Scale(512, 1, 4, 128, 4001, 64), "cuda": Scale(1024, 2, 16, 512, 8001, 128)}
_TINY = Scale(128, 1, 3, 11, 203, 14)


def _transformer(scale: Scale) -> Job:
    tokens = torch.randint(scale.vocabulary, (_STEPS, scale.batch, scale.length + 1))
    return Transformer(scale.vocabulary, scale.width, scale.layers), [(batch,) for batch in tokens]


def _conv_net(scale: Scale) -> Job:
    images = torch.randn(_STEPS, scale.batch, 3, scale.image_side, scale.image_side)
    return ConvNet(scale.width // 8, 10), list(zip(images, torch.randint(10, images.shape[:2]), strict=True))


def _decoder(scale: Scale) -> Job:
    model = Decoder(scale.vocabulary, scale.width, scale.layers, scale.batch, 4 * scale.length).requires_grad_(False)
    tokens = torch.randint(scale.vocabulary, (_STEPS, scale.batch, 1))
    return model, list(zip(tokens, torch.arange(_STEPS)[:, None], strict=True))


def checks(world: World, device: torch.device) -> Iterator[Check]:
    jobs = {"transformer training": _transformer, "convolution training": _conv_net, "decoding": _decoder}
    for name, job in jobs.items():
        run, scale = functools.partial(_check, world, device, job), SCALES[device.type]
        yield Check(f"{name}, solved plan", functools.partial(run, scale))
        if device.type == "cuda" and job != _conv_net:
            yield Check(f"{name}, CUDA graphs", functools.partial(run, scale, mode="reduce-overhead"))
        for seed in _RANDOM_SEEDS if world.mesh.size > 1 else ():
            options = {"solver": "random", "seed": seed, "fuse": False}
            yield Check(f"{name}, random plan {seed}", functools.partial(run, _TINY, **options))


def _results(model: torch.nn.Module, run: Callable[..., Any], batches: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
    """Returns each step's result, and the last gradients and buffers. The weights stay, so rounding does not add up."""
    results = []
    for batch in batches:
        model.zero_grad()
        results.append((result := run(*batch)).detach().clone())
        if result.requires_grad:
            result.backward()
    return [results, [weight.grad for weight in model.parameters() if weight.requires_grad], list(model.buffers())]


def _check(world: World, device: torch.device, job: Callable[[Scale], Job], scale: Scale, **options: Any) -> Finding:
    torch.compiler.reset()
    model, batches = job(scale)
    model, batches = model.to(device), [tuple(tensor.to(device, copy=True) for tensor in batch) for batch in batches]
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend="fxshard", options=options)
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        largest = difference(_results(model, compiled, batches), _results(reference, reference, batches))
        plan = last_plan()
        assert plan is not None
        finding = Finding(largest, _TOLERANCE, note=f"{format_bytes(plan.comm_bytes)} sent")
        if options.get("solver") == "random":
            return finding

        del reference
        model.zero_grad()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained) if trained else None

        def step() -> None:
            result = compiled(*batches[0])
            if optimizer is not None:
                result.backward()
                optimizer.step()
                optimizer.zero_grad()

        seconds = Comparison(plan.step_seconds, seconds_of(step, world))
        if "mode" in options:  # A replayed graph allocates nothing.
            return finding._replace(seconds=seconds)
        gc.collect()
        held = tree_leaves([model.state_dict(), list(optimizer.state.values()) if optimizer else [], batches[0]])
        held_bytes = sum((store_of(tensor).local if isinstance(tensor, Wrapper) else tensor).nbytes for tensor in held)
        peak_bytes = Comparison(plan.peak_bytes, peak_bytes_of(step, world, held_bytes))
    return finding._replace(seconds=seconds, peak_bytes=peak_bytes)
