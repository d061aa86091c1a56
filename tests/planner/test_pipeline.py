"""Stages and microbatches."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

import fxshard
from fxshard._torch.inductor import inductor_config
from fxshard.plan.pipeline import Message, Run
from fxshard.planner.pipeline.segments import Segmenter
from tests.compiler.test_planning import Blocks
from tests.models import small_gpt2, small_llama
from tests.support import (
    assert_same,
    compiled,
    graph_plans,
    last_graph_plan,
    local,
    on_all_ranks,
    slow_arithmetic,
    whole,
)

BATCH, LENGTH = 4, 6


def tokens(vocabulary=64):
    """The sequences have unequal numbers of labels."""
    ids = torch.randint(vocabulary, (BATCH, LENGTH))
    is_real = torch.arange(LENGTH) < torch.arange(BATCH)[:, None] + 3
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": ids.masked_fill(~is_real, -100)}


def llama(layers=6):
    model = small_llama(
        layers, vocab_size=64, hidden_size=36, intermediate_size=48, num_attention_heads=6, num_key_value_heads=2
    )
    model.config.tie_word_embeddings, model.config.use_cache = False, False
    return transformers.LlamaForCausalLM(model.config), tokens


def gpt2():
    model = small_gpt2(6, attn_pdrop=0.1, embd_pdrop=0.1, resid_pdrop=0.1, use_cache=False)
    model.loss_type = "ForCausalLM"  # Otherwise transformers logs a warning, which ends the graph before the loss.
    return model, tokens


def t5():
    sizes = {"d_model": 24, "d_kv": 6, "d_ff": 32, "num_heads": 4, "num_layers": 3, "vocab_size": 64}
    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False, **sizes)
    return transformers.T5ForConditionalGeneration(config), tokens


def vit():
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 6}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **sizes)
    )
    return model, lambda: {"pixel_values": torch.randn(BATCH, 3, 8, 8), "labels": torch.randint(5, (BATCH,))}


MODELS = {"llama": llama, "gpt2": gpt2, "t5": t5, "vit": vit}


class LossOf(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch).loss


def staged(function, mesh, **options):
    return compiled(function, mesh, **{"pipeline": mesh.mesh_dim_names[0], "microbatches": 2, **options})


def train(model, parameters, batches):
    optimizer, losses = torch.optim.SGD(parameters := list(parameters), lr=0.1, momentum=0.9), []
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        loss = getattr(result := model(**batch), "loss", result)
        (loss / 3).backward()
        losses.append((loss.detach(), whole(torch.nn.utils.clip_grad_norm_(parameters, 0.5))))
        optimizer.step()
    return losses, parameters


def sent_between_stages():
    pipeline = last_graph_plan().pipeline
    messages = [event for events in pipeline.events for event in events if isinstance(event, Message)]
    return [value for message in messages for value, _ in message.slots]


@pytest.mark.core
@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("only_loss", [False, True])
@pytest.mark.sampled(4)
def test_models_train_as_in_eager(mesh, name, only_loss):
    model, make_batch = MODELS[name]()
    model, stages = LossOf(model) if only_loss else model, mesh.shape[0]
    eager, batches = copy.deepcopy(model), [make_batch() for _ in range(2)]
    with slow_arithmetic(), inductor_config.patch(fallback_random=True):
        assert_same(train(staged(model, mesh), model.parameters(), batches), train(eager, eager.parameters(), batches))
    assert ("1F1B" if only_loss else "all forwards") in str(fxshard.last_plan())

    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    untied = [p for p in model.parameters() if sum(model.get_parameter(name) is p for name in names) == 1]
    assert sum(local(p).numel() for p in untied) <= 1.1 * sum(p.numel() for p in untied) / stages
    assert last_graph_plan().rank_flops < 1.5 * last_graph_plan().flops / mesh.size()
    if name in ("llama", "vit") and stages == 2:  # An activation and its gradient for each microbatch, and the results.
        activations = [value for value in sent_between_stages() if value.ndim > 1 and value.shape[0] != BATCH]
        assert len(activations) == 4 * max(last_graph_plan().pipeline.segments, key=lambda s: s.chunk).chunk


class Awkward(torch.nn.Module):
    """With batch norm, a skip connection across all stages, a write to its argument and a weight that is read twice."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(6))
        self.norm, self.scale = torch.nn.BatchNorm1d(8), torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, x, count):
        count += x.sum(0).detach()
        first = hidden = self.layers[0](x).relu_()
        for number, layer in enumerate(self.layers[1:]):
            hidden = F.dropout(layer(self.norm(hidden) if number == 2 else hidden).tanh(), 0.2)
        count *= hidden.amax(0).detach()
        return (F.linear(hidden + first, self.layers[0].weight) * self.scale).square().mean()


@pytest.mark.ranks(3, slow=[(2, 2)])
@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_needs_the_whole_batch_or_crosses_stages_keeps_its_meaning(mesh, fuse):
    model = Awkward()
    eager, batches = copy.deepcopy(model), [{"x": torch.randn(6, 8), "count": torch.ones(8)} for _ in range(2)]
    copies = copy.deepcopy(batches)
    with inductor_config.patch(fallback_random=True):
        actual = train(staged(model, mesh, microbatches=3, fuse=fuse), model.parameters(), batches)
    assert_same(
        (actual, batches, list(model.buffers())),
        (train(eager, eager.parameters(), copies), copies, list(eager.buffers())),
    )
    assert sum(on_all_ranks(local(model.layers[3].weight).numel() > 0)) <= mesh.size() // mesh.shape[0]


def mlp(layers=4, width=16):
    return torch.nn.Sequential(
        *(part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.Tanh()))
    )


@pytest.mark.ranks(2)
def test_dropout_draws_the_same_masks_with_and_without_microbatches(mesh):
    model, x, results = mlp(), torch.randn(4, 16), []
    for options in ({}, {"pipeline": "x", "microbatches": 4}):
        own = copy.deepcopy(model)
        torch.manual_seed(0)
        (result := compiled(lambda own, x: F.dropout(own(F.dropout(x)), 0.3), mesh, **options)(own, x)).sum().backward()
        results.append([result, *(p.grad for p in own.parameters())])
    assert_same(*results)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_linear", [True, False])
def test_backward_runs_early_only_if_it_can_be_scaled(mesh, is_linear):
    def loss(model, x):
        return (model(x) if is_linear else Clipped.apply(model(x))).square().mean()

    model, x = mlp(), torch.randn(4, 16, requires_grad=True)
    eager = copy.deepcopy(model)
    gradients = []
    for function, own in ((staged(loss, mesh), model), (loss, eager)):
        result, wanted = function(own, x), [x, *own.parameters()]
        gradients.append([torch.autograd.grad(result * scale, wanted, retain_graph=scale == 7) for scale in (7, 3)])
    assert_same(*gradients)
    assert last_graph_plan().pipeline.is_backward_early == is_linear


@pytest.mark.ranks(2)
def test_a_whole_step_in_one_graph_alternates(mesh):
    def step(weights, x):
        def loss(weights):
            hidden = x
            for weight in weights:
                hidden = (hidden @ weight).tanh()
            return hidden.square().mean()

        gradients, value = torch.func.grad_and_value(loss)(weights)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= gradient
        return value

    eager, x = [torch.nn.Parameter(torch.randn(16, 16) / 4, requires_grad=False) for _ in range(4)], torch.randn(8, 16)
    ours = copy.deepcopy(eager)
    sharded = staged(step, mesh, microbatches=4)
    assert_same(([sharded(ours, x) for _ in range(2)], ours), ([step(eager, x) for _ in range(2)], eager))
    assert "1F1B" in str(fxshard.last_plan()) and sum(local(weight).numel() for weight in ours) == 2 * 16 * 16


@pytest.mark.ranks(2, slow=[3])
def test_the_weights_gradients_fill_the_bubbles(mesh, tmp_path):
    stages, x = mesh.size(), torch.randn(24, 16)
    model = torch.nn.Sequential(
        *(layer for _ in range(4 * stages) for layer in (torch.nn.Linear(16, 16), torch.nn.Tanh()))
    )
    eager, again = copy.deepcopy(model), copy.deepcopy(model)

    def step(module, **options):
        def loss_of(x):
            return module(x).square().mean()

        (loss := (staged(loss_of, mesh, microbatches=stages + 1, **options) if options else loss_of)(x)).backward()
        return loss, [weight.grad for weight in module.parameters()]

    with slow_arithmetic():
        assert_same(step(model, fuse=False), expected := step(eager))
    assert "1F1B order, with a split backward" in str(fxshard.last_plan())
    held, peaks, runs = (
        set(),
        [],
        [e for e in last_graph_plan().pipeline.events_of(stages - 1, False) if isinstance(e, Run)],
    )
    for run in (run for run in runs if run.segment.is_looped):
        (held.discard if run.segment.is_deferred else held.add)(run.microbatch)
        peaks.append(len(held))
    assert max(peaks) == stages and not held

    fxshard.last_plan().save(path := tmp_path / f"{mesh.get_rank()}.json")
    torch.compiler.reset()
    assert_same(step(again, plan=path), expected)
    assert "split backward" in str(fxshard.last_plan())


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_fused_stages_serve_other_lengths_and_batches(mesh):
    model = mlp(2)
    eager = copy.deepcopy(model)
    sharded = staged(lambda x: model(x).square().mean(), mesh, fuse=True)
    for shape in ((4, 5), (4, 7), (4, 9), (4, 11)):
        x = torch.randn(*shape, 16)
        losses = [sharded(x), eager(x).square().mean()]
        sum(losses).backward()
        assert_same(
            [losses[0], *(p.grad for p in model.parameters())], [losses[1], *(p.grad for p in eager.parameters())]
        )
        if shape == (4, 7):
            plan = last_graph_plan()
    assert last_graph_plan() is plan and "add_product_" in fxshard.last_plan().code()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.slow
def test_generation(mesh, cache):
    model, ids = llama(2)[0].eval(), torch.randint(64, (2, 5))
    settings = {
        "max_new_tokens": 6,
        "do_sample": False,
        "use_cache": True,
        "cache_implementation": cache,
        "pad_token_id": 0,
    }
    expected = copy.deepcopy(model).generate(ids, disable_compile=True, **settings)
    model.forward = staged(model.forward, mesh, microbatches="auto")
    assert torch.equal(whole(model.generate(ids, disable_compile=True, **settings)), expected)
    assert sum(local(p).numel() for p in model.parameters()) < 0.6 * sum(p.numel() for p in model.parameters())


@pytest.mark.ranks((2, 2))
def test_pins_say_how_a_weight_is_split_within_its_stage(mesh):
    model, x = mlp(), torch.randn(4, 16)
    expected, (outer, inner) = model(x).detach(), mesh.mesh_dim_names
    assert_same(staged(model, mesh, shardings={"*.weight": (None, inner)})(x), expected)
    assert f"f32[16, 16@{inner}] on {outer}=1" in repr(model[6].weight)
    with pytest.raises(ValueError, match="the axis of the stages"):
        staged(mlp(), mesh, shardings={"*.weight": (outer, None)})(x)
    with pytest.raises(ValueError, match="names axis 'pp', but the mesh has"):
        staged(mlp(), mesh, pipeline="pp")(x)


@pytest.mark.parametrize(
    "options", [{"microbatches": 0}, {"microbatches": "8"}, {"microbatches": True}, {"pipeline": 0}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"option '{next(iter(options))}' is"):
        fxshard.make_plan(mlp(), (torch.randn(4, 16),), mesh={"pp": 2}, **options)


def test_a_call_that_stops_all_microbatches_is_named(caplog):
    model = torch.nn.Sequential(*mlp(2, 512), torch.nn.Softmax(0), *mlp(2, 512))
    with caplog.at_level(logging.WARNING, "fxshard"):
        fxshard.make_plan(
            lambda x: model(model(x).sort(0)[0]),
            (torch.randn(1024, 512),),
            mesh={"pp": 2},
            pipeline="pp",
            microbatches=4,
        )
    assert "aten.sort.default needs the whole batch" in caplog.text


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.slow
def test_a_checkpointed_layer_is_repeated_on_its_own_stage(mesh, name):
    model, make_batch = MODELS[name]()
    model.gradient_checkpointing_enable()
    eager, batches = LossOf(copy.deepcopy(model)), [make_batch()]
    with slow_arithmetic(), inductor_config.patch(fallback_random=True):
        actual = train(staged(LossOf(model), mesh), model.parameters(), batches)
        assert_same(actual, train(eager, eager.parameters(), batches))
    if name == "llama":
        activations = [value for value in sent_between_stages() if value.ndim > 1 and value.shape[0] != BATCH]
        assert len(activations) == 4 * max(segment.chunk for segment in last_graph_plan().pipeline.segments)


@pytest.mark.parametrize("vocabulary", [256, 2000])
@pytest.mark.slow
def test_stages_are_cut_between_layers_where_that_is_narrowest(vocabulary):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(num_hidden_layers=6, vocab_size=vocabulary, use_cache=False, **sizes)
    with torch.device("meta"):
        model, ids = LossOf(transformers.Qwen2ForCausalLM(config)), torch.zeros(8, 32, dtype=torch.int64)
    options = {"mesh": {"pp": 2}, "pipeline": "pp", "microbatches": 2, "fuse": False}
    (plan,) = graph_plans(fxshard.make_plan(model, (), {"input_ids": ids, "labels": ids}, **options))
    messages = [event for events in plan.pipeline.events for event in events if isinstance(event, Message)]
    cuts = max(segment.chunk for segment in plan.pipeline.segments)
    activation_and_gradient = 2 * ids.numel() * 128 * 4
    assert 0 < sum(value.nbytes for each in messages for value, _ in each.slots) <= 1.5 * cuts * activation_and_gradient


@pytest.mark.ranks(2)
def test_a_split_backward_under_autocast_gives_the_gradients_of_a_whole_one(mesh):
    def gradients(worthwhile):
        torch.manual_seed(0)
        model, x = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(2))), torch.randn(6, 32)
        torch.compiler.reset()
        with slow_arithmetic(), mock.patch("fxshard.planner.pipeline.search._WORTHWHILE", worthwhile):
            with torch.autocast("cpu"), mock.patch("fxshard.planner.planning._cached", return_value=None):
                loss = staged(lambda x: model(x).float().square().mean(), mesh, microbatches=3)(x)
            loss.backward()
        return "split backward" in str(fxshard.last_plan()), [whole(weight.grad) for weight in model.parameters()]

    (is_split, split), (is_unsplit_split, unsplit) = gradients(2.0), gradients(0.0)
    assert is_split and not is_unsplit_split
    assert_same(split, unsplit)


@pytest.mark.slow
def test_a_gpu_computes_its_first_chunk_while_the_later_ones_are_gathered():
    config = transformers.LlamaConfig(num_hidden_layers=8, use_cache=False)
    ids, pins = torch.empty(8, 4096, dtype=torch.int64, device="meta"), {"*_proj.weight": ("dp", None)}
    pins["*.embed_tokens.weight"] = (None, None)
    options = {"mesh": {"pp": 2, "dp": 2}, "pipeline": "pp", "microbatches": 4, "hardware": "h100", "shardings": pins}
    with mock.patch("fxshard.planner.planning._cached", return_value=None):
        (plan,) = graph_plans(fxshard.make_plan(config, (), {"input_ids": ids, "labels": ids}, **options))
        with mock.patch.object(Segmenter, "_only_gathers", return_value=False):
            (in_turn,) = graph_plans(fxshard.make_plan(config, (), {"input_ids": ids, "labels": ids}, **options))
    gathering = [segment for segment in plan.pipeline.segments_of(0) if segment.is_background]
    assert len(gathering) > 1 and not any(segment.is_looped for segment in gathering)
    hidden = in_turn.step_seconds - plan.step_seconds
    assert 0 < hidden < sum(s.plan.timeline.exposed_seconds for s in plan.pipeline.segments if s.is_background)


@pytest.mark.ranks(2)
def test_only_a_stage_that_is_short_of_memory_repeats_products(mesh):
    def run(**options):
        model = copy.deepcopy(eager)
        torch.compiler.reset()
        with slow_arithmetic(), mock.patch("fxshard.planner.pipeline.search._WORTHWHILE", 0.0):  # Plain 1F1B.
            (loss := staged(model, mesh, microbatches=4, **options)(x)).backward()
        assert_same([loss, *(p.grad for p in model.parameters())], expected)
        (entry,) = fxshard.last_plan()._contents.entries.values()
        return entry.report.stages

    eager, x = Blocks(8, width=32), torch.randn(4096, 32)
    expected = [loss := eager(x), *torch.autograd.grad(loss, [*eager.parameters()])]
    first, last = run()
    limit = last.peak_bytes * 3 // 4  # The first stage holds two microbatches, and the last one.
    tight_first, tight_last = run(memory_limit=limit)
    assert max(tight_first.peak_bytes, tight_last.peak_bytes) <= limit
    growth = tight_first.busy_seconds / first.busy_seconds, tight_last.busy_seconds / last.busy_seconds
    assert growth[0] > 1.05 and growth[1] < 1.01, growth
