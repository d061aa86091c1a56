"""Weights that live on one stage, in Trainer, checkpoints, saved plans and exports."""

import copy
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import fxshard
from fxshard import cli
from fxshard._torch.inductor import inductor_config
from fxshard.errors import UsageError
from tests.conftest import POOL
from tests.planner.test_pipeline import BATCH, MODELS, mlp, staged
from tests.support import assert_identical, assert_same, local, on_first_rank, slow_arithmetic, whole, with_links


def fine_tune(name, folder, axes=None, mesh=None):
    from fxshard.integrations.transformers import Trainer

    torch.manual_seed(0)
    model, make_batch = MODELS[name]()
    rows = [dict(zip(batch, row)) for batch in (make_batch() for _ in range(4)) for row in zip(*batch.values())]  # noqa: B905
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH * 3 // int(os.environ.get("WORLD_SIZE", 1)),
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    options = {"fxshard_options": {"mesh": axes, "pipeline": "pp", "microbatches": 3, "fuse": False}} if axes else {}
    trainer = (Trainer if axes else transformers.Trainer)(model, args=settings, train_dataset=rows * 3, **options)
    with slow_arithmetic(), inductor_config.patch(fallback_random=True):
        trainer.train()
    results = [row["loss"] for row in trainer.state.log_history if "loss" in row], whole(model.state_dict())
    if axes:
        held = sum(local(p).numel() for p in model.parameters()) / sum(p.numel() for p in model.parameters())
        assert "1F1B" in str(fxshard.last_plan()) and held < 1.25 / axes["pp"]
        on_first_rank(torch.save, results, f"{folder}/results.pt")
    return results


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axes", [{"pp": 2}, {"pp": 3}, {"pp": 2, "tp": 2}], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_trainer_trains_stages_as_one_process(tmp_path, name, axes):
    expected = fine_tune(name, str(tmp_path))
    POOL.run(tuple(axes.values()), __name__, "fine_tune", {"name": name, "folder": str(tmp_path), "axes": axes})
    assert_same(torch.load(tmp_path / "results.pt"), expected)


@pytest.mark.ranks(2)
def test_a_plan_with_stages_is_saved_sharded_and_reused(mesh, tmp_path):
    eager, x = mlp(), torch.randn(4, 16)
    plan = fxshard.make_plan(eager, (x,), mesh={"x": 2}, pipeline="x", microbatches=2)
    on_first_rank(plan.save, tmp_path / "plan.json")
    on_first_rank(save_file, eager.state_dict(), tmp_path / "model.safetensors")
    arguments = [tmp_path / "model.safetensors", "--plan", tmp_path / "plan.json", "--out", tmp_path / "shards"]
    on_first_rank(cli.main, ["shard", "--quiet", *map(str, arguments)])
    assert str(fxshard.Plan.load(tmp_path / "plan.json")) == str(plan) and "stage 1" in plan.to_html()

    with torch.device("meta"):
        model = mlp()
    fxshard.materialize(model, tmp_path / "shards", device="cpu")
    assert [len(local(model[index].weight)) for index in (0, 6)][:: 1 - 2 * dist.get_rank()] == [16, 0]
    with mock.patch("fxshard.planner.planning.search_pipeline", side_effect=AssertionError("it searched")):
        sum(each(x).square().sum() for each in (staged(model, mesh, plan=tmp_path / "plan.json"), eager)).backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])

    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp")
    dcp.load(state := mlp().state_dict(), checkpoint_id=tmp_path / "dcp")
    assert_identical(state, eager.state_dict())
    with torch.no_grad():  # A later graph follows the weights, and eager ops see them whole.
        assert_same([staged(model, mesh, pipeline="auto")(x), model(x)], [eager(x)] * 2)
    assert fxshard.last_plan().comm_bytes <= x.nbytes


@pytest.mark.parametrize(
    "edit", [{"axis": 3}, {"microbatches": 3}, {"microbatches": 0}, {"chunks": [0]}, {"batch_dim": 9}]
)
def test_an_edited_staging_is_solved_again(tmp_path, caplog, edit):
    job = {"model": mlp(), "args": (torch.randn(4, 16),), "mesh": {"x": 2}, "pipeline": "x", "microbatches": 2}
    (plan := fxshard.make_plan(**job)).save(tmp_path / "plan.json")
    stored = json.loads((tmp_path / "plan.json").read_text())
    stored["graphs"][0]["staging"] |= edit
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    assert fxshard.make_plan(**job, plan=tmp_path / "plan.json").comm_bytes == plan.comm_bytes
    assert "has nothing that suits the graph" in caplog.text


@pytest.mark.ranks(3)
def test_stages_are_exported(mesh, tmp_path):
    model, x = mlp(6), torch.randn(4, 16)
    plan = fxshard.export(copy.deepcopy(model), (x,), out=tmp_path / "out", mesh=mesh, pipeline="x", microbatches=2)
    program = fxshard.load_exported(tmp_path / "out", device="cpu")
    assert_same(program(x), model(x).detach())
    assert "PP 3" in str(plan)
    assert sum(local(tensor).numel() for tensor in program.state_dict().values()) == 2 * 17 * 16


def test_auto_takes_stages_only_over_a_slow_link():
    with torch.device("meta"):
        model, x = mlp(8, 1024), torch.empty(16, 64, 1024)
    model.register_forward_hook(lambda _module, _inputs, result: result.square().mean())

    def scheme(bytes_per_second):
        with mock.patch(
            "fxshard.compiler.ahead.planning.default_hardware", lambda _: with_links(1e-5, bytes_per_second)
        ):
            return str(fxshard.make_plan(model, (x,), mesh={"x": 2}, pipeline="auto"))

    assert "Scheme: PP 2" in scheme(3e7) and "Scheme: PP" not in scheme(1e11)
    with pytest.raises(UsageError, match="option 'microbatches'"):
        fxshard.make_plan(model, (x,), mesh=2, microbatches=2.0)
