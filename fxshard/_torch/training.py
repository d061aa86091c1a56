"""Optimizers, state dicts and process groups, where they have no hook for a tensor subclass."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._guards import TracingContext
from torch.utils._pytree import tree_map_only


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    """Ends all of them at once, without waiting for their work."""
    torch.distributed.distributed_c10d._abort_process_group()


def around_shutdown(around: Callable[[Callable[[], None]], None]) -> None:
    """Hands `around` each group's shutdown when the default group is destroyed, for which torch has no hook."""
    group_type: Any = torch.distributed.ProcessGroup
    original = group_type.shutdown

    def shutdown(group: Any) -> None:
        if torch.distributed.group.WORLD in (sys._getframe(1).f_locals.get("pg"), None):
            around(lambda: original(group))
        else:  # Other groups may come and go.
            original(group)

    group_type.shutdown = shutdown


def timeout_seconds_of(group: Any) -> float:
    """What its CPU backend was made with."""
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def wait_for_work(result: Any) -> None:
    """For the result of a `c10d` op, which ends with its work, or of a functional collective."""
    for item in result if isinstance(result, list | tuple) else [result]:
        if isinstance(item, torch.ScriptObject) and (work := torch._C._distributed_c10d.Work.unbox(item)):
            work.wait()
        elif isinstance(item, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(item)


def allow_foreach(cls: type) -> None:
    """Lets optimizers and `clip_grad_norm_` use their `foreach` forms on a tensor subclass, as DTensor does."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        if cls not in (supported := importlib.import_module(module)._foreach_supported_types):
            supported.append(cls)


def convert_through_data(cls: type) -> None:
    """`Module.to` and parametrizations would swap a tensor subclass, which Dynamo's references forbid."""
    for name in ("torch.nn.modules.module", "torch.nn.utils.parametrize"):
        module: Any = importlib.import_module(name)
        module.is_traceable_wrapper_subclass = functools.partial(_is_other, cls, module.is_traceable_wrapper_subclass)


def _is_other(cls: type, is_subclass: Callable[[Any], bool], tensor: Any) -> bool:
    return not isinstance(tensor, cls) and is_subclass(tensor)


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
    """As Muon does with the settings of `group`."""
    iterate = importlib.import_module("torch.optim._muon")._zeropower_via_newtonschulz
    return iterate(update, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muon_rate(rate: float, group: dict[str, Any], shape: tuple[int, ...]) -> float:
    return importlib.import_module("torch.optim._muon")._adjust_lr(rate, group["adjust_lr_fn"], torch.Size(shape))


def gather_in_state_dicts(cls: type, gather: Callable[[Any], torch.Tensor]) -> None:
    """Makes `StateDictOptions(full_state_dict=True)` gather a tensor subclass, as it does DTensor. It has no hook."""
    utilities: Any = importlib.import_module("torch.distributed._state_dict_utils")
    original = utilities._gather_state_dict

    def gathering(state_dict: Any, **settings: Any) -> Any:
        ranks = settings.get("ranks_only")
        is_kept = not ranks or torch.distributed.get_rank(settings.get("pg")) in ranks

        def one(tensor: torch.Tensor) -> torch.Tensor | None:
            full = gather(tensor)
            return None if not is_kept else full.cpu() if settings.get("cpu_offload") else full

        return original(tree_map_only(cls, one, state_dict), **settings)

    for module in (utilities, sys.modules.get("torch.distributed.checkpoint.state_dict")):
        if getattr(module, "_gather_state_dict", None) is original:
            vars(module)["_gather_state_dict"] = gathering
