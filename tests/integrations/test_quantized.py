"""Quantized weights and optimizer state, of torchao, of bitsandbytes and of no library."""

import dataclasses
import io
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import fxshard
from fxshard._torch.subclasses import inner_tensors, is_made_of_parts, parts_of, with_parts
from tests.support import (
    assert_identical,
    assert_same,
    compiled,
    last_graph_plan,
    local,
    slow_arithmetic,
    split,
)


def bitsandbytes():
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):  # Importing it would look for kernels on the hub.
        return pytest.importorskip("bitsandbytes")


class Codes(torch.Tensor):
    """Bytes with a scale for each row. The scales may be such a tensor too."""

    @staticmethod
    def __new__(cls, codes, scales):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype, device=codes.device)

    def __init__(self, codes, scales):
        self.codes, self.scales = codes, scales

    @staticmethod
    def of(weight, is_nested=False):
        scales = weight.abs().amax(1, keepdim=True) / 127
        return Codes((weight / scales).round().to(torch.int8), Codes.of(scales) if is_nested else scales)

    def __repr__(self):
        return f"Codes({list(self.shape)})"

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Codes(inner["codes"], inner["scales"])

    def unpacked(self):
        return self.codes * (self.scales.unpacked() if isinstance(self.scales, Codes) else self.scales)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return F.linear(args[0], args[1].unpacked(), *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return func(*(arg.unpacked() if isinstance(arg, Codes) else arg for arg in args), **(kwargs or {}))
        return return_and_correct_aliasing(func, args, kwargs or {}, cls(func(args[0].codes), func(args[0].scales)))


def with_torchao(linear, name, *args, **settings):
    import torchao.quantization as library

    library.quantize_(linear, getattr(library, name)(*args, **settings))
    return linear


def with_weight(linear, convert):
    linear.weight = nn.Parameter(convert(linear.weight.detach()), requires_grad=False)
    return linear


def nf4(weight):
    from torchao.quantization import to_nf4

    return to_nf4(weight, 64, 16)


def int4_groups(linear):
    from torchao.quantization import PerGroup

    return with_torchao(linear, "IntxWeightOnlyConfig", torch.int4, PerGroup(32))


def int4_packed(linear):
    from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor

    return with_weight(linear, lambda weight: Int4OpaqueTensor.from_hp(weight, [1, 32]))


def with_bitsandbytes(linear, name, **settings):
    layer = getattr(bitsandbytes().nn, name)(linear.in_features, linear.out_features, **settings)
    layer.load_state_dict(linear.state_dict())
    return layer.to("cpu")


FORMATS = {
    "nested subclass": lambda linear: with_weight(linear, lambda weight: Codes.of(weight, is_nested=True)),
    "torchao nf4": lambda linear: with_weight(linear, nf4),
    "bitsandbytes nf4": lambda linear: with_bitsandbytes(linear, "LinearNF4"),
    "torchao int8": lambda linear: with_torchao(linear, "Int8WeightOnlyConfig"),
    "torchao int4": int4_groups,
    "torchao float8": lambda linear: with_torchao(linear, "Float8WeightOnlyConfig"),
    "bitsandbytes fp4": lambda linear: with_bitsandbytes(linear, "LinearFP4", compress_statistics=False),
    "bitsandbytes int8": lambda linear: with_bitsandbytes(linear, "Linear8bitLt", has_fp16_weights=False, threshold=2),
}
FOR_INFERENCE = {
    "torchao packed int4": int4_packed,
    "torchao int8 activations": lambda linear: with_torchao(linear, "Int8DynamicActivationInt8WeightConfig"),
}


class Adapted(nn.Module):
    def __init__(self, quantize, inputs, outputs):
        super().__init__()
        self.base = quantize(nn.Linear(inputs, outputs)).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted(name, blocks=1):
    torch.manual_seed(0)
    quantize = (FORMATS | FOR_INFERENCE)[name]
    layers = [(Adapted(quantize, 192, 448), nn.GELU(), Adapted(quantize, 448, 192)) for _ in range(blocks)]
    return nn.Sequential(*(layer for block in layers for layer in block))


def quantized_tensors(model):
    weights = [(name, weight) for name, weight in model.named_parameters() if parts_of(weight)]
    return [tensor for _, tensor in with_parts(weights) if not is_made_of_parts(tensor)]


def share(tensors):
    return sum(local(tensor).nbytes for tensor in tensors) / sum(tensor.nbytes for tensor in tensors)


def step(model, x):
    (result := model(x)).square().mean().backward()
    return result, x.grad, [weight.grad for weight in model.parameters() if weight.requires_grad]


def assert_split(model, mesh):
    plan = last_graph_plan()
    assert share(quantized_tensors(model)) <= 1.3 / mesh.size()
    assert plan.rank_flops <= 1.3 * plan.flops / mesh.size()
    assert not fxshard.last_plan().fallbacks


@pytest.mark.ranks(2, slow=[3, (2, 2)])
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FORMATS)
def test_adapters_train_over_quantized_weights(mesh, name):
    model, reference, x = adapted(name), adapted(name), torch.randn(2, 6, 192)
    with slow_arithmetic():
        run = compiled(model, mesh)
        for _ in range(2):
            assert_same(step(run, x.clone().requires_grad_()), step(reference, x.clone().requires_grad_()))
    assert_split(model, mesh)
    assert_same(model(x), reference(x))  # Uncompiled.
    saved, expected = fxshard.full_state_dict(model), reference.state_dict()
    assert list(map(type, saved.values())) == list(map(type, expected.values()))
    for key in (key for key in expected if ".base." in key):
        assert_identical(inner_tensors(saved[key]) or saved[key], inner_tensors(expected[key]) or expected[key])


@pytest.mark.ranks(slow=[2, 3])
@pytest.mark.parametrize("name", FORMATS | FOR_INFERENCE)
def test_quantized_weights_serve_fused_inference(mesh, name):
    layers = [adapted(name)[0].base.eval() for _ in range(2)]
    model, reference = (nn.Sequential(layer) for layer in layers)
    with slow_arithmetic(), torch.no_grad():
        run = compiled(model, mesh, fuse=True)
        for x in (torch.randn(1, 192), torch.randn(5, 192), torch.randn(7, 192)):
            assert_same(run(x), reference(x))
    assert share(quantized_tensors(model)) <= 1.3 / mesh.size()
    assert not fxshard.last_plan().fallbacks


@pytest.mark.parametrize("name", ["nested subclass", "torchao nf4"])
def test_backward_keeps_no_dequantized_weight(name):
    model, x = adapted(name, blocks=4), torch.randn(2, 192, requires_grad=True)
    plan = fxshard.make_plan(model, (x,), mesh=1, fuse=False)
    (graph_plan,) = (entry.plan for entry in plan._contents.entries.values())
    assert graph_plan.saved_bytes < 192 * 448 * 4


@pytest.mark.ranks(2)
def test_a_trained_subclass_runs_op_by_op_and_says_so(mesh):
    model, reference = adapted("nested subclass"), adapted("nested subclass")
    for each in (model, reference):
        each[0].base.weight.requires_grad_()
    x = torch.randn(3, 192)
    assert_same(compiled(model, mesh)(x), reference(x))
    assert "Codes that requires a gradient" in fxshard.last_plan().fallbacks[0].reason


def optimizer_of(name, parameters):
    library, kind = name.split()
    if library == "bitsandbytes":
        return getattr(bitsandbytes().optim, kind)(parameters, lr=1e-2)
    import torchao.optim

    return getattr(torchao.optim, kind)(parameters, lr=1e-2)


def tensors_in(optimizer):
    values = [
        (key, value) for state in optimizer.state.values() for key, value in state.items() if torch.is_tensor(value)
    ]
    return [tensor for key, tensor in with_parts(values) if not is_made_of_parts(tensor) and "qmap" not in key]


OPTIMIZERS = [
    "bitsandbytes AdamW8bit", "torchao AdamW4bit", "torchao AdamW8bit", "torchao AdamWFp8", "bitsandbytes Lion8bit",
    "bitsandbytes AdEMAMix8bit", "bitsandbytes PagedAdamW32bit",
]  # fmt: skip


@pytest.mark.ranks(3, slow=[2, (2, 2)])
@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_quantized_optimizer_state_is_cut_between_blocks_and_resumes(mesh, name):
    # Rows that are whole blocks, blocks across rows, split columns, a last block that is short, and too few elements.
    cases = [((48, 256), 0), ((200, 96), 0), ((96, 128), 1), ((333, 20), 0), ((1, 7), 0)]
    expected = [nn.Parameter(torch.randn(shape)) for shape, _ in cases]
    weights = [split(weight, mesh, dim) for weight, (_, dim) in zip(expected, cases, strict=True)]
    optimizer, reference = optimizer_of(name, weights), optimizer_of(name, expected)
    for number in range(4):
        for weight, other, (_, dim) in zip(weights, expected, cases, strict=True):
            other.grad = torch.randn_like(other)
            weight.grad = split(other.grad, mesh, dim)
        with torch.compiler.set_stance("force_eager"):  # torchao would compile its update.
            optimizer.step()
            reference.step()
        assert_identical(tensors_in(optimizer), tensors_in(reference))
        assert_same(weights, expected)
        if number == 1:
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            (optimizer := optimizer_of(name, weights)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert share(tensors_in(optimizer)) <= 1.1 / mesh.size()


def in_float8(recipe, **settings):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 192), nn.ReLU(), nn.Linear(192, 96, bias=False))
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), **settings)
    return convert_to_float8_training(model, config=config)


@pytest.mark.ranks(2, slow=[3])
@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("recipe", "settings", "fuse"),
    [
        ("tensorwise", {"enable_fsdp_float8_all_gather": True}, False),
        ("tensorwise", {}, True),
        ("tensorwise", {"emulate": True}, False),
        ("rowwise", {"emulate": True}, False),
    ],
)
def test_float8_training_takes_its_scales_from_whole_tensors(mesh, recipe, settings, fuse):
    model, reference = in_float8(recipe, **settings), in_float8(recipe, **settings)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    with slow_arithmetic():
        run = compiled(model, mesh, fuse=fuse)
        for _ in range(3):
            x = torch.randn(48, 96) * torch.linspace(0.1, 5, 48)[:, None]  # Each rank's rows have another maximum.
            assert_same(step(run, x.clone().requires_grad_()), step(reference, x.clone().requires_grad_()))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    plan = last_graph_plan()
    assert share(list(model.parameters())) < 1.1 / mesh.size() and plan.rank_flops < 1.1 * plan.flops / mesh.size()
    assert not fxshard.last_plan().fallbacks
