"""Autograd's hooks, modes and saved tensors."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo

saved_hooks_paused = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing
autograd_skipped = torch._C._AutoDispatchBelowAutograd
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
views_replayed_in_backward = torch.autograd._force_original_view_tracking
CustomFunctionNode = torch.autograd.function.BackwardCFunction


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_tangents(values: Iterable[Any]) -> bool:
    """Returns whether any of `values` is a dual tensor of forward-mode differentiation."""
    forward_ad = torch.autograd.forward_ad
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def gradient_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    """Returns the `grad_dtype` that a leaf has been given, or None if its gradient has its own dtype or any."""
    wanted = tensor.grad_dtype if tensor.is_leaf else None
    return None if wanted is tensor.dtype else wanted


def copy_gradient_dtype(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copies `grad_dtype` from one leaf to another. One that was never set keeps following the tensor's dtype."""
    if (wanted := source.grad_dtype) is not source.dtype:
        target.grad_dtype = wanted


def reattach_hooks(tensor: torch.Tensor) -> None:
    """Registers a tensor's hooks with autograd again, which has lost them in a swap."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def saved_unchecked(ctx: Any) -> list[torch.Tensor]:
    """Returns the saved tensors, even if they have been written to since."""
    return [saved.data for saved in ctx._raw_saved_tensors]


def release_saved_tensors(ctx: Any) -> None:
    """Lets each saved tensor be freed at its last use within backward, unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def lasting_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """Returns the table that `register_hook` will fill for a result. It outlives the tensor, as the hooks do."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = collections.OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return tensor._backward_hooks


@contextlib.contextmanager
def on_saving(notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` whenever autograd saves a tensor, even while Dynamo compiles and has paused such hooks."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: notify(), lambda _: torch.empty(0)):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Turns autograd on within the kernel of an op, where the dispatcher has left it behind."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluded(keys.AutogradFunctionality, False),
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def wanted_inputs(ctx: Any) -> list[int]:
    """Returns the numbers of a function's tensor inputs whose gradients the running backward needs."""

    def is_wanted(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # It is a leaf among the inputs of `autograd.grad`.
            return True

    return [number for number, (node, _) in enumerate(ctx.next_functions) if is_wanted(node)]


def has_saved_tensors_hooks() -> bool:
    """Returns whether hooks pack what autograd saves, as in `save_on_cpu` and `checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
