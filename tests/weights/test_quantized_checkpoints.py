"""Quantized models are loaded, planned and saved as their libraries do it in one process."""

import json
import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fxshard
from fxshard._torch.subclasses import is_made_of_parts, with_parts
from fxshard.plan.plan import contents_of
from fxshard.weights import shard_checkpoint
from tests.integrations.test_quantized import bitsandbytes, nf4, quantized_tensors, share, with_weight
from tests.support import assert_identical, assert_same, compiled, fast_links, local, on_first_rank

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 1}


def quantization(name):
    if name == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig())
    bitsandbytes()
    if name == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    nested = {"bnb_4bit_use_double_quant": name == "nf4"}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=name, **nested)


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **SIZES))


def pretrained(folder, **settings):
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": "cpu"}, **settings).train()


def on_meta(folder, dtype=torch.float32):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder), dtype=dtype
        )


def values(model):
    return {name: tensor for name, tensor in with_parts(model.named_parameters()) if not is_made_of_parts(tensor)}


def assert_same_bits(model, reference):
    assert_identical(values(model), values(reference))


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["nf4", "fp4", "int8", "torchao"])
def test_a_checkpoint_is_quantized_as_it_loads_and_saved_for_its_library(mesh, name, tmp_path):
    on_first_rank(llama().save_pretrained, tmp_path / "full")
    expected = pretrained(tmp_path / "full", quantization_config=quantization(name), dtype=torch.bfloat16)
    model = fxshard.quantize_on_meta(on_meta(tmp_path / "full", torch.bfloat16), quantization(name))
    fxshard.materialize(model, tmp_path / "full", mesh=mesh)
    assert_same_bits(model, expected)
    assert share(quantized_tensors(model)) < 1.25 / mesh.size()
    assert model.num_parameters() == expected.num_parameters() == llama().num_parameters()
    model.save_pretrained(tmp_path / "saved")
    torch.distributed.barrier()
    assert_same_bits(pretrained(tmp_path / "saved"), expected)
    again = fxshard.materialize(on_meta(tmp_path / "saved", torch.bfloat16), tmp_path / "saved", mesh=mesh)
    assert_same_bits(again, expected)


@pytest.mark.ranks(slow=[2])
@pytest.mark.parametrize("name", ["nf4", "int8", "torchao"])
def test_a_quantized_checkpoint_is_sharded_ahead_by_a_plan_from_the_meta_device(mesh, name, tmp_path):
    on_first_rank(llama().save_pretrained, tmp_path / "full")
    expected, ids = pretrained(tmp_path / "full", quantization_config=quantization(name)), torch.randint(64, (2, 8))
    on_first_rank(expected.save_pretrained, tmp_path / "saved")
    with torch.no_grad(), fast_links():
        config = transformers.AutoConfig.from_pretrained(tmp_path / "saved")
        empty = fxshard.quantize_on_meta(on_meta(tmp_path / "saved"), config.quantization_config)
        plan = fxshard.make_plan(empty, (ids,), {"use_cache": False}, mesh=mesh, fuse=False)
        on_first_rank(shard_checkpoint, str(tmp_path / "saved"), contents_of(plan), tmp_path / "ranks", False)
        model = fxshard.materialize(on_meta(tmp_path / "ranks"), tmp_path / "ranks", mesh=mesh, plan=plan)
        assert_same_bits(model, expected)
        held = [local(tensor).data_ptr() for tensor in quantized_tensors(model)]
        assert_same(compiled(model, mesh, plan=plan)(ids, use_cache=False).logits, expected(ids).logits)
    assert held == [local(tensor).data_ptr() for tensor in quantized_tensors(model)]
    assert share(quantized_tensors(model)) < 0.6
    stored = contents_of(plan).stored
    assert all(stored[key].dtype == tensor.dtype for key, tensor in values(expected).items() if key in stored)


@pytest.mark.ranks(2)
def test_a_subclass_loads_from_a_pickle_and_from_unquantized_values(mesh, tmp_path):
    source = torch.nn.Linear(64, 256)
    on_first_rank(torch.save, source.state_dict(), tmp_path / "full.pt")
    on_first_rank(torch.save, with_weight(source, nf4).state_dict(), tmp_path / "nf4.pt")
    for file in ("full.pt", "nf4.pt"):
        model = fxshard.materialize(
            with_weight(torch.nn.Linear(64, 256, device="meta"), nf4), tmp_path / file, mesh=mesh
        )
        assert_same_bits(model, source)
        assert_same(model(x := torch.randn(2, 64)), source(x))
        assert share(quantized_tensors(model)) < 0.55


def test_another_quantization_than_the_checkpoints_is_refused(tmp_path):
    llama().save_pretrained(tmp_path / "full")
    pretrained(tmp_path / "full", quantization_config=quantization("nf4")).save_pretrained(tmp_path / "nf4")
    flat = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    for config, text in ((quantization("fp4"), "is not fp4"), (flat, r"needs .*absmax as torch\.float32")):
        with pytest.raises(fxshard.ShardingError, match=text):
            fxshard.materialize(fxshard.quantize_on_meta(on_meta(tmp_path / "full"), config), tmp_path / "nf4")
    with pytest.raises(fxshard.ShardingError, match="Name a checkpoint"):
        fxshard.materialize(on_meta(tmp_path / "nf4"))
    with pytest.raises(fxshard.ShardingError, match="Use this model's checkpoint"):
        fxshard.materialize(on_meta(tmp_path / "full"), tmp_path / "nf4")


@pytest.mark.ranks(3)
def test_float8_with_scales_for_blocks_is_scaled_as_it_loads(mesh, tmp_path):
    source = llama()
    state, config = dict(source.state_dict()), source.config.to_dict()
    for name in [name for name in state if name.endswith("proj.weight")]:
        rows, columns = state[name].shape
        scales = state[f"{name}_scale_inv"] = torch.rand(-(-rows // 128), -(-columns // 128))
        codes = state[name] = (state[name] * 1000).to(torch.float8_e4m3fn)
        factors = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        source.get_parameter(name).data = codes.float() * factors
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    on_first_rank(save_file, state, tmp_path / "model.safetensors")
    on_first_rank((tmp_path / "config.json").write_text, json.dumps(config))
    model = fxshard.materialize(on_meta(tmp_path), tmp_path, mesh=mesh)
    assert_same_bits(model, source)
    assert share(list(model.parameters())) < 0.4 and not hasattr(model.config, "quantization_config")
