"""Every way to save compares the ranks first, and an existing file survives a refusal."""

import contextlib
import copy
import os
import stat
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fxshard
from fxshard.compiler import cache
from fxshard.distributed.transport import native
from tests.checks.test_straying import settle
from tests.models import small_llama
from tests.support import assert_same, compiled, local, on_first_rank, whole


def mlp(mesh=None):
    model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 4))
    for layer in model[::2] if mesh else ():
        fxshard.mark_sharding(layer.weight, mesh, ("x", None))
    return model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def own(folder):
    return folder / str(dist.get_rank())


WAYS = {
    "torch.save": lambda model, folder: torch.save(model.state_dict(), own(folder)),
    "the old format": lambda model, folder: torch.save(model, own(folder), _use_new_zipfile_serialization=False),
    "safetensors": lambda model, folder: safetensors.torch.save_model(model, own(folder)),
    "save_pretrained": lambda model, folder: model.save_pretrained(folder, is_main_process=not dist.get_rank()),
    "async_save": lambda model, folder: dcp.async_save(model.state_dict(), checkpoint_id=folder).result(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_split", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_slip_does_not_replace_a_good_checkpoint(mesh, tmp_path, way, is_split):
    model, x = small_llama(1), torch.randn(4, 72)
    run = compiled(model.model.layers[0].mlp, mesh, shardings={"*": ("x" if is_split else None, None)})
    for _ in range(3):
        run(x).sum().backward()
    WAYS[way](model, tmp_path)
    dist.barrier()
    saved = contents(tmp_path)
    with pytest.raises(fxshard.ShardingError, match="differs between ranks"):
        run(x + dist.get_rank()).sum().backward()
        WAYS[way](model, tmp_path)
    assert contents(tmp_path) == saved != {}
    with contextlib.suppress(fxshard.ShardingError):
        settle(mesh)


@pytest.mark.ranks(2)
def test_one_rank_saves_whole_weights_alone_and_notices_a_slip(mesh, tmp_path):
    model, x, path = mlp(), torch.randn(4, 6), tmp_path / "latest.pt"
    run = compiled(model, mesh)
    for _ in range(3):
        run(x)
    on_first_rank(torch.save, model.state_dict(), path)
    settle(mesh)
    run(x + dist.get_rank())

    def refused():
        with pytest.raises(fxshard.ShardingError, match="differs between ranks"):
            torch.save({"step": torch.ones(())}, path)

    on_first_rank(refused)
    assert_same(torch.load(path), model.state_dict())
    with pytest.raises(fxshard.ShardingError):
        settle(mesh)


@pytest.mark.ranks(2)
def test_a_refused_save_on_one_rank_leaves_the_old_file(mesh, tmp_path):
    model, path = mlp(mesh), tmp_path / "latest.pt"

    def refused():
        path.write_text("the old one")
        with pytest.raises(fxshard.ShardingError, match="Save on every rank"):
            torch.save({"model": model}, path)

    on_first_rank(refused)
    assert path.read_text() == "the old one"


@pytest.mark.ranks(2)
def test_safetensors_and_diffusers_save_sharded_weights(mesh, tmp_path):
    from diffusers import ConfigMixin, ModelMixin

    class Denoiser(ModelMixin, ConfigMixin):
        config_name = "config.json"

        def __init__(self):
            super().__init__()
            self.register_to_config()
            self.layers = mlp(mesh)

    model = Denoiser()
    model.save_pretrained(own(tmp_path))
    assert_same(safetensors.torch.load_file(next(own(tmp_path).glob("*.safetensors"))), model.state_dict())
    assert_same(safetensors.torch.load(safetensors.torch.save(model.state_dict())), model.state_dict())
    assert local(model.layers[0].weight).shape == (5, 6)


@pytest.mark.ranks(2)
def test_ranks_must_load_one_checkpoint(mesh, tmp_path):
    for name in "01":
        dcp.save(mlp().state_dict(), checkpoint_id=tmp_path / name)
    with torch.device("meta"):
        empty = mlp()
    with pytest.raises(fxshard.ShardingError, match="the checkpoint differs between ranks"):
        fxshard.materialize(empty, own(tmp_path), mesh=mesh)
    with pytest.raises(dcp.CheckpointException, match="load different checkpoints"):
        dcp.load(mlp(mesh).state_dict(), checkpoint_id=own(tmp_path))

    torch.save(state := mlp().state_dict(), copy_of_own := tmp_path / f"{dist.get_rank()}.pt")
    assert_same(fxshard.materialize(empty, copy_of_own, mesh=mesh).state_dict(), state)


@pytest.mark.ranks(2)
def test_a_checkpoint_that_was_cut_off_while_it_overwrote_another_is_refused(mesh, tmp_path):
    dcp.save(mlp(mesh).state_dict(), checkpoint_id=tmp_path)
    with mock.patch.object(dcp.FileSystemWriter, "finish", side_effect=OSError), pytest.raises(dcp.CheckpointException):
        dcp.save(mlp(mesh).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="metadata"):
        dcp.load(mlp(mesh).state_dict(), checkpoint_id=tmp_path)


@pytest.mark.ranks(2)
def test_optimizer_states_of_different_steps_are_noticed(mesh):
    model, states = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(4, 6)).sum().backward()
        optimizer.step()
        states.append(copy.deepcopy(optimizer.state_dict()))
    optimizer.load_state_dict(states[dist.get_rank()])
    fxshard.mark_sharding(model[0].weight, mesh, ("x", None))
    optimizer.step()
    with pytest.raises(fxshard.ShardingError, match="the optimizer's step differs"):
        fxshard.full_state_dict(model)


@pytest.mark.ranks(2)
def test_a_frozen_weight_that_one_rank_has_written_through_data_is_not_saved(mesh):
    model, x = nn.Sequential(*(nn.Linear(6, 6) for _ in range(20))).requires_grad_(False), torch.randn(4, 6)
    run = compiled(model, mesh)
    whole([run(x) for _ in range(3)])
    model[19].weight.data.add_(dist.get_rank())
    with pytest.raises(fxshard.ShardingError, match=r"19\.weight differs"):
        run(x)
        fxshard.full_state_dict(model)


def test_the_cache_is_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "fxshard")
    before = os.umask(0)
    try:
        cache.remember("key", "code")
    finally:
        os.umask(before)
    paths = sorted(tmp_path.rglob("*"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]
    for path in paths:
        assert cache.recall("key") == "code"
        path.chmod((mode := path.stat().st_mode) | stat.S_IWGRP)
        assert cache.recall("key") is None
        path.chmod(mode)
    with mock.patch("os.geteuid", lambda: 12345):
        assert cache.recall("key") is None


def test_a_library_that_others_can_write_is_not_loaded():
    native.library()
    with (
        mock.patch.object(native, "is_private", lambda _: False),
        mock.patch.object(native, "_build") as build,
        mock.patch("ctypes.CDLL") as load,
    ):
        native.library.__wrapped__()
    assert build.called and not load.called


@pytest.mark.filterwarnings("ignore")
@pytest.mark.ranks(2)
def test_torchscript_refuses_sharded_weights_and_keeps_the_old_file(mesh, tmp_path):
    model, path = torch.nn.Linear(4, 4), tmp_path / f"{mesh.get_rank()}.pt"
    torch.jit.save(torch.jit.script(model), path)
    before = path.read_bytes()
    fxshard.mark_sharding((model := torch.nn.Linear(4, 4)).weight, mesh, ("x", None))
    for module in (torch.jit.script(model), torch.jit.trace(model, torch.ones(2, 4))):
        with pytest.raises(fxshard.ShardingError, match="full_state_dict"):
            torch.jit.save(module, path)
    assert path.read_bytes() == before
