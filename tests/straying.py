"""Random programs in which one rank strays, after the first calls' checks are over: `scripts/test fuzz --stray`.

Each must end in fxshard's error on every rank, or else give each rank what eager gives for what that rank did.
"""

import contextlib
import dataclasses
import itertools
import random

import pytest
import torch
import torch.distributed as dist

import fxshard
from fxshard.checks.ledger import ledger_of
from fxshard.distributed.world import world_for
from tests import programs
from tests.ranks import Ranks, device_mesh
from tests.support import whole

KINDS = ("input", "gradient", "buffer", "control flow")
WARM_UPS = 2
OUT_OF_STEP = "the ranks are out of step"


@dataclasses.dataclass(frozen=True)
class Stray:
    kind: str
    rank: int
    call: int
    choice: int  # Of the tensor, or of the slip.


def draw_stray(case, number):
    draw = random.Random(f"{number}{case}")
    kinds = [kind for kind in KINDS if kind != "gradient"] + ["gradient"] * 3 * any(case.needs_grad)
    ranks = torch.Size(case.mesh).numel()
    return Stray(draw.choice(kinds), draw.randrange(ranks), draw.randrange(len(case.calls)), draw.randrange(60))


class WithBuffer(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        del program.__globals__["__name__"]  # Dynamo would look for an inlined function's globals in that module.
        self.register_buffer("scale", torch.ones(40, dtype=torch.float64))

    def forward(self, *args):
        return [*self.program(*args), args[0] * self.scale.mean()]


def observe(case, model, run, stray, place=lambda number, tensor: tensor):
    leaves, bases = programs.make_bases(case.shapes, case.needs_grad, place)
    twins = programs.make_bases(case.shapes, case.needs_grad, place)[1]
    for twin in twins:
        twin.detach().mul_(2)
    model.scale.fill_(1.0)
    outputs = []
    for number, call in enumerate(case.calls):
        kind = stray.kind if stray and stray.call == number else None
        slip = stray.choice % 6 if kind == "control flow" else None
        if kind == "input":
            bases[stray.choice % len(bases)].detach().add_(0.5)
        if kind == "buffer":
            (model.scale.data if stray.choice % 2 else model.scale)[stray.choice % 40 :].add_(0.5)
        args = [
            eval(expression, {"b": twins if slip in (2, 3, 4, 5) else bases, "torch": torch}) for expression in call
        ]
        for _ in range({0: 0, 1: 2}.get(slip, 1)):  # A call is left out, is made twice, or takes other tensors.
            outputs += run(*args)
    losses = [tensor.sin().sum() for tensor in [*outputs, *bases] if tensor.requires_grad]
    if losses:
        if stray and stray.kind == "gradient":
            losses[stray.choice % len(losses)] *= 1.5
        sum(losses).backward()
    trained = itertools.compress(leaves, case.needs_grad)
    gradients = [torch.zeros(t.shape, dtype=t.dtype) if t.grad is None else t.grad for t in trained]
    return whole([outputs, bases, gradients])


def reference(case, stray):
    model = WithBuffer(programs.define(case, programs.NoMarks, None))
    return observe(case, model, model, stray)


def is_defined(case, stray):
    try:
        reference(case, None)
        reference(case, stray)
        with programs.RejectsUndefined():
            reference(case, stray)
    except RuntimeError:
        return False
    return True


def check(case, stray):
    """Runs on every rank."""
    mesh = device_mesh(case.mesh, "cpu")
    world, own = world_for(mesh, torch.device("cpu")), stray if dist.get_rank() == stray.rank else None

    def place(number, tensor):
        return tensor if case.specs[number] is None else fxshard.mark_sharding(tensor, mesh, case.specs[number])

    run = model = WithBuffer(programs.define(case, fxshard, mesh))
    if case.mode != "eager":
        options = {"mesh": mesh, "fuse": case.fuse, "solver": case.mode, "seed": case.seed}
        run = torch.compile(model, backend="fxshard", options=options)
    try:
        for _ in range(WARM_UPS):
            actual = observe(case, model, run, None, place)
    except (torch._dynamo.exc.InternalTorchDynamoError, AssertionError) as error:
        if "from user code" not in str(error) or not programs.fails_in_dynamo_alone(case):
            raise
        return
    ledger_of(world).settle()  # So far nothing may seem to have strayed.
    torch.testing.assert_close(actual, reference(case, None), rtol=1e-7, atol=1e-7, equal_nan=True)
    try:
        actual = observe(case, model, run, own, place)
        ledger_of(world).settle()  # As the exit would.
    except fxshard.ShardingError:
        with contextlib.suppress(fxshard.ShardingError):
            ledger_of(world).settle()
        raise Noticed(OUT_OF_STEP if world.watchdog.has_failed else "") from None
    torch.testing.assert_close(actual, reference(case, own), rtol=1e-7, atol=1e-7, equal_nan=True)


class Noticed(Exception):
    pass


def run(pool, case, stray):
    """How it has ended. Fails if a result is wrong, or a rank hangs or crashes."""
    key = (torch.Size(case.mesh).numel(), "gloo", "cpu")
    ranks = pool.groups[key] = pool.groups.get(key) or Ranks(*key)
    problems = ranks.run(__name__, "check", {"case": case, "stray": stray}, seconds=120)
    endings = set()
    for rank, problem in problems.items():
        if problem == "the process died":  # A rank that is inside a collective logs the error, and exits with 1.
            ranks.processes[rank].join(5)
            endings.add(OUT_OF_STEP if ranks.processes[rank].exitcode == 1 else "crashed")
        else:
            kind, _, message = problem.strip().splitlines()[-1].partition(": ")
            endings.add(message if kind.endswith("Noticed") else "failed")
    if endings - {""} or 0 < len(problems) < key[0]:
        pool.groups.pop(key).close(kill=True)
    if endings - {"", OUT_OF_STEP} or 0 < len(problems) < key[0]:
        pytest.fail("\n".join(f"rank {rank}: {problem}" for rank, problem in problems.items()), pytrace=False)
    return "fxshard's error" if problems else "eager's result"
