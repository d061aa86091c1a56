"""The usual ways to save, copy and convert a model, once it is sharded."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fxshard
from tests.models import small_llama
from tests.support import LiveBytes, assert_identical, assert_same, collectives_in, compiled, local, profiled


def sharded_mlp(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 4))
    twin = copy.deepcopy(model)
    return compiled(model, mesh, shardings={"0.weight": ("x", None), "2.weight": (None, "x")}), twin


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(thing, torch.nn.Module))


@pytest.mark.core
@pytest.mark.ranks(2, slow=[3])
def test_torch_save_writes_whole_tensors(mesh):
    (model, twin), x = sharded_mlp(mesh), torch.randn(6, 8)
    optimizers = [torch.optim.AdamW(module.parameters()) for module in (model, twin)]
    for module, optimizer in zip((model, twin), optimizers, strict=True):
        train(module, optimizer, x)
    weight = model._orig_mod[0].weight
    saved = reloaded([model._orig_mod.state_dict(), optimizers[0].state_dict()["state"], weight[3:], weight])
    assert_same(saved, [twin.state_dict(), optimizers[1].state_dict()["state"], twin[0].weight[3:], twin[0].weight])
    assert type(saved[3]) is torch.nn.Parameter and saved[2].data_ptr() == saved[3][3:].data_ptr()
    assert_same(reloaded(model._orig_mod)(x), twin(x))
    assert local(weight).numel() < weight.numel()


@pytest.mark.ranks(2)
def test_one_rank_saves_to_a_path_and_the_others_to_a_buffer(mesh, tmp_path):
    model, twin = sharded_mlp(mesh)
    torch.save(model._orig_mod.state_dict(), io.BytesIO() if dist.get_rank() else tmp_path / "model.pt")
    dist.barrier()
    assert_same(torch.load(tmp_path / "model.pt"), twin.state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("others", ["wait", "go on"])
def test_a_rank_that_saves_alone_is_told_within_seconds(mesh, others):
    (model, twin), x = sharded_mlp(mesh), torch.randn(6, 8)
    for _ in range(3):
        model(x)
    if dist.get_rank() == 0:
        started = time.monotonic()
        with pytest.raises(fxshard.ShardingError, match=r"only a part of it.*full_state_dict"):
            torch.save(model.state_dict(), io.BytesIO())
        assert time.monotonic() - started < 30
    if others == "wait":
        dist.barrier()
    assert_same(model(x), twin(x))


@pytest.mark.ranks(2)
def test_save_pretrained_writes_what_from_pretrained_reads(mesh, tmp_path):
    with torch.device("meta"):
        model = fxshard.materialize(small_llama(layers=1), device="cpu")
    with LiveBytes() as memory:
        model.save_pretrained(tmp_path)
    dist.barrier()
    assert_identical(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert dist.get_rank() == 0 or memory.peak <= 3 * max(parameter.nbytes for parameter in model.parameters())


@pytest.mark.core
@pytest.mark.ranks(2)
def test_a_model_is_converted_and_copied_after_its_first_call(mesh):
    (model, twin), x = sharded_mlp(mesh), torch.randn(6, 8)
    results = []
    for module in (model, twin):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        train(module, optimizer, x)
        frozen = copy.deepcopy(module)
        train(module.double().cpu(), optimizer, x.double())
        results.append([frozen(x), module.float()(x), [(p, p.grad) for p in module.parameters()]])
        assert module is twin or all(local(next(m.parameters())).shape == (6, 8) for m in (module, frozen))
    assert_same(*results)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_moving", [False, True])
def test_an_average_made_before_the_first_call_follows_the_layouts(mesh, is_moving):
    (model, twin), x = sharded_mlp(mesh), torch.randn(6, 8)
    averages, settings = [], {"multi_avg_fn": get_ema_multi_avg_fn(0.9)} if is_moving else {}
    base = torch.ones(4, requires_grad=True) * 2
    _stale_views = base.split(2)  # The search for copies meets these, about which autograd answers no question.
    base.add_(1)
    earlier = sharded_mlp(mesh)[0]
    for _ in range(10):  # Searches that find no copy of another model must not end those for this one.
        train(earlier, torch.optim.SGD(earlier.parameters(), 0.1), x)
        torch.empty(12, 8).copy_(next(earlier.parameters()).detach())
    for module, plain in ((twin, twin), (model, model._orig_mod)):
        optimizer, average = torch.optim.SGD(module.parameters(), 0.1), AveragedModel(plain, **settings)
        for _ in range(3):
            train(module, optimizer, x)
            with profiled() as events:
                average.update_parameters(plain)
        averages.append(list(average.parameters()))
    assert_same(*averages)
    assert list(map(repr, averages[1][::2])) == list(map(repr, list(model.parameters())[::2]))
    assert not collectives_in(events)
