"""The graphs of one step are planned together."""

import copy
import dataclasses

import pydantic_core
import pytest
import torch
import transformers

import fxshard
from tests.runtime.test_any_program import splitting
from tests.support import assert_same, assuming, bytes_per_call, compiled, local, on_first_rank, whole, with_links

UNCHECKED = {"check_inputs": "first"}  # Its notes would count as bytes sent.


def llama():
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 4, "vocab_size": 200}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))


def with_breaks(model):
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return model


def train(run, model, tokens):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3), []

    def step():
        optimizer.zero_grad()
        (loss := run(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        losses.append(loss)

    sent = bytes_per_call(step, (), calls=3)
    return whole(losses), {name: local(weight).shape for name, weight in model.named_parameters()}, sent


@pytest.mark.ranks(2, slow=[(2, 2)])
@pytest.mark.parametrize(
    ("way", "rows"), [("breaks", 1), ("blocks", 1), pytest.param("breaks", 32, marks=pytest.mark.slow)]
)
def test_a_llama_in_several_graphs_gets_the_plan_of_one(mesh, way, rows):
    """One row suits tensor parallelism, and many suit data parallelism."""
    model, tokens = llama(), torch.randint(200, (rows, 8 if rows == 1 else 128))
    eager, unbroken = copy.deepcopy(model), copy.deepcopy(model)
    slow = {"flops_per_second": 1e9, "optimizer_bytes_per_second": 1e8}
    with assuming(lambda _: dataclasses.replace(with_links(2e-5, 1e9), **slow)):
        _, shapes, sent = train(compiled(unbroken, mesh, **UNCHECKED), unbroken, tokens)
        for layer in model.model.layers if way == "blocks" else ():
            layer.compile(backend="fxshard", options={"mesh": mesh, "fuse": False, **UNCHECKED})
        ours = train(compiled(with_breaks(model), mesh, **UNCHECKED) if way == "breaks" else model, model, tokens)
    assert_same(ours[0], train(eager, eager, tokens)[0])
    # Small tensors are plain between graphs, which can tip the choice for the norms and the head.
    compared = [name for name, shape in shapes.items() if rows > 1 or (len(shape) > 1 and ".layers." in name)]
    assert {name: ours[1][name] for name in compared} == {name: shapes[name] for name in compared}
    assert ours[2] <= 1.1 * sent, (ours[2], sent)
    assert any(shapes[name] != eager.get_parameter(name).shape for name in compared)


@pytest.mark.slow
def test_make_plan_gives_a_broken_llama_the_layouts_of_the_whole_one():
    model, tokens = llama(), torch.randint(200, (64, 64))
    plans = [
        fxshard.make_plan(each, (tokens,), {"labels": tokens, "use_cache": False}, mesh={"x": 2})
        for each in (model, with_breaks(copy.deepcopy(model)))
    ]
    one, several = ({name: each.layout for name, each in plan._contents.stored.items()} for plan in plans)
    assert one == several and len(plans[1]._contents.entries) > 3


@pytest.mark.ranks(2)
def test_one_rank_saves_weights_that_the_joint_plan_has_made_whole_again(mesh, tmp_path):
    def broken(x):
        torch._dynamo.graph_break()
        return model(x).sum()

    model, x, losses = torch.nn.Linear(4, 100_000, bias=False), torch.ones(1, 4), []
    with assuming(lambda _: with_links(1.0, 1e3)):
        run = compiled(broken, mesh)
        for _ in range(3):
            losses.append(run(x))
            losses[-1].backward()
    assert isinstance(model.weight, fxshard.ShardedTensor) and local(model.weight).shape == (100_000, 4)
    on_first_rank(lambda: torch.save([model.state_dict(), model.weight.detach().numpy().sum()], tmp_path / "weights"))
    assert_same(torch.load(tmp_path / "weights", weights_only=False)[0], model.state_dict())


@pytest.mark.ranks(2)
def test_weights_stay_plain_for_code_that_reads_their_memory(mesh):
    def program(x):
        return x * len(pydantic_core.to_json(1)) * has_memory(model)

    has_memory = torch.compiler.disable(lambda layer: bool(layer.weight.data_ptr()))

    model = torch.nn.Linear(8, 8)
    with splitting():
        assert_same(compiled(program, mesh)(torch.ones(2)), program(torch.ones(2)))
    assert type(model.weight) is torch.nn.Parameter


def test_make_plan_counts_checkpointed_layers():
    model, tokens = llama(), torch.randint(200, (64, 64))
    plain = fxshard.make_plan(model, (tokens,), {"labels": tokens}, mesh={"x": 2})
    model.gradient_checkpointing_enable()
    checkpointed = fxshard.make_plan(model, (tokens,), {"labels": tokens}, mesh={"x": 2})
    assert 1 <= checkpointed.step_seconds / plain.step_seconds < 1.4


@pytest.mark.ranks(2)
def test_a_mark_after_the_first_call_stays(mesh):
    def broken(x):
        hidden = model[0](x)
        torch._dynamo.graph_break()
        return model[1](hidden).sum()

    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)), torch.ones(1, 8)
    with splitting():
        (run := compiled(broken, mesh))(x).backward()
        spec = (None, "x") if len(local(model[0].weight)) < 8 else ("x", None)
        marked = local(fxshard.mark_sharding(model[0].weight, mesh, spec)).shape
        run(x).backward()
    assert local(model[0].weight).shape == marked
