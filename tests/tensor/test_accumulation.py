"""`no_sync`: eager's gradients at every moment, for one sum a step."""

import contextlib
import copy

import pytest
import torch

import fxshard
from tests.support import assert_same, collectives_in, compiled, fast_links, local, profiled, split


def data_parallel(mesh):
    """A model whose weights are whole along the first axis, its eager twin, and batches split along that axis."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 4))
    inner = "y" if mesh.ndim > 1 else None
    shardings = {"0.weight": (inner, None), "0.bias": (inner,), "2.weight": (None, inner), "2.bias": (None,)}
    batches = torch.randn(3, 4096, 8)
    sharded = [fxshard.mark_sharding(batch.clone(), mesh, ("x", None)) for batch in batches]
    return model, copy.deepcopy(model), shardings, batches, sharded


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.core
@pytest.mark.ranks(2, (2, 2), slow=[3])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulated_gradients_are_summed_once(mesh, set_to_none):
    model, twin, shardings, batches, sharded = data_parallel(mesh)
    run, sums = compiled(model, mesh, shardings=shardings), []
    for _ in range(2):
        before = gradients(model)
        for number, (x, rows) in enumerate(zip(batches, sharded, strict=True)):
            twin(x).square().mean().backward()
            with fxshard.no_sync() if number < 2 else contextlib.nullcontext(), fast_links():
                loss = run(rows).square().mean()
                with profiled() as events:
                    loss.backward()
            sums.append(len(collectives_in(events)))
            assert_same(gradients(model), gradients(twin))
        assert "partial" not in repr(gradients(model))
        assert all(old is None or old is new for old, new in zip(before, gradients(model), strict=True))
        for module in (model, twin):
            module.zero_grad(set_to_none)
    assert sums[3] == sums[4] < sums[5] <= sums[3] + mesh.ndim and (mesh.ndim > 1 or sums[3] == 0), sums


@pytest.mark.ranks(2, slow=[(2, 2)])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients_may_be_used_before_the_sum(mesh, fuse):
    model, twin, shardings, batches, _ = data_parallel(mesh)
    run = compiled(model, mesh, shardings=shardings, fuse=fuse)
    for module, call, wrap in ((twin, twin, torch.clone), (model, run, lambda x: split(x, mesh))):
        optimizer = torch.optim.Adam(module.parameters(), 0.1)
        with fxshard.no_sync(), fast_links():
            call(wrap(batches[0])).square().mean().backward()
            optimizer.zero_grad(set_to_none=False)
            for rows in (4096, 3000, 2048):
                call(wrap(batches[1, :rows])).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            assert module is twin or "partial" in repr(module[2].weight.grad)
            module[2].bias.sum().backward()
            optimizer.step()
    assert_same((gradients(model), list(model.parameters())), (gradients(twin), list(twin.parameters())))


@pytest.mark.core
@pytest.mark.ranks(2, (2, 2))
def test_stages_and_microbatches_leave_their_sums_to_the_last_call(mesh):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    twin, batches, sums = copy.deepcopy(model), torch.randn(3, 4096, 8), []
    whole = {"*.weight": (None, None), "*.bias": (None,)}
    options = {"microbatches": 2, "pipeline": "x" if mesh.ndim > 1 else None, "shardings": whole}
    run = compiled(lambda x: model(x).square().mean(), mesh, **options)
    for number, x in enumerate(batches):
        twin(x).square().mean().backward()
        with fxshard.no_sync() if number < 2 else contextlib.nullcontext(), fast_links():
            run(x).backward()
        sums.append(sum("partial" in repr(layer.weight.grad) for layer in model))
        assert_same(gradients(model), gradients(twin))
    assert sums == [4, 4, 0]
    assert sum(bool(local(layer.weight).numel()) for layer in model) == 4 // mesh.ndim
