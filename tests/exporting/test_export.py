"""Exported programs, run by ranks that have never seen the model."""

import contextlib
import errno
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import fxshard
from tests.models import small_llama
from tests.support import assert_same, collectives_in, fast_links, local, on_first_rank, profiled, split
from tests.workflows.test_launch import torchrun

pytestmark = pytest.mark.core


def add_one(t):
    t += 1
    return t


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = small_llama(layers=1, num_key_value_heads=9).eval()

    def forward(self, token, cache):
        return self.model(input_ids=token, past_key_values=cache, use_cache=True)

    def cache(self):
        cache = transformers.StaticCache(config=self.model.config, max_cache_len=16)
        cache.early_initialization(1, 9, 8, torch.float32, "cpu")
        return cache


FRESH = """
import sys, torch, fxshard
from unittest import mock

for name in ("planner.planning.MemoryConstrainedSearch", "compiler.driver.capture", "lowering.trace.make_fx"):
    mock.patch(f"fxshard.{name}", side_effect=AssertionError).start()
add_one, decode, expected = fxshard.load_exported("add"), fxshard.load_exported("decode"), torch.load("expected.pt")
t = fxshard.mark_sharding(torch.arange(12.0).view(4, 3), {"x": 2}, ("x", None))
memory = t.to_local()
assert add_one(t) is t and memory.equal(torch.arange(1.0, 13.0).view(2, 2, 3)[torch.distributed.get_rank()])
for token, logits in zip(expected["tokens"], expected["logits"]):
    torch.testing.assert_close(decode(token).logits, logits, rtol=1e-4, atol=1e-5)
for name, tensor in expected["cache"].items():
    ours = decode.state_dict()[name]
    torch.testing.assert_close(ours.full_tensor(), tensor, rtol=1e-4, atol=1e-5)
    assert ours.to_local().numel() < 0.6 * tensor.numel() and tensor.any()
assert "transformers" not in sys.modules and not torch._dynamo.utils.counters["stats"]
print("matches\\n", end="")
"""


class WithCache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()
        self.cache = self.decoder.cache()

    def forward(self, token):
        return {"logits": self.decoder(token, self.cache).logits}


@pytest.mark.slow
def test_one_process_exports_for_fresh_ones(tmp_path):
    fxshard.export(add_one, (torch.zeros(4, 3),), out=tmp_path / "add", mesh={"x": 2}, shardings={"t": ("x", None)})
    model, tokens = WithCache(), torch.randint(200, (5, 1, 1))
    pins = {"*.keys": (None, "x", None, None), "*.values": (None, "x", None, None), "*.up_proj.weight": ("x", None)}
    plan = fxshard.export(model, (tokens[0],), out=tmp_path / "decode", mesh={"x": 2}, shardings=pins)
    layer = model.cache.layers[0]
    assert plan.comm_bytes and not layer.keys.any()
    with torch.no_grad():
        logits = [model(token)["logits"] for token in tokens]
    cache = {f"cache.layers[0].{name}": getattr(layer, name) for name in ("keys", "values")}
    torch.save({"tokens": tokens, "logits": logits, "cache": cache}, tmp_path / "expected.pt")
    assert torchrun(sys.executable, FRESH, tmp_path).count("matches") == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no archive of a later release")
@pytest.mark.ranks(2)
def test_an_export_and_its_shards_of_version_1_open_whole(mesh):
    folder, weight = Path(__file__).parents[1] / "stored" / "export_version_1", torch.arange(12.0).view(4, 3)
    program, x = fxshard.load_exported(folder, device="cpu"), torch.randn(2, 3)
    assert_same(program(x), x @ weight.T)
    model = fxshard.materialize(torch.nn.Linear(3, 4, bias=False, device="meta"), folder, device="cpu")
    assert local(model.weight).equal(weight.chunk(2)[dist.get_rank()])


@pytest.mark.ranks(3, slow=[(2, 2)])
def test_ranks_export_a_decode_step_whose_writes_reach_the_callers_cache(mesh, tmp_path):
    model, tokens = Decoder(), torch.randint(200, (4, 1, 1))
    ours, eager = model.cache(), model.cache()
    for tensor in (ours.layers[0].keys, ours.layers[0].values):
        fxshard.mark_sharding(tensor, mesh, (None, mesh.mesh_dim_names, None, None))
    with fast_links():
        fxshard.export(model, (tokens[0], ours), out=tmp_path / "out")
    decode, memory = fxshard.load_exported(tmp_path / "out", device="cpu"), local(ours.layers[0].keys)
    for token in tokens:
        with torch.no_grad():
            result, expected = decode(token, cache=ours), model(token, eager)
        assert_same(result.logits, expected.logits)
    assert list(result) == list(expected) and result[list(result)[1]] is ours
    assert local(ours.layers[0].keys).data_ptr() == memory.data_ptr()
    assert_same(*([layer.keys, layer.values] for layer in (ours.layers[0], eager.layers[0])))

    signature = {argument.name: argument for argument in decode.signature}
    keys, weight = signature["cache.layers[0].keys"], signature["model.model.layers.0.mlp.up_proj.weight"]
    assert (keys.rank, keys.local_shape, keys.is_written, keys.is_stored) == (
        dist.get_rank(),
        memory.shape,
        True,
        False,
    )
    assert "9@x" in keys.layout and weight.is_stored and not weight.is_written and "@" in weight.layout
    assert len(decode.program.graph_signature.user_inputs) == len(signature)


@pytest.mark.ranks(2)
def test_arguments_in_any_layout_and_results_that_alias_them(mesh, tmp_path):
    def program(a, b, scale):
        a[1:] += b[:-1] * scale + torch.tensor([1.0, 2.0, 3.0, 4.0])
        fresh = a.sum(0)
        return a[2], [fresh, fresh[1:]], {"none": None, 3: "text"}

    x, y = torch.randn(6, 4), torch.randn(6, 4)
    fxshard.export(program, (split(x, mesh), split(y, mesh), 2), out=tmp_path / "out")
    exported = fxshard.load_exported(tmp_path / "out", device="cpu")
    for place in (lambda t: split(t, mesh), lambda t: split(t, mesh, 1), torch.clone):
        ours, eager = place(x), x.clone()
        results = [exported(ours, place(y), 2), program(eager, y, 2)]
        for row, (fresh, _), constants in results:
            row.mul_(2), fresh.zero_()
            assert constants == {"none": None, 3: "text"}
        assert_same([ours, results[0][:2]], [eager, results[1][:2]])
    for arguments, message in [
        ((x, y, 3), "scale is 3, but was 2"),
        ((x[1:], y, 2), r"a is torch.float32\[5, 4\], but was"),
        ((x, x, 2), "a and b share memory"),
        ((x.T.contiguous().T, y, 2), "a has the strides"),
    ]:
        with pytest.raises(ValueError, match=message):
            exported(*arguments)


@pytest.mark.ranks(2)
def test_a_large_plain_tensor_that_is_updated_ends_up_sharded(mesh, tmp_path):
    t = torch.zeros(1024, 512)
    fxshard.export(add_one, (t,), out=tmp_path / "out", mesh=mesh)
    exported = fxshard.load_exported(tmp_path / "out", device="cpu")
    exported(t), exported(t)
    with profiled() as events:
        exported(t)
    assert local(t).numel() == t.numel() // 2 and (t == 3).all() and not collectives_in(events)


def test_a_function_may_change_its_own_keywords(tmp_path):
    fxshard.export(lambda **given: given.pop("a") + 1, (), {"a": torch.zeros(4)}, out=tmp_path / "out", mesh={"x": 1})
    assert fxshard.load_exported(tmp_path / "out")(a=torch.ones(4)).tolist() == [2.0] * 4


def test_what_cannot_be_exported_is_refused(tmp_path):
    x, kept = torch.zeros(4), []
    for function, args, message in [
        (lambda a: a + 1 if a.sum() > 0 else a, (x,), "must be one graph"),
        (lambda a: a.nonzero(), (x,), "must be one graph"),
        (lambda a: kept.append(1) or a + 1, (x,), "changes the Python object .*kept"),
        (lambda a, b: a + b, (x, x), "a and b are one tensor"),
        (lambda a, b: a.add_(b[0]), (x, x[1:]), "a shares the memory"),
        (torch.nn.Linear(4, 4, device="meta"), (x.to("meta"),), "materialize"),
    ]:
        with pytest.raises(ValueError, match=message):
            fxshard.export(function, args, out=tmp_path / "out", mesh={"x": 2})
    assert not kept and not x.any() and not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
def test_a_failure_on_one_rank_is_reported_on_all_and_keeps_the_earlier_export(mesh, tmp_path):
    t, out = split(torch.zeros(4), mesh), tmp_path / "out"
    fxshard.export(add_one, (t,), out=out)
    full = mock.patch.object(Path, "write_bytes", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full if dist.get_rank() else contextlib.nullcontext(), pytest.raises(fxshard.ShardingError, match="No space"):
        fxshard.export(lambda t: t.add_(5), (t,), out=out)
    assert fxshard.load_exported(out, device="cpu")(t).tolist() == [1.0] * 4 and list(tmp_path.iterdir()) == [out]

    on_first_rank(shutil.copy, out / "rank-00000.pt2", out / "rank-00001.pt2")
    with pytest.raises(fxshard.ShardingError, match=r"rank-00001\.pt2 .* another rank or plan"):
        fxshard.load_exported(out, device="cpu")
    on_first_rank((out / "rank-00001.pt2").write_bytes, b"PK")
    with pytest.raises(fxshard.ShardingError, match=r"rank-00001\.pt2 is missing or damaged"):
        fxshard.load_exported(out, device="cpu")
