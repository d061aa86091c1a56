import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor import Partial as DPartial
from torch.distributed.tensor import Replicate, Shard

from fxshard.errors import UsageError
from fxshard.ir.geometry import Geometry, replay, view_steps
from fxshard.layout import REPLICATE, SUM, Layout, Mesh, Split, ranges, route
from fxshard.layout.spec import layout_from_spec
from fxshard.rules.factors import Window

pytestmark = pytest.mark.core
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
index_sets = st.sets(st.integers(0, 20))
MESH = Mesh((2, 3), ("dp", "tp"))


def runs_of(indices):
    return ranges.normalize((index, index + 1) for index in indices)


@seeded
@given(index_sets, index_sets)
def test_runs_act_as_sets(a, b):
    assert ranges.indices(ranges.intersect(runs_of(a), runs_of(b))) == sorted(a & b)
    assert ranges.indices(ranges.subtract(runs_of(a), runs_of(b))) == sorted(a - b)
    assert ranges.indices(ranges.positions(runs_of(a & b), runs_of(a))) == [
        at for at, x in enumerate(sorted(a)) if x in b
    ]


@seeded
@given(st.integers(1, 30))
def test_a_spec_splits_as_torch_chunk_does(size):
    layout = layout_from_spec((("tp", "dp"),), (size,), MESH, "test")
    for dp, tp in MESH.coordinates():
        outer = [*torch.arange(size).chunk(3), torch.arange(0), torch.arange(0)][tp]
        inner = [*outer.chunk(2), torch.arange(0)][dp]
        assert ranges.indices(layout.held(0, (dp, tp))) == inner.tolist()


@pytest.mark.parametrize(("chosen", "rows"), [(slice(511, 514), [0, 1, 2, 0]), (slice(255, None, 257), [1, 0, 1, 1])])
def test_a_slice_stays_where_its_rows_are(chosen, rows):
    picked = range(1024)[chosen]
    window = Window(picked.start, picked.step, len(picked))
    assert [ranges.count(window.push(part)) for part in ranges.chunk(1024, 4)] == rows


def test_layouts_print_compactly():
    assert layout_from_spec([Shard(0), DPartial()], (8192, 4096), MESH, "t").describe(MESH, torch.bfloat16) == (
        "bf16[8192@dp, 4096] partial(tp)"
    )
    assert layout_from_spec((None, (1, 0)), (2, 12), MESH, "t").describe(MESH, torch.float32) == "f32[2, 12@tp@dp]"
    segments = Layout((8,), (Split(0, (((0, 2), (4, 5), (6, 7)), ((2, 4), (5, 6), (7, 8)))), REPLICATE))
    assert segments.describe(MESH, torch.int64) == "i64[8@dp(4+4 in 3 runs)]"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (("tpp", None), "w: spec names axis 'tpp', but the mesh has 'dp' and 'tp'"),
        ((2, None), "names axis 2"),
        ((True, None), "names axis True"),
        (("tp",), "has 1 entries, but the tensor has 2 dims"),
        (("tp", 1), "uses axis 'tp' twice"),
        ("tp", "a spec is a tuple"),
        ([Shard(0)], "1 placements, but the mesh has 2 axes"),
        ([Shard(2), Replicate()], "not a placement for a tensor of 2 dims"),
        ([DPartial("sum"), DPartial("max")], "mixes kinds of Partial"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(UsageError, match=message):
        layout_from_spec(spec, (4, 4), MESH, "w")


def test_a_route_shrinks_the_tensor_before_it_sends():
    source, target = Layout((12, 6), (SUM, REPLICATE)), layout_from_spec((None, "tp"), (12, 6), MESH, "t")
    assert [(step.kind, step.sent_elements) for step in route(source, target, MESH)] == [
        ("local", 0),
        ("all_reduce", 24),
    ]


def test_a_shifted_border_sends_only_the_overlap():
    mesh = Mesh((2,), ("x",))
    source, target = (Layout((100, 8), (Split(0, (((0, cut),), ((cut, 100),))),)) for cut in (50, 53))
    assert [(step.kind, round(step.sent_elements)) for step in route(source, target, mesh)] == [("all_to_all", 3 * 8)]


@st.composite
def roots_and_views(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    root = (
        torch.arange(torch.Size(shape).numel(), dtype=torch.int32)
        .view(shape)
        .permute(draw(st.permutations(range(len(shape)))))
    )
    dtype = draw(st.sampled_from([torch.int32, torch.int32, torch.uint8, torch.int64]))
    flat = root.as_strided((root.numel() * 4 // dtype.itemsize * dtype.itemsize // 4,), (1,))
    flat = flat.view(dtype) if flat.numel() else flat
    sizes, strides, room = [], [], flat.numel() - 1
    for _ in range(draw(st.integers(0, 3)) if room >= 0 else 0):
        strides.append(draw(st.integers(0, 12)))
        sizes.append(draw(st.integers(1, 1 + min(5, room // max(1, strides[-1])))))
        room -= (sizes[-1] - 1) * strides[-1]
    return root, flat.as_strided(sizes, strides, draw(st.integers(0, room))) if room >= 0 else flat


@settings(seeded, max_examples=1000)
@given(roots_and_views())
def test_any_view_is_recovered_from_its_strides(pair):
    root, view = pair
    recovered = replay(root, view_steps(Geometry.of(root), Geometry.of(view)))
    assert torch.equal(recovered, view) and recovered.dtype == view.dtype
    assert not view.numel() or recovered.data_ptr() == view.data_ptr()


@pytest.mark.parametrize(
    "make", [lambda x: x[2:5], lambda x: x[::2, 1::3], lambda x: x[3], lambda x: x.t()[1:], lambda x: x.view(-1)[3:17]]
)
def test_ordinary_views_are_recovered_as_slices(make):
    root = torch.zeros(7, 6)
    assert torch.ops.aten.as_strided.default not in [
        op for op, _ in view_steps(Geometry.of(root), Geometry.of(make(root)))
    ]
