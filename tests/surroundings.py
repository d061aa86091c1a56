"""What may go on around the calls of a random program. Eager gets the same surroundings."""

import contextlib
import copy
import dataclasses
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import fxshard
from tests.support import whole

KINDS = (
    "no grad", "inference mode", "thread", "fork", "tensor hook", "module hook", "attribute", "negative view",
    "conjugate view", "subclass", "order of modules",
)  # fmt: skip


def surrounded(case):
    generator = random.Random(f"{case.seed} {case.source}")
    kinds = frozenset(generator.sample(KINDS, generator.randint(1, 3)))
    specs = (None,) * len(case.specs) if "subclass" in kinds else case.specs  # A sharded tensor has a class already.
    return dataclasses.replace(case, surroundings=kinds, specs=specs)


class Hooked(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, torch.nn.Identity()

    def forward(self, *args):
        return [*self.function(*args), self.gate(args[0].detach().sum())]


@torch.utils.hooks.unserializable_hook
def flipped(gradient):
    return gradient if gradient is None else gradient.flip(0) * 2


class Tagged(torch.Tensor):
    pass


class Surroundings:
    def __init__(self, kinds, program, leaves, bases):
        self.kinds, self.program, self.bases = kinds, program, bases
        for number, leaf in enumerate(leaves):
            if "tensor hook" in kinds and leaf.requires_grad:
                leaf.register_hook(flipped)
            if "attribute" in kinds:
                leaf.tag = torch.tensor(number)
        self.leaves = leaves

    def disguised(self, argument):
        if "negative view" in self.kinds:
            argument = torch._neg_view(argument)
        return argument.as_subclass(Tagged) if "subclass" in self.kinds else argument

    def call(self, run, args):
        def in_modes():
            with contextlib.ExitStack() as stack:
                if "no grad" in self.kinds:
                    stack.enter_context(torch.no_grad())
                if "inference mode" in self.kinds:
                    stack.enter_context(torch.inference_mode())
                return run(*args)

        if "thread" in self.kinds:
            with ThreadPoolExecutor(1) as thread:
                results = thread.submit(in_modes).result()
        else:
            results = in_modes()
        if "module hook" in self.kinds:
            self.program.gate.register_forward_hook(lambda module, args, output: output + 1)
        if "fork" in self.kinds and dist.is_initialized():
            self._read_in_fork()
        return results

    def _read_in_fork(self):
        """The child gets the right values or fxshard's error, and the ranks stay in step."""
        expected = whole(self.bases[0]).tolist()
        if not (child := os.fork()):
            status = 1
            try:
                status = int(repr(self.bases[0].detach().tolist()) != repr(expected))
            except fxshard.ShardingError:
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0, "a forked process read wrong values"

    def afterwards(self):
        seen = {}
        if "attribute" in self.kinds:
            twins = [
                twin for leaf in self.leaves for twin in (leaf, copy.deepcopy(leaf), pickle.loads(pickle.dumps(leaf)))
            ]
            seen["tags"] = [(twin.tag, whole(twin)) for twin in twins]
        for base in self.bases if "conjugate view" in self.kinds else ():
            if base.numel() % 2 == 0:
                conjugate = torch.view_as_complex(base.detach().view(-1, 2)).conj()
                conjugate[::2].mul_(0.5j)
                conjugate.imag.add_(1)
                seen[f"conjugate {len(seen)}"] = whole([conjugate * 1j, base])
        if "order of modules" in self.kinds:
            seen["heads"] = self._visit_heads()
        return seen

    def _visit_heads(self):
        """As a loop over a set does, each rank takes another order."""
        with torch.inference_mode(False):
            heads = torch.nn.ModuleDict({name: torch.nn.PReLU(init=ord(name) / 100).double() for name in "abc"})
        turn = dist.get_rank() % 3 if dist.is_initialized() else 0
        order, x = list("abc"[turn:] + "abc"[:turn]), whole(self.bases[0])

        def visit(x):
            return {name: heads[name](x) for name in order}

        is_compiled = hasattr(self.program, "_torchdynamo_orig_callable")
        visit = torch.compile(visit, backend="fxshard", options={"fuse": False}) if is_compiled else visit
        return visit(x), whole(dict(heads.state_dict()))
