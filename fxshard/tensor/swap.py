"""Changes what a tensor object is, in place, so that modules and optimizers that hold it keep working."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fxshard._torch.autograd import copy_gradient_dtype, reattach_hooks
from fxshard._torch.tensors import (
    has_live_aliases,
    has_storage,
    is_held_by_autograd,
    is_held_by_profiler,
    lazy_signs,
    mark_as_parameter,
    swap_tensors,
)
from fxshard.checks.ledger import new_identity
from fxshard.distributed.naming import user_line
from fxshard.distributed.storage import Wrapper, is_root, store_of, whole
from fxshard.distributed.world import World
from fxshard.errors import ShardingError
from fxshard.hooks.subclass import around_data_assignment
from fxshard.ir.geometry import Geometry, copy_in_order
from fxshard.layout import Layout
from fxshard.tensor.foreign import foreign_obstacles
from fxshard.tensor.optimizers import under_identity_of
from fxshard.tensor.sharded import ON_FIRST_SHARDING, OWN_ATTRIBUTES, laid_out, pin_gradient


def obstacle(tensor: torch.Tensor) -> str | None:
    """Returns why swapping `tensor` would cut it off from something, and the remedy, or None."""
    if not isinstance(tensor, Wrapper) and type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"it is a {type(tensor).__name__}, which sharding would replace. Use a plain Tensor or Parameter"
    if has_live_aliases(tensor):
        return (
            "other tensors share its memory (views, or a state_dict), and would be cut off. Delete them first, "
            "or clone it"
        )
    if tensor.is_leaf and tensor.grad is not None and has_storage(tensor.grad) and has_live_aliases(tensor.grad):
        return "other tensors share its gradient's memory, such as a flat buffer, and would be cut off. Set it to None"
    if tensor.is_leaf and is_held_by_autograd(tensor):
        return (
            "a live autograd graph uses it, and would lose its gradient. Delete earlier results, such as a loss, first"
        )
    if is_held_by_profiler(tensor):
        return "a profiler that records shapes refers to it. Run a step before profiling, or delete the profile"
    return None


def obstacles(tensors: Mapping[int, torch.Tensor]) -> dict[int, str]:
    """Returns what keeps each tensor from being sharded unasked, which includes sharing memory outside torch."""
    reasons = {key: reason for key, tensor in tensors.items() if (reason := obstacle(tensor))}
    return reasons | foreign_obstacles({key: tensor for key, tensor in tensors.items() if key not in reasons})


def shard_in_place(tensor: torch.Tensor, layout: Layout, world: World, is_state: bool = False) -> None:
    _replace(
        tensor,
        lambda old: laid_out(old, layout, old.stride(), world),
        lambda grad: laid_out(grad.to_dense(), layout, tensor.stride(), world),
    )
    assert isinstance(tensor, Wrapper)
    store_of(tensor).history, store_of(tensor).is_state = new_identity(world), is_state
    store_of(tensor).is_result, store_of(tensor).was_whole = False, True
    pin_gradient(tensor)


def unshard_in_place(tensor: torch.Tensor) -> None:
    def gathered(old: torch.Tensor) -> torch.Tensor:
        return copy_in_order(whole(old), old.stride())

    _replace(tensor, gathered, gathered)


def replace_in_place(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Swaps new values into a leaf with no gradient, such as one on the meta device."""
    _replace(tensor, lambda _: new, lambda _: None)
    if isinstance(tensor, Wrapper):
        pin_gradient(tensor)


def take_sharded_data(tensor: torch.Tensor, value: Wrapper) -> None:
    """Carries out `tensor.data = value`, which makes a plain tensor a sharded one over the same store."""
    if tensor.requires_grad and not (value.is_floating_point() or value.is_complex()):
        raise RuntimeError("data set to a tensor that requires gradients must be floating point or complex dtype")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_leaf or is_held_by_autograd(tensor):
        raise ShardingError(
            f"{user_line()}: cannot make {value!r} the .data of a {type(tensor).__name__} that is a subclass, or that "
            "a view or a live autograd graph refers to. Use .data.copy_(values), or delete earlier results first."
        )
    was_gradient, tensor.grad = tensor.grad, None
    _replace(tensor, lambda _: value._alias(Geometry.of(value), lazy_signs(value)), lambda _: None)
    if was_gradient is not None and (was_gradient.shape, was_gradient.dtype) == (tensor.shape, tensor.dtype):
        tensor.grad = was_gradient
    store_of(value).is_state |= isinstance(tensor, torch.nn.Parameter)
    pin_gradient(tensor)


ON_FIRST_SHARDING.append(lambda: around_data_assignment(Wrapper, take_sharded_data))


def reshard_in_place(tensor: Wrapper, layout: Layout, world: World, is_provisional: bool = False) -> None:
    """Moves the data of a store. Its views follow, because they refer to the store and not to its memory."""
    store = store_of(tensor)
    if layout != store.layout or not store.world.matches(world):
        with torch.inference_mode(store.local.is_inference()), torch.no_grad():
            store.local = store_of(laid_out(tensor._over(store), layout, store.geometry.strides, world)).local
        store.is_borrowed = False
    store.layout, store.world, store.is_provisional, store.is_result = layout, world, is_provisional, False
    if tensor.is_leaf and (gradient := tensor.grad) is not None:
        if isinstance(gradient, Wrapper) and is_root(gradient) and store_of(gradient).world.matches(store.world):
            reshard_in_place(gradient, layout, world)
        else:
            tensor.grad = laid_out(gradient, layout, tensor.stride(), store.world)
    pin_gradient(tensor)


class _SameValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, convert: Any) -> torch.Tensor:
        return convert(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


def _replace(tensor: torch.Tensor, convert: Any, convert_gradient: Any) -> None:
    is_parameter, is_leaf = isinstance(tensor, torch.nn.Parameter), tensor.is_leaf
    # A parameter made under `inference_mode` could never be trained.
    with torch.inference_mode(tensor.is_inference()), torch.set_grad_enabled(not is_leaf):
        gradient = convert_gradient(tensor.grad) if is_leaf and tensor.grad is not None else None
        new = (
            convert(tensor).detach().requires_grad_(tensor.requires_grad)
            if is_leaf
            else _SameValues.apply(tensor, convert)
        )
        new.__dict__.update({key: item for key, item in tensor.__dict__.items() if key not in OWN_ATTRIBUTES})
        if is_parameter and isinstance(new, Wrapper):
            mark_as_parameter(new)
        elif is_parameter:
            new.__class__ = torch.nn.Parameter
        if is_leaf:
            copy_gradient_dtype(tensor, new)
        if gradient is not None and (held := tensor.grad) is not None:
            tensor.grad, gradient = None, under_identity_of(held, gradient)
        swap_tensors(tensor, new)
        if is_leaf:
            reattach_hooks(tensor)
            tensor.grad = gradient
        elif new.retains_grad:
            tensor.retain_grad()
