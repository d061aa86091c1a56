"""Hooks in the parts of torch and Triton that would refuse a tensor subclass, or read its memory without asking it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from fxshard._torch.dynamo import never_compiled
from fxshard.hooks.patching import replace, wrap
from fxshard.job import on_close


def allow_foreach(cls: type) -> None:
    """Lets optimizers and `clip_grad_norm_` use their `foreach` forms on a tensor subclass, as DTensor does."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        if cls not in (supported := importlib.import_module(module)._foreach_supported_types):
            supported.append(cls)
            on_close(functools.partial(supported.remove, cls), f"{module}._foreach_supported_types")


def convert_through_data(cls: type) -> None:
    """Keeps `Module.to` and parametrizations from swapping instances of `cls`, which Dynamo's references forbid."""
    for name in ("torch.nn.modules.module", "torch.nn.utils.parametrize"):
        wrap(importlib.import_module(name), "is_traceable_wrapper_subclass", functools.partial(_is_other, cls))


def _is_other(cls: type, is_subclass: Callable[[Any], bool], tensor: Any) -> bool:
    return not isinstance(tensor, cls) and is_subclass(tensor)


def hide_gradients_from_tracing(cls: type) -> None:
    """Keeps Dynamo from making a fake of a plain tensor's gradient that is a `cls`, on which it would fail."""

    def gradient_of(original: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
        gradient = original(tensor)
        return None if isinstance(gradient, cls) and not isinstance(tensor, cls) else gradient

    wrap(importlib.import_module("torch._subclasses.meta_utils"), "safe_grad", gradient_of)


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

    for module in (importlib.import_module("torch.distributed.checkpoint.state_dict"), utilities):
        replace(module, "_gather_state_dict", gathering)


def handle_higher_order_ops(cls: type, handler: Callable[..., Any]) -> None:
    """Registers `handler` with every higher-order op, each of which would otherwise refuse a tensor subclass."""
    for op in torch._ops._higher_order_ops.values():
        op.python_key_table.setdefault(cls, functools.partial(handler, op))
        on_close(functools.partial(op.python_key_table.pop, cls), f"torch.ops.higher_order.{op.name()}")


def allow_split_points() -> None:
    """Lets `tensor_split` take a tensor subclass as its indices.

    Its C++ form reads their memory before any subclass is asked. Its Python form calls `item`.
    """
    op: Any = torch.ops.aten.tensor_split.tensor_indices_or_sections

    def split(tensor: torch.Tensor, points: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
        if type(points) is torch.Tensor:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, points, dim)
        return op.decompose(tensor, points, dim)

    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(op, split, key)
    on_close(library._destroy, "torch.ops.aten.tensor_split")


def around_data_assignment(cls: type, assign: Callable[[torch.Tensor, Any], None]) -> None:
    """Calls `assign` where any other tensor's `.data` is set to a `cls`, which would leave it without memory."""
    original = inspect.getattr_static(torch.Tensor, "data")

    def set_data(tensor: torch.Tensor, value: Any) -> None:
        (assign if isinstance(value, cls) and not isinstance(tensor, cls) else original.__set__)(tensor, value)

    replace(torch.Tensor, "data", property(original.__get__, set_data))


def before_data_access(notify: Callable[[torch.Tensor], None]) -> None:
    """Calls `notify` before any tensor's `.data` is read or set, since a write through that raises no version."""
    original = inspect.getattr_static(torch.Tensor, "data")

    @never_compiled
    def get_data(tensor: torch.Tensor) -> torch.Tensor:
        notify(tensor)
        return original.__get__(tensor)

    @never_compiled
    def set_data(tensor: torch.Tensor, value: Any) -> None:
        notify(tensor)
        original.__set__(tensor, value)

    replace(torch.Tensor, "data", property(get_data, set_data))


def around_launches(around: Callable[..., Any]) -> None:
    """Makes `kernel[grid](...)` call `around(launch, ...)`. Triton reads addresses, and asks no tensor subclass."""
    if (jit := sys.modules.get("triton.runtime.jit")) is not None:  # Torch imports it if it is installed.
        wrap(jit.KernelInterface, "__getitem__", lambda with_grid, *args: functools.partial(around, with_grid(*args)))


def before_optimizer_steps(hook: Callable[..., None]) -> None:
    """Calls `hook` before the step of every optimizer, through torch's own extension point."""
    on_close(register_optimizer_step_pre_hook(hook).remove, "torch.optim.Optimizer.step")


def after_optimizer_steps(hook: Callable[..., None]) -> None:
    on_close(register_optimizer_step_post_hook(hook).remove, "torch.optim.Optimizer.step")


@contextlib.contextmanager
def around_optimizer_steps(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Calls the two outside all other global hooks of an optimizer's step, while the context is open."""
    with register_optimizer_step_pre_hook(before) as first, register_optimizer_step_post_hook(after):
        first.hooks_dict_ref().move_to_end(first.id, last=False)  # type: ignore[union-attr]
        yield
