"""A user's own Triton kernels, inside and beside compiled code."""

import copy

import pytest
import torch

import fxshard
from tests.cuda import user_kernels as kernels
from tests.cuda.interpret.test_values import on_cpu, on_gpus
from tests.support import assert_same, compiled, last_graph_plan, local, slow_arithmetic, split

CALLS = {"bare": kernels.Triple.apply, "op": kernels.triple_op, "op with a rule": kernels.triple_op_with_rule}


def by_rows(x):
    return 2 * x + torch.arange(len(x))[:, None]


@on_gpus
@pytest.mark.parametrize(("kind", "fuse"), [("bare", True), ("bare", False), ("op", True), ("op with a rule", False)])
def test_the_model_around_a_kernel_is_split(mesh, kind, fuse):
    def loss(layers, x, between):
        return layers[1](between(layers[0](x))).square().mean()

    layers, x = torch.nn.ModuleList([torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)]), torch.randn(8, 32)
    on_gpu = copy.deepcopy(layers).cuda()
    (expected := loss(layers, x, lambda hidden: 3 * hidden)).backward()
    with slow_arithmetic():
        (actual := compiled(loss, mesh, fuse=fuse)(on_gpu, x.cuda(), CALLS[kind])).backward()
    assert_same(
        on_cpu([actual, [p.grad for p in on_gpu.parameters()]]), [expected, [p.grad for p in layers.parameters()]]
    )
    assert last_graph_plan().rank_flops == last_graph_plan().flops / 2
    fallbacks = fxshard.last_plan().fallbacks
    assert len(fallbacks) == (0 if kind == "op with a rule" else 2) and all("triple" in each.op for each in fallbacks)


@on_gpus
@pytest.mark.parametrize("fuse", [False, True])
def test_a_kernel_gets_the_strides_that_it_is_told(mesh, fuse):
    def program(x):
        return kernels.scaled((x + 1)[:, 8:24]), kernels.scaled(x[::2, :16]), kernels.scaled(x[:1].expand(4, -1))

    x = torch.randn(6, 32)
    expected = by_rows((x + 1)[:, 8:24]), by_rows(x[::2, :16]), by_rows(x[:1].expand(4, -1))
    assert_same(on_cpu(compiled(program, mesh, fuse=fuse)(split(x.cuda(), mesh, 1))), expected)
    assert all("eagerly" not in each.reason for each in fxshard.last_plan().fallbacks)


@on_gpus
@pytest.mark.parametrize("way", ["compiled", "fused", "op by op", "eager"])
def test_a_kernels_write_reaches_a_sharded_tensor(mesh, way):
    def program(x):
        kernels.triple_in_place(x)
        if way == "op by op":
            x.unfold(0, 2, 2).add_(0)
        return kernels.tripled(x)

    x = torch.randn(6, 32)
    part = split(x.cuda(), mesh)
    result = (program if way == "eager" else compiled(program, mesh, fuse=way == "fused"))(part)
    assert_same(on_cpu([part, result]), [3 * x, 9 * x])
    assert local(part).shape == (3, 32)


@on_gpus
def test_ranks_that_have_traced_other_kernels_before_still_agree(mesh):
    x = torch.randn(6, 32)
    if mesh.get_rank():
        torch.compile(kernels.tripled, backend="eager")(x.cuda())
    assert_same(on_cpu(compiled(kernels.scaled, mesh)(split(x.cuda(), mesh))), by_rows(x))
