"""Sharding never cuts a tensor off from an array, a file or another process that shares its memory."""

import logging
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import fxshard
from fxshard import ShardedTensor
from tests.support import assert_same, compiled, fast_links, local, split

pytestmark = [pytest.mark.core, pytest.mark.ranks(2)]


def double_rows(grid):
    grid[1:-1].mul_(2)


def train(weight, mesh):
    """Takes a step that subtracts 1 from each element, and returns how often rank 0 has warned."""
    layer = nn.Linear(64, 64, bias=False)
    layer.weight = weight
    with fast_links(), mock.patch.object(logging.getLogger("fxshard"), "warning") as warning:
        compiled(layer, mesh)(torch.ones(1, 64)).sum().backward()
    torch.optim.SGD([weight], lr=1.0).step()
    return warning.call_count + dist.get_rank()


def test_writes_reach_an_array_until_it_is_gone(mesh):
    grid, run = torch.from_numpy(array := np.ones((1024, 512), "f")), compiled(double_rows, mesh)
    with fast_links():
        run(grid)
        assert array[1, 0] == 2 and not isinstance(grid, ShardedTensor)
        del array
        run(grid)
    assert grid[1, 0] == 4 and local(grid).numel() == grid.numel() // 2


def test_writes_reach_a_mapped_file_that_only_the_tensor_holds(mesh, tmp_path):
    np.ones(1 << 19, "f").tofile(path := tmp_path / f"{dist.get_rank()}.bin")
    with fast_links():
        compiled(double_rows, mesh)(torch.from_numpy(np.memmap(path, "f", "r+", shape=(1024, 512))))
    assert np.fromfile(path, "f")[512] == 2


@pytest.mark.parametrize("holder", ["nested", "bytes", "storage", "processes"])
def test_a_weight_stays_with_what_shares_its_memory(mesh, holder):
    held = {"layers": ({"weight": np.zeros((64, 64), "f")},), "bytes": bytearray(4 * 64 * 64)}
    weight = nn.Parameter(
        {
            "nested": torch.from_numpy(held["layers"][0]["weight"]),
            "bytes": torch.frombuffer(held["bytes"], dtype=torch.float32).view(64, 64),
            "storage": torch.zeros(64, 64),
            "processes": torch.zeros(64, 64).share_memory_(),
        }[holder]
    )
    held["storage"], address = weight.untyped_storage() if holder == "storage" else None, weight.data_ptr()
    assert train(weight, mesh) == 1
    assert type(weight) is nn.Parameter and weight.data_ptr() == address and (weight == -1).all()


@pytest.mark.parametrize("origin", ["array", "plotted", "safetensors", "mmap"])
def test_a_weight_whose_memory_nothing_else_reaches_is_sharded(mesh, tmp_path, origin):
    path, plotted = tmp_path / str(dist.get_rank()), torch.zeros(64, 64)
    (torch.save if origin == "mmap" else safetensors.torch.save_file)({"weight": plotted}, path)
    plotted.numpy()
    load = {
        "array": lambda: torch.from_numpy(np.zeros((64, 64), "f")),
        "plotted": [plotted].pop,
        "safetensors": lambda: safetensors.torch.load_file(path)["weight"],
        "mmap": lambda: torch.load(path, mmap=True)["weight"],
    }[origin]
    del plotted
    weight = nn.Parameter(load())
    assert train(weight, mesh) == dist.get_rank() and local(weight).numel() == 32 * 64
    assert_same(weight, -torch.ones(64, 64))


def test_an_average_of_sharded_weights_stays_with_its_array(mesh):
    weight, array = split(nn.Parameter(torch.ones(8, 4)), mesh), np.zeros((8, 4), "f")
    average, optimizer = nn.Parameter(torch.from_numpy(array), requires_grad=False), torch.optim.SGD([weight])
    for _ in range(2):
        average.lerp_(weight.detach(), 0.5)
        optimizer.step()
    assert (array == 0.75).all()


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_view_of_an_optimizers_state_on_one_rank_sees_later_steps(mesh, settings):
    def steps(shard):
        optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(8, 4))], **settings)
        for step in range(3):
            weight.square().sum().backward()
            optimizer.step()
            if not step:
                view = optimizer.state[weight]["exp_avg"].numpy() if dist.get_rank() else None
                shard(weight)
        return weight, view if view is None else torch.tensor(view), optimizer.state[weight]["exp_avg_sq"]

    assert_same(ours := steps(lambda weight: fxshard.mark_sharding(weight, mesh, ("x", None))), steps(lambda _: None))
    assert local(ours[2]).shape == (4, 4)


def test_addresses_tell_sharded_tensors_apart_and_their_memory_is_not_shared(mesh):
    first, second = (split(torch.ones(8, 4), mesh) for _ in range(2))
    assert 0 == first.data_ptr() == first.detach().data_ptr() != second.data_ptr()
    assert len({tensor.data_ptr() for tensor in (first, first[0], first[1], second)}) == 3
    with pytest.raises(fxshard.ShardingError, match="with other processes"):
        first.share_memory_()


def test_marking_does_not_cut_a_tensor_off_from_its_array(mesh):
    rows = torch.from_numpy(array := np.ones((4, 2), "f"))
    with pytest.raises(fxshard.ShardingError, match="shared with an array"):
        fxshard.mark_sharding(rows, mesh, ("x", None))
    array += 1
    assert rows.sum() == 16 and len(local(fxshard.mark_sharding(torch.from_numpy(array + 1), mesh, ("x", None)))) == 2
