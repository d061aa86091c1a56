"""The ops on lists of tensors behind optimizers, clipping, AMP and moving averages keep their tensors split."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim import swa_utils

from fxshard.tensor import eager
from tests.support import assert_same, collectives_in, local, profiled, split

aten = torch.ops.aten
SHAPES = [(12, 50), (7,), (5, 8, 9)]
REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


def some(count=3):
    return [torch.rand(shape) * 0.8 + 0.1 for shape in SHAPES[:count]]


def arguments_for(op):
    def value(formal):
        makers = {
            "List[Tensor]": some,
            "List[number]": lambda: [1.5, 2.0, 0.5],
            "Tensor": lambda: torch.tensor([1.5, 2.0, 0.5] if formal.name == "scalars" else 1.5),
        }
        return makers.get(str(formal.type), lambda: 1.5)()

    return [value(formal) for formal in op._schema.arguments if not formal.has_default_value()]


def foreach_ops():
    packets = (getattr(aten, name) for name in dir(torch) if name.startswith("_foreach_") and name != "_foreach_mm")
    overloads = (getattr(packet, name) for packet in packets for name in packet.overloads())
    return [op for op in overloads if not any(formal.is_out for formal in op._schema.arguments)]


def with_split_lists(args, mesh):
    """The second tensor of each list stays plain."""
    is_tensors = [isinstance(arg, list) and isinstance(arg[0], torch.Tensor) for arg in args]
    return [
        [split(arg[0], mesh, 1), arg[1].clone(), split(arg[2], mesh)] if splits else arg
        for arg, splits in zip(args, is_tensors, strict=True)
    ]


@pytest.mark.core
@pytest.mark.ranks(3)
def test_every_foreach_op_equals_eager_and_sends_at_most_one_number_for_each_tensor(mesh):
    assert len(foreach_ops()) > 120
    for op in foreach_ops():
        sharded = with_split_lists(plain := arguments_for(op), mesh)
        expected = op(*plain)
        with profiled() as events:
            actual = op(*sharded)
        assert len(collectives_in(events)) == (op.overloadpacket.__name__ in REDUCTIONS), op
        assert_same((actual, sharded), (expected, plain))


def model_with_gradients(mesh):
    """An eager model, and a copy whose weights are split."""
    model = torch.nn.Sequential(torch.nn.Linear(60, 90), torch.nn.Linear(90, 30))
    sharded = copy.deepcopy(model)
    for layer in sharded:
        layer.weight = torch.nn.Parameter(split(layer.weight, mesh))
    for weight, twin in zip(model.parameters(), sharded.parameters(), strict=True):
        weight.grad = torch.randn_like(weight)
        twin.grad = split(weight.grad, mesh) if weight.ndim == 2 else weight.grad.clone()
    return model, sharded


OPTIMIZERS = [
    *((name, {"foreach": True}) for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")),
    *((name, {form: True}) for name in ("Adagrad", "Adam", "AdamW", "SGD") for form in ("foreach", "fused")),
]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("overflows", [False, True])
def test_a_grad_scaler_adds_one_collective_to_any_optimizer(mesh, overflows):
    for name, settings in OPTIMIZERS:
        models, scales = model_with_gradients(mesh), []
        if overflows:  # In the last rank's part alone.
            for model in models:
                model[0].weight.grad[-1, -1] = torch.inf
        for model in models:
            optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.1, **settings)
            (scaler := torch.amp.GradScaler("cpu", init_scale=4.0)).scale(torch.ones(()))
            with profiled() as events:
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert len(collectives_in(events)) == 1, name
        assert scales == [2.0 if overflows else 4.0] * 2
        assert_same(*([*model.parameters()] for model in models))


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("work", "collectives"),
    [
        ("torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)", 1),
        ("torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, torch.inf)", 1),
        ("torch.nn.utils.clip_grad_value_(model.parameters(), 0.5)", 0),
        ("torch._foreach_norm([p.grad for p in model.parameters()], 2, torch.float64)", 1),
        ("swa_utils.get_ema_multi_avg_fn(0.9)([p.grad for p in model.parameters()], [*model.parameters()], 1)", 0),
        ("swa_utils.get_swa_multi_avg_fn()([p.grad for p in model.parameters()], [*model.parameters()], 3)", 0),
    ],
)
def test_clipping_and_averaging_gather_nothing(mesh, work, collectives):
    results = []
    for model in model_with_gradients(mesh):
        with profiled() as events:
            result = eval(work, {"torch": torch, "swa_utils": swa_utils, "model": model})
        results.append((result, [weight.grad for weight in model.parameters()]))
    assert len(collectives_in(events)) == collectives
    assert_same(*results)


@pytest.mark.ranks(2)
def test_rows_that_are_not_alike_are_gathered_one_at_a_time(mesh):
    plain = [[torch.randn(64, 64) for _ in range(8)] for _ in range(2)]
    weights, gradients = ([split(tensor, mesh, dim) for tensor in plain[dim]] for dim in range(2))
    settings = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.1, "dampening": 0.0}
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    torch._fused_sgd_(*plain, [], **settings, **flags)
    with mock.patch.object(
        eager._Op, "_write_gathered", autospec=True, side_effect=eager._Op._write_gathered
    ) as gathers:
        torch._fused_sgd_(weights, gradients, [], **settings, **flags)
    assert [len(call.args[1]) for call in gathers.call_args_list] == [2] * 8
    assert_same(weights, plain[0])
    assert local(weights[0]).shape == (32, 64)


@pytest.mark.ranks(2)
def test_an_eager_op_that_gathers_a_large_tensor_warns_once(mesh):
    small, large = split(torch.randn(64, 8), mesh), split(torch.randn(1024, 512), mesh)
    with (
        mock.patch.object(logging.getLogger("fxshard"), "warning") as warning,
        mock.patch.object(eager, "_warned", return_value=set()),
    ):
        torch.sort(small, 0), large.full_tensor(), large.sum(), large.exp()
        assert not warning.called
        for _ in range(2):
            torch.linalg.qr(large, mode="r")
            torch.zeros(1024, 512).lerp_(large, 0.1)
    messages = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert len(messages) == (0 if dist.get_rank() else 2), messages
    assert all(__file__ in text and "whole on every rank, which takes 2.0 MiB" in text for text in messages)
