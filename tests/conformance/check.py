"""Checks that a program gives the same result under fxshard as in one eager process.

A case is `case_NAME() -> (fn, args)`. It is built anew for each run, since cloning
its arguments would lose their aliasing. Each case runs in five layouts:

    plain                    nothing is marked
    inside-0, inside-last    fn marks its float arguments on that dim before it starts
    stored-0, stored-last    every float tensor is sharded on that dim as it is created,
                             so arguments that are views are views of sharded tensors

Compared with eager: outputs, arguments and their bases afterwards, gradients, which
outputs are the arguments themselves, and what a later write to the bases shows through.
Stored tensors must still be sharded afterwards. A case with a `max_bytes` attribute may
send at most that per call and rank in stored-0, so gathering fails it.
"""

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fxshard
from tests.support import bytes_per_call

LAYOUTS = ("plain", "inside-0", "inside-last", "stored-0", "stored-last")
FACTORIES = (torch.randn, torch.rand, torch.zeros, torch.ones)


def can_split(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 0


def mark(tensor, mesh, layout):
    rest = (None,) * (tensor.dim() - 1)
    return fxshard.mark_sharding(tensor, mesh, ("x", *rest) if layout.endswith("0") else (*rest, "x"))


class Bases(TorchFunctionMode):
    """Collects the float tensors that a case creates, passing each through `prepare`."""

    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.found = prepare, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in FACTORIES and can_split(result):
            self.prepare(result)
            self.found.append(result)
        return result


def whole(value):
    if isinstance(value, fxshard.ShardedTensor):
        value = value.full_tensor()
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def observe(case, prepare=lambda tensor: None, wrap=lambda fn: fn):
    """Runs the case and returns (all that a caller can see, the case's bases)."""
    torch.manual_seed(0)
    with Bases(prepare) as bases:
        fn, args = case()
    torch.manual_seed(1)
    outputs = tree_leaves(wrap(fn)(*args))
    args = tree_leaves(args)
    tensors = [out for out in outputs if isinstance(out, torch.Tensor)]
    seen = {
        "outputs": [whole(out) for out in outputs],
        "arguments": [whole(arg) for arg in args],
        "bases": [whole(base) for base in bases.found],
        "outputs that are arguments": [out is arg for out in tensors for arg in args],
    }
    if losses := [out.sin().sum() for out in tensors if out.requires_grad]:
        sum(losses).backward()
        seen["gradients"] = [
            whole(base.grad)
            for base in bases.found + args
            if isinstance(base, torch.Tensor) and base.requires_grad and base.is_leaf
        ]
    with torch.no_grad():
        for base in bases.found:
            base.add_(1.0)
        seen["outputs after a write to the bases"] = [whole(out) for out in tensors]
    return seen, bases.found


def check(case, layout, mesh, **options):
    local_sizes = []

    def prepare(tensor):
        if layout.startswith("stored"):
            mark(tensor, mesh, layout)
            local_sizes.append(tensor.to_local().numel())

    def wrap(fn):
        def marked(*args):
            for arg in args:
                if can_split(arg):
                    mark(arg, mesh, layout)
            return fn(*args)

        chosen = marked if layout.startswith("inside") else fn
        return torch.compile(chosen, backend="fxshard", options={"mesh": mesh, **options})

    torch.compiler.reset()
    expected, _ = observe(case)
    actual, bases = observe(case, prepare, wrap)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if layout.startswith("stored"):
        assert [base.to_local().numel() for base in bases] == local_sizes, "a stored tensor changed its layout"
        held = torch.tensor(sum(local_sizes))
        dist.all_reduce(held)
        assert held == sum(base.numel() for base in bases), "stored tensors are not split across the ranks"
    if layout == "stored-0" and hasattr(case, "max_bytes"):
        with Bases(prepare):
            fn, args = case()
        sent = bytes_per_call(wrap(fn), args)
        assert sent <= case.max_bytes, f"sent {sent} bytes a call, but {case.max_bytes} are enough"
