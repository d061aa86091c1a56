"""Collectives through shared memory, and gloo where that cannot serve."""

import contextlib
import functools
import logging
import os
import shutil
import stat
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxshard
from fxshard.checks.ledger import ledger_of
from fxshard.distributed import transport
from fxshard.distributed.tallies import SharedTally
from fxshard.distributed.transport import shared_memory
from fxshard.distributed.world import world_for
from fxshard.layout.route import WIRE_DTYPES
from tests.support import assert_identical, assert_same, collectives_in, compiled, on_all_ranks, profiled, split

pytestmark = pytest.mark.core


def connected(mesh):
    """Of its own, so that a test may break it."""
    return shared_memory.connect(mesh.get_group())


def of_rank(rank, count, dtype):
    return (torch.randn(count, generator=torch.Generator().manual_seed(rank)) * 50).to(torch.float64).to(dtype)


@pytest.mark.ranks(2, 3, 4)
def test_each_collective_gives_the_bits_of_a_sum_in_rank_order(mesh):
    link, ranks, me = connected(mesh), mesh.size(), mesh.get_rank()
    assert link.name == "shared memory"
    # Empty, within one round, and over several with a remainder.
    cases = [(dtype, 37) for dtype in WIRE_DTYPES] + [(torch.float32, 0), (torch.bfloat16, 9001)]
    for dtype, part in [*cases, (torch.float32, 65536), (torch.float64, 100_003)]:
        terms = [of_rank(rank, part * ranks, dtype) for rank in range(ranks)]
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        total = functools.reduce(torch.add, (term.to(wide) for term in terms)).to(dtype)
        mine = terms[me].clone()
        assert_identical(link.all_reduce(mine), total)
        assert_identical(link.reduce_scatter(mine, ranks), total[me * part :][:part])
        assert_identical(link.all_gather(mine, ranks), torch.cat(terms))
        assert_identical(mine, terms[me])
        assert link.all_reduce_(mine) is mine
        assert_identical(mine, total)


@pytest.mark.ranks(2, 3, 4)
def test_an_all_to_all_takes_pieces_of_any_size(mesh):
    link, ranks, me = connected(mesh), mesh.size(), mesh.get_rank()
    for _ in range(12):  # Some pairs need more rounds than others, and some send nothing.
        rows = (torch.randint(40_000, (ranks, ranks)) * torch.randint(2, (ranks, ranks))).tolist()
        tensors = [of_rank(rank, 3 * sum(rows[rank]), torch.float32).view(-1, 3) for rank in range(ranks)]
        expected, before = (
            [tensor.split(sent)[me] for tensor, sent in zip(tensors, rows, strict=True)],
            link.sent_bytes(),
        )
        assert_identical(link.all_to_all(tensors[me], list(map(len, expected)), rows[me]), torch.cat(expected))
        assert link.sent_bytes() - before == 12 * (sum(rows[me]) - rows[me][me])


@pytest.mark.ranks(2)
def test_views_travel_as_their_values(mesh):
    link, matrix = connected(mesh), torch.arange(12.0).view(3, 4)
    for view in (matrix.t(), matrix[:, ::2], matrix[:1].expand(3, 4), torch._neg_view(matrix)):
        assert_identical(link.all_reduce(view), view * 2)
    link.all_reduce_(matrix[:, 1])
    assert matrix[1].tolist() == [4, 10, 6, 7]


@contextlib.contextmanager
def through_gloo(mesh):
    (group,) = world_for(mesh, torch.device("cpu")).rank.group_names
    with mock.patch.dict(transport._TRANSPORTS, {(group, True): transport.Transport(group)}):
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fuse", [False, True])
def test_one_compiled_graph_runs_over_either_transport(mesh, fuse):
    x, w = torch.randn(4, 6), torch.randn(6, 5)
    function, parts = compiled(lambda x, w: (x @ w).tanh(), mesh, fuse=fuse), (split(x, mesh, 1), split(w, mesh))
    for name, carrier in (("shm", contextlib.nullcontext()), ("gloo", through_gloo(mesh))):
        with carrier:
            for _ in range(4):
                assert_same(function(*parts), (x @ w).tanh())
            with profiled() as events:
                function(*parts)
                parts[0].full_tensor()
        assert len(sent := collectives_in(events)) >= 2 and all(event.startswith(name) for event in sent)


OBSTACLES = {
    "switched off": (1, lambda: mock.patch.dict(os.environ, FXSHARD_SHARED_MEMORY="0")),
    "too small": (0, lambda: mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=1 << 20))),
    "no compiler": (1, lambda: mock.patch.object(shared_memory, "library", side_effect=OSError("no compiler"))),
    "several hosts": (1, lambda: mock.patch("fxshard.distributed.transport.segments._host", return_value=("far", 1))),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("cause", OBSTACLES)
def test_gloo_serves_all_if_one_rank_cannot_share_memory(mesh, cause):
    rank, obstacle = OBSTACLES[cause]
    hindered = obstacle() if mesh.get_rank() == rank else contextlib.nullcontext()
    with hindered, mock.patch.object(shared_memory._log, "log") as log:
        link = connected(mesh)
    with profiled() as events:
        assert transport.wait_tensor(link.all_reduce(torch.ones(2))).tolist() == [3, 3]
    assert collectives_in(events) == ["gloo:all_reduce"]
    if not mesh.get_rank():
        level, *_, problem = log.call_args.args
        assert cause in problem and (level == logging.WARNING) == (cause in ("too small", "no compiler"))


@pytest.mark.ranks(2)
def test_a_switch_that_cannot_be_read_is_refused(mesh):
    with mock.patch.dict(os.environ, FXSHARD_SHARED_MEMORY="never"), pytest.raises(ValueError, match="Set it to 0"):
        connected(mesh)


@pytest.mark.ranks(2)
def test_a_segment_has_no_name_and_is_private(mesh):
    link = connected(mesh)
    status = os.stat(path := link._segment.address.path)
    assert status.st_nlink == 0 and stat.S_IMODE(status.st_mode) == 0o600
    dist.barrier()
    del link
    assert not os.path.exists(path)


@pytest.mark.ranks(2)
def test_a_rank_that_waits_long_sleeps(mesh):
    link = connected(mesh)
    time.sleep(0.8 * mesh.get_rank())
    started = time.thread_time()
    assert link.all_reduce(torch.ones(1)).item() == 2
    assert time.thread_time() - started < 0.2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("odd", ["size", "dtype"])
def test_different_collectives_raise_on_every_rank(mesh, odd):
    link, is_odd = connected(mesh), mesh.get_rank() == 1
    tensor = torch.ones(4 + (is_odd and odd == "size"), dtype=torch.int32 if is_odd and odd == "dtype" else None)
    with pytest.raises(fxshard.ShardingError, match="different collectives"):
        link.all_reduce(tensor)
    with pytest.raises(fxshard.ShardingError):
        link.all_reduce(torch.ones(4))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fault", ["closed by rank 2", "Timed out after waiting 0.3 s for rank 2"])
def test_nobody_waits_for_ever_for_a_rank_that_stays_away(mesh, fault):
    link, message = connected(mesh), ""
    link._timeout_seconds = 0.3 if "Timed" in fault else 600
    if mesh.get_rank() < 2:
        with pytest.raises(dist.DistNetworkError) as raised:
            link.all_reduce(torch.ones(4))
        message = str(raised.value)
    elif "closed" in fault:
        del link
    assert any(fault in message for message in on_all_ranks(message))


@pytest.mark.ranks(2)
def test_a_rank_that_strays_late_is_noticed_through_shared_memory(mesh):
    function, x = compiled(lambda x, y: (x * y).sum(), mesh), split(torch.ones(4, 2), mesh)
    for _ in range(40):
        function(x, torch.ones(2))
    assert isinstance(ledger_of(world_for(mesh, x.device))._tallies._fastest, SharedTally)
    with pytest.raises(fxshard.ShardingError, match="input y differs"):
        for step in range(30):
            function(x, torch.ones(2) + (mesh.get_rank() == 1 and step == 0))
