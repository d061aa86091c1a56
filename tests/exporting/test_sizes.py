"""Exports whose sizes change from call to call."""

import pytest
import torch
import transformers

import fxshard
from tests.models import small_llama
from tests.support import assert_same, local, slow_arithmetic, split


def cache_for(model, rows):
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    cache.early_initialization(rows, 3, 8, torch.float32, "cpu")
    return cache


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@torch.no_grad()
@pytest.mark.slow
def test_one_prefill_and_one_decoding_program_serve_all_requests(mesh, tmp_path):
    model = small_llama(layers=1).eval()
    for name, length, dims in (("prefill", 5, (0, 1)), ("decode", 1, 0)):
        example, dynamic = (torch.randint(200, (4, length)),), {"input_ids": dims, "cache": 0}
        with slow_arithmetic():
            fxshard.export(
                model, example, {"cache": cache_for(model, 4)}, out=tmp_path / name, mesh=mesh, dynamic=dynamic
            )
    prefill, decode = (fxshard.load_exported(tmp_path / name) for name in ("prefill", "decode"))
    held = decode.state_dict().values()
    assert sum(local(weight).numel() for weight in held) < 0.6 * sum(weight.numel() for weight in held)
    for rows, length in [(4, 5), (2, 2), (7, 13), (1, 9)][: 3 + (mesh.ndim == 1)]:
        tokens, ours, theirs = torch.randint(200, (rows, length)), cache_for(model, rows), cache_for(model, rows)
        for program in (prefill, decode, decode):
            expected = model(tokens, cache=theirs).logits
            assert_same(program(tokens, cache=ours).logits, expected)
            tokens = expected[:, -1:].argmax(-1)
        assert_same(ours.layers[0].keys, theirs.layers[0].keys)
    with pytest.raises(fxshard.ShardingError, match=r"must be .* to go with the others"):
        decode(torch.randint(200, (3, 1)), cache=cache_for(model, 2))


def by_length(x, y):
    return (x.squeeze(1) if x.shape[0] < 6 else -x) + y.sum()


@pytest.mark.ranks(2)
def test_sizes_for_which_the_program_would_be_wrong_are_refused(mesh, tmp_path):
    example = (torch.randn(4, 3), torch.randn(5))
    fxshard.export(by_length, example, out=tmp_path / "e", mesh=mesh, dynamic={"x": (0, 1)})
    assert vars(example[0]) == {}
    exported = fxshard.load_exported(tmp_path / "e")
    for shape in ((1, 2), (5, 7)):
        x, y = torch.randn(shape), torch.randn(5)
        assert_same(exported(split(x, mesh, 1), y), by_length(x, y))
    for shape, fault in (((6, 3), r"x.shape\[0\] \(6\)"), ((4, 1), r"x.shape\[1\] \(1\)"), ((0, 3), r"\(0\) >= 1")):
        with pytest.raises(fxshard.ShardingError, match=fault):
            exported(torch.randn(shape), torch.randn(5))


@pytest.mark.parametrize(
    ("dynamic", "fault"),
    [
        ({"z": 0}, "no such tensor"),
        ({"x": 2}, "no such tensor has the dims"),
        ({"x": "rows"}, "Give a dim"),
        ({"x": 0}, "at least 2"),
        ({"x": 1}, "needs it to be 3"),
    ],
)
def test_a_dim_that_cannot_change_is_refused(dynamic, fault, tmp_path):
    def project(x, weight):
        return x @ weight

    with pytest.raises(fxshard.ShardingError, match=fault):
        fxshard.export(project, (torch.ones(1, 3), torch.ones(3, 4)), out=tmp_path, mesh={"x": 2}, dynamic=dynamic)
