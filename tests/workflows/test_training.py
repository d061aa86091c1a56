"""What training scripts do. Each runs once compiled and once eagerly, and must end with the same weights."""

import copy
import gc
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fxshard
from tests.models import small_gpt2
from tests.support import assert_same, bytes_per_call, compiled, fast_links, local, split, whole


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def train(run, model, batches, optimizer=None, after=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for batch in batches:
        run(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()


def accumulation(compile_, model, batches):
    run, optimizer = compile_(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(batches):
        (run(batch).square().mean() / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def checkpointing(compile_, model, batches):
    train(compile_(lambda x: model[1](checkpoint(model[0], x, use_reentrant=False))), model, batches)


def checkpointing_around_compiled_blocks(compile_, model, batches):
    first, second = map(compile_, model)
    train(lambda x: checkpoint(second, checkpoint(first, x, use_reentrant=False), use_reentrant=True), model, batches)


def lora(compile_, model, batches):
    model.requires_grad_(False)
    up = model[0].up
    up.a, up.b = nn.Parameter(torch.randn(16, 2)), nn.Parameter(torch.zeros(2, 64))
    up.register_forward_hook(lambda module, args, output: output + args[0] @ module.a @ module.b)
    train(run := compile_(model), model, batches[:2])
    assert up.weight.grad is None
    with torch.no_grad():
        up.weight += (up.a @ up.b).T
        up.b.zero_()
    model[1].requires_grad_(True)
    train(run, model, batches[2:])


def train_and_eval(compile_, model, batches):
    model.append(nn.BatchNorm1d(16)).append(nn.Softplus())
    run, found = compile_(model), []

    def evaluate():
        with torch.no_grad():
            found.append(whole(run.eval()(batches[0, :3])))
        run.train()

    evaluate()
    train(run, model, batches, after=evaluate)
    return found


def hooks(compile_, model, batches):
    seen = []
    model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model[0].up.register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    model[1].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[1].down.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.norm()))
    model[1].register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0].sum()))
    train(compile_(model), model, batches)
    assert len(seen) == 3 * len(batches)
    return seen


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].cos()


def custom_function(compile_, model, batches):
    run = compile_(lambda x: model[1](Reversed.apply(model[0](x))))
    train(lambda x: Reversed.apply(run(x)) + Reversed.apply(model[0].up.weight).mean(), model, batches)


def scheduler_and_averages(compile_, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    averages = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))]  # Made before anything is sharded.

    def after():
        scheduler.step()
        averages[1:] = averages[1:] or [AveragedModel(model)]
        for average in averages:
            average.update_parameters(model)

    train(compile_(model), model, batches, optimizer, after)
    return [[average.state_dict(), average(batches[0])] for average in averages]


def loss_scaling(compile_, model, batches):
    run, optimizer, scaler = compile_(model), torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    for number, batch in enumerate(batches):
        scaler.scale(run(batch).square().mean()).backward()
        if number == 1:
            model[0].up.weight.grad[0, 0] = torch.inf  # On one rank, and all must skip the step.
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.tensor(scaler.get_scale())


def whole_step(compile_, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1), momentum=0.9)

    def step(batch):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in batches:
        compile_(step)(batch)


def block_by_block(compile_, model, batches):
    train(nn.Sequential(*map(compile_, model)), model, batches)


SCRIPTS = [
    accumulation, checkpointing, checkpointing_around_compiled_blocks, lora, train_and_eval, hooks, custom_function,
    scheduler_and_averages, loss_scaling, whole_step, block_by_block,
]  # fmt: skip


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [script.__name__ for script in SCRIPTS])
@pytest.mark.sampled(2)
def test_a_script_ends_as_in_eager(mesh, name):
    def outcome(compile_):
        torch.manual_seed(0)
        model, batches = nn.Sequential(Block(), Block()), torch.randn(4, 6, 16)
        return model, [globals()[name](compile_, model, batches), model.state_dict()]

    with fast_links():
        model, found = outcome(lambda function: compiled(function, mesh))
    assert_same(found, outcome(lambda function: function)[1])
    assert all(local(block.up.weight).numel() == block.up.weight.numel() // 2 for block in model[:2])


@pytest.mark.ranks(2)
def test_each_rank_loads_its_own_rows(mesh):
    model, data = Block(), TensorDataset(torch.randn(23, 16), torch.randint(16, (23,)))
    eager, run = copy.deepcopy(model), compiled(lambda x, y: F.cross_entropy(model(x), y), mesh)
    # The sampler repeats a row to make the ranks even. Without that, the last batch has 2 rows here and 1 there.
    rows = [list(DistributedSampler(data, 2, rank))[: 12 - rank] for rank in range(2)]
    loaders = [DataLoader(data, batch_size=5, sampler=own) for own in rows]
    for batches in zip(*loaders, strict=True):
        loss = run(*(fxshard.from_local(t, mesh, ("x", None)[: t.ndim]) for t in batches[dist.get_rank()]))
        x, y = map(torch.cat, zip(*batches, strict=True))
        (loss + (expected := F.cross_entropy(eager(x), y))).backward()
        assert_same(loss, expected)
    assert len(x) == 3
    assert_same(*([p.grad for p in each.parameters()] for each in (model, eager)))


@pytest.mark.ranks(2)
def test_autocast_with_a_choice_of_dtype_for_the_sums(mesh):
    x, sent = torch.randn(512, 128), {}
    for dtype in (torch.float32, torch.bfloat16):
        model = nn.Linear(128, 128, bias=False)
        eager = copy.deepcopy(model)

        def step(run, x, model):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                y = run(x)
            y.backward(y.detach())
            return y

        run = compiled(lambda x, w: F.linear(x, w).float().square().mean(), mesh, reduce_dtype=dtype)
        args = (lambda x, run=run, model=model: run(x, model.weight * 1), split(x, mesh), model)
        sent[dtype] = bytes_per_call(step, args)
        step(lambda x, eager=eager: eager(x).float().square().mean(), x, eager)
        error = (whole(model.weight.grad) - eager.weight.grad).abs().max()
        assert error <= 2 * torch.finfo(torch.bfloat16).eps * eager.weight.grad.abs().max()
    assert 0.45 < sent[torch.bfloat16] / sent[torch.float32] < 0.6


@pytest.mark.ranks(2)
def test_a_graph_break_gathers_nothing_large(mesh):
    up, down, x = nn.Linear(64, 8192), nn.Linear(8192, 64), torch.randn(64, 64)
    eager = copy.deepcopy(nn.Sequential(up, nn.GELU(), down))

    def program(x):
        hidden = up(x)
        torch._dynamo.graph_break()
        return down(F.gelu(hidden))

    run = compiled(program, mesh)
    with fast_links():
        sent = bytes_per_call(lambda: run(x).sum().backward(), ())
    assert_same(run(x), eager(x))
    assert sent < 64 * 8192 * 4 / 16
    assert local(up.weight).numel() == up.weight.numel() // 2


@pytest.mark.ranks(2)
def test_a_costly_fallback_warns_once_and_on_one_rank(mesh):
    def program(x):
        return torch.histc(x, 8)

    with mock.patch.object(logging.getLogger("fxshard"), "warning") as warning:
        compiled(program, mesh)(split(torch.randn(8), mesh))
        assert fxshard.last_plan().fallbacks and not warning.called
        for size in (1 << 22, 1 << 23):
            compiled(program, mesh)(split(torch.randn(size), mesh))
    assert warning.call_count == (dist.get_rank() == 0)
    assert all("test_training.py:" in call.args[1] and "histc" in call.args[1] for call in warning.call_args_list)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_memory_stays_flat_over_2000_steps(mesh):
    model = small_gpt2(layers=1)
    run, optimizer = compiled(model, mesh), torch.optim.AdamW(model.parameters(), foreach=True)

    def resident_after(steps):
        for _ in range(steps):
            ids = torch.randint(200, (2, 12))
            run(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        gc.collect()
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * 4096, len(gc.get_objects())

    with fast_links():
        (before, objects), (after, more) = resident_after(200), resident_after(2000)
    print(f"{after - before} more bytes resident, and {more - objects} more objects")
    assert after - before < 4 << 20 and more - objects < 500
    assert sum(local(p).numel() for p in model.parameters()) < 0.6 * sum(p.numel() for p in model.parameters())


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("breaks", [False, True], ids=["returned", "passed in"])
@pytest.mark.parametrize("use", ["kept", "dropped", "overwritten", "differentiated"])
@pytest.mark.sampled(5)
def test_logits_beside_a_loss_are_copied_only_if_the_caller_writes_to_them(mesh, use, breaks):
    model, x, target = torch.nn.Linear(32, 4096), torch.randn(256, 32), torch.randint(4096, (256,))
    reference, tangent = copy.deepcopy(model), torch.randn(256, 4096)

    def step(model):
        logits = model(x)
        if breaks:
            torch._dynamo.graph_break()
        return torch.nn.functional.cross_entropy(logits, target), logits

    def run(step, model):
        loss, logits = step(model)
        if use == "overwritten":
            logits.detach().zero_()
        kept = None if use == "dropped" else logits
        del logits
        torch.autograd.backward(*([[loss, kept], [None, tangent]] if use == "differentiated" else [loss]))
        return loss, kept, model.weight.grad, tangent.clone()

    with fast_links():
        assert_same(run(compiled(step, mesh, fuse=use == "differentiated" and not breaks), model), run(step, reference))
    assert local(model.weight).shape == (2048, 32)
    assert "fresh" not in fxshard.last_plan().code()
