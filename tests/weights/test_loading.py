"""`materialize`, `fxshard shard` and `fxshard merge`."""

import copy
import errno
import json
import os
import pickle
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import fxshard
from fxshard.cli import main
from fxshard.weights.finding import locate, open_checkpoint
from fxshard.weights.tensor_files import TensorWriter
from tests.conftest import POOL
from tests.models import small_gpt2, small_llama
from tests.support import LiveBytes, assert_identical, assert_same, compiled, fast_links, local, on_first_rank, split

IDS = torch.arange(12).view(2, 6) * 7


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.BatchNorm1d(12), torch.nn.Linear(12, 9)).eval()


def share_held(model):
    return sum(local(p).untyped_storage().nbytes() for p in model.parameters()) / sum(
        p.nbytes for p in model.parameters()
    )


def everything(model):
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers())}


def split_plan(model, path, ranks=2, **shardings):
    shardings = {f"{name.lstrip('_')}.weight": spec for name, spec in shardings.items()}
    fxshard.make_plan(model, (torch.zeros(2, 6),), mesh={"x": ranks}, shardings=shardings).save(path)
    return path


def run(*arguments):
    main([*map(str, arguments), "--quiet"])


@pytest.mark.core
@pytest.mark.ranks(2, slow=[(2, 2)])
def test_a_folder_loads_in_shards_and_the_first_call_moves_them(mesh, tmp_path):
    eager, model = small_llama(layers=1), on_meta(small_llama, layers=1)
    on_first_rank(eager.save_pretrained, tmp_path, max_shard_size="40KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (model, eager)]
    with LiveBytes() as live:
        assert fxshard.materialize(model, tmp_path, device="cpu") is model
    assert share_held(model) < 1.1 / mesh.size() and model.lm_head.weight is model.model.embed_tokens.weight
    assert live.peak < 1.2 / mesh.size() * sum(p.nbytes for p in eager.parameters()) + 20_000
    assert_identical(everything(model), everything(eager))

    with fast_links():
        for each, optimizer in zip((compiled(model, mesh), eager), optimizers, strict=True):
            for _ in range(2):
                optimizer.zero_grad()
                each(input_ids=IDS, labels=IDS.clone(), use_cache=False).loss.backward()
                optimizer.step()
    assert_same(everything(model), everything(eager))
    plan = fxshard.last_plan()
    for name, parameter in model.named_parameters():
        assert local(parameter).shape == plan.sharder(name).local_shape(dist.get_rank())
    assert local(model.model.layers[0].mlp.down_proj.weight).shape[1] < 100


@pytest.mark.ranks(2)
def test_large_weights_stay_split_unless_a_limit_allows_more(mesh):
    x = torch.randn(8192, 512)
    for options, share in (({}, 0.5), ({"memory_limit": "1GiB"}, 1.0)):
        model = fxshard.materialize(on_meta(torch.nn.Linear, 512, 1024, bias=False), device="cpu")
        with torch.no_grad():
            assert_same(compiled(model, mesh, **options)(split(x, mesh)), x @ model.weight.full_tensor().T)
        assert share_held(model) == share


def test_a_file_is_read_in_slabs(tmp_path):
    save_file(state := {"rows": torch.randn(300, 7), "scalar": torch.tensor(2.0)}, tmp_path / "a.safetensors")
    with mock.patch("fxshard.weights.source._SLAB_BYTES", 1000):
        source = open_checkpoint(tmp_path).tensors["rows"]
        rows = tuple((start, start + 1) for start in range(0, 300, 2))
        assert source.read((rows, ((0, 1), (2, 3), (5, 7)))).equal(state["rows"][::2, [0, 2, 5, 6]])
        run("merge", tmp_path / "a.safetensors", "--out", tmp_path / "out")
    assert_identical(load_file(tmp_path / "out" / "model.safetensors"), state)


def small_mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=11, vocab_size=90, **sizes)
    return transformers.MixtralForCausalLM(config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["no head", "stacked experts", "other dtype", "distributed", "hub"])
def test_kinds_of_checkpoint(mesh, tmp_path, kind):
    build = small_mixtral if kind == "stacked experts" else small_gpt2
    eager, model, name = build(), on_meta(build), tmp_path
    if kind == "distributed":
        saved = fxshard.materialize(on_meta(build), device="cpu")
        saved.load_state_dict(eager.state_dict())
        dcp.save({"model": saved.state_dict(), "ema": build().state_dict(), "step": 3}, checkpoint_id=tmp_path)
    elif kind == "other dtype":
        on_first_rank(eager.bfloat16().save_pretrained, tmp_path)
        name, _ = tmp_path / "model.safetensors", eager.float()
    else:
        on_first_rank((eager.transformer if kind == "no head" else eager).save_pretrained, tmp_path)
    if kind == "stacked experts":
        assert any(".experts.10.w1." in key for key in load_file(tmp_path / "model.safetensors"))
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as download:
        fxshard.materialize(model, "someone/something" if kind == "hub" else name, device="cpu")
    assert download.call_count == (kind == "hub") and share_held(model) < 0.6
    assert_identical(everything(model), everything(eager))


def torch_layers():
    nn = torch.nn
    return nn.Sequential(
        nn.TransformerEncoderLayer(12, 2, 24),
        nn.Embedding(9, 8, 2),
        nn.Conv2d(3, 6, 3),
        nn.BatchNorm2d(6),
        nn.LSTM(4, 6),
    )


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["llama", "layers"])
def test_initialisation_gives_what_the_constructor_does_on_any_ranks(mesh, name):
    build = small_llama if name == "llama" else torch_layers
    torch.manual_seed(0)
    eager, model = build(), on_meta(build)
    torch.manual_seed(dist.get_rank())
    fxshard.materialize(model, device="cpu")
    assert_identical(everything(model), everything(eager))
    assert share_held(model) < 1.4 / mesh.size()


def test_a_models_own_scheme_gives_the_same_in_one_process_and_on_ranks():
    torch.manual_seed(0)
    alone = fxshard.materialize(on_meta(small_gpt2), device="cpu")
    mlp = alone.transformer.h[0].mlp
    assert [mlp.c_fc.weight.std().item(), mlp.c_proj.weight.std().item()] == pytest.approx([0.02, 0.01], rel=0.05)
    expected = {name: tensor.tolist() for name, tensor in everything(alone).items()}
    POOL.run((3,), __name__, "initialise_gpt2", {"expected": expected})


def initialise_gpt2(expected):
    model = fxshard.materialize(on_meta(small_gpt2), device="cpu")
    assert {name: tensor.tolist() for name, tensor in everything(model).items()} == expected
    assert share_held(model) < 0.4


@pytest.mark.ranks(2)
def test_what_nothing_initialises_is_refused(mesh):
    model = on_meta(mlp)
    model[2].register_buffer("table", torch.arange(4, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"2\.table has no values.*device='cpu'"):
        fxshard.materialize(model, device="cpu")
    assert all(tensor.is_meta for tensor in everything(model).values())
    model[2].table = torch.arange(4)
    assert fxshard.materialize(model, device="cpu")[2].table.tolist() == [0, 1, 2, 3]


@pytest.mark.ranks(3)
def test_shards_load_as_planned_and_merge_exactly(mesh, tmp_path):
    eager, model, rank = small_gpt2(layers=1).eval(), on_meta(small_gpt2, layers=1).eval(), dist.get_rank()
    inputs = {"input_ids": IDS[:1], "use_cache": False}
    with fast_links(), torch.no_grad():
        compiled(planned := copy.deepcopy(eager), mesh)(**inputs)

    def convert():
        fxshard.last_plan().save(tmp_path / "plan.json")
        eager.transformer.save_pretrained(tmp_path / "whole")
        run("shard", tmp_path / "whole", "--plan", tmp_path / "plan.json", "--out", tmp_path / "shards")
        run("merge", tmp_path / "shards", "--out", tmp_path / "merged")

    on_first_rank(convert)
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in ("merged", "whole")))
    assert_identical(
        transformers.GPT2Model.from_pretrained(tmp_path / "merged").state_dict(), eager.transformer.state_dict()
    )

    # A rank needs no file but its own.
    others = shutil.ignore_patterns(*(f"rank-0000{other}*" for other in range(3) if other != rank))
    own = shutil.copytree(tmp_path / "shards", tmp_path / str(rank), ignore=others)
    fxshard.materialize(model, own, device="cpu")
    assert_identical([local(p) for p in model.parameters()], [local(p) for p in planned.parameters()])
    memory = [local(p).data_ptr() for p in model.parameters()]
    with (
        torch.no_grad(),
        mock.patch("fxshard.planner.planning.MemoryConstrainedSearch", side_effect=AssertionError),
        fast_links(),
    ):
        assert_same(compiled(model, mesh, plan=tmp_path / "plan.json")(**inputs).logits, eager(**inputs).logits)
    assert memory == [local(p).data_ptr() for p in model.parameters()] and share_held(model) < 0.5


class Exploit:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def cut_short(path, nbytes=10):
    path.write_bytes(path.read_bytes()[:-nbytes])


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def damage(kind, folder):
    """Writes a checkpoint of `mlp` to `folder / "in"`."""
    state, whole, target = mlp().state_dict(), folder / "whole.safetensors", folder / "in"
    save_file(state, whole)

    def shard(out, ranks=2, spec=("x", None)):
        run("shard", whole, "--plan", split_plan(mlp(), folder / "plan", ranks, _0=spec), "--out", out)

    if kind.startswith("shards"):
        shard(target, 3 if kind == "shards for three" else 2)
    elif kind.startswith("dcp"):
        dcp.save(state, checkpoint_id=target, no_dist=True)
    else:
        target.mkdir()
        changes = {"misshapen": {"2.weight": torch.zeros(12, 9)}, "integer": {"2.weight": torch.zeros(9, 12).char()}}
        state = {name: tensor for name, tensor in state.items() if kind != "missing" or name != "2.weight"}
        save_file(state | changes.get(kind, {}), target / "a.safetensors")
    match kind:
        case "truncated":
            cut_short(target / "a.safetensors")
        case "index outside" | "index absolute":
            files = dict.fromkeys(state, "../whole.safetensors" if kind == "index outside" else str(whole))
            (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        case "shards truncated":
            cut_short(target / "rank-00001.safetensors")
        case "shards mixed" | "shards stale":
            shard(folder / "other", spec=(None, "x") if kind == "shards mixed" else ("x", None))
            shutil.copy(folder / "other" / "rank-00001.safetensors", target)
        case "shards of a newer version":
            edit_json(target / "fxshard.json", version=2)
        case "shards unfinished":
            (target / "fxshard.json").unlink()
        case "dcp with code":
            (target / ".metadata").write_bytes(pickle.dumps(Exploit(folder / "ran")))
        case "dcp truncated":
            cut_short(target / "__0_0.distcp")
        case "dcp outside":
            index = pickle.loads((target / ".metadata").read_bytes())
            for place in index.storage_data.values():
                place.relative_path = "../in/__0_0.distcp"
            (target / ".metadata").write_bytes(pickle.dumps(index))


DAMAGE = {
    "missing": r"in has no tensor 2\.weight",
    "misshapen": r"a\.safetensors: 2\.weight has shape \[12, 9\], but the model needs \[9, 12\]",
    "integer": r"a\.safetensors: 2\.weight is torch\.int8",
    "truncated": r"a\.safetensors: it is cut short, in the tensor 2\.weight",
    "index outside": r"index\.json: 0\.weight is said to be in '\.\./whole\.safetensors', outside its folder",
    "index absolute": "outside its folder",
    "shards for three": r"fxshard\.json: 0\.weight was sharded for another plan, on the mesh x=3",
    "shards truncated": r"rank-00001\.safetensors: it is cut short, in the tensor \d\.",
    "shards mixed": r"rank-00001\.safetensors: 0\.weight is .*\[12, 3\], but .*\[6, 6\].*another plan",
    "shards stale": r"rank-00001\.safetensors: .* written for another rank, plan or checkpoint",
    "shards of a newer version": r"fxshard\.json has version 2",
    "shards unfinished": "not complete",
    "dcp with code": r"\.metadata is not the index of a distributed checkpoint: it would call posix\.mkdir",
    "dcp truncated": r"__0_0\.distcp is missing or cut short, and should hold a part of \d\.",
    "dcp outside": "outside its folder",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_checkpoint_is_refused_on_every_rank_and_changes_nothing(mesh, tmp_path, kind):
    on_first_rank(damage, kind, tmp_path)
    model = on_meta(mlp)
    with pytest.raises(fxshard.ShardingError, match=DAMAGE[kind]):
        fxshard.materialize(model, tmp_path / "in", device="cpu")
    assert all(tensor.is_meta for tensor in everything(model).values()) and not (tmp_path / "ran").exists()


@pytest.mark.ranks(2)
def test_a_plan_fixes_the_layouts_and_must_be_that_of_the_shards(mesh, tmp_path):
    on_first_rank(damage, "shards", tmp_path)
    on_first_rank(split_plan, mlp(), tmp_path / "other", _0=(None, "x"))
    model = fxshard.materialize(on_meta(mlp), tmp_path / "whole.safetensors", plan=tmp_path / "other", device="cpu")
    assert local(model[0].weight).shape == (12, 3)
    with pytest.raises(ValueError, match=r"safetensors: 0\.weight was sharded for another plan, as f32\[12@x, 6\]"):
        fxshard.materialize(on_meta(mlp), tmp_path / "in", plan=tmp_path / "other", device="cpu")


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("command", ["shard", "merge"])
def test_a_failed_write_leaves_nothing_and_harms_nothing(tmp_path, fault, command):
    damage("shards", tmp_path)
    arguments = {
        "shard": (tmp_path / "whole.safetensors", "--plan", tmp_path / "plan", "--out", tmp_path / "in"),
        "merge": (tmp_path / "in", "--out", tmp_path / "merged"),
    }[command]
    before = contents(tmp_path)
    with mock.patch.object(TensorWriter, "write", side_effect=[None, None, fault]), pytest.raises(SystemExit) as why:
        run(command, *arguments)
    assert contents(tmp_path) == before
    assert "No space left on device" in why.value.code if isinstance(fault, OSError) else why.value.code == 130
    run(command, *arguments)
    assert contents(tmp_path) != before and not list(tmp_path.glob(".*"))


def test_the_commands_show_progress_and_replace_no_foreign_file(tmp_path, capsys):
    damage("shards", tmp_path)
    main(["merge", str(tmp_path / "in"), "--out", str(tmp_path / "merged")])
    assert "merging: 100%" in capsys.readouterr().err
    (tmp_path / "in" / "notes.md").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=r"already holds notes\.md"):
        run("shard", tmp_path / "merged", "--plan", tmp_path / "plan", "--out", tmp_path / "in")
    with pytest.raises(SystemExit, match=r"already holds model\.safetensors"):
        run("merge", tmp_path / "in", "--out", tmp_path / "merged")
    with pytest.raises(SystemExit, match="does not exist"):
        run("merge", tmp_path / "nothing", "--out", tmp_path / "new")
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_weights_shard_and_merge_exactly(tmp_path, name):
    settings = ("--mesh", 3, "--hardware", "cpu", "--batch", 1, "--sequence", 64)
    run("plan", name, *settings, "--save", tmp_path / "plan")
    run("shard", name, "--plan", tmp_path / "plan", "--out", tmp_path / "shards")
    run("merge", tmp_path / "shards", "--out", tmp_path / "merged")
    original = locate(name) / "model.safetensors"
    assert_identical(load_file(tmp_path / "merged" / "model.safetensors"), load_file(original))
    assert (tmp_path / "shards" / "rank-00002.safetensors").stat().st_size < 0.45 * original.stat().st_size
    POOL.run((3,), __name__, "load_pretrained", {"mesh": (3,), "name": name, "shards": tmp_path / "shards"})


def load_pretrained(mesh, name, shards):
    eager = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for checkpoint in (name, shards):
        model = on_meta(transformers.AutoModelForCausalLM.from_config, eager.config, dtype=torch.float32)
        assert_identical(everything(fxshard.materialize(model, checkpoint, device="cpu")), everything(eager))
        assert share_held(model) < 0.4
