"""Offloaded weights, optimizer state and activations give eager's numbers, with no race."""

import contextlib
import copy
import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fxshard
from fxshard._torch import host_memory
from tests.cuda.interpret.test_values import on_cpu, on_gpus
from tests.models import small_llama
from tests.null_gpu.races import Race
from tests.support import assert_same, compiled, last_graph_plan, local, slow_arithmetic

WIDTH, ROWS = 64, 96


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(*(Block() for _ in range(6)))

    def forward(self, x):
        return super().forward(x).float().square().mean()


@contextlib.contextmanager
def small_is_large():
    """Lets tensors of kilobytes be offloaded, in several blocks, and leaves CUDA's fixed margins out."""
    with (
        mock.patch("fxshard.planner.solver.offloading.SMALL_BYTES", 4096),
        mock.patch("fxshard.tensor.offloaded_updates.BLOCK_BYTES", 12_000),
        mock.patch("fxshard.planner.memory.BLOCK_BYTES", 12_000),
        mock.patch("fxshard.planner.memory._WORKSPACE_BYTES", 0),
        slow_arithmetic(),
    ):
        yield


def in_least_memory(model, x, mesh, **options):
    """The model, compiled for the least memory that any plan needs."""
    options = {"offload": "auto", "microbatches": 1, **options}
    with pytest.raises(fxshard.ShardingError, match="no plan fits") as refusal:
        compiled(model, mesh, memory_limit=1, **options)(x)
    least = int(re.search(r"\((\d+) bytes", str(refusal.value))[1])
    torch.compiler.reset()
    return compiled(model, mesh, memory_limit=1.21 * least, **options)


def train(run, model, optimizer, batches, dtype=None):
    losses = []
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
            losses.append(run(x))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return [loss.detach() for loss in losses], [weight.detach() for weight in model.parameters()]


def is_on_host(tensor):
    return host_memory.is_on_host(local(tensor))


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, eps=1e-3),
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, eps=1e-3, fused=True, amsgrad=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
    "ASGD, which takes no blocks": torch.optim.ASGD,
}


@on_gpus
@pytest.mark.sampled(5)
@pytest.mark.parametrize(("name", "fuse"), [*((name, False) for name in OPTIMIZERS), ("AdamW", True)])
def test_training_with_all_that_can_be_offloaded_equals_eager(mesh, name, fuse):
    eager, batches = Model(), torch.randn(3, ROWS, WIDTH)
    model = copy.deepcopy(eager).cuda()
    expected = train(eager, eager, reference := OPTIMIZERS[name](eager.parameters()), batches)
    with small_is_large():
        run, optimizer = (
            in_least_memory(model, batches[0].cuda(), mesh, fuse=fuse),
            OPTIMIZERS[name](model.parameters()),
        )
        assert_same(on_cpu(train(run, model, optimizer, batches.cuda())), expected)
    assert_same(on_cpu(optimizer.state_dict()["state"]), reference.state_dict()["state"])
    weight = model[2].up.weight
    assert is_on_host(weight) and local(weight).numel() == weight.numel() // 2
    assert all(is_on_host(value) for value in optimizer.state[weight].values() if value.ndim)
    assert all(last_graph_plan().host_copies) and last_graph_plan().evicted


@pytest.mark.slow
@on_gpus
def test_an_offloaded_model_is_evaluated_saved_and_resumed(mesh, tmp_path):
    eager, batches, make = Model(), torch.randn(4, ROWS, WIDTH), OPTIMIZERS["AdamW"]
    first, second = (copy.deepcopy(eager).cuda() for _ in range(2))
    expected = train(eager, eager, make(eager.parameters()), batches)
    with small_is_large():
        run, optimizer = in_least_memory(first, batches[0].cuda(), mesh), make(first.parameters())
        train(run, first, optimizer, batches[:2].cuda())
        dcp.save(dict(zip("mo", get_state_dict(first, optimizer), strict=True)), checkpoint_id=tmp_path)

        run, optimizer = in_least_memory(second, batches[0].cuda(), mesh), make(second.parameters())
        run(batches[0].cuda())
        dcp.load(state := dict(zip("mo", get_state_dict(second, optimizer), strict=True)), checkpoint_id=tmp_path)
        set_state_dict(second, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_same(on_cpu(train(run, second, optimizer, batches[2:].cuda())[1]), expected[1])
        with torch.no_grad():  # Even code that may not offload fetches what is on the host already.
            assert_same(on_cpu(compiled(second, mesh)(batches[0].cuda())), eager(batches[0]))
    assert is_on_host(second[2].up.weight) and last_graph_plan().host_copies[False]


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("options", [{"microbatches": 2}, {"pipeline": "x", "microbatches": 2}], ids=str)
def test_stages_and_microbatches_offload_the_optimizers_state(mesh, options):
    eager, batches, make = Model(), torch.randn(3, ROWS, WIDTH), OPTIMIZERS["AdamW"]
    model = copy.deepcopy(eager).cuda()
    with small_is_large():
        run, optimizer = in_least_memory(model, batches[0].cuda(), mesh, **options), make(model.parameters())
        actual = train(run, model, optimizer, batches.cuda())
    assert_same(on_cpu(actual), train(eager, eager, make(eager.parameters()), batches))
    assert any(is_on_host(state["exp_avg"]) for state in optimizer.state.values())


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("options", [{}, {"fuse": True, "mode": "reduce-overhead"}], ids=str)
def test_autocast_and_changing_sizes_give_what_they_give_without_offload(mesh, options):
    batches, make = [torch.randn(rows, WIDTH).cuda() for rows in (96, 80, 64, 72)], OPTIMIZERS["SGD"]
    eager = Model().cuda()
    model = copy.deepcopy(eager)
    expected = train(eager, eager, make(eager.parameters()), batches, torch.bfloat16)
    with small_is_large():
        with torch.autocast("cuda", torch.bfloat16):
            run = in_least_memory(model, batches[0], mesh, **options)
        actual = train(run, model, make(model.parameters()), batches, torch.bfloat16)
    torch.testing.assert_close(on_cpu(actual), on_cpu(expected), rtol=1e-2, atol=1e-3)  # Of bfloat16.
    assert is_on_host(model[2].up.weight)


@pytest.mark.slow
@on_gpus
def test_a_write_to_an_offloaded_weight_between_the_passes_is_refused(mesh):
    model, x = Model().cuda(), torch.randn(ROWS, WIDTH).cuda()
    with small_is_large(), torch.autocast("cuda", torch.bfloat16):
        loss = in_least_memory(model, x, mesh)(x)
    with torch.no_grad():
        model[2].up.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_gpus
def test_the_race_checker_finds_a_copy_that_is_not_awaited(mesh):
    source = host_memory.empty_on_host((8,), (1,), torch.float32, torch.device("cuda")).fill_(2)
    target = host_memory.start_copy(torch.empty_like(source), source)
    with pytest.raises(Race, match="copy in flight writes"):
        target.neg()
    assert host_memory.await_copy(target).neg().tolist() == [-2] * 8


@on_gpus
@pytest.mark.sampled(2)
@pytest.mark.parametrize("pin_memory", [False, True])
def test_save_on_cpu_keeps_each_ranks_part(mesh, pin_memory):
    eager, x, packed = Model(), torch.randn(ROWS, WIDTH), []
    model, saving = copy.deepcopy(eager).cuda(), functools.partial(torch.autograd.graph.save_on_cpu, pin_memory)
    run, weight = (
        compiled(model, mesh, shardings={"*.up.weight": ("x", None), "*.down.weight": (None, "x")}),
        model[0].up.weight,
    )
    context = saving()
    pack, context.pack_hook = context.pack_hook, lambda tensor: packed.append(pack(tensor)) or packed[-1]
    with context, slow_arithmetic():
        loss = run(x.cuda()) + weight.sin().sum()
    loss.backward()
    (eager(x) + eager[0].up.weight.sin().sum()).backward()
    assert_same(on_cpu([w.grad for w in model.parameters()]), [w.grad for w in eager.parameters()])
    parts = [local(tensor) for _, tensor in packed]
    assert all(part.is_cpu for part in parts) and parts[-1].shape == (2 * WIDTH, WIDTH)
    assert not [part for part in parts if sorted(part.shape) == [ROWS, 4 * WIDTH]]


@pytest.mark.slow
@on_gpus
@pytest.mark.parametrize("kind", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache_keeps_each_ranks_heads(mesh, kind):
    eager, tokens = small_llama().eval(), torch.randint(64, (2, 12))
    model, settings = copy.deepcopy(eager).cuda(), {"max_new_tokens": 4, "do_sample": False}
    model.forward = compiled(model.forward, mesh)
    with slow_arithmetic(), mock.patch("fxshard.planner.problem.PLAIN_BYTES", 64):
        result = model.generate(tokens.cuda(), cache_implementation=kind, return_dict_in_generate=True, **settings)
    assert_same(on_cpu(result.sequences), eager.generate(tokens, **settings))
    keys = result.past_key_values.layers[-1].keys
    assert keys.is_cpu
    assert 2 * local(keys).numel() == keys.numel() or kind == "offloaded_static"  # The library allocates that whole.


@pytest.mark.slow
@on_gpus
def test_materialize_puts_on_the_host_what_the_gpu_has_no_room_for(mesh):
    eager, x = Model(), torch.randn(ROWS, WIDTH)
    with torch.device("meta"):
        model = Model()
    with (
        mock.patch("fxshard.weights.room.device_bytes", return_value=200_000),
        mock.patch("fxshard.weights.room.SMALL_BYTES", 4096),
    ):
        fxshard.materialize(model, mesh=mesh)
    assert not is_on_host(model[0].up.weight) and is_on_host(model[5].up.weight)
    model.load_state_dict(eager.state_dict())
    assert_same(on_cpu(compiled(model, mesh)(x.cuda())), eager(x))
    assert not any(map(is_on_host, model.parameters()))
