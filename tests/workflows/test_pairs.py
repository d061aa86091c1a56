"""Every two features of the compiler work together: the result is eager's, and the work is split."""

import contextlib
import copy
import functools
import gc
import itertools
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import fxshard
from fxshard.lowering import codegen
from fxshard.runtime import placing
from tests.rules.test_context_parallel import short_is_long
from tests.support import assert_same, graph_plans, local, slow_arithmetic

FEATURES = (
    *("stages", "microbatches", "cond", "loop", "local_map", "no_sync", "checkpointing", "sizes", "attention"),
    *("experts", "cache"),
)
WIDTH = 16


class Block(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features, self.on_parts = features, torch.tanh
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        if "experts" in features:
            config = transformers.MixtralConfig(hidden_size=WIDTH, intermediate_size=8, num_local_experts=4)
            config._experts_implementation = "grouped_mm"
            self.experts = MixtralSparseMoeBlock(config)
            for weight in self.experts.parameters():
                nn.init.normal_(weight, std=0.2)

    def mix(self, x):
        hidden = self.up(x).tanh()
        if "attention" in self.features:
            heads, at = hidden.unflatten(-1, (4, -1)).transpose(1, 2), torch.arange(x.shape[1], device=x.device)
            mask = (at[:, None] >= at) & (at[:, None] - at < 4)
            hidden = F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)
        x = x + self.down(hidden)
        return x + self.experts(x) if "experts" in self.features else x

    def forward(self, x):
        def body(x):
            return checkpoint(self.mix, x, use_reentrant=False) if "checkpointing" in self.features else self.mix(x)

        def repeated(x):
            if "loop" not in self.features:
                return body(x)
            return scan(lambda x, scale: (body(x) * scale, scale.clone()), x, x.new_full((2,), 0.5))[0]

        if "local_map" in self.features:
            x = self.on_parts(x)
        if "cond" in self.features:
            return torch.cond(x.sum() > -1e3, repeated, lambda x: x * 2, (x,))
        return repeated(x)


class Model(nn.Sequential):
    def __init__(self, features):
        super().__init__(*(Block(features) for _ in range(4)))

    def forward(self, x):
        for block in self._modules.values():
            x = block(x)
        return x.square().mean()


def plain_cond(predicate, if_true, if_false, operands):
    return (if_true if predicate else if_false)(*operands)


def plain_scan(body, carried, rows):
    for row in rows:
        carried, _ = body(carried, row)
    return carried, None


def train(run, model, batches, accumulating=None):
    losses = []
    for number, x in enumerate(batches, start=1):
        with accumulating() if accumulating and number < len(batches) else contextlib.nullcontext():
            (loss := run(x)).backward()
            losses.append(loss.detach().clone())
    return losses, [weight.grad for weight in model.parameters()]


def start(eager, mesh, features):
    """A copy of `eager`, compiled as in a new start of a program, and a function that trains it on batches."""
    torch.compiler.reset()
    model, options = copy.deepcopy(eager), {"mesh": mesh, "fuse": "cache" in features}
    options |= {"fuse": True, "mode": "reduce-overhead"} if "CUDA graphs" in features else {}
    for block in model:
        block.on_parts = fxshard.local_map(torch.tanh, mesh, [(None, None, "x")], (None, None, "x"))
    options |= {"pipeline": "x", "microbatches": 1} if "stages" in features else {}
    options |= {"microbatches": 2} if "microbatches" in features else {}
    run = torch.compile(model, backend="fxshard", options=options, dynamic=None if "sizes" in features else False)
    return model, functools.partial(train, run, model, accumulating=fxshard.no_sync if "no_sync" in features else None)


def eager_case(features):
    """A model, its batches, and its losses and gradients."""
    eager = Model(features)
    batches = [torch.randn(4, length, WIDTH) for length in ((6, 8, 10) if "sizes" in features else (6, 6))]
    with mock.patch("torch.cond", plain_cond), mock.patch(f"{__name__}.scan", plain_scan):
        return eager, batches, train(reference := copy.deepcopy(eager), reference, batches)


def tensors_in_cycles(function):
    """The shapes of the tensors that `function` makes and leaves to the garbage collector, which may run late."""
    gc.collect()
    _older = gc.get_objects()  # It may drop the last reference to an earlier test's program.
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        function()
        gc.collect()
        return [tuple(item.shape) for item in gc.garbage if type(item) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def check(mesh, features):
    eager, batches, expected = eager_case(features)
    with slow_arithmetic(), short_is_long(), mock.patch("fxshard.compiler.cache._FEWEST_NODES", 0):
        model, train_on = start(eager, mesh, features)
        assert_same(train_on(batches), expected)
        train_on(batches)  # The first size may now compile again.
        assert not (shapes := tensors_in_cycles(lambda: train_on(batches))), shapes
        if "cache" in features:
            traces = mock.patch("fxshard.compiler.driver.capture", side_effect=AssertionError("it traced again"))
            with traces as traced, mock.patch.object(codegen, "inductor_compile") as inductor:
                assert_same(start(eager, mesh, features)[1](batches), expected)
            assert not traced.called and not inductor.called

    plans = graph_plans(fxshard.last_plan())
    assert not [fallback for fallback in fxshard.last_plan().fallbacks if "eagerly" in fallback.reason]
    assert sum(local(w).numel() for w in model.parameters()) <= 0.6 * sum(w.numel() for w in model.parameters())
    if "stages" in features:
        held = [[bool(local(weight).numel()) for weight in block.parameters()] for block in model]
        assert held == [[number // 2 == mesh.get_rank()] * len(held[0]) for number in range(4)]
    else:
        assert sum(plan.rank_flops for plan in plans) < 0.6 * sum(plan.flops for plan in plans)
    if "microbatches" in features:
        assert {plan.pipeline.microbatches for plan in plans if plan.pipeline} == {2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "features",
    [
        pytest.param(pair, id="+".join(pair), marks=[pytest.mark.slow] * ("cache" in pair))
        for pair in itertools.combinations(FEATURES, 2)
    ],
)
@pytest.mark.sampled(9)
def test_a_pair_of_features_equals_eager_with_the_work_split(mesh, features):
    check(mesh, features)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_stages_with_changing_sizes_come_from_the_cache(mesh):
    check(mesh, ("stages", "microbatches", "sizes", "no_sync", "cache"))


@pytest.mark.ranks(2)
def test_a_model_with_a_graph_break_in_each_block_is_spread_over_the_stages_with_a_warning(mesh):
    def with_breaks():
        model = Model(("local_map",))
        for block in model:
            block.on_parts = torch.compiler.disable(torch.tanh)
        return model

    model, x, log = with_breaks(), torch.randn(4, 6, WIDTH), logging.getLogger("fxshard")
    placing._warn.cache_clear()
    with mock.patch.object(log, "warning") as warning:
        torch.compile(model, backend="fxshard", options={"mesh": mesh, "pipeline": "x", "fuse": False})(x)
    assert ["several graphs" in call.args[0] for call in warning.call_args_list] == [True] * (mesh.get_rank() == 0)
    ahead = fxshard.make_plan(with_breaks(), (x,), mesh={"x": 2}, pipeline="x", fuse=False)
    for name, weight in model.named_parameters():
        assert bool(local(weight).numel()) == (int(name[0]) // 2 == mesh.get_rank())
        assert local(weight).shape == ahead.sharder(name).local_shape(mesh.get_rank())
