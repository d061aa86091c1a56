"""Slices stay where they are, and shifts move only what crosses the borders between shards."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxshard
from bench.space import UNet, five_point
from tests.support import (
    assert_same,
    collectives_in,
    collectives_of,
    compiled,
    last_graph_plan,
    local,
    on_all_ranks,
    profiled,
    split,
)


def on_grid(tensor, mesh):
    """A copy with one of its last two dims split over each axis of the mesh."""
    spec = (*[None] * (tensor.ndim - 2), *mesh.mesh_dim_names, None)[: tensor.ndim]
    return fxshard.mark_sharding(tensor.detach().clone().requires_grad_(tensor.requires_grad), mesh, spec)


def run_watched(function, *args):
    """The result of a first call, and the number of collectives that a later one runs."""
    result = function(*args)
    function(*args)
    with profiled() as events:
        function(*args)
    return result, len(collectives_in(events))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_slices_stay_where_their_rows_are(mesh, is_compiled):
    whole = torch.randn(1024, 512)
    for select, rows in [
        (lambda x: x[511:514], [0, 1, 2, 0]),
        (lambda x: x[255::257], [1, 0, 1, 1]),
        (lambda x: x[100:-100:3][50:][::100], [1, 0, 1, 1]),
    ]:
        function = compiled(select, mesh) if is_compiled else select
        result, collectives = run_watched(lambda x, function=function: function(x) * 2, split(whole, mesh))
        assert on_all_ranks(len(local(result))) == rows and collectives == 0
        assert_same(result, select(whole) * 2)


@pytest.mark.ranks((2, 2))
def test_slices_stay_on_several_axes_at_once(mesh):
    whole = torch.randn(1200, 1000)
    result, collectives = run_watched(compiled(lambda x: x[100:, 1::2][:-300, 10:] * 2, mesh), on_grid(whole, mesh))
    assert on_all_ranks(tuple(local(result).shape)) == [(500, 240), (500, 250), (300, 240), (300, 250)]
    assert collectives == 0
    assert_same(result, whole[100:, 1::2][:-300, 10:] * 2)


@pytest.mark.ranks(3)
def test_a_window_write_moves_only_the_overlaps(mesh):
    def write(x, y, number):
        x[290:310] = (y[285:305] * 2).sin()
        x[::7, 3] = number

    x, y = torch.randn(900, 512), torch.randn(900, 512)
    ours = split(x, mesh)
    compiled(write, mesh)(ours, split(y, mesh), torch.tensor(1.5))
    write(x, y, torch.tensor(1.5))
    assert_same(ours, x)
    assert fxshard.last_plan().comm_bytes == 5 * 512 * 4


def nine_point(u):
    u[1:-1, 1:-1] = sum(u[i : len(u) - 2 + i, j : len(u) - 2 + j] * (i - j / 2) for i in range(3) for j in range(3))


def twice(u):
    five_point(u)
    five_point(u)


def periodic(u):
    u.add_(u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1), alpha=0.1)


@pytest.mark.ranks(2, (2, 2))
@pytest.mark.parametrize("name", ["five_point", "nine_point", "twice", "periodic"])
@pytest.mark.sampled(4)
def test_a_sweep_exchanges_its_borders_once_along_each_axis(mesh, name):
    sweep, size = globals()[name], 4096 if name == "five_point" else 512
    sweeps, borders = 1 + (name == "twice"), 1 + (name == "periodic")
    whole = torch.randn(size, size)
    grid, step = on_grid(whole, mesh), compiled(sweep, mesh, fuse=name == "five_point")
    step(grid), step(grid)
    with profiled(profile_memory=True) as events:
        step(grid)
    for _ in range(3):
        sweep(whole)
    assert_same(grid, whole)
    assert len(collectives_in(events)) == sweeps * mesh.ndim, str(fxshard.last_plan())
    # A rank's border is one row on 2 ranks, and half a row and half a column on 4.
    assert fxshard.last_plan().comm_bytes <= 1.01 * sweeps * borders * size * 4
    with_halo = math.prod(length + 2 for length in local(grid).shape) * 4
    assert max(event.self_cpu_memory_usage for event in events) <= with_halo


@pytest.mark.ranks(4)
def test_a_halo_may_be_wider_than_a_shard(mesh):
    def smooth(x):
        return x[:-14] + x[7:-7] + x[14:]

    whole = torch.randn(20, 1 << 16)
    result, collectives = run_watched(compiled(smooth, mesh), split(whole, mesh))
    assert_same(result, smooth(whole))
    assert collectives == 1


SHIFTS = {
    "roll": lambda x, w: x + x.roll(3, 2),
    "pad": lambda x, w: F.pad(x, (1, 1, 2, 2), "reflect") + F.pad(x, (1, 1, 2, 2), "circular") + F.pad(x, (2, 0, 4, 0)),
    "diff": lambda x, w: x.diff(2, 2),
    "unfold": lambda x, w: x.unfold(2, 5, 2).sin(),
    "pooling": lambda x, w: F.max_pool2d(x, 3, (2, 1), 1) + F.avg_pool2d(x, 3, (2, 1), 1),
    "upsampling": lambda x, w: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "convolution": lambda x, w: F.conv2d(x, w, stride=(2, 1), padding=2, dilation=2, groups=2),
    "transposed convolution": lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, groups=2),
    "1-D convolution": lambda x, w: F.conv1d(x.flatten(2), w.flatten(2), padding=4, groups=2),
    "3-D convolution": lambda x, w: F.conv3d(x.unflatten(3, (4, -1)), w[..., None], padding=(1, 1, 0), groups=2),
    "scans": lambda x, w: x.cumsum(2) + x.detach().cummax(2)[0],
    "best": lambda x, w: x * x.topk(3, 2)[0].sum(2, keepdim=True) + x.argmax(2, keepdim=True) * x.max(2, True)[0],
    "reshape": lambda x, w: x.movedim(2, 0).reshape(128 * 4, 601).sin(),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", SHIFTS)
@pytest.mark.sampled(3)
def test_only_borders_travel_in_forward_and_backward(mesh, name):
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 601, 256), (2, 1, 3, 3)])
    ours = split(x, mesh, 2)
    result, expected = compiled(SHIFTS[name], mesh, strict=True)(ours, w), SHIFTS[name](x, w)
    tangent = torch.randn_like(expected)
    assert_same(result, expected)
    assert_same(
        *(torch.autograd.grad(y, [of, w], tangent, materialize_grads=True) for y, of in [(result, ours), (expected, x)])
    )
    assert local(result).numel() < 0.35 * expected.numel()
    assert fxshard.last_plan().comm_bytes < 0.08 * x.nbytes, str(fxshard.last_plan())


@pytest.mark.ranks(3)
@pytest.mark.slow
def test_fused_ranks_with_nothing_to_add_still_take_part(mesh):
    def program(x, w):
        part = x[:, :, :500]
        return part.cumsum(2), part.argmax(2), F.max_pool2d(F.conv2d(x, w, padding=1), 3, 2)

    x, w = torch.randn(1, 2, 900, 768, dtype=torch.float64), torch.randn(2, 2, 3, 3, dtype=torch.float64)
    assert_same(compiled(program, mesh, fuse=True)(split(x, mesh, 2), w), program(x, w))
    assert len(last_graph_plan().within_calls) == 2 and "2 x" not in str(fxshard.last_plan())


@pytest.mark.ranks(3)
def test_eager_shifts_and_scans_keep_the_split(mesh):
    def program(x):
        return x.roll(2, 2), F.pad(x, (0, 0, 1, 2)), F.conv2d(x, w, padding=1), x.clone().cumsum_(2), x.flip(2)

    x, w = torch.randn(1, 1, 30, 4), torch.randn(2, 1, 3, 3)
    results = program(split(x, mesh, 2))
    assert_same(results, program(x))
    assert all(local(result).shape[2] <= 12 for result in results)


@pytest.mark.ranks(2)
def test_factories_build_only_their_own_shard(mesh):
    def program(x):
        rows = torch.arange(1024)[:, None] * torch.linspace(0, 1, 1024)
        return x + rows + torch.eye(1024) + torch.full((1024, 1024), 2.0).tril()

    x = torch.randn(1024, 1024)
    assert_same(compiled(program, mesh)(split(x, mesh)), program(x))
    assert "[512, 1024]" in (code := fxshard.last_plan().code()) and "[1024, 1024]" not in code
    assert not collectives_of(last_graph_plan())


@pytest.mark.ranks(2)
def test_a_literal_is_copied_before_it_is_written(mesh):
    def program(x):
        return torch.tensor([1.0, 2.0, 3.0, 4.0]).add_(x), torch.tensor([5.0, 6.0])

    function, x = compiled(program, mesh), torch.randn(4)
    for _ in range(2):
        results = function(split(x, mesh))
        assert_same(results, program(x))
        results[1].zero_()


def saved_bytes(run):
    """What `run` returns, and the memory that autograd keeps for its backward."""
    storages = {}

    def note(tensor):
        storage = local(tensor).untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return run(), sum(storages.values())


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_u_net_trains_on_one_image_split_in_space(mesh):
    image, target = torch.randn(2, 1, 3, 384, 256, dtype=torch.float64)
    found = []
    for is_split in (False, True):
        torch.manual_seed(0)
        model = UNet().double()
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
        batch = [split(tensor, mesh, 2) if is_split else tensor for tensor in (image, target)]
        forward = compiled(model, mesh, strict=True) if is_split else model
        for _ in range(2):
            loss, kept = saved_bytes(lambda forward=forward, batch=batch: forward(*batch))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        found.append(((losses, model.state_dict()), kept))
    assert_same(found[1][0], found[0][0])
    assert found[1][1] <= 0.6 * found[0][1], (found[1][1] / found[0][1], str(fxshard.last_plan()))
    assert fxshard.last_plan().comm_bytes < 0.02 * found[0][1]
