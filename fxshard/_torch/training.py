"""The private parts of optimizers and process groups."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._guards import TracingContext


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """Ends all of them at once, without waiting for their work."""
    torch.distributed.distributed_c10d._abort_process_group()


def timeout_seconds_of(group: Any) -> float:
    """Returns the timeout of a process group's CPU backend."""
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def wait_for_work(result: Any) -> None:
    """Waits for the result of a `c10d` op or of a functional collective."""
    for item in result if isinstance(result, list | tuple) else [result]:
        if isinstance(item, torch.ScriptObject) and (work := torch._C._distributed_c10d.Work.unbox(item)):
            work.wait()
        elif isinstance(item, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(item)


def edit_next_step(optimizer: Any, edit: Callable[[dict[str, Any], list[list[Any]]], None]) -> None:
    """Calls `edit` with each group, and the lists that torch's optimizer fills: parameters, gradients, state, steps."""

    def fill(group: dict[str, Any], *lists: Any) -> Any:
        if group is optimizer.param_groups[-1]:
            del optimizer._init_group
        result = type(optimizer)._init_group(optimizer, group, *lists)
        if TracingContext.try_get() is None:  # A step that failed leaves this in place, and Dynamo calls it too.
            edit(group, [tensors for tensors in lists if tensors])
        return result

    optimizer._init_group = fill


def orthogonalise(update: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Orthogonalises an update as Muon does with the settings of `group`."""
    iterate = importlib.import_module("torch.optim._muon")._zeropower_via_newtonschulz
    return iterate(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_rate(rate: float, group: dict[str, Any], shape: tuple[int, ...]) -> float:
    return importlib.import_module("torch.optim._muon")._adjust_lr(rate, group["adjust_lr_fn"], torch.Size(shape))
