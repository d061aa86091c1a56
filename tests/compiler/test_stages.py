"""The pipeline's stages as text, the verifiers between them, and what happens when one fails."""

import dataclasses
import logging
import os
import re
from unittest import mock

import pytest
import torch

import fxshard
from fxshard.compiler import cache
from fxshard.distributed.watchdog import watchdog_of
from fxshard.errors import InternalError
from fxshard.ir.verifying import verify_graph
from fxshard.plan.actions import Finish, Start
from fxshard.plan.verifying import verify_plan
from fxshard.planner import planning
from fxshard.rules import decomposition_table
from tests.offline import graph_of, mesh_of, plan_of
from tests.support import assert_same, compiled, local, split, with_links
from tests.workflows.test_launch import ROOT


def mlp():
    return torch.nn.Sequential(
        torch.nn.Linear(1024, 4096, bias=False), torch.nn.ReLU(), torch.nn.Linear(4096, 1024, bias=False)
    )


def warnings_logged():
    planning.warn_once.cache_clear()
    return mock.patch.object(logging.getLogger("fxshard"), "warning")


def texts(logged):
    return [call.args[0] % call.args[1:] for call in logged.call_args_list]


@pytest.mark.ranks(2)
def test_the_manual_shows_what_each_stage_prints(mesh):
    logger = logging.getLogger("fxshard.stages")
    with mock.patch.object(logger, "isEnabledFor"), mock.patch.object(logger, "debug") as debug, torch.no_grad():
        compiled(mlp(), {"tp": 2})(torch.randn(8, 1024))
    dumps = texts(debug)
    if mesh.get_rank():
        assert not dumps
        return
    titles, bodies = zip(*(re.sub(r"  # /.*", "", dump).split("\n", 1) for dump in dumps), strict=True)
    assert titles == ("fxshard: the global graph", "fxshard: the plan", "fxshard: the first rank's forward")
    manual = (ROOT / "docs/troubleshooting.md").read_text()
    assert bodies[0] in manual and bodies[1] in manual, "\n\n".join(bodies)
    assert '"f32[8, 2048]' in bodies[2] and "wait_tensor" in bodies[2]


@pytest.fixture
def planned():
    graph, tensors = graph_of(mlp(), torch.randn(8, 1024, requires_grad=True))
    plan = plan_of(graph, tensors, mesh_of(2), with_links(1e-8))
    verify_graph(graph)
    verify_plan(graph, plan, mesh_of(2))
    return graph, plan


def test_the_verifier_refuses_a_broken_graph(planned):
    graph, calls = planned[0], planned[0].calls
    for broken, fault in [
        (calls[1:], "reads a value before it is made"),
        ([calls[0], *calls], "a second time"),
        ([*calls[1:], calls[0]], "comes after one of backward"),
        (calls[:-1], "nothing makes the gradient"),
    ]:
        with pytest.raises(InternalError, match=fault):
            verify_graph(dataclasses.replace(graph, calls=broken))


def test_the_verifier_refuses_a_broken_plan(planned):
    graph, plan = planned
    forward, backward = plan.actions
    for changes, fault in [
        ({"actions": ([a for a in forward if not isinstance(a, Start)], backward)}, "not in flight"),
        ({"actions": ([a for a in forward if not isinstance(a, Finish)], backward)}, "never awaited|nothing has made"),
        ({"actions": (forward[::-1], backward)}, "not in flight|nothing has made"),
        ({"saved": plan.saved[1:]}, "in backward, .* nothing has made"),
    ]:
        with pytest.raises(InternalError, match=fault):
            verify_plan(graph, dataclasses.replace(plan, **changes), mesh_of(2))


def test_a_fault_in_fxshards_own_tracing_is_raised_and_no_eager_graph_hides_it():
    run = compiled(lambda x: x.mean(), None)
    assert torch.ops.aten.mean.default in decomposition_table()
    with (
        mock.patch("fxshard.rules.decompositions._count", side_effect=KeyError("a bug")),
        pytest.raises(KeyError, match="a bug"),
    ):
        run(torch.ones(4))


@pytest.mark.ranks(2)
def test_a_graph_that_runs_eagerly_warns_once_with_the_cause(mesh):
    def through_unfold(x):
        x.unfold(0, 2, 2).add_(1)

    run, x = compiled(through_unfold, mesh), split(torch.zeros(8), mesh)
    with warnings_logged() as warning:
        for _ in range(3):
            run(x)
    assert_same(x, torch.full((8,), 3.0))
    assert len(texts(warning)) == (mesh.get_rank() == 0) and local(x).shape == (4,)
    assert all("runs eagerly, because it writes through unfold" in text for text in texts(warning))


@pytest.mark.ranks(2)
def test_a_collectives_own_error_is_not_taken_for_a_lost_rank(mesh):
    with pytest.raises(RuntimeError, match=r"^NCCL error: invalid usage$"), watchdog_of((0, 1)).step("fails"):
        raise RuntimeError("NCCL error: invalid usage")
    assert split(torch.ones(4), mesh).sum().item() == 4


def test_make_plan_merges_written_arguments_that_alias_as_a_job_does():
    def shift(first, second):
        first.add_(1)
        return second * 2

    with torch.device("meta"):
        base = torch.empty(12)
    code = fxshard.make_plan(shift, (base[:8], base[4:]), mesh={"x": 2}, fuse=False).code()
    assert re.search(r'def forward\(self, \w+: "f32\[12\]"\)', code)


def test_make_plan_warns_as_a_job_does():
    model = torch.nn.Sequential(torch.nn.Linear(64, 4096), torch.nn.RReLU())
    with warnings_logged() as warning:
        fxshard.make_plan(
            model, (torch.empty(4096, 64),), mesh={"x": 2}, fuse=False, shardings={"*.wieght": (None, None)}
        )
    assert any("'*.wieght' matches no parameter" in text for text in texts(warning))
    assert any("runs whole on every rank" in text for text in texts(warning))


def test_an_export_is_budgeted_as_it_runs_which_is_op_by_op(tmp_path):
    def chain(x):
        return x.sin().cos().exp()

    x, options = torch.empty(1024, 1024), {"mesh": {"x": 2}, "hardware": "cpu"}
    plan = fxshard.export(chain, (x,), out=tmp_path / "out", **options)
    with torch.no_grad():
        unfused, fused = (fxshard.make_plan(chain, (x,), fuse=fuse, **options) for fuse in (False, True))
    assert plan.peak_bytes == unfused.peak_bytes > fused.peak_bytes and plan.code() == unfused.code()


def test_a_saved_plan_that_misses_says_so():
    plan = fxshard.make_plan(mlp(), (torch.empty(8, 1024),), mesh={"x": 2}, fuse=False)
    for rows in (8, 16):
        with warnings_logged() as warning:
            fxshard.make_plan(mlp(), (torch.empty(rows, 1024),), mesh={"x": 2}, fuse=False, plan=plan)
        assert any("saved plan has nothing that suits" in text for text in texts(warning)) == (rows == 16)


def test_the_cache_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr("fxshard.formats.cache.MOST_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.remember(key, bytes(1000))
        os.utime(cache._path(key), (age, age))
    assert cache.recall("a") == bytes(1000)
    cache.remember("d", bytes(1000))
    assert [key for key in "abcd" if cache.recall(key)] == ["a", "c", "d"]
