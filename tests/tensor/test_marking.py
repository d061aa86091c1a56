"""mark_sharding, clear_sharding, from_local and the `shardings` option."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import fxshard
from fxshard import ShardedTensor, ShardingError, clear_sharding, from_local, mark_sharding
from tests.support import assert_same, collectives_in, collectives_of, compiled, last_graph_plan, local, profiled, split

pytestmark = pytest.mark.core


@pytest.mark.ranks((2, 2))
def test_forms_of_a_spec(mesh):
    plain, (x, y) = torch.randn(7, 6), mesh.get_coordinate()
    for spec, part, placements in [
        (("x", "y"), plain.chunk(2)[x].chunk(2, 1)[y], (Shard(0), Shard(1))),
        ((None, 0), plain.chunk(2, 1)[x], (Shard(1), Replicate())),
        ((("x", "y"), None), plain.chunk(2)[x].chunk(2)[y], (Shard(0), Shard(0))),
        ([Replicate(), Shard(-2)], plain.chunk(2)[y], (Replicate(), Shard(0))),
        ((("y", 0), None), plain.chunk(2)[y].chunk(2)[x], None),
    ]:
        tensor = plain.clone()
        assert mark_sharding(tensor, mesh, spec) is tensor and tensor.device_mesh is mesh
        assert torch.equal(tensor.to_local(), part)
        assert torch.equal(tensor.to_dtensor().full_tensor(), plain)
        if placements:
            assert tensor.placements == placements
        else:
            with pytest.raises(ShardingError, match=r"cannot express f32\[7@y@x, 6\]"):
                tensor.placements  # noqa: B018


@pytest.mark.ranks(2)
def test_a_mark_survives_and_can_be_changed(mesh):
    weight = torch.nn.Parameter(torch.randn(6, 4))
    plain, seen = weight.detach().clone(), []
    weight.note = "kept"
    handle = weight.register_hook(seen.append)
    (weight * 2).sum().backward()
    mark_sharding(weight, mesh, ("x", None))
    assert isinstance(weight, torch.nn.Parameter) and weight.note == "kept" and local(weight.grad).shape == (3, 4)
    for twin in (weight.clone(), copy.deepcopy(weight)):
        assert twin.placements == (Shard(0),) and local(twin).data_ptr() != local(weight).data_ptr()
    assert isinstance(twin, torch.nn.Parameter)
    twin.sum().backward()
    assert twin.grad.placements == (Shard(0),)

    row = weight.detach()[4]
    mark_sharding(weight, mesh, (None, "x"))
    row.add_(1)
    plain[4] += 1
    weight.sum().backward()
    assert local(weight).shape == local(weight.grad).shape == (6, 2) and len(seen) == 2
    with pytest.raises(ShardingError, match="other tensors share its memory"):
        clear_sharding(weight)
    del row
    handle.remove()
    assert type(clear_sharding(weight)) is torch.nn.Parameter
    weight.sum().backward()
    assert torch.equal(weight, plain) and torch.equal(weight.grad, torch.full((6, 4), 4.0)) and len(seen) == 2


@pytest.mark.ranks(2)
def test_marking_never_cuts_a_tensor_off(mesh):
    base = torch.randn(6, 4)
    view = base[1:] if dist.get_rank() else None
    with pytest.raises(ShardingError, match="on rank 1: other tensors share its memory"):
        mark_sharding(base, mesh, ("x", None))
    with pytest.raises(ShardingError, match="share its memory"):
        mark_sharding(base[2:], mesh, ("x", None))
    del view
    assert local(mark_sharding(torch.arange(24.0).view(6, 4), mesh, ("x", None))).shape == (3, 4)

    leaf = torch.randn(6, 4, requires_grad=True)
    doubled = leaf * 2
    with pytest.raises(ShardingError, match="live autograd graph"):
        mark_sharding(leaf, mesh, ("x", None))
    earlier = doubled.sum()
    (mark_sharding(doubled, mesh, ("x", None)).sum() + earlier).backward()
    assert local(doubled).shape == (3, 4)
    assert_same(leaf.grad, torch.full((6, 4), 4.0))


@pytest.mark.ranks(2)
def test_marking_tensors_that_differ_between_ranks(mesh):
    with pytest.raises(ShardingError, match=r"differs between ranks.*from_local"):
        mark_sharding(torch.full((4,), float(dist.get_rank())), mesh, ("x",))
    assert_same(
        mark_sharding(torch.nn.Parameter(torch.full((4,), float(dist.get_rank()))), mesh, ("x",)), torch.zeros(4)
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", ["name", "placements", "dict"])
def test_a_compiled_mark_pins_the_value_its_writes_and_its_gradient(mesh, form):
    spec, where = [Shard(1)] if form == "placements" else (None, "x"), {"x": 2} if form == "dict" else mesh

    def program(x, mark=mark_sharding):
        h = mark(x * 2, where, spec)
        first = h.sin()
        h.add_(1) if not x.requires_grad else None
        return first, h.cos()

    for requires_grad in (False, True):
        x, reference = (torch.ones(3, 4, requires_grad=requires_grad) for _ in range(2))
        actual = torch.compile(program, backend="fxshard", options={"fuse": False}, fullgraph=True)(x)
        expected = program(reference, lambda t, *_: t)
        assert_same(actual, expected)
        assert type(x) is torch.Tensor
        assert collectives_of(last_graph_plan()) == ["all_gather"] * (1 if requires_grad else 2)
    sum(actual).sum().backward()
    sum(expected).sum().backward()
    assert_same(x.grad, reference.grad)
    assert collectives_of(last_graph_plan(), backward=True) == ["all_gather"]


@pytest.mark.ranks(2)
def test_conflicting_marks_reshard(mesh):
    def program(x):
        mark_sharding(x, mesh, ("x", None))
        return mark_sharding(x.t(), mesh, ("x", None)).sum(1)

    x = split(torch.arange(24.0).view(6, 4), mesh)
    assert_same(compiled(program, mesh)(x), torch.arange(24.0).view(6, 4).sum(0))
    assert collectives_of(last_graph_plan()) == ["all_to_all", "all_gather"] and x.placements == (Shard(0),)


@pytest.mark.ranks(3)
def test_from_local_wraps_the_callers_memory(mesh):
    rank = dist.get_rank()
    parts = torch.arange(20.0).view(5, 4).split([2, 0, 3])
    memory = torch.zeros(len(parts[rank]), 8)
    own = memory[:, ::2].copy_(parts[rank])
    tensor = from_local(own, mesh, ("x", None))
    assert tensor.shape == (5, 4)
    compiled(lambda t: t.mul_(2), mesh)(tensor)
    tensor.view(-1)[2:].add_(1)
    expected = torch.cat(parts) * 2 + (torch.arange(20) >= 2).view(5, 4)
    assert torch.equal(memory[:, ::2], expected.split([2, 0, 3])[rank]) and not memory[:, 1::2].any()

    term = torch.full((4,), float(rank))
    total = from_local(term, mesh, [Partial()])
    assert_same(compiled(lambda t: t.clamp_(max=2) * 2, mesh)(total), torch.full((4,), 4.0))
    total.add_(1)
    assert_same(total, torch.full((4,), 3.0))
    assert total.placements == (Partial(),) and total.to_local().data_ptr() == term.data_ptr()
    assert from_local(term, mesh, (None,)).placements == (Replicate(),)


@pytest.mark.ranks(2)
def test_from_local_feeds_each_ranks_own_batch(mesh):
    model, batch = torch.nn.Linear(4, 3), torch.randn(5, 4, requires_grad=True)
    reference, own = copy.deepcopy(model), batch.detach().chunk(2)[dist.get_rank()].clone().requires_grad_()
    compiled(lambda x: model(x).square().mean(), mesh)(from_local(own, mesh, ("x", None))).backward()
    reference(batch).square().mean().backward()
    assert_same((model.weight.grad, own.grad), (reference.weight.grad, batch.grad.chunk(2)[dist.get_rank()]))


@pytest.mark.ranks(2)
def test_from_local_with_parts_that_do_not_fit(mesh):
    rank = dist.get_rank()
    with pytest.raises(ShardingError, match="dim 1 has size 2 on rank 0 and 3 on rank 1"):
        from_local(torch.ones(2, 2 + rank), mesh, ("x", None))
    with pytest.raises(ShardingError, match="differ in dtype"):
        from_local(torch.ones(2, dtype=[torch.int32, torch.int64][rank]), mesh, ("x",))
    with pytest.raises(ShardingError, match="names axis 'tp'"):
        from_local(torch.ones(2), mesh, (["x", "tp"][rank],))


@pytest.mark.ranks(2)
def test_marking_a_dtensor_is_refused_with_the_conversion_that_fixes_it(mesh):
    plain = torch.randn(5, 4)
    t = distribute_tensor(plain, mesh, [Shard(0)])
    with pytest.raises(Exception, match=r"fxshard.from_local\(t.to_local\(\), t.device_mesh, t.placements\)"):
        mark_sharding(t, mesh, (None, "x"))
    assert_same(compiled(lambda x: x * 2, mesh)(from_local(t.to_local(), t.device_mesh, t.placements)), plain * 2)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(4, 6), torch.nn.Linear(6, 4)

    def forward(self, x):
        h = self.up(x).relu()
        torch._dynamo.graph_break()
        return self.down(h)


@pytest.mark.ranks(2)
def test_the_shardings_option_pins_by_module_path(mesh):
    model, x = torch.nn.Sequential(Block(), Block()), torch.randn(3, 4)
    expected = copy.deepcopy(model)(x)
    assert_same(compiled(model, mesh, shardings={"*.up.weight": ("x", None), "1.down.weight": [Shard(1)]})(x), expected)
    shapes = {
        name: tuple(local(p).shape)
        for name, p in model.named_parameters()
        if isinstance(p, ShardedTensor) and p.ndim == 2
    }
    assert shapes == {"0.up.weight": (3, 4), "1.up.weight": (3, 4), "1.down.weight": (4, 3)}
    assert "1.down.weight" in str(fxshard.last_plan())
    with pytest.raises(ShardingError, match=r"0\.up\.weight: spec names axis 'tpp', but the mesh has 'x'"):
        compiled(torch.nn.Sequential(Block()), mesh, shardings={"*.up.weight": ("tpp", None)})(x)


@pytest.mark.ranks(2)
def test_marking_sends_no_tensor_data_between_agreeing_ranks(mesh):
    tensor = torch.randn(512, 512)
    with profiled() as events:
        mark_sharding(tensor, mesh, ("x", None))
    assert "gloo:broadcast" not in collectives_in(events)
    assert local(tensor).untyped_storage().nbytes() == 256 * 512 * 4
