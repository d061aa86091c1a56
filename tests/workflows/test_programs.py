"""Random programs against eager. `scripts/test fuzz` runs many more."""

import dataclasses
from unittest import mock

import pytest
import torch

from fxshard.compiler import binding
from tests import programs
from tests.conftest import POOL
from tests.fuzz import draw_cases
from tests.programs import Case
from tests.surroundings import surrounded


def test_random_programs_equal_eager():
    for case in draw_cases(16, number=0):
        print(case, case.source, sep="\n")
        POOL.run(case.mesh, "tests.programs", "check", {"case": case})


def test_random_programs_equal_eager_in_random_surroundings():
    for case in draw_cases(16, number=2, dress=surrounded):
        print(case, case.source, sep="\n")
        POOL.run(case.mesh, "tests.programs", "check", {"case": case})


def test_random_programs_equal_eager_in_random_pipelines():
    for case in draw_cases(10, number=1):
        print(case, case.source, sep="\n")
        POOL.run(case.mesh, "tests.programs", "check", {"case": dataclasses.replace(case, mode="pipeline")})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", ["no alias check", "no write-back"])
@pytest.mark.sampled(2)
def test_the_programs_notice_a_broken_runtime(mesh, fault):
    broken = {
        "no alias check": mock.patch.object(binding, "_groups_to_merge", return_value=()),
        "no write-back": mock.patch("fxshard.capture.convert._Converter._write", lambda self, target, source: source),
    }[fault]
    # Every rank compares whole tensors, so all fail at the same point.
    with broken, pytest.raises(AssertionError, match="not close"):
        for case in draw_cases(120, number=0, meshes=[(2,)]):
            torch.compiler.reset()
            programs.check(case)


def case(bases, *calls, body, grad=(), mesh=(2,), seed=0, fuse=False, mode="random", around=()):
    """`bases` pairs shapes with specs, and `grad` numbers those that need a gradient."""
    shapes, specs = zip(*bases, strict=True)
    source = "\n    ".join([f"def program({', '.join('xyz'[: len(calls[0])])}):", *body.split("; ")])
    needs_grad = tuple(at in grad for at in range(len(bases)))
    return Case(shapes, specs, calls, source, needs_grad, mesh, mode, seed, fuse, surroundings=frozenset(around))


FOUND = {
    "two arguments are merged into their base, which covers a third that is written too": case(
        [((4,), None)], ("b[0][0:3:2]", "b[0][3:]", "b[0][:2]"), grad=[0],
        body="y.mul_(-2); x.add_(z.sum()); return [x]",
    ),
    "a gradient is written into a view that had none": case(
        [((3,), (0,)), ((3,), None)], ("b[1]", "b[0][0:3:2]"), body="y.add_(x[0:1]); return [y]", grad=[1]
    ),
    "an argument needs a gradient only from its second call on": case(
        [((4,), (0,)), ((4,), None)], ("b[0]", "b[1]"), ("b[0]", "b[1]"), body="x.add_(y); return []", grad=[1]
    ),
    "a result that only its own unused gradient needs is written to": case(
        [((4, 3), (0, None))], ("b[0]",), grad=[0],
        body="x.add_(x.clone()); v = x.softmax(1); torch._dynamo.graph_break(); v.mul_(0.5); return []",
    ),
    "one rank holds everything along two different dims": case(
        [((4,), (0,))], ("b[0].unsqueeze(0)",), seed=528,
        body="h = x + x; fxshard.mark_sharding(x, mesh, (0, None)); x.cumsum_(1); torch._dynamo.graph_break(); "
        "fxshard.mark_sharding(x, mesh, (None, 0)); return []",
    ),
    "a view of a written argument with gaps is returned": case(
        [((6, 6), None)], ("b[0][1:6:3]",), body="x[:, torch.tensor([5])] = 2.0; x.mul_(0.5); return [x.t()]"
    ),
    "an argument with gaps and a gradient is written to, and then viewed": case(
        [((5, 9), None)], ("b[0][:, 4:8:3]",), body="x.add_(1); x.reshape(-1).mul_(2); return [x[1]]", grad=[0]
    ),
    "an argument with gaps gets a gradient, and is then viewed": case(
        [((5, 9), None), ((2,), None)], ("b[0][:, 4:8:3]", "b[1]"), body="x.add_(y); return [x.t()]", grad=[1]
    ),
    "a reshape follows a write through a transpose": case(
        [((4, 6), (0, None))], ("b[0]", "b[0].t()"),
        body="y.scatter_add_(0, torch.tensor([[1], [0]]), y[:2].cos()); x.reshape(-1).sub_(1); return [x]",
    ),
    "the first sharded tensor that Dynamo sees has an offset": case(
        [((7, 2), (0, None))], ("b[0][3:].detach()",), body="x.mul_(2); return [x]"
    ),
    "sharded views change size between calls": case(
        [((6, 1), (0, None))], ("b[0][2:5:2]", "b[0][1:]"), ("b[0][1:4]", "b[0][3:]"),
        body="v = x.reshape(-1); torch._dynamo.graph_break(); return [v, y * 2]",
    ),
    "a view is marked after its base was written to": case(
        [((4,), (0,))], ("b[0]",), grad=[0],
        body="v = x[1:3]; x.cumsum_(0); fxshard.mark_sharding(v, mesh, (0,)); return [v * 2]",
    ),
    "a chunk's base is written to after its last use": case(
        [((3, 4), (None, 0))], ("b[0][:, 1:3]", "b[0].chunk(2, 0)[-1]"), grad=[0],
        body="h = y.roll(1, 1); x.scatter_(1, torch.tensor([[0]]), 3.0); return [h]",
    ),
    "an argument that no slices express is written to": case(
        [((5, 5, 3), None)], ("b[0].as_strided((25,), (3,), 0)", "b[0].as_strided((5, 2, 3), (15, 3, 1), 4)"),
        body="y.add_(x[0:3].clone()); y[1:].mul_(2); return []",
    ),
    "a one-element constant is split": case(
        [((4, 3), (0, None))], ("b[0]",),
        body="rows = fxshard.mark_sharding(torch.tensor([2]), mesh, (0,)); x[rows // 2] = 1.0; return [x[rows]]",
    ),
    "a chunk with a gradient is written to behind autograd's back": case(
        [((7,), None)], ("b[0].chunk(2, 0)[-1]",), grad=[0],
        body="x.view(torch.int64).view(torch.float64).mul_(0.5); return []",
    ),
    "a gradient is written into a view that an earlier graph made": case(
        [((4, 3), None), ((4, 3), (0, None))], ("b[0]", "b[1]"), grad=[1],
        body="v = x[:, 1:]; torch._dynamo.graph_break(); v.add_(y[:, :2]); return []",
    ),
    "a result's gradient arrives on another stage than its backward runs on": case(
        [((5,), (0,)), ((1, 1, 6), (0, None, None))], ("b[0][1:2:1]",), ("b[1].as_strided((1,), (1,), 0)",),
        grad=[0, 1], mesh=(3,), seed=401, mode="pipeline",
        body="v = x.reshape(-1); torch._foreach_sub_([v], 0.25); v[v < 0.123] = 0.75; return []",
    ),
    "a dim of size 1 gets other strides on the rank that holds nothing": Case(
        ((2, 4, 3), (4, 5, 9)), (((), (0,), ()), ((), (), (0,))),
        (
            ("b[1]", "b[1]", "b[0].chunk(2, 1)[-1][0:1:4, :1:4]"),
            ("b[1]", "b[1].as_strided((4, 5, 9), (45, 9, 1), 0)", "b[0].as_strided((1, 1, 3), (48, 12, 1), 20)"),
        ),
        "def program(x, y, z):\n    v = z.clone()\n    y.mul_(0.5)\n"
        "    fxshard.mark_sharding(y, mesh, (0, None, None))\n"
        "    with torch.autocast('cpu', enabled=False):\n        low = x.float() @ torch.eye(9).roll(8, 0)\n"
        "        w = low.double()\n        x.tanh_()\n        torch._dynamo.graph_break()\n        v.fill_(1.5)\n"
        "    return [x, w, x, low.detach()]",
        (False, True), (2,), "ilp", 447, False, autocast=torch.float16,
        surroundings=frozenset({"attribute", "inference mode", "tensor hook"}),
    ),
    "a view of what has been written under no_grad": case(
        [((7,), (0,))], ("b[0]",), grad=[0], around=["no grad"], body="x.mul_(2); return [x[2]]"
    ),
    "a view in inference mode": case(
        [((7,), None)], ("b[0][1:]",), grad=[0], around=["inference mode"], body="return [x[None], x.detach()]"
    ),
    "a view whose base has been written in inference mode": case(
        [((5,), (0,))], ("b[0]", "b[0][0:2:3]"), grad=[0], around=["inference mode"],
        body="x.mul_(0.5); torch._dynamo.graph_break(); return [y * 2]",
    ),
}  # fmt: skip


@pytest.mark.core
@pytest.mark.parametrize("name", FOUND)
def test_faults_that_random_programs_found(name):
    POOL.run(FOUND[name].mesh, "tests.programs", "check", {"case": FOUND[name]})
