"""How ranks find each other: under any launcher, after a restart, and at any number."""

import collections
import contextlib
import multiprocessing
import os
import re
import socket
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fxshard
from fxshard.checks.entries import Entry
from fxshard.checks.ledger import Ledger
from fxshard.distributed import board, launch
from fxshard.distributed.roll_call import roll_call
from fxshard.distributed.watchdog import Watchdog
from fxshard.distributed.world import world_for
from tests.distributed.test_faults import RESTARTING
from tests.support import assert_same, fast_links, local, on_all_ranks
from tests.workflows.test_launch import run

pytestmark = pytest.mark.core
LAUNCHERS = {
    "srun": ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    "mpirun": ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    "mpiexec": ("PMI_SIZE", "PMI_RANK"),
    "a script": ("WORLD_SIZE", "RANK"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def doubled(x):
    return torch.compile(lambda x: 2 * x, backend="fxshard", options={"fuse": False})(x)


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_task_that_cannot_find_the_others_does_not_train_alone(name):
    torch.compiler.reset()
    with mock.patch.dict(os.environ, dict(zip(LAUNCHERS[name], "41", strict=True))):
        with pytest.raises(fxshard.ShardingError, match=r"rank 1 of 4.* MASTER_ADDR and MASTER_PORT.* WORLD_SIZE=1"):
            doubled(torch.ones(2))
        os.environ["WORLD_SIZE"] = "1"
        assert doubled(torch.ones(2)).tolist() == [2, 2]


def test_a_batch_script_is_no_job_of_its_own():
    with mock.patch.dict(os.environ, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}):
        assert launch.is_alone()


def task_of_srun(rank, port, folder):
    os.environ |= {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": str(rank), "XDG_CACHE_HOME": str(folder)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # The test's own, which listens on loopback alone.
    torch.manual_seed(0)
    model, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    with mock.patch("platform.node", lambda: f"host {rank // 2}"), fast_links(), torch.no_grad():
        expected = model(x)
        assert_same(torch.compile(model, backend="fxshard", options={"fuse": False})(x), expected)
    assert fxshard.last_plan().mesh == {"host": 2, "rank": 2} and local(model.weight).numel() == 64 * 16
    dist.barrier()


def test_tasks_of_srun_join_and_learn_their_hosts_from_each_other(tmp_path):
    context, server = multiprocessing.get_context("forkserver"), socket.create_server(("127.0.0.1", 0))
    context.set_forkserver_preload([__name__, "fxshard.backend"])
    port = server.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    tasks = [context.Process(target=task_of_srun, args=(rank, store.port, tmp_path)) for rank in range(4)]
    try:
        for task in tasks:
            task.start()
        assert [task.join(120) or task.exitcode for task in tasks] == [0] * 4
    finally:
        for task in tasks:
            task.kill()


def test_hosts_with_unlike_or_scattered_ranks_make_a_flat_mesh():
    assert [launch.Hosts.of(names) for names in ("aabb", "abab", "aaab")] == [(2, True), (2, False), (3, False)]


@pytest.mark.slow
def test_a_job_of_two_agents_resumes_after_a_rank_is_killed(tmp_path):
    """Only the agent of the killed rank counts a restart."""
    (tmp_path / "script.py").write_text(RESTARTING)
    flags = ["--nnodes=2", "--max-restarts=3", "--monitor-interval=0.1", "--local-addr=127.0.0.1", "--rdzv-id=job"]
    flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-conf=last_call_timeout=1"]

    def agent(_):
        return run(sys.executable, "-m", "torch.distributed.run", *flags, "script.py", cwd=tmp_path)

    with ThreadPoolExecutor(2) as pool:
        assert [re.findall(r"resumed from \d", output) for output in pool.map(agent, range(2))] == [
            ["resumed from 3"]
        ] * 2


class InTurns:
    """Runs ranks as threads, one at a time and on a clock that only their pauses move, so that counts are exact."""

    def __init__(self):
        self._now, self._wakes = 0.0, {}

    def sleep(self, seconds):
        self._wakes[turn := threading.Event()] = self._now + seconds
        self._pass_on()
        turn.wait()

    def _pass_on(self):
        if self._wakes:
            turn = min(self._wakes, key=self._wakes.get)
            self._now = self._wakes.pop(turn)
            turn.set()

    def run(self, size, job):
        def serve(rank, turn):
            turn.wait()
            try:
                return job(rank)
            finally:
                self._pass_on()

        self._wakes = {threading.Event(): self._now for _ in range(size)}
        clock = types.SimpleNamespace(sleep=self.sleep, monotonic=lambda: self._now)
        with mock.patch.object(board, "time", clock), ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(serve, rank, turn) for rank, turn in enumerate(self._wakes)]
            self._pass_on()
            return [future.result() for future in futures]


def waiting(size):
    return lambda is_done: next(waited for waited in board.polls(size) if is_done() or waited > 60)


@pytest.mark.parametrize("dead", [[0, 1, 2], [0, 1], [1, 2]], ids=["all had met", "some had come", "the first had not"])
def test_a_roll_call_is_not_misled_by_what_dead_ranks_have_left(dead):
    store, turns = dist.HashStore(), InTurns()

    def until_killed(is_done):
        if waiting(3)(is_done) > 60:
            raise SystemExit

    def earlier(rank):
        with contextlib.suppress(SystemExit):
            return rank in dead and roll_call(store, rank, 3, "dead", list, until_killed)[0]

    def later(rank):
        turns.sleep(1.0 * (rank == 0))  # The others find the old token first.
        return roll_call(store, rank, 3, rank, list, waiting(3))

    old, new = turns.run(3, earlier), turns.run(3, later)
    assert new == [(new[0][0], [0, 1, 2])] * 3 and new[0][0] not in old


class Counted:
    """A store that counts each key that it is asked about."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        def request(keys, *rest):
            self._counts[threading.get_ident()] += len(keys) if isinstance(keys, list) else 1
            return getattr(self._store, name)(keys, *rest)

        return request


def requests_of(size):
    """The most that any rank makes: to start, to meet while the first works for a second, and to compare its calls."""
    counts, turns, store, prefixed = collections.Counter(), InTurns(), dist.HashStore(), dist.PrefixStore

    def job(rank):
        watchdog = Watchdog(tuple(range(size)), Counted(store, counts), rank)
        ledger = Ledger(watchdog)
        for step in range(6):
            turns.sleep(1.0 * ((rank, step) == (0, 3)))
            with watchdog.step("runs a graph", meets=step == 3):
                ledger.record(Entry("runs a graph", "", ["x"], [step]), "graph", False)
        assert not watchdog.absent_from_saving()

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(dist, "PrefixStore", lambda name, s: Counted(prefixed(name, s._store), counts))
        )
        stack.enter_context(mock.patch.object(Watchdog, "_watch", lambda _: None))
        stack.enter_context(mock.patch("atexit.register"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stack.callback(dist.destroy_process_group)
        turns.run(size, job)
    return max(counts.values())


@pytest.mark.slow
def test_a_ranks_requests_to_the_store_do_not_grow_with_the_job():
    few, some, many = map(requests_of, (8, 64, 512))
    print(few, some, many)
    assert 0 < max(some, many) <= 1.1 * few  # The polls depend a little on who is last.


@pytest.mark.ranks(2)
def test_ranks_wait_for_long_work_outside_any_collective(mesh):
    """Where NCCL's timeout would end the job. The last round is a step that the ranks have long known."""
    world, gather, entered = world_for(mesh, torch.device("cpu")), dist.all_gather_object, []

    def timed(*args, **kwargs):
        entered.append(time.time())
        return gather(*args, **kwargs)

    for seconds in (0, 0, 0, 0, 0.5):
        with (
            mock.patch.object(dist, "all_gather_object", timed),
            mock.patch.object(world.watchdog, "is_asynchronous", True),
        ):
            done, _ = world.together("planning", lambda s=seconds: time.sleep(s * (not world.number)) or time.time())
    assert entered[-1] >= on_all_ranks(done)[0]
