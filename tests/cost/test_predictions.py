"""The cost model on clusters, planning at their sizes, and what a plan says of itself."""

import dataclasses
import json
from unittest import mock

import pytest
import torch
import transformers

import fxshard
from bench import cluster, published, runs
from bench.planning import run_on_fakes
from fxshard.capture.stand_ins import model_from_config
from fxshard.compiler.ahead.planning import plan_on
from fxshard.compiler.ahead.tracing import trace_model
from fxshard.cost.hardware import BUILT_IN, load_profile, save_profile
from fxshard.cost.model import CostModel
from fxshard.cost.timeline import Timeline
from fxshard.errors import UsageError
from fxshard.ir import ops
from fxshard.layout import Mesh
from fxshard.options import Options
from fxshard.planner import planning
from fxshard.planner.progress import Progress
from fxshard.rules.strategies import Sending
from tests.compiler.test_planning import meta_plan
from tests.support import graph_plans

H100 = BUILT_IN["h100"]
DATA_PARALLEL = {"rows": 1 << 17, "layers": 4, "width": 1024, "hardware": "h100"}


def test_a_groups_bandwidth_follows_its_ranks_in_a_host_and_its_latency_its_size():
    outside_tp, pairs, whole_hosts, wider = (
        H100.link(0, shape).all_gather for shape in ((8, 8), (16, 4), (64,), (512,))
    )
    assert pairs.bytes_per_second == 2 * outside_tp.bytes_per_second == 2 * 47e9
    assert whole_hosts.bytes_per_second == wider.bytes_per_second == H100.link(1, (8, 8)).all_gather.bytes_per_second
    assert outside_tp.seconds < whole_hosts.seconds < wider.seconds / 4


def test_a_link_carries_one_collective_at_a_time_beside_the_computing():
    timeline = Timeline(overlap=1.0)
    ends = [timeline.send(link, 2.0, "") for link in ("near", "near", "far")]
    timeline.compute(3.0, "")
    timeline.wait(max(ends))
    assert ends == [2, 4, 2] and (timeline.now, timeline.exposed_seconds, timeline.hidden_seconds) == (4, 1, 5)


def test_overlap_shortens_a_step_by_no_more_than_it_sends():
    job = {**DATA_PARALLEL, "mesh": {"x": 16}, "shardings": {"*.[13].weight": ("x", None)}}
    with mock.patch.dict(BUILT_IN, h100=dataclasses.replace(H100, overlap=0.0)):
        serial = meta_plan(**job)
    saved = serial.step_seconds - meta_plan(**job).step_seconds
    assert 0 < saved < 2 * serial.comm_bytes / H100.link(0, (16,)).all_gather.bytes_per_second


def test_causal_attention_counts_half_and_small_products_are_slower():
    def seconds(function, *shapes):
        tensors = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
        return fxshard.make_plan(function, tensors, mesh=1, hardware="h100").step_seconds

    attend, heads = torch.nn.functional.scaled_dot_product_attention, [(8, 8, 8192, 128)] * 3
    assert seconds(lambda *qkv: attend(*qkv, is_causal=True), *heads) == pytest.approx(
        seconds(attend, *heads) / 2, 0.05
    )
    large, unaligned, small = (seconds(torch.mm, (n, n), (n, n)) / n**3 for n in (8192, 8191, 1024))
    assert large < unaligned and 1.5 * large < small


def test_a_profile_keeps_all_its_figures(tmp_path):
    save_profile(H100, tmp_path / "h100.json")
    assert load_profile(tmp_path / "h100.json") == H100


def test_a_plan_names_its_scheme_and_its_rivals(tmp_path):
    plan = meta_plan(8, **DATA_PARALLEL, memory_limit="2.2GiB", microbatches=1)
    _, scheme, step, rivals, meshes = str(plan).splitlines()[:5]
    assert "DP 8" in scheme and "recomputed" in scheme
    assert all(word in step for word in ("compute", "exposed communication", "optimizer"))
    assert all(name in rivals for name in ("DDP", "FSDP", "Megatron")) and meshes.count("the time") == 2
    assert "layers.*.{" in str(plan) and "within a host" in plan.to_html()
    plan.save(tmp_path / "plan.json")
    assert str(fxshard.Plan.load(tmp_path / "plan.json")) == str(plan)


def test_a_rival_that_was_not_found_in_time_has_no_figure():
    with mock.patch("fxshard.planner.rivals._SEARCH_SECONDS", 0.0):
        assert "Beside it: DDP not searched; FSDP not searched" in str(meta_plan(mesh={"x": 2}))


def test_a_ranks_program_does_not_grow_with_a_flat_mesh():
    plans = [meta_plan({"x": ranks}, 1024 * ranks, 1, 4096, hardware="h100") for ranks in (64, 4096)]
    assert all(graph_plans(plan)[0].rank_flops * plan.mesh["x"] < 1.1 * graph_plans(plan)[0].flops for plan in plans)
    few, many = (run_on_fakes(plan, Mesh.from_dict(plan.mesh)) for plan in plans)
    assert many < 2 * few


@pytest.mark.parametrize("mesh", [1 << 20, {"x": 1 << 15}, {"x": 1 << 9, "y": 1 << 9}], ids=str)
def test_a_mesh_beyond_the_limit_is_refused_before_tracing(mesh):
    with pytest.raises(UsageError, match="too large"):
        fxshard.make_plan(mock.Mock(side_effect=AssertionError("it traced"), spec=["__call__"]), (), mesh=mesh)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FSDP 8, compiled", "8B, FSDP 8 x TP 8", "HSDP 16 x 8, A100"])
def test_a_published_run_is_predicted(name):
    with open(published.__file__.replace(".py", ".json")) as file:
        (run,) = (run for run in json.load(file)["runs"] if name in run["name"])
    assert runs.pinned_plan(run).plan.step_seconds == pytest.approx(run["step_seconds"], rel=0.1)


def test_the_fit_recovers_a_constant_and_a_run_that_is_left_out_has_no_say(capsys):
    def seconds(run, planned, costs):
        return 1e15 / (costs.hardware.flops_per_second * costs.hardware.half_precision_speedup)

    def run(name, product_share):
        fields = {"gpu": "H100", "mesh": {"fsdp": 8}, "compiled": True, "async_tp": False, "hardware_stated": True}
        return {"name": name, "source": "", "step_seconds": 1e15 / (989e12 * product_share), **fields}

    with mock.patch.object(runs, "step_seconds", seconds):
        priced = [published.Priced(each, None) for each in (*[run("usual", 0.84)] * 8, run("odd", 0.56))]
        assert published.fitted(priced[:-1])[0] == pytest.approx(0.84, abs=0.005)
        assert not published.leave_one_out(priced)
    assert "| [odd]() | Yes | 1.806 | 0.67 |" in capsys.readouterr().out


def test_uneven_routing_costs_more_with_fewer_experts_on_a_rank_and_a_dispatch_costs_a_sync():
    config = transformers.MixtralConfig(num_hidden_layers=1, vocab_size=128)
    ids = torch.empty(8, 4096, dtype=torch.int64, device="meta")
    trace = trace_model(model_from_config(config, torch.bfloat16), (ids,), {"use_cache": False}, "cuda", Progress())
    options = Options.parse({"shardings": {"*.experts.*": ("x", None, None)}})

    def seconds(ranks, spread):
        with (
            mock.patch.object(CostModel, "routing_spread", spread),
            mock.patch.object(planning, "_cached", lambda _: None),
        ):
            return plan_on(trace, Mesh.from_dict({"x": ranks}), H100, options).plan.step_seconds

    assert seconds(8, 0.2) / seconds(8, 0.0) > seconds(2, 0.2) / seconds(2, 0.0) > 1.01
    (planned,) = plan_on(trace, mesh := Mesh.from_dict({"x": 8}), H100, options).graphs
    calls = zip(planned.captured.graph.calls, planned.plan.assignment.calls, strict=True)
    forward, backward = (pair for pair in calls if pair[0].op in (ops.experts, ops.experts_backward))

    def dispatching(pair, hardware):
        return CostModel(mesh, hardware, "cuda")._sending_cost(*pair, Sending("dispatch", 0, 8, 3)).seconds

    assert dispatching(forward, H100.in_cuda_graph()) > dispatching(forward, H100) > 2 * dispatching(backward, H100)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_many_small_experts_are_stored_as_well_as_by_hand():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=6, num_experts=128, moe_intermediate_size=768, head_dim=128)
    free, pinned = (
        cluster._plan("", config, (64, 4096), {"outer": 8, "inner": 8}, shardings=shardings)[0]
        for shardings in (None, {"*.experts.*": ("inner", "outer", None)})
    )
    assert free.step_seconds <= 1.005 * pinned.step_seconds and not free.fallbacks
