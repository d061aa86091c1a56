"""Torch's databases of modules and optimizers, with sharded parameters: `python -m tests.databases [names]`."""

import argparse
import collections
import copy
import functools
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxshard
from tests.operators import difference, long_dims, tensors_in
from tests.ranks import Pool
from tests.support import compiled, fast_links, local, on_all_ranks, whole


@functools.cache
def entries():
    from torch.testing._internal.common_modules import module_db  # These take seconds.
    from torch.testing._internal.common_optimizers import optim_db

    return {entry.name: entry for entry in module_db} | {f"optim.{entry.name}": entry for entry in optim_db}


def shard(tensors, mesh, seed):
    generator = random.Random(seed)
    for tensor in tensors:
        if not torch.nn.parameter.is_lazy(tensor) and (dims := long_dims(tensor)):
            spec, dim = [None] * tensor.ndim, generator.choice(dims)
            spec[dim] = mesh.mesh_dim_names
            fxshard.mark_sharding(tensor, mesh, tuple(spec))
            assert local(tensor).shape[dim] < tensor.shape[dim]


def run_module(entry, sample, is_training, mesh=None, mode="eager", seed=0):
    """The results, the gradients and the state after two calls."""
    torch.compiler.reset()
    torch.manual_seed(0)
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = entry.module_cls(*args, **kwargs).double().train(is_training)
    given = (sample.forward_input.args, sample.forward_input.kwargs)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), given)
    if mesh is not None:
        shard([*module.parameters(), *module.buffers()], mesh, seed)
    run = module if mode == "eager" else compiled(module, mesh, solver="random", seed=seed)
    for _ in range(2):
        inputs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        results = tensors_in(run(*inputs[0], **inputs[1]))
        if tracked := [result for result in results if result.requires_grad]:
            sum(result.sin().sum() for result in tracked).backward()
    gradients = [t.grad for t in (*module.parameters(), *tensors_in((args, kwargs))) if t.requires_grad]
    seen = [results, gradients, list(module.state_dict().values())]
    return whole(tree_leaves(tree_map_only(torch.Tensor, lambda tensor: tensor.to_dense(), seen)))


def run_optimizer(entry, settings, mesh=None, seed=0):
    """The weights and the state after three steps, with a pause for saving and loading."""
    torch.manual_seed(0)
    shapes = [(5, 4), (3, 7)] + [(6,)] * (entry.name != "Muon")
    weights, targets = ([torch.randn(shape, dtype=torch.float64) for shape in shapes] for _ in range(2))
    weights = list(map(torch.nn.Parameter, weights))
    if mesh is not None:
        shard(weights, mesh, seed)
    optimizer = entry.optim_cls(weights, **copy.deepcopy(settings))

    def closure():
        optimizer.zero_grad()
        (
            loss := sum((weight - target).cosh().sum() for weight, target in zip(weights, targets, strict=True))
        ).backward()
        for weight in weights if entry.only_supports_sparse_grads else ():
            weight.grad = whole(weight.grad).to_sparse(1)
        return loss

    for _ in range(3):
        optimizer.step(closure)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return whole(tensors_in([weights, optimizer.state_dict()["state"]]))


def runs_of(name, mesh, samples):
    """Pairs of functions, for eager and for fxshard, each with a description."""
    entry, generator = entries()[name], random.Random(name)
    if name.startswith("optim."):
        ways = [{}, *({way: True} for way in entry.supported_impls if way in ("foreach", "fused"))]
        for seed, settings in enumerate(i.kwargs | way for i in entry.optim_inputs_func(device="cpu") for way in ways):
            run = functools.partial(run_optimizer, entry, settings)
            yield str(settings), run, functools.partial(run, mesh, seed)
        return
    for is_training in (True, False)[: 1 + entry.train_and_eval_differ]:
        torch.manual_seed(0)
        drawn = entry.module_inputs_func(entry, "cpu", torch.float64, requires_grad=True, training=is_training)
        drawn = [sample for sample in drawn if sample.forward_input is not None]
        for seed, sample in enumerate(generator.sample(drawn, min(samples, len(drawn)))):
            run = functools.partial(run_module, entry, sample, is_training)
            for mode in ("eager", "compiled"):
                yield f"{mode} {sample.desc} training={is_training}", run, functools.partial(run, mesh, mode, seed)


def attempt(run):
    try:
        return run()
    except Exception as error:
        return error


def verdicts(mesh, name, samples):
    found = []
    with warnings.catch_warnings(), torch._inductor.config.patch(fallback_random=True), fast_links():
        warnings.simplefilter("ignore")
        for where, reference, ours in runs_of(name, mesh, samples):
            if isinstance(expected := attempt(reference), Exception):
                verdict = "rejected by eager", repr(expected)
            elif isinstance(actual := attempt(ours), Exception):
                verdict = "FAILED", repr(actual)
            else:
                cause = difference(actual, expected, torch.float64, is_arbitrary=False)
                verdict = ("passed", "") if cause is None else ("WRONG", cause)
            found.append((*min(on_all_ranks(verdict)), where))
    return found


def report_on(mesh, name, samples, report):
    found = verdicts(mesh, name, samples)
    if not any(mesh.get_coordinate()):
        Path(report).write_text(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as nn.LSTM or optim.AdamW")
    parser.add_argument("--samples", type=int, default=2, help="for each module")
    parser.add_argument("--ranks", type=int, default=2)
    options, pool, counts = parser.parse_args(), Pool(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names or entries():
            job = {"mesh": (options.ranks,), "name": name, "samples": options.samples, "report": f"{folder}/report"}
            try:
                pool.run(job["mesh"], "tests.databases", "report_on", job, seconds=300)
                found = json.loads(Path(job["report"]).read_text())
            except pytest.fail.Exception as failure:
                found = [("FAILED", str(failure)[-600:], "")]
            for verdict, cause, where in found:
                counts[verdict] += 1
                if verdict.isupper():
                    print(f"{verdict} {name} {where}: {' '.join(cause.split())[:400]}", flush=True)
    pool.close()
    print(f"{len(options.names or entries())} entries: {dict(counts)}")
    sys.exit(any(map(str.isupper, counts)))


if __name__ == "__main__":
    main()
