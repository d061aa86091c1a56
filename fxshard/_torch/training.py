"""The private parts of optimizers and process groups."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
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


def take_from_next_step(optimizer: Any, take: Callable[[dict[str, Any]], Sequence[torch.Tensor]]) -> None:
    """Calls `take` with each group once the closure has run. The optimizer skips the parameters that it returns."""
    fill_rest = optimizer._init_group

    def fill(group: dict[str, Any], *lists: Any) -> Any:
        parameters = group["params"]
        taken = set(map(id, take(group) if TracingContext.try_get() is None else ()))
        group["params"] = [parameter for parameter in parameters if id(parameter) not in taken]
        try:
            return fill_rest(group, *lists)
        finally:
            group["params"] = parameters
            if group is optimizer.param_groups[-1]:
                vars(optimizer).pop("_init_group", None)

    optimizer._init_group = fill


def step_apart(optimizer: Any, group: dict[str, Any], parameter: torch.Tensor, state: dict[str, Any]) -> None:
    """Steps one parameter with its `state`, by the code and settings of one of torch's optimizers, without hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "_init_group"})
    twin.param_groups, twin.state = [{**group, "params": [parameter]}], {parameter: state}
    type(optimizer).step.__wrapped__(twin)


def orthogonalise(update: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Orthogonalises an update as Muon does with the settings of `group`."""
    iterate = importlib.import_module("torch.optim._muon")._zeropower_via_newtonschulz
    return iterate(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_rate(rate: float, group: dict[str, Any], shape: tuple[int, ...]) -> float:
    return importlib.import_module("torch.optim._muon")._adjust_lr(rate, group["adjust_lr_fn"], torch.Size(shape))
