"""Loading never drops a value: each tensor arrives, is refused by name, or is named in a warning."""

import contextlib
import logging
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import fxshard
from tests.models import small_llama
from tests.support import assert_identical, on_first_rank
from tests.weights.test_loading import Exploit, cut_short, everything, mlp, on_meta, share_held


@contextlib.contextmanager
def warnings():
    """Gives a list that holds, afterwards, what the first rank has warned of."""
    texts = []
    with mock.patch.object(logging.getLogger("fxshard"), "warning", lambda text, *args: texts.append(text % args)):
        yield texts


def load(build, *checkpoint):
    return fxshard.materialize(on_meta(build), *checkpoint, device="cpu")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["folder", "index", "legacy", "nested"])
def test_files_of_torch_save_load(mesh, tmp_path, kind):
    eager, name = mlp(), tmp_path
    state = eager.state_dict()

    def save():
        if kind == "index":
            files = {key: f"part-{key[0]}.bin" for key in state}
            for file in set(files.values()):
                torch.save({key: state[key] for key in state if files[key] == file}, tmp_path / file)
            (tmp_path / "pytorch_model.bin.index.json").write_text(str({"weight_map": files}).replace("'", '"'))
        elif kind == "nested":
            torch.save({"model": state, "epoch": 3}, tmp_path / "last.pt")
        else:
            torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=kind != "legacy")

    on_first_rank(save)
    with warnings() as texts:
        model = load(mlp, tmp_path / "last.pt" if kind == "nested" else name)
    assert_identical(everything(model), everything(eager))
    assert share_held(model) < 0.7 and not texts


def test_a_bad_pickle_is_refused_and_runs_nothing(tmp_path):
    torch.save({"0.weight": Exploit(tmp_path / "ran")}, tmp_path / "code.bin")
    torch.save(mlp().state_dict(), tmp_path / "short.bin")
    cut_short(tmp_path / "short.bin", 100)
    for name, message in (("code.bin", "may run code"), ("short.bin", "damaged")):
        with pytest.raises(fxshard.ShardingError, match=f"{name}.*{message}"):
            load(mlp, tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.ranks(2)
def test_two_stored_copies_of_a_tied_weight_must_be_equal(mesh, tmp_path):
    def build():
        return small_llama(layers=1)

    eager = build()
    state = {name: tensor.clone() for name, tensor in eager.state_dict().items()}
    on_first_rank(save_file, state, tmp_path / "equal.safetensors")
    assert_identical(everything(load(build, tmp_path / "equal.safetensors")), everything(eager))
    state["lm_head.weight"][-1, -1] += 1  # Only the last rank holds this element.
    on_first_rank(save_file, state, tmp_path / "other.safetensors")
    with pytest.raises(fxshard.ShardingError, match=r"lm_head\.weight differs from model\.embed_tokens\.weight"):
        load(build, tmp_path / "other.safetensors")


def test_float8_loads_only_if_no_scale_is_left_behind(tmp_path):
    state = mlp().state_dict()
    state["2.weight"] = state["2.weight"].to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "a.safetensors")
    assert_identical(load(mlp, tmp_path / "a.safetensors")[2].weight, state["2.weight"].float())
    for scale in ("2.weight_scale_inv", "2.s", "scales.2"):
        save_file(state | {scale: torch.ones(1)}, tmp_path / "a.safetensors")
        with pytest.raises(fxshard.ShardingError, match=rf"2\.weight is torch\.float8_e4m3fn.*{scale}"):
            load(mlp, tmp_path / "a.safetensors")


def test_of_several_models_none_is_guessed_and_the_rest_is_named(tmp_path):
    def save(*prefixes):
        models = {prefix: mlp() for prefix in prefixes}
        state = {f"{p}.{name}": tensor for p, model in models.items() for name, tensor in model.state_dict().items()}
        save_file(state | {"optimizer.state.0.weight.exp_avg": torch.ones(1)}, tmp_path / "a.safetensors")
        return models

    save("teacher.model", "student")
    with pytest.raises(fxshard.ShardingError, match=r"teacher\.model.*student|student.*teacher\.model"):
        load(mlp, tmp_path)
    models = save("model", "ema.module")
    with warnings() as texts:
        assert_identical(everything(load(mlp, tmp_path)), everything(models["model"]))
    assert len(texts) == 1 and "no use for ema.module.0.bias, " in texts[0] and texts[0].endswith("and 5 more.")


@pytest.mark.ranks(2)
def test_a_new_head_is_initialised_but_a_missing_part_of_the_body_is_an_error(mesh, tmp_path):
    source = small_llama(layers=1)
    on_first_rank(source.save_pretrained, tmp_path)
    with warnings() as texts:
        model = load(lambda: transformers.LlamaForSequenceClassification(source.config), tmp_path)
    assert_identical(everything(model.model), everything(source.model))
    assert 0.01 < model.score.weight.std() < 0.03
    assert torch.distributed.get_rank() or "lacks score.weight. These are newly initialised" in texts[0]
    with pytest.raises(fxshard.ShardingError, match=r"has no tensor model\.layers\.1\."):
        load(lambda: small_llama(layers=2), tmp_path)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.widen = nn.Linear(8, 2), nn.Linear(2, 8)


class ByInit(Pair):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.widen.weight)


class ByData(Pair):
    def __init__(self):
        super().__init__()
        self.widen.weight.data.zero_()


class ByReplacing(Pair):
    def __init__(self):
        super().__init__()
        self.widen.weight = nn.Parameter(torch.zeros(8, 2))


class ByLoop(Pair):
    def __init__(self):
        super().__init__()
        self.start()

    def start(self):
        for layer in self.children():
            layer.weight.data.normal_()


class ByMethod(Pair):
    def __init__(self):
        super().__init__()
        self.init_weights()

    def init_weights(self):
        nn.init.zeros_(self.widen.weight)
        self.widen.bias.data.zero_()


@pytest.mark.parametrize("build", [ByInit, ByData, ByReplacing, ByLoop])
def test_what_a_constructor_writes_is_refused_by_name_unless_a_checkpoint_has_it(tmp_path, build):
    with pytest.raises(fxshard.ShardingError, match=r"0\.widen\.weight got values in an __init__") as refusal:
        load(lambda: nn.Sequential(build()))
    assert "bias" not in str(refusal.value) and ("narrow" in str(refusal.value)) == (build is ByLoop)
    save_file((eager := build()).state_dict(), tmp_path / "a.safetensors")
    assert_identical(everything(load(build, tmp_path)), everything(eager))


def test_a_method_that_initialises_is_run_again_and_a_write_from_outside_is_named():
    with warnings() as texts:
        model = load(ByMethod)
        assert not texts and not model.widen.weight.any() and not model.widen.bias.any()
        model = on_meta(Pair)
        nn.init.zeros_(model.narrow.bias)
        fxshard.materialize(model, device="cpu")
    assert "written to narrow.bias on the meta device is lost" in texts[0]
