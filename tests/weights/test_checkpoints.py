"""`torch.distributed.checkpoint`, whole state dicts, and what must not save just one rank's part."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import fxshard
from fxshard.distributed.world import world_for
from fxshard.layout import Layout, Split
from fxshard.tensor.sharded import laid_out
from tests.conftest import POOL
from tests.models import small_gpt2, small_llama, train
from tests.support import assert_identical, compiled, fast_links, local, on_first_rank, split

pytestmark = pytest.mark.core


def job(seed):
    torch.manual_seed(seed)
    model = small_gpt2(layers=1)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-3)


def batches():
    return torch.randint(200, (2, 2, 12), generator=torch.Generator().manual_seed(0)).repeat(4, 1, 1)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore(model, optimizer, folder):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def assert_follows(losses, expected):
    torch.testing.assert_close(losses, torch.tensor(expected), rtol=1e-4, atol=0)


def begin(mesh, folder, expected):
    model, optimizer = job(0)
    sharded = compiled(model, mesh)
    with fast_links():
        assert_follows(train(sharded, optimizer, batches()[:4])[1], expected)
        saving = dcp.async_save(state_of(sharded, optimizer), checkpoint_id=folder, process_group=dist.new_group())
        train(sharded, optimizer, batches()[4:])  # This must not reach the checkpoint.
    saving.result()
    assert local(model.transformer.h[0].attn.c_attn.weight).numel() == 48 * 144 // 2


def resume(mesh, folder, expected, is_meta):
    with torch.device("meta" if is_meta else "cpu"):
        model, optimizer = job(1)
    if is_meta:
        fxshard.materialize(model, device="cpu")
    restore(model, optimizer, folder)
    with fast_links():
        assert_follows(train(compiled(model, mesh), optimizer, batches()[4:])[1], expected)
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert local(weight).shape == local(optimizer.state[weight]["exp_avg"]).shape == (48, 192 // 3)


@pytest.mark.slow
def test_training_saved_on_two_ranks_resumes_on_three_and_in_plain_torch(tmp_path):
    curve = train(*job(0), batches())[1].tolist()
    assert curve[-1] < 0.9 * curve[1]
    POOL.run((2,), __name__, "begin", {"mesh": (2,), "folder": tmp_path, "expected": curve[:4]})
    for is_meta in (True, False):
        POOL.run(
            (3,), __name__, "resume", {"mesh": (3,), "folder": tmp_path, "expected": curve[4:], "is_meta": is_meta}
        )
    restore(*(plain := job(1)), tmp_path)
    assert_follows(train(*plain, batches()[4:])[1], curve[4:])


def odd_tensors(mesh, values, flip):
    """Each kind of layout and view, as `flip` says."""
    world = world_for(mesh, torch.device("cpu"))
    overlapping = Layout((6, 6), (Split(flip, (((0, 2), (3, 5)), ((1, 6),))), Split(1 - flip, (((0, 6),), ((2, 3),)))))
    return {
        "overlapping": laid_out(values, overlapping, (6, 1), world),
        "nested": split(values, mesh, flip),
        "one axis": fxshard.mark_sharding(values.clone(), mesh, ("y", None) if flip else (None, "x")),
        "whole": fxshard.mark_sharding(values.clone(), mesh, (None, None)),
        "transposed": split(values.T.contiguous(), mesh, flip).T,
        "column-major": split(values.T.contiguous().T, mesh, flip),
        "window": split(torch.cat([values, values]), mesh, flip)[6:],
        "one row": split(values[:1], mesh, flip),
        "empty": split(values[:0], mesh, flip),
    }


@pytest.mark.ranks((2, 2))
@pytest.mark.parametrize("way", ["save", "async", "staged by the writer", "in another process"])
def test_any_layout_is_saved_and_loaded_into_any_other(mesh, tmp_path, way):
    values = torch.randn(6, 6)
    saved, loaded = odd_tensors(mesh, values, 0), odd_tensors(mesh, torch.zeros(6, 6), 1)
    expected = {name: values[: len(tensor)] for name, tensor in saved.items()}
    if way == "in another process":
        staged = DefaultStager(StagingOptions(False, False, False, False)).stage(saved)
        dcp.save(pickle.loads(pickle.dumps(staged)), checkpoint_id=tmp_path)
    elif way == "save":
        dcp.save(saved, checkpoint_id=tmp_path)
    else:
        writer = {"checkpoint_id": tmp_path} if way == "async" else {"storage_writer": dcp.FileSystemWriter(tmp_path)}
        dcp.async_save(saved, **writer).result()
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert_identical(loaded, expected)
    assert local(loaded["overlapping"]).equal(local(odd_tensors(mesh, values, 1)["overlapping"]))
    assert sum(len(local(tensor)) * local(tensor).shape[1] for tensor in loaded.values()) < 0.7 * 7 * 36


@pytest.mark.ranks(2)
def test_whole_state_dicts_go_in_and_come_out(mesh, tmp_path):
    eager, other = small_llama(layers=1), small_llama(layers=1)
    with torch.device("meta"):
        model = fxshard.materialize(small_llama(layers=1), device="cpu")
    model.load_state_dict(eager.state_dict())
    state = fxshard.full_state_dict(compiled(model, mesh), only_rank=0)
    assert bool(state) == (dist.get_rank() == 0) and all(type(tensor) is torch.Tensor for tensor in state.values())
    on_first_rank(model.save_pretrained, tmp_path, state_dict=state)
    assert_identical(transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), eager.state_dict())

    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if dist.get_rank() else other.state_dict(), options=options)
    state = get_model_state_dict(model, options=options)
    assert all(type(tensor) is torch.Tensor for tensor in state.values())
    assert_identical(state, {} if dist.get_rank() else other.state_dict())
    assert local(model.lm_head.weight).shape == (102 - dist.get_rank(), 72)


@pytest.mark.ranks(2)
def test_nothing_saves_just_one_part(mesh, tmp_path):
    with torch.device("meta"):
        model = fxshard.materialize(small_llama(layers=1), device="cpu")
    save_file({"weight": model.lm_head.weight.detach()}, path := tmp_path / f"{dist.get_rank()}.safetensors")
    assert_identical(load_file(path)["weight"], model.lm_head.weight)
    partial = fxshard.from_local(torch.ones(2), mesh, [dist.tensor.Partial()])
    with pytest.raises(dcp.CheckpointException, match="partial"):
        dcp.save({"sum": partial}, checkpoint_id=tmp_path)


@pytest.mark.ranks((2, 2))
def test_a_process_that_takes_a_snapshot_over_removes_the_old_index_first(mesh):
    staged = DefaultStager(StagingOptions(False, False, False, False)).stage(odd_tensors(mesh, torch.ones(6, 6), 0))
    with mock.patch("fxshard.tensor.sharded.drop_index_before_overwriting") as installed:
        pickle.loads(pickle.dumps(staged))
    installed.assert_called()
