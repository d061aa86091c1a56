"""What users wrote and stored with a released version still opens and runs. `stored/program.py` made the samples."""

import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fxshard
from fxshard import cli
from fxshard.capture.marks import register_mark
from fxshard.cost.hardware import Timing, load_profile
from fxshard.planner import planning
from tests.stored import plans, program
from tests.support import assert_identical, assert_same, local, whole

SAMPLES = Path(__file__).parents[1] / "stored" / "2dcd623"


def trained_eagerly():
    model = program.Model()
    return model, *program.train(model, functools.partial(program.eager_loss, model))


@pytest.mark.parametrize("release", ["2dcd623", "abe4c0f", "7a6e863"])
@pytest.mark.ranks(2)
def test_a_plan_with_pins_and_symbolic_sizes_gives_its_layouts_and_trains_as_eager_does(mesh, release):
    model, (reference, expected, _) = program.Model(), trained_eagerly()
    saved = fxshard.Plan.load(SAMPLES.with_name(release) / "plan.json")
    options = {"plan": saved, "hardware": SAMPLES / "measured_profile.json", "shardings": {}}
    register_mark({"another": 2}, ("another",))  # What the process has marked before makes no difference.
    with mock.patch.object(planning, "MemoryConstrainedSearch", wraps=planning.MemoryConstrainedSearch) as search:
        losses, _ = program.train(model, program.compiled(model, **options))
    assert not search.called or release == "2dcd623"  # Version 1 is solved again, around its layouts.
    assert_same((torch.tensor(losses), model.state_dict()), (torch.tensor(expected), reference.state_dict()))
    assert str(fxshard.last_plan()).count(" sent per rank") == 2 and local(model.down.weight).shape == (7, 6)
    for name, weight in model.named_parameters():
        assert_identical(local(weight), saved.sharder(name)(whole(weight), mesh.get_rank()))


@pytest.mark.ranks(2)
def test_a_plan_with_stages_keeps_each_weight_on_its_stage(mesh):
    saved, model = fxshard.Plan.load(SAMPLES.with_name("7a6e863") / "stages.json"), plans.Layers()
    assert_same(plans.staged(model, plan=saved)(plans.rows()), plans.Layers()(plans.rows()))
    assert [bool(local(layer.weight).numel()) for layer in model] == [n // 2 == mesh.get_rank() for n in range(4)]
    assert all(local(w).shape == saved.sharder(n).local_shape(mesh.get_rank()) for n, w in model.named_parameters())


@pytest.mark.ranks(2)
def test_a_plan_made_after_other_marks_is_reused(mesh):
    register_mark({"another": 2}, ("another",))
    program.compiled(program.Model())(*program.batch(6))
    register_mark({"one more": 2}, ("one more",))
    torch.compiler.reset()
    with (
        mock.patch("fxshard.planner.planning.MemoryConstrainedSearch", side_effect=AssertionError("it searched again")),
        mock.patch("fxshard.planner.planning._cached", return_value=None),
    ):
        loss = program.compiled(model := program.Model(), plan=fxshard.last_plan())(*program.batch(6))
    assert_same(loss, program.eager_loss(program.Model(), *program.batch(6)))
    assert local(model.down.weight).shape == (7, 6)


def test_hardware_profiles_keep_their_figures():
    old = load_profile(SAMPLES / "h100_profile.json")
    assert (old.flops_per_second, old.memory_bytes, old.device_type) == (0.7e12 * 67, 79 * 2**30, "cuda")
    assert old.link(0, (64,)) == old.between_hosts and old.link(1, (8, 8)).all_gather == Timing(2e-5, 0.75e9 * 450)
    measured = load_profile(SAMPLES / "measured_profile.json")
    later = load_profile(SAMPLES.with_name("7a6e863") / "h100_profile.json")
    assert later.device_type == "cuda" and later.ranks_per_host == 8 and later.between_hosts.all_gather.seconds
    assert measured.device_type == "cpu" and measured.fresh_bytes_per_second and measured.links[0].all_reduce.seconds


@pytest.mark.ranks(2)
def test_presharded_weights_load_and_run(mesh):
    with torch.device("meta"):
        model = program.Model()
    fxshard.materialize(model, SAMPLES / "presharded", device="cpu")
    assert local(model.up.weight).shape == (6, 8)
    assert_identical(model.state_dict(), program.Model().state_dict())
    assert_same(program.compiled(model)(*program.batch(6)), program.eager_loss(program.Model(), *program.batch(6)))


def test_presharded_weights_merge(tmp_path):
    cli.main(["merge", str(SAMPLES / "presharded"), "--out", str(tmp_path / "merged"), "--quiet"])
    assert_identical(load_file(tmp_path / "merged" / "model.safetensors"), dict(program.Model().state_dict()))


@pytest.mark.ranks(2)
def test_a_distributed_checkpoint_resumes(mesh):
    model, (reference, _, reference_optimizer) = program.Model(), trained_eagerly()
    program.compiled(model)(*program.batch(6))
    optimizer = torch.optim.AdamW(model.parameters())
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=SAMPLES / "checkpoint")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    assert local(optimizer.state[model.up.weight]["exp_avg"]).shape == (6, 8)
    assert_same(model.state_dict(), reference.state_dict())
    assert_same(list(optimizer.state.values()), list(reference_optimizer.state.values()))


@pytest.mark.ranks(2)
def test_an_export_that_calls_fxshards_operators_runs(mesh):
    exported, ours, theirs = (
        fxshard.load_exported(SAMPLES / "export", device="cpu"),
        *map(list, (program.serving_arguments(), program.serving_arguments())),
    )
    assert_same((list(exported(*ours)), ours), (list(program.serve(*theirs)), theirs))
    called = {str(node.target).split(".")[1] for node in exported.program.graph.nodes if "fxshard." in str(node.target)}
    assert called == {
        "fresh", "hold_", "put_rows", "put_rows_", "pack", "unpack", "cross_entropy_statistics",
        "linear_cross_entropy_statistics",
    }  # fmt: skip
