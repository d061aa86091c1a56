"""Splitting a weight with no model and no ranks, and running what comes of it."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import fxshard
from fxshard import shard_weight, unshard_weight
from tests.models import small_gpt2
from tests.support import assert_same, collectives_of, compiled, fast_links, last_graph_plan, local

pytestmark = pytest.mark.core


def rows(size, ranks, **settings):
    return [shard_weight(torch.arange(size), 0, rank, ranks, **settings).tolist() for rank in range(ranks)]


def test_segments_units_and_repeated_heads():
    assert rows(8, 2, segments=[4, 2, 2]) == [[0, 1, 4, 6], [2, 3, 5, 7]]
    assert rows(5, 4) == [[0, 1], [2, 3], [4], []]
    assert rows(6, 2, unit=2) == [[0, 1, 2, 3], [4, 5]]
    assert rows(4, 4, unit=2) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert rows(8, 4, segments=[4, 2, 2]) == [[0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7]]


def test_stacked_experts_split_by_expert_or_within_each():
    experts = torch.randn(4, 12, 5)
    gate, up = experts.chunk(2, 1)
    assert shard_weight(experts, 0, 1, 2).equal(experts[2:])
    assert shard_weight(experts, -2, 1, 2, segments=[6, 6]).equal(torch.cat([gate[:, 3:], up[:, 3:]], 1))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.data())
def test_the_inverse_is_exact_and_lazy_slices_give_the_same(tmp_path_factory, data):
    unit, ranks = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 6))
    counts = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=4)) * data.draw(st.sampled_from([1, 1, 70]))
    segments = [count * unit for count in counts] if counts[1:] or data.draw(st.booleans()) else None
    shape, size = data.draw(st.lists(st.integers(0, 3), max_size=2)), sum(counts) * unit
    shape.insert(dim := data.draw(st.integers(0, len(shape))), size)
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.uint8, torch.float8_e4m3fn]))
    # Any bits, NaNs included.
    weight = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).flatten().view(dtype).view(shape)
    save_file({"weight": weight}, path := tmp_path_factory.getbasetemp() / "weight.safetensors")

    def bits(tensor):
        return tensor.shape, tensor.dtype, tensor.flatten().view(torch.uint8).tolist()

    how = {"segments": segments, "unit": unit}
    parts = [shard_weight(weight, dim, rank, ranks, **how) for rank in range(ranks)]
    assert bits(unshard_weight(parts, dim, size, **how)) == bits(weight)
    with safe_open(path, "pt") as file:
        for rank, part in enumerate(parts):
            assert bits(shard_weight(file.get_slice("weight"), dim, rank, ranks, **how)) == bits(part)
            assert shard_weight(weight.to("meta"), dim, rank, ranks, **how).shape == part.shape
            assert part.shape[dim] <= sum(-(-count // ranks) for count in counts) * unit
            assert part.shape[dim] % unit == 0 and part.untyped_storage().nbytes() == part.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: shard_weight(w, 2, 0, 2), "dim is 2, but the weight has 2 dims"),
        (lambda w: shard_weight(w, 0, 2, 2), "rank is 2, but there are 2 ranks"),
        (lambda w: shard_weight(w, 0, 0, 0), "world_size is 0"),
        (lambda w: shard_weight(w, 0, 0, 2, segments=[2, 1, 1]), "do not add up to 8"),
        (lambda w: shard_weight(w, 0, 0, 2, segments=[4, 2, 2], unit=4), "2 is no multiple of unit=4"),
        (lambda w: shard_weight(w.tolist(), 0, 0, 2), "got list"),
        (lambda w: unshard_weight([w[:3], w[3:]], 0, 8), r"rank 0's part is torch.float32\[3, 3\], not"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(8, 3))


@pytest.mark.ranks(3)
def test_a_plans_sharders_give_what_the_runtime_holds(mesh, tmp_path):
    model, path = small_gpt2(layers=1), tmp_path / f"{dist.get_rank()}.json"
    weights = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    with fast_links(), torch.no_grad():
        compiled(model, mesh)(input_ids=torch.randint(200, (1, 4)), use_cache=False)
    fxshard.last_plan().save(path)
    plan = fxshard.Plan.load(path)
    assert "in 3 runs" in repr(model.transformer.h[0].attn.c_attn.weight)
    for name, parameter in model.named_parameters():
        sharder = plan.sharder(name)
        parts = [sharder(weights[name], rank) for rank in range(sharder.world_size)]
        assert parts[dist.get_rank()].equal(local(parameter)) and sharder.merge(parts).equal(weights[name])
        assert (sharder.full_shape, sharder.local_shape(2)) == (parameter.shape, parts[2].shape)
    with pytest.raises(ValueError, match=r"Did you mean 'transformer\.wte\.weight'"):
        plan.sharder("transformer.wte.weights")
    with pytest.raises(ValueError, match=r"wte.weight: the weight has shape \[3\], not \[211, 48\]"):
        plan.sharder("transformer.wte.weight")(torch.zeros(3), 0)


GROUP = 16


def int4_linear(x, packed, scales):
    """Two weights in a byte, and a scale for each group of inputs."""
    values = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, GROUP)
    return x @ ((values - 8.0) * scales[..., None]).flatten(1).T


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_an_int4_linear_layer_runs_split(mesh, dim):
    rank, ranks, spec = dist.get_rank(), mesh.size(), ("x", None) if dim == 0 else (None, "x")
    x, packed, scales = (
        torch.randn(3, 7 * GROUP),
        torch.randint(256, (50, 7 * GROUP // 2)).byte(),
        torch.rand(50, 7) / 8,
    )
    own = shard_weight(packed, dim, rank, ranks, unit=GROUP // 2 if dim else 1), shard_weight(scales, dim, rank, ranks)
    expected = int4_linear(x, packed, scales)
    assert own[0].numel() < 0.6 * packed.numel()

    by_hand = int4_linear(shard_weight(x, 1, rank, ranks, unit=GROUP) if dim else x, *own)
    if dim:
        dist.all_reduce(by_hand)
    assert_same(by_hand, expected if dim else shard_weight(expected, 1, rank, ranks))

    assert_same(
        compiled(int4_linear, mesh, strict=True)(x, *(fxshard.from_local(t, mesh, spec) for t in own)), expected
    )
    assert collectives_of(last_graph_plan()) == ["all_reduce" if dim else "all_gather"]
    assert fxshard.last_plan().comm_bytes <= 2 * expected.nbytes
