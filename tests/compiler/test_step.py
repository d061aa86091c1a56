"""The graphs of one step are planned together."""

import copy
import dataclasses

import pytest
import torch
import transformers

import fxshard
from tests.support import assert_same, assuming, bytes_per_call, compiled, local, whole, with_links


def llama():
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 4, "vocab_size": 200}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=3, **sizes))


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
@pytest.mark.parametrize(("way", "rows"), [("breaks", 1), ("blocks", 1), ("breaks", 32)])
def test_a_llama_in_several_graphs_gets_the_plan_of_one(mesh, way, rows):
    """One row suits tensor parallelism, and many suit data parallelism."""
    model, tokens = llama(), torch.randint(200, (rows, 8 if rows == 1 else 128))
    eager, unbroken = copy.deepcopy(model), copy.deepcopy(model)
    slow = {"flops_per_second": 1e9, "optimizer_bytes_per_second": 1e8}
    with assuming(lambda _: dataclasses.replace(with_links(2e-5, 1e9), **slow)):
        _, shapes, sent = train(compiled(unbroken, mesh), unbroken, tokens)
        for layer in model.model.layers if way == "blocks" else ():
            layer.compile(backend="fxshard", options={"mesh": mesh, "fuse": False})
        ours = train(compiled(with_breaks(model), mesh) if way == "breaks" else model, model, tokens)
    assert_same(ours[0], train(eager, eager, tokens)[0])
    # Small tensors are plain between graphs, so it cannot pay to split a norm's weight there.
    compared = [name for name, shape in shapes.items() if len(shape) > 1 and (way == "breaks" or ".layers." in name)]
    assert {name: ours[1][name] for name in compared} == {name: shapes[name] for name in compared}
    assert ours[2] <= 1.1 * sent, (ours[2], sent)
    assert any(shapes[name] != eager.get_parameter(name).shape for name in compared)


def test_make_plan_gives_a_broken_llama_the_layouts_of_the_whole_one():
    model, tokens = llama(), torch.randint(200, (64, 64))
    plans = [
        fxshard.make_plan(each, (tokens,), {"labels": tokens, "use_cache": False}, mesh={"x": 2})
        for each in (model, with_breaks(copy.deepcopy(model)))
    ]
    one, several = ({name: each.layout for name, each in plan._contents.stored.items()} for plan in plans)
    assert one == several and len(plans[1]._contents.entries) > 3
