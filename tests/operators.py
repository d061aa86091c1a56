"""Checks one entry of torch's operator database with split inputs, on every rank. `tests.sweep` runs them all."""

import contextlib
import copy
import functools
import json
import math
import random
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxshard
from fxshard.distributed.pieces import Pieces
from tests.support import assuming, compiled, on_all_ranks, split, whole, with_links

TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-5}, torch.float64: {"rtol": 1e-7, "atol": 1e-7}}


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db  # Takes seconds.

    return {entry.full_name: entry for entry in op_db if torch.float32 in entry.supported_dtypes("cpu")}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def long_dims(tensor):
    return [dim for dim, size in enumerate(tensor.shape) if size > 1] if tensor.layout == torch.strided else []


def extent(sample):
    """Of its largest tensor that can be split: the number of dims that can, and the number of elements."""
    sizes = [(tensor.numel(), len(long_dims(tensor))) for tensor in tensors_in(sample) if long_dims(tensor)]
    numel, dims = max(sizes, default=(0, 0))
    return (dims if numel else 0), numel


def chosen_samples(entry, count, generator):
    """The sample with most room for splitting, and then others at random."""
    drawn = entry.sample_inputs("cpu", torch.float32, requires_grad=entry.supports_autograd)
    samples = [((sample.input, *sample.args), sample.kwargs) for sample in drawn]
    first = samples.pop(max(range(len(samples)), key=lambda at: extent(samples[at])))
    return [first, *generator.sample(samples, min(count - 1, len(samples)))]


@contextlib.contextmanager
def counting_gathers():
    """Gives a list of the sizes of the tensors that are made whole, whether by a plan or by eager ops."""
    sizes, original = [], Pieces.__init__

    def note(self, local, step, rank):
        sizes.extend([math.prod(step.target.shape)] * (step.kind == "all_gather"))
        original(self, local, step, rank)

    with mock.patch.object(Pieces, "__init__", note):
        yield sizes


def observe(function, sample, dtype, in_place, place=lambda tensor: tensor):
    """The results, the arguments afterwards and their gradients. Also how many elements were gathered on the way."""

    def copied(tensor):
        own = tensor.detach().to(dtype if tensor.dtype == torch.float32 else tensor.dtype, copy=True)
        return place(own.requires_grad_(tensor.requires_grad))

    args, kwargs = leaves = tree_map_only(torch.Tensor, copied, sample)
    if in_place:
        args = (args[0].clone(), *args[1:])
    trained = [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]
    torch.compiler.reset()
    torch.manual_seed(0)
    with counting_gathers() as gathered:
        results, gradients = function(*args, **copy.copy(kwargs)), []
        if tracked := [
            tensor for tensor in tensors_in(results) if tensor.requires_grad and tensor.layout == torch.strided
        ]:
            tangents = [torch.arange(1, t.numel() + 1).sin().to(t.dtype).view(t.shape) for t in tracked]
            gradients = torch.autograd.grad(tracked, trained, tangents, materialize_grads=True, allow_unused=True)
    dense = tree_map_only(torch.Tensor, lambda t: t.to_dense(), (results, tensors_in((args, kwargs)), gradients))
    return whole(tree_leaves(dense)), sum(gathered)


def attempt(*args):
    try:
        return observe(*args)
    except Exception as error:
        return error


def difference(actual, expected, dtype, is_arbitrary):
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor | float | complex):
            if ours != theirs:
                return f"{ours!r} is not {theirs!r}"
            continue
        if is_arbitrary:
            ours, theirs = torch.zeros_like(ours), torch.zeros_like(theirs)
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **TOLERANCES[dtype])
        except (AssertionError, TypeError) as error:
            return str(error)
    return None


def check_sample(entry, sample, in_place, mode, seed, mesh, dtype=torch.float32):
    """A verdict, its cause, and the number of elements gathered."""
    op = entry.inplace_variant if in_place else entry.op

    def function(*args, **kwargs):
        return op(*args, **kwargs)

    def place(tensor):
        dims = long_dims(tensor)
        return split(tensor, mesh, dims[0] if mode == "ilp" else generator.choice(dims)) if dims else tensor

    if isinstance(expected := attempt(function, sample, dtype, in_place), Exception):
        if not any(tensor.requires_grad for tensor in tensors_in(sample)):
            return "rejected by eager", str(expected), None
        forward_only = tree_map_only(torch.Tensor, torch.Tensor.detach, sample)
        return check_sample(entry, forward_only, in_place, mode, seed, mesh, dtype)
    generator = random.Random(seed)
    ours = function if mode == "eager" else compiled(function, mesh, solver=mode, seed=seed)
    if isinstance(actual := attempt(ours, sample, dtype, in_place, place), Exception):
        peer = attempt(torch.compile(function, backend="aot_eager", fullgraph=True), sample, dtype, in_place)
        is_excused = isinstance(peer, Exception) and not isinstance(actual, fxshard.ShardingError)
        return "fails in aot_eager too" if is_excused else "FAILED", repr(actual), None
    if (cause := difference(actual[0], expected[0], dtype, "empty" in entry.name)) is None:
        return "passed", "", actual[1]
    # Rounding errors vanish with more digits, and faults do not.
    if dtype == torch.float32 and check_sample(entry, sample, in_place, mode, seed, mesh, torch.float64)[0] == "passed":
        return "passed in float64", cause, actual[1]
    return "WRONG", cause, None


def check_entry(mesh, name, samples, seed, report):
    """Rank 0 writes what it found to the file `report`."""
    entry, generator, runs = entries()[name], random.Random(f"{name} {seed}"), []
    with (
        warnings.catch_warnings(),
        torch._inductor.config.patch(fallback_random=True),
        # Such small tensors are treated as large ones would be: results may stay split, and only bytes count.
        mock.patch("fxshard.planner.planning.PLAIN_BYTES", 0),
        assuming(lambda device: with_links(0.0, 1e3)),
    ):
        warnings.simplefilter("ignore")
        chosen = chosen_samples(entry, samples, generator)
        jobs = [(at, False, mode) for at in range(len(chosen)) for mode in ("random" if at else "ilp", "eager")]
        jobs += [(0, True, mode) for mode in ("random", "eager") if entry.inplace_variant]
        for at, in_place, mode in jobs:
            verdict = check_sample(entry, chosen[at], in_place, mode, generator.randrange(1000), mesh)
            verdict, cause, gathered = min(on_all_ranks(verdict), key=lambda found: found[0])
            shapes = [list(tensor.shape) for tensor in tensors_in(chosen[at])]
            runs.append({"verdict": verdict, "cause": cause[:600], "gathered": gathered, "where": f"{mode} {shapes}"})
            runs[-1]["where"] += " in place" * in_place
    if not any(mesh.get_coordinate()):
        largest, gathered = extent(chosen[0])[1], runs[0]["gathered"]
        is_split = None if not largest else gathered is not None and gathered < largest
        fallbacks = sorted({fallback.op for fallback in getattr(fxshard.last_plan(), "fallbacks", ())})
        Path(report).write_text(json.dumps({"name": name, "is_split": is_split, "runs": runs, "fallbacks": fallbacks}))
