"""Unmodified Hugging Face models against eager."""

import copy
import pydoc_data.topics

import pytest
import torch
import transformers

import fxshard
from tests.conftest import POOL
from tests.models import NO_DROPOUT, SMALL_MODELS, small_llama, train_beside_eager
from tests.support import assert_same, compiled, fast_links, graph_plans, local, on_all_ranks, profiled

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def check_training(model, batches, options, lr=1e-3, logits_atol=1e-5):
    (logits, losses, norms), (eager_logits, eager_losses, eager_norms), optimizer = train_beside_eager(
        model, batches, options, lr=lr
    )
    torch.testing.assert_close(logits, eager_logits, rtol=1e-4, atol=logits_atol)
    torch.testing.assert_close(losses, eager_losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(norms, eager_norms, rtol=1e-3, atol=0)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert all(fallback.tensor_bytes <= 1 << 20 for fallback in fxshard.last_plan().fallbacks)
    return optimizer


def held_share(model, optimizer):
    """Of the bytes of weights, gradients and Adam state."""
    tensors = [
        t
        for p in model.parameters()
        for t in (p, p.grad, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"])
    ]
    return sum(local(t).untyped_storage().nbytes() for t in tensors) / sum(
        t.numel() * t.element_size() for t in tensors
    )


def flops_share():
    graphs = graph_plans(fxshard.last_plan())
    return sum(graph.rank_flops for graph in graphs) / sum(graph.flops for graph in graphs)


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.sampled(2)
def test_small_models_train_as_in_eager(mesh, name):
    model = SMALL_MODELS[name](layers=1)
    with fast_links():
        optimizer = check_training(model, torch.randint(200, (5, 2, 12)), {"mesh": mesh, "fuse": False, "strict": True})
    assert held_share(model, optimizer) < 1.25 / mesh.size()
    assert flops_share() < 1.25 / mesh.size()


@pytest.mark.parametrize(
    ("shape", "name"), [((2,), "gpt2"), ((3,), "llama"), pytest.param((2, 2), "gpt2", marks=pytest.mark.slow)], ids=str
)
@pytest.mark.sampled(2)
def test_small_models_train_as_in_eager_under_random_plans(shape, name):
    POOL.run(shape, __name__, "train_under_a_random_plan", {"mesh": shape, "name": name})


def train_under_a_random_plan(mesh, name):
    model, options = (
        SMALL_MODELS[name](layers=1),
        {"mesh": mesh, "fuse": False, "solver": "random", "seed": mesh.size()},
    )
    optimizer = check_training(model, torch.randint(200, (5, 2, 12)), options)
    assert sum(on_all_ranks(held_share(model, optimizer))) < mesh.size()
    assert fxshard.last_plan().comm_bytes > 0


@pytest.mark.core
@pytest.mark.ranks(2)
@pytest.mark.slow
def test_a_fused_model_trains_as_in_eager(mesh):
    model = small_llama(layers=1)
    with fast_links():
        optimizer = check_training(model, torch.randint(200, (5, 2, 12)), {"mesh": mesh})
    assert held_share(model, optimizer) < 0.6


@pytest.mark.core
@pytest.mark.ranks(2)
def test_products_with_one_row_become_generated_kernels(mesh):
    """A shard of the last is large enough to be read in stretches, which come out uneven."""
    model = torch.nn.Sequential(torch.nn.Linear(250, 401), torch.nn.SiLU(), torch.nn.Linear(401, 5403, bias=False))
    row = torch.randn(1, 250)
    with fast_links(), torch.no_grad():
        expected, sharded = model(row), compiled(model, mesh, fuse=True)
        sharded(row)
        sharded(row)
        with profiled() as events:
            assert_same(sharded(row), expected)
    assert local(model[0].weight).numel() < 0.51 * 250 * 401
    assert not {event.name for event in events} & {"aten::mm", "aten::addmm"}


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_evaluation_takes_the_layouts_that_training_stored(mesh):
    model, ids = small_llama(layers=1), torch.randint(200, (2, 12))
    reference, sharded = copy.deepcopy(model), compiled(model, mesh)
    with fast_links():
        sharded(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        layouts = [repr(p) if isinstance(p, fxshard.ShardedTensor) else None for p in model.parameters()]
        with torch.inference_mode():
            assert_same(sharded(input_ids=ids[:1, :5]).logits, reference(input_ids=ids[:1, :5]).logits)
    assert any(layouts) and layouts == [
        repr(p) if isinstance(p, fxshard.ShardedTensor) else None for p in model.parameters()
    ]


def check_generation(model, prompt, mesh, positions, fuse):
    def generate():
        cache = transformers.StaticCache(config=model.config, max_cache_len=positions)
        settings = {
            "max_new_tokens": 8,
            "min_new_tokens": 8,
            "do_sample": False,
            "disable_compile": True,
            "pad_token_id": 0,
        }
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, **settings), cache

    expected, eager_cache = generate()
    model.forward = compiled(model.forward, mesh, fuse=fuse)
    tokens, cache = generate()
    assert tokens.tolist() == expected.tolist()
    for layer, eager_layer in zip(cache.layers, eager_cache.layers, strict=True):
        for tensor, eager_tensor in ((layer.keys, eager_layer.keys), (layer.values, eager_layer.values)):
            assert local(tensor).numel() < tensor.numel()
            torch.testing.assert_close(tensor.full_tensor(), eager_tensor, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_generation_with_a_static_cache(mesh):
    with fast_links():
        check_generation(small_llama().eval(), torch.randint(3, 200, (1, 6)), mesh, positions=12288, fuse=False)


def pretrained(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, **(NO_DROPOUT if name == GPT2 else {})
    )


def matmul_flops(model, batch):
    with profiled(with_flops=True) as events:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    return sum(event.flops for event in events if event.name in ("aten::mm", "aten::addmm", "aten::bmm"))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_pretrained_models_train_as_in_eager(mesh, name):
    model, batches = pretrained(name).train(), torch.randint(49000, (5, 2, 64))
    eager_flops = matmul_flops(model, batches[0])
    model.zero_grad()
    # These logits reach the hundreds, and those near zero are differences of such numbers.
    optimizer = check_training(model, batches, {"mesh": mesh}, lr=1e-4, logits_atol=1e-3)
    held, done = (
        held_share(model, optimizer),
        matmul_flops(torch.compile(model, backend="fxshard", options={"mesh": mesh}), batches[0]),
    )
    print(
        f"{name}: holds {held:.1%}, does {done / eager_flops:.1%} of the matmul FLOPs, {fxshard.last_plan().fallbacks=}"
    )
    assert held <= 0.6
    assert 0.4 <= done / eager_flops <= 0.55


@pytest.mark.slow
@pytest.mark.ranks(2, 3)
def test_pretrained_generation_with_a_static_cache(mesh):
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "The three primary colours are", return_tensors="pt"
    ).input_ids
    check_generation(pretrained(SMOL).eval(), prompt, mesh, positions=2048, fuse=True)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_long_fine_tune_follows_the_loss_curve_of_one_process(mesh):
    name, text = "distilbert/distilgpt2", "".join(pydoc_data.topics.topics.values())[:100_000]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **NO_DROPOUT).train()
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    batches = tokens[: 200 * 32].view(200, 1, 32)[torch.randperm(200)]
    (_, losses, _), (_, expected, _), optimizer = train_beside_eager(
        model, batches, {"mesh": mesh}, lr=2e-5, fused=True
    )
    print(f"{losses[:20].mean():.2f} to {losses[-20:].mean():.2f}, within {(losses / expected - 1).abs().max():.0e}")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    assert losses[-20:].mean() < losses[:20].mean() and held_share(model, optimizer) <= 0.6
