"""No model stays whole in silence, and one that was parallelised by hand is refused or taken over."""

import contextlib
import copy
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxshard
from tests.models import small_llama
from tests.support import assert_same, compiled, fast_links, graph_plans, local


@contextlib.contextmanager
def warnings():
    said = []
    with mock.patch("fxshard.runtime.coverage._log.warning", lambda text, *args: said.append(text % args)):
        yield said


class PartlyHidden(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(8, 16), torch.nn.Linear(16, 2)

    def forward(self, x):
        return self.head(torch.compiler.disable(self.body.forward)(x))


def three_steps(run, x):
    for _ in range(4):
        run(x).sum().backward()


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.parametrize("fate", ["stay whole", "are split op by op"])
def test_weights_that_reach_no_graph_are_named_once(mesh, fate):
    with warnings() as said, contextlib.nullcontext() if fate == "stay whole" else fast_links():
        three_steps(compiled(model := PartlyHidden(), mesh), torch.randn(5, 3, 8))
    assert len(said) == (dist.get_rank() == 0)
    assert all("body.weight (Linear)" in text and fate in text for text in said), said
    assert (len(local(model.body.weight)) == 16) == (fate == "stay whole")
    torch.compiler.reset()
    with pytest.raises(fxshard.ShardingError, match="never reached a compiled graph"):
        three_steps(compiled(PartlyHidden(), mesh, strict=True), torch.randn(5, 3, 8))


@pytest.mark.ranks(2)
def test_an_uncompiled_teacher_is_named_with_its_line_and_its_share(mesh):
    teacher, student = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), compiled(torch.nn.Linear(8, 8), mesh)
    with mock.patch("fxshard.runtime.bystanders.warn_once") as warn:
        for _ in range(5):
            with torch.no_grad():
                target = teacher(x := torch.ones(4, 8))
            (student(x) - target).sum().backward()
    assert warn.call_count == (dist.get_rank() == 0) and sys.getprofile() is None
    for call in warn.call_args_list:
        assert re.match(r".*test_coverage.py:\d+: Sequential runs .* about 33% of the step's FLOPs", call.args[0]), call


@pytest.mark.core
@pytest.mark.ranks(2)
def test_the_limit_of_recompiles_is_reported(mesh):
    run = compiled(lambda x, name: x * len(name), mesh, strict=True)
    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(fxshard.ShardingError, match="recompile_limit"):
        for length in range(4):
            run(torch.ones(4), "a" * length)


@pytest.mark.ranks(2)
def test_generate_on_the_compiled_wrapper_is_reported(mesh):
    with pytest.raises(fxshard.ShardingError, match=r"generate\(\) runs the model uncompiled.*model.compile"):
        compiled(small_llama(layers=1), mesh, strict=True).generate(torch.tensor([[5, 6]]), max_new_tokens=2)


@pytest.mark.core
@pytest.mark.ranks(2)
def test_transformers_gradient_checkpointing_is_sharded(mesh):
    model, tokens = small_llama(layers=2).train(), torch.randint(200, (2, 8))
    twin = copy.deepcopy(model)
    for module in (model, twin):
        module.gradient_checkpointing_enable()
    with fast_links():
        compiled(model, mesh, strict=True)(tokens, labels=tokens).loss.backward()
    twin(tokens, labels=tokens).loss.backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert all(local(p).numel() < p.numel() for p in model.model.layers.parameters() if p.ndim == 2)
    assert len(graph_plans(fxshard.last_plan())) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["around DDP", "inside DDP", "fully_shard"])
def test_a_wrapped_model_is_refused(mesh, way):
    model, wrap = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.nn.parallel.DistributedDataParallel
    with pytest.raises(fxshard.ShardingError, match=rf"under ({wrap.__name__}|fully_shard).*Compile the plain model"):
        if way == "inside DDP":
            wrap(compiled(model, mesh))(torch.ones(2, 4))
        else:
            compiled(wrap(model) if way == "around DDP" else fully_shard(model, mesh=mesh), mesh)


@pytest.mark.core
@pytest.mark.ranks(2, slow=[3])
def test_a_model_that_is_partly_parallelised_by_hand_moves_over(mesh):
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in ((8, 12), (12, 6), (6, 4))))
    twin, x = copy.deepcopy(model), torch.randn(5, 8)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizers = [torch.optim.SGD(module.parameters(), 0.1, foreach=False) for module in (model, twin)]
    for run, optimizer in zip((compiled(model, mesh, strict=True), twin), optimizers, strict=True):
        for _ in range(4):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
    assert_same(
        [p.full_tensor() if isinstance(p, dtensor.DTensor) else p for p in model.parameters()], list(twin.parameters())
    )
    assert model[0].weight.grad.placements == (dtensor.Shard(0),)
    assert 0 < fxshard.last_plan().comm_bytes < model[0].weight.nbytes


@pytest.mark.core
@pytest.mark.ranks(2, slow=[(2, 2)])
def test_dtensor_arguments_give_dtensors_and_take_writes(mesh):
    def program(x, weight):
        x.mul_(2)
        return (x @ weight).tanh(), x

    plain = torch.randn(6, 4), torch.randn(4, 3, requires_grad=True)
    x, weight = (
        dtensor.distribute_tensor(tensor.detach().clone(), mesh, [placement] * mesh.ndim)
        for tensor, placement in zip(plain, (dtensor.Shard(0), dtensor.Replicate()), strict=True)
    )
    (result, same), (expected, _) = compiled(program, mesh)(x, weight.requires_grad_()), program(*plain)
    for output in (result.full_tensor(), expected):
        output.square().sum().backward()
    assert same is x and result.placements == x.placements
    assert_same([t.full_tensor() for t in (result, x, weight.grad)], [expected, plain[0], plain[1].grad])
    with pytest.raises(fxshard.ShardingError, match="local_map"):
        compiled(lambda x: x.to_local() + 1, mesh)(x)
