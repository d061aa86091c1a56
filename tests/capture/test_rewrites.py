"""A rewrite is compared with what it replaces. Each planted fault is caught at compile time, and the original stays."""

import contextlib
import copy
import dataclasses
import importlib
import json
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fxshard
from fxshard.capture import bags, experts, losses, masks, repeats
from fxshard.ir import ops, samples
from fxshard.ir.graph import Call, Value, map_leaves
from fxshard.kernels.linear_cross_entropy import linear_gradients_op
from fxshard.lowering.cpu import fusing, halo_cat, products
from fxshard.rules import linearity
from fxshard.rules.ops import attention
from tests.offline import graph_of
from tests.planner.test_pipeline import Clipped
from tests.rules import test_context_parallel as long
from tests.rules import test_experts, test_rules
from tests.support import assert_same, compiled, last_graph_plan, slow_arithmetic

aten = torch.ops.aten


def changing(owner, name, change):
    """Passes the function's result through `change`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: change(original(*args, **kwargs)))


def masked(kind):
    attend, tensors, numbers = long.attention_case(kind, length=700 if kind == "packed" else 41)
    return lambda run: long.with_gradients(run(attend), tensors, numbers)


def routed():
    layer, tokens = test_experts.moe_layer("mixtral", top=2, experts=4), torch.randn(13, 32, requires_grad=True)
    choices = torch.randint(4, (13, 2))
    return lambda run: test_experts.run_layer(run(copy.deepcopy(layer)), tokens, choices)


def differentiated(function, *tensors, **options):
    def observe(run):
        result = run(function, **options)(*tensors)
        trained = [tensor for tensor in tensors if tensor.requires_grad]
        return result, torch.autograd.grad(3 * result.sum(), trained) if trained else ()

    return observe


def trained(*shape):
    return torch.randn(shape, requires_grad=True)


def loss():
    def smoothed(hidden, weight, labels):
        return F.cross_entropy(F.linear(hidden, weight), labels, label_smoothing=0.1)

    return differentiated(smoothed, trained(6, 4), trained(5, 4), torch.randint(5, (6,)))


def bag():
    return differentiated(lambda table, ids: F.embedding_bag(ids, table), trained(7, 4), torch.randint(7, (3, 5)))


def layers():
    def stack(x, *weights):
        for weight in weights:
            x = (x + (x @ weight).tanh() * 0.5).sin().cos().abs().sqrt()
        return x

    return differentiated(stack, trained(4, 4), *(trained(4, 4) for _ in range(6)))


def clipping():
    def loss_of(x, weight):
        return Clipped.apply(x @ weight).square().sum()

    return differentiated(loss_of, torch.randn(8, 4), torch.nn.Parameter(torch.randn(4, 4)), microbatches=2)


def one_row():
    return differentiated(
        lambda row, weight: row @ weight.t(), torch.randn(1, 160), torch.randn(160, 160) / 12, fuse=True
    )


def one_query():
    return differentiated(
        F.scaled_dot_product_attention, torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, 20, 8), fuse=True
    )


def rim():
    return differentiated(lambda *rows: torch.cat(rows) * 2, torch.randn(1, 600), torch.randn(600, 600), fuse=True)


def large_product():
    return differentiated(torch.mm, *(torch.randn(2, 256, 256) / 16), fuse=True)


def with_other_block(outlined):
    (body,) = (child for child in outlined.children() if isinstance(child, repeats.Block))
    next(node for node in body.graph.nodes if node.target == "sin").target = "sinh"
    body.recompile()
    return outlined


def with_swapped_gradients(text):
    segments, is_interleaved, forward, backward = json.loads(text)
    steps, results = json.loads(backward)
    return json.dumps([segments, is_interleaved, forward, json.dumps([steps, results[::-1]])])


@contextlib.contextmanager
def wrong_onednn():
    with mock.patch.object(products, "is_onednn_faster", lambda: True), changing(products, "onednn_linear", torch.abs):
        yield


@contextlib.contextmanager
def wrong_chunks():
    doubled = changing(losses, "linear_gradients_op", lambda terms: (2 * terms[0], *terms[1:]))
    with mock.patch.object(losses, "CHUNKED_BYTES", 0), doubled:
        yield


FAULTS = {
    "a band is one key too wide": (
        lambda: masked("sliding"),
        lambda: changing(masks.MaskReader, "_bound", lambda bound: bound and (bound[0], bound[1] + 1)),
    ),
    "a condition is taken to hold everywhere": (
        lambda: masked("packed"),
        lambda: mock.patch.object(masks.MaskReader, "_compares_equals", lambda *_: True),
    ),
    "an additive mask is dropped": (
        lambda: masked("finite"),
        lambda: changing(masks.MaskReader, "read", lambda _: masks.Mask(None, 0, "", (), False)),
    ),
    "gate and up are taken to alternate": (
        routed,
        lambda: changing(experts, "_cut_out_segments", lambda cut: (cut[0], not cut[1])),
    ),
    "an activation's gradients are swapped": (
        routed,
        lambda: changing(experts, "_activation_text", with_swapped_gradients),
    ),
    "the loss's gradient is halved": (loss, lambda: changing(losses, "gradient", lambda gradient: gradient / 2)),
    "a chunked loss's gradient is doubled": (loss, wrong_chunks),
    "bags are scaled": (bag, lambda: changing(bags, "_restated", lambda sums: sums * 1.01)),
    "a block's body is another": (layers, lambda: changing(repeats, "_with_calls", with_other_block)),
    "clamp is declared linear": (
        clipping,
        lambda: mock.patch.dict(
            linearity.LINEAR,
            dict.fromkeys((aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default), (("self",),)),
        ),
    ),
    "a row's product is reversed": (one_row, lambda: changing(fusing, "_row_product", lambda row: row.flip(1))),
    "one query's attention is halved": (
        one_query,
        lambda: changing(fusing, "_attention_of_one_query", lambda results: (results[0] / 2, results[1])),
    ),
    "a rim is lost": (rim, lambda: changing(halo_cat, "_selected", lambda joined: joined.roll(1, 0))),
    "oneDNN drops signs": (large_product, wrong_onednn),
}
_FUSED = (one_query, rim, large_product)


def observed(program, plant=contextlib.nullcontext):
    """The results under fxshard, and the reasons for which it has declined a rewrite."""
    torch.compiler.reset()
    with (
        long.short_is_long(),
        mock.patch.dict(samples._VERDICTS, clear=True),
        mock.patch.object(logging.getLogger("fxshard"), "warning") as warning,
        torch._inductor.config.patch(fx_graph_cache=False),
        plant(),
    ):
        results = program(lambda function, **options: compiled(function, None, **options))
        assert samples._VERDICTS, "no rewrite has been tried"
    return results, [call.args[2] for call in warning.call_args_list if "does not rewrite" in call.args[0]]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (case[0] in _FUSED)) for name, case in FAULTS.items()]
)
def test_a_planted_fault_is_caught_at_compile_time(name):
    torch.manual_seed(0)
    program, plant = FAULTS[name][0](), FAULTS[name][1]
    results, reasons = observed(program, plant)
    assert reasons and not any("cannot be checked" in reason for reason in reasons), reasons
    assert_same(results, program(lambda function, **_: function))


@pytest.mark.parametrize("make", [lambda: masked("packed"), routed, loss, bag, layers, clipping])
@pytest.mark.sampled(2)
def test_no_right_rewrite_is_declined(make):
    assert observed(make())[1] == []


@pytest.mark.ranks(2)
def test_an_operand_of_four_dims_keeps_its_place_in_the_mask(mesh):
    def attend(query, key, value, documents):
        return F.scaled_dot_product_attention(
            query, key, value, documents.transpose(2, 3).reshape(1, 1, -1, 1) == documents
        )

    def reshaped(query, key, value, documents):
        return F.scaled_dot_product_attention(query, key, value, documents.view(1, 1, -1, 1) == documents)

    args = (*torch.randn(3, 1, 1, 40, 8), (torch.arange(40) // 9).view(1, 1, 1, 40))
    with long.short_is_long(), slow_arithmetic():
        assert_same(compiled(attend, mesh)(*args), attend(*args))
        assert_same(compiled(reshaped, mesh)(*args), attend(*args))
    assert (
        "fxshard.attend" in fxshard.last_plan().code() and last_graph_plan().rank_flops < 0.6 * last_graph_plan().flops
    )


@pytest.mark.ranks(2)
def test_a_pattern_that_nearly_matches_shows_in_the_plan(mesh):
    query, mask = torch.randn(1, 2, 40, 8), torch.randn(40, 40)
    with long.short_is_long():
        compiled(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask.cumsum(0)), mesh, strict=True)(
            query, mask
        )
    assert "it nearly matches attention in tiles" in str(fxshard.last_plan())


@pytest.mark.ranks(2)
def test_experts_whose_gate_is_detached(mesh):
    importlib.import_module("transformers.integrations.moe")  # Its product takes float32.

    def layer(tokens, choices, up, down):
        chosen, order = choices.sort()
        ends = torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        gate, rest = torch.ops.transformers.grouped_mm_fallback(tokens[order], up, ends).chunk(2, -1)
        rows = torch.ops.transformers.grouped_mm_fallback(gate.detach().tanh() * rest, down, ends)
        return torch.empty_like(rows).index_copy_(0, order, rows)

    observe = differentiated(layer, trained(12, 8), torch.randint(4, (12,)), trained(4, 8, 16), trained(4, 8, 8))
    with slow_arithmetic():
        assert_same(
            observe(lambda function: compiled(function, mesh)), observe(lambda function: lambda *a: function(*a) * 1)
        )
    assert "experts_of_shard" in fxshard.last_plan().code()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16])
def test_backward_waits_for_the_scale_where_a_gradient_is_narrow(dtype):
    def loss_of(x, weight):
        return (x @ weight.to(dtype).float()).square().mean() / 2**22

    x, weight = torch.randn(8, 4), torch.nn.Parameter(torch.randn(4, 4))
    runs = (compiled(loss_of, None, microbatches=2), loss_of)
    ours, theirs = (torch.autograd.grad(run(x, weight) * 2**22, weight)[0] for run in runs)
    assert theirs.count_nonzero() == 16 and samples.error_of(ours, theirs) < 0.2


# Declarations


def calls_with_values():
    """From the programs that test the rules, and by hand for ops that those do not reach."""
    for name in test_rules.PROGRAMS:
        graph, *_, values = test_rules.traced(name)
        yield from ((call, values) for call in graph.calls)
    for op, *args in by_hand():
        values = {}
        args = map_leaves(torch.Tensor, lambda t, values=values: values.update({(v := Value.like(t)): t}) or v, args)
        yield Call(op, tuple(args), {}, ()), values


def by_hand():
    x, y, chances, is_set = *torch.randn(2, 4, 8), torch.rand(4, 8), torch.rand(4, 8) > 0.5
    image, volume = torch.randn(1, 2, 4, 4), torch.randn(1, 2, 4, 4, 4)
    yield from ((op, x, 0) for op in (aten.add.Scalar, aten.sub.Scalar))
    yield from ((op, x, 3.0) for op in (aten.mul.Scalar, aten.div.Scalar))
    yield from ((aten.masked_fill.Scalar, x, is_set, 0), (aten.masked_fill.Tensor, x, is_set, y[0, 0]))
    yield from (
        (aten.clone.default, x),
        (aten._conj_physical.default, x + 1j * y),
        (torch.ops.prims.rev.default, x, [0]),
    )
    yield from ((torch.ops.prims.convert_element_type.default, x, torch.float64), (torch.ops.prims.sum.default, x, [0]))
    yield from ((op, x, y) for op in (aten.hardsigmoid_backward.default, aten.hardswish_backward.default))
    yield from ((op, x, y) for op in (aten.gelu_backward.default, aten.silu_backward.default))
    yield from ((op, x, chances) for op in (aten.logit_backward.default, aten.sigmoid_backward.default))
    yield from ((aten.tanh_backward.default, x, y), (aten.threshold_backward.default, x, y, 0))
    yield from ((aten.elu_backward.default, x, 1, 1, 1, False, y), (aten.hardtanh_backward.default, x, y, -1, 1))
    yield from ((aten.leaky_relu_backward.default, x, y, 0.1, False), (aten.softplus_backward.default, x, y, 1, 20))
    yield from ((aten.native_dropout_backward.default, x, is_set, 2.0), (aten.sum.default, x))
    yield aten._to_copy.default, x
    yield aten.scatter.value, x, 0, torch.tensor([[1, 2]]), 0
    for dims, tensor in ((2, image), (3, volume)):
        pooled, indices = getattr(F, f"max_pool{dims}d")(tensor, 2, return_indices=True)
        window, none, ones = [2] * dims, [0] * dims, [1] * dims
        yield getattr(aten, f"_adaptive_avg_pool{dims}d_backward").default, pooled, tensor
        yield getattr(aten, f"adaptive_max_pool{dims}d_backward").default, pooled, tensor, indices
        yield (
            getattr(aten, f"avg_pool{dims}d_backward").default,
            pooled,
            tensor,
            window,
            window,
            none,
            False,
            True,
            None,
        )
        settings = (window, window, none, ones, False, indices)
        yield getattr(aten, f"max_pool{dims}d_with_indices_backward").default, pooled, tensor, *settings
        grid = torch.rand(1, *window, dims)
        yield getattr(aten, f"grid_sampler_{dims}d_backward").default, pooled, tensor, grid, 0, 0, False, [True, True]
    yield aten._cdist_backward.default, x @ y.t(), x, y, 2.0, torch.cdist(x, y)
    weights, ends = torch.randn(2, 8, 8), torch.tensor([1, 4], dtype=torch.int32)
    yield aten._grouped_mm.default, x, weights, ends
    yield torch.ops.transformers.grouped_mm_fallback.default, x, weights, ends
    yield torch.ops.transformers.grouped_mm_fallback_backward.default, y, x, weights, ends
    labels, rows = torch.randint(4, (4,)), torch.randn(4, 4)
    yield linear_gradients_op, x, y, None, labels, torch.ones(4).double(), *rows[:3], rows[3].double(), True


def backward_calls_of_fused_forms():
    attend, tensors, numbers = long.attention_case("packed")
    layer, choices = test_experts.moe_layer("gpt-oss", top=2, experts=4), torch.randint(4, (13, 2))
    with long.short_is_long():
        graphs = [graph_of(attend, *tensors, numbers), graph_of(layer, trained(13, 32), choices, torch.rand(13, 2))]
    for graph, inputs in graphs:
        tangents = {output.tangent: torch.randn(output.value.shape) for output in graph.outputs}
        values = test_rules.run_whole(graph, inputs, tangents)
        yield from ((call, values) for call in graph.calls)


def results_of(call, values, scaled, scale):
    if call.op == ops.tiled_attention_backward:  # It has only a form for one rank.
        graph = dataclasses.replace(fxshard.ir.graph.Graph(), calls=[call], constants=dict(values))
        graph.constants.update({value: values[value] * scale for value in scaled})
        return list(map(test_rules.run_whole(graph, [], {}).get, call.outputs))
    args, kwargs = map_leaves(
        Value, lambda v: values[v] * scale if v in scaled else values[v], (call.args, call.kwargs)
    )
    op = aten.reshape.default if call.op == aten.view.default else call.op
    return [result for result in torch.utils._pytree.tree_leaves(op(*args, **kwargs)) if result is not None]


def test_each_declaration_of_linearity_holds():
    checked = set()
    for call, values in (*backward_calls_of_fused_forms(), *calls_with_values()):
        key = call.op if call.op in linearity.LINEAR else call.op.name()
        for group in linearity.LINEAR.get(key, ()):
            scaled = {value for name, value in zip(call.input_names, call.inputs, strict=True) if name in group}
            is_real = scaled and all(
                value.dtype.is_floating_point or value.dtype.is_complex for value in (*scaled, *call.outputs)
            )
            if is_real and call.op != ops.pin and linearity.is_linear(call, scaled, ()):
                with torch.no_grad():
                    plain, tripled = (results_of(call, values, scaled, scale) for scale in (1, -3))
                torch.testing.assert_close(
                    tripled, [-3 * result for result in plain], equal_nan=True, rtol=1e-4, atol=1e-4
                )
                checked.add((key, group))
    declared = {(op, group) for op, groups in linearity.LINEAR.items() for group in groups}
    on_cuda = {op for op in attention.BACKWARD if "cpu" not in str(op)}  # They share the CPU kernel's declaration.
    assert {op for op, _ in declared - checked} == {ops.pin, *on_cuda}
