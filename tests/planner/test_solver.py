import itertools
import math
from unittest import mock

import highspy
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.flop_counter import register_flop_formula

from fxshard.cost.hardware import Hardware, Link
from fxshard.cost.model import CostModel
from fxshard.layout import Split
from fxshard.planner.progress import Progress
from fxshard.planner.solver import ilp
from fxshard.planner.solver.objective import Objective
from fxshard.planner.solver.search import best_choices
from fxshard.planner.solver.space import Space
from tests.models import small_gpt2, small_llama
from tests.offline import boundary_of, graph_of, mesh_of, plan_of
from tests.support import collectives_of, with_links

pytestmark = pytest.mark.core
FAST_LINKS = with_links(1e-8)


def weight(*shape):
    return torch.nn.Parameter(torch.randn(shape))


def split_dims(model, tensors, plan, axis=0):
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    placements = (
        (names.get(id(t)), layout.placements[axis]) for t, layout in zip(tensors, plan.assignment.inputs, strict=True)
    )
    return {name: p.dim if isinstance(p, Split) else None for name, p in placements if name}


def product_shapes(graph, plan):
    """Whole and local shapes of the first operand of each forward matrix product."""
    pairs = zip(graph.calls, plan.assignment.calls, strict=True)
    products = [
        (c, s)
        for c, s in pairs
        if c.op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and not c.is_backward
    ]
    return [(call.inputs[-2].shape, strategy.inputs[-2].largest_shape) for call, strategy in products]


@pytest.mark.parametrize("training", [False, True])
def test_a_wide_block_at_batch_one_is_split_as_megatron_does(training):
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=4,
        num_hidden_layers=1,
        vocab_size=8,
    )
    model = transformers.LlamaModel(config)
    with torch.set_grad_enabled(training):
        graph, tensors = graph_of(model, inputs_embeds=torch.randn(1, 32, 2048), use_cache=False)
    plan = plan_of(graph, tensors, mesh_of(2))
    dims = {name.split(".")[-2]: dim for name, dim in split_dims(model, tensors, plan).items() if "proj" in name}
    assert dims == {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1, "gate_proj": 0, "up_proj": 0, "down_proj": 1}
    assert collectives_of(plan) == ["all_reduce", "all_reduce"]
    assert plan.rank_flops == plan.flops / 2


def test_a_narrow_model_with_a_large_batch_is_data_parallel():
    model, batch = (
        small_llama(hidden_size=64, num_attention_heads=4, num_key_value_heads=4, intermediate_size=192),
        torch.randint(203, (64, 64)),
    )
    graph, tensors = graph_of(lambda ids: model(input_ids=ids, use_cache=False).logits.square().mean(), batch)
    plan = plan_of(graph, tensors, mesh_of(2))
    assert all(local == (whole[0] // 2, whole[1]) for whole, local in product_shapes(graph, plan))
    assert plan.rank_flops == plan.flops / 2
    # Only gradients of weights and the loss cross ranks, never activations.
    assert plan.comm_bytes <= 1.1 * sum(parameter.nbytes for parameter in model.parameters())


def test_one_long_sequence_is_split_along_its_tokens():
    model = torch.nn.Sequential(
        torch.nn.LayerNorm(64), torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64)
    )
    graph, tensors = graph_of(lambda x: model(x).square().mean(), torch.randn(1, 16384, 64))
    assert product_shapes(graph, plan_of(graph, tensors, mesh_of(4))) == [
        ((16384, 64), (4096, 64)),
        ((16384, 256), (4096, 256)),
    ]


def test_weights_are_fully_sharded_when_the_optimizer_step_matters():
    model = torch.nn.Sequential(
        *(layer for _ in range(3) for layer in (torch.nn.Linear(1024, 1024, bias=False), torch.nn.Tanh()))
    )
    graph, tensors = graph_of(lambda x: model(x).square().mean(), torch.randn(16384, 1024))
    plan = plan_of(graph, tensors, mesh_of(4))
    assert None not in split_dims(model, tensors, plan).values()
    assert all(local[0] == 4096 for _, local in product_shapes(graph, plan)[1:])
    assert "all_gather" in collectives_of(plan) and set(collectives_of(plan, backward=True)) == {"reduce_scatter"}


def test_a_fused_projection_is_split_by_segments():
    model = small_gpt2(n_embd=64, n_head=4, layers=1)
    graph, tensors = graph_of(
        lambda ids: model(input_ids=ids, use_cache=False).logits.sum(), torch.randint(211, (1, 3))
    )
    plan = plan_of(graph, tensors, mesh_of(2), with_links(1e-6))
    (layout,) = (layout for t, layout in zip(tensors, plan.assignment.inputs, strict=True) if t.shape == (64, 192))
    assert layout.held(1, (0,)) == ((0, 32), (64, 96), (128, 160))


def test_partial_sums_add_up_before_one_reduction():
    def program(x, y, a, b):
        return x @ a + y @ b

    with torch.no_grad():
        graph, tensors = graph_of(
            program, torch.randn(1, 1 << 16), torch.randn(1, 1 << 16), weight(1 << 16, 63), weight(1 << 16, 63)
        )
    assert collectives_of(plan_of(graph, tensors, mesh_of(2))) == ["all_reduce"]


def test_two_axes_are_both_used():
    model = small_llama(hidden_size=64, num_attention_heads=4, num_key_value_heads=4, layers=1, vocab_size=200)
    graph, tensors = graph_of(
        lambda ids: model(input_ids=ids, use_cache=False).logits.square().mean(), torch.randint(200, (4, 16))
    )
    plan = plan_of(graph, tensors, mesh_of(2, 2), FAST_LINKS)
    assert plan.rank_flops == pytest.approx(plan.flops / 4, rel=0.05)


TINY = {
    "chain": lambda: (lambda x, a, b: (x @ a).relu() @ b, torch.randn(3, 4), weight(4, 6), weight(6, 2)),
    "shared reads": lambda: (lambda x, a: (lambda h: h.sum(0) * h.amax(0))(x @ a), torch.randn(4, 6), weight(6, 4)),
    "lookup": lambda: (lambda ids, a: F.embedding(ids, a).view(-1).sum(), torch.tensor([0, 4, 2]), weight(5, 4)),
    "training": lambda: (lambda x, a: (x @ a).sum(), torch.randn(4, 6), weight(6, 2)),
    "two axes": lambda: (lambda x, a: (x @ a).sum(), torch.randn(4, 6), weight(6, 4)),
}


@pytest.mark.parametrize("name", TINY)
def test_the_optimum_equals_exhaustive_search(name):
    with torch.set_grad_enabled(name == "training"):
        graph, tensors = graph_of(*TINY[name]())
    mesh, optima = mesh_of(2, 2) if name == "two axes" else mesh_of(2), set()
    for latency, link in [(0.0, 1e3), (20.0, 10.0), (5.0, 1.0), (1e4, 1.0)]:
        space = Space(
            graph,
            boundary_of(graph, tensors, mesh),
            CostModel(mesh, Hardware(1.0, 1.0, 4.0, 0.2, 0.0, (Link.uniform(latency, link),))),
        )
        offered = [decision.strategies.options((None,) * mesh.ndim) for decision in space.decisions]
        assert 20 < math.prod(map(len, offered)) < 100_000
        objective = Objective(space, price=0.5 * (latency == 5.0))
        best = min(map(objective.total, itertools.product(*offered)))
        found = best_choices(objective, Progress())
        assert (found.cost, found.bound) == pytest.approx((best, best), rel=1e-6)
        optima.add(tuple(option.pick for option in found.chosen))
    assert len(optima) > 1


def test_deciding_alike_in_repeated_blocks_loses_nothing(monkeypatch):
    monkeypatch.setattr("fxshard.planner.solver.space._ENOUGH_DECISIONS", 0)
    model = small_gpt2(layers=4)
    graph, tensors = graph_of(
        lambda ids: model(input_ids=ids, use_cache=False).logits.sum(), torch.randint(211, (2, 8))
    )
    problem = graph, boundary_of(graph, tensors, mesh_of(2)), CostModel(mesh_of(2), with_links(1e-6))
    spaces = Space(*problem), Space(*problem, may_tie=False)
    assert len(spaces[0].decisions) < 0.8 * len(spaces[1].decisions)
    tied, untied = (best_choices(Objective(space), Progress()).cost for space in spaces)
    assert tied == pytest.approx(untied, rel=0.01)


def two_products():
    model = torch.nn.Sequential(torch.nn.Linear(512, 2048, bias=False), torch.nn.Linear(2048, 512, bias=False))
    return graph_of(model, torch.randn(64, 512))


def test_an_odd_status_of_highs_leaves_the_best_plan_so_far(caplog):
    with mock.patch.object(highspy.Highs, "getModelStatus", lambda _: highspy.HighsModelStatus.kSolveError):
        plan = plan_of(*two_products(), mesh_of(2), FAST_LINKS)
    assert "best plan so far" in caplog.text and plan.rank_flops == plan.flops and plan.gap > 0.3


def test_the_integer_search_has_its_own_time_however_long_the_relaxation_took():
    program = ilp._Program()
    x = program.variables([1.0] * 3)
    for pair in itertools.combinations(x, 2):  # Halves cover a triangle more cheaply than whole numbers do.
        program.constrain(pair, (), 1.0, 2.0)
    spent, run = [], highspy.Highs.run
    with mock.patch.object(highspy.Highs, "run", lambda highs: spent.append(highs.getRunTime()) or run(highs)):
        values, bound = program.solve(3, 10.0, Progress(60))
    assert spent == [0.0, 0.0] and values.sum() == pytest.approx(2) and bound == pytest.approx(2)


@pytest.mark.parametrize(("fixed_cost", "cost", "bound"), [(100.0, 102.0, 101.5), (1.0, 2.8, 2.8)])
def test_a_large_program_is_rounded_only_where_that_is_near_the_bound(fixed_cost, cost, bound):
    program = ilp._Program()
    *corners, centre, fixed = program.variables([1.0, 1.0, 1.0, 1.8, fixed_cost])
    program.constrain([fixed], (), 1.0, 1.0)
    for pair in itertools.combinations(corners, 2):  # The centre is the best pick, but the relaxation takes halves.
        program.constrain([*pair, centre], (), 1.0, 3.0)
    with mock.patch.object(ilp, "_LARGE_PROGRAM", 0):
        values, found_bound = program.solve(5, 1000.0, Progress(60))
    assert (values @ program.costs, found_bound) == pytest.approx((cost, bound))


def test_the_flops_of_a_custom_op_that_runs_whole_are_counted():
    @torch.library.custom_op("test::heavy", mutates_args=())
    def heavy(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    heavy.register_fake(torch.empty_like)
    register_flop_formula(torch.ops.test.heavy)(lambda shape, out_shape: 2 * shape[0] ** 3)
    plan = plan_of(*graph_of(heavy, torch.randn(512, 512)), mesh_of(2))
    assert plan.rank_flops == plan.flops == 2 * 512**3 and plan.step_seconds > plan.flops / 6e10


@pytest.mark.parametrize(("threads", "collectives"), [(1, 0), (2, 1)])
def test_a_whole_gradient_that_threads_add_up_with_atomics_is_made_the_same_on_all_ranks(threads, collectives):
    graph, tensors = graph_of(torch.nn.Embedding(4, 2), torch.tensor([1, 1, 3]))
    with mock.patch.object(torch, "get_num_threads", lambda: threads):
        plan = plan_of(graph, tensors, mesh_of(2))
    assert all(layout.is_replicated for layout in plan.assignment.inputs)
    assert len(collectives_of(plan, backward=True)) == collectives
