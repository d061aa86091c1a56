"""Tensors, their memory, and trees of them."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nested._internal.nested_tensor import NestedTensor as JaggedTensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["JaggedTensor", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number that is equal for tensors that share memory, even empty, fake or wrapper ones."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def storage_ids(tensors: Iterable[torch.Tensor]) -> list[int]:
    return list(map(torch._C._storage_id, tensors))  # type: ignore[attr-defined]


def is_transformed(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor is a wrapper of `vmap`, `grad` or their like, and so has no memory."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def untransformed(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose values lie in order at `data_ptr`, with any lazy negation or conjugation applied."""
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


def lazy_signs(tensor: torch.Tensor) -> tuple[bool, bool]:
    """Returns whether a tensor is a conjugate view, and whether it is a negative view."""
    return torch._C.TensorBase.is_conj(tensor), torch._C.TensorBase.is_neg(tensor)


def set_lazy_signs(tensor: torch.Tensor, signs: tuple[bool, bool]) -> None:
    torch._C._set_conj(tensor, signs[0])
    torch._C._set_neg(tensor, signs[1])


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the indices and the values of a COO tensor, which may repeat an index."""
    return tensor._indices(), tensor._values()


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def reserve_storage_id(tensor: torch.Tensor) -> object:
    """Returns an object that keeps later storages from getting this one's id, without keeping its memory."""
    return StorageWeakRef(tensor.untyped_storage())


def write_stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns a tensor's version and the id of its storage."""
    return 0 if tensor.is_inference() else tensor._version, torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def _references(tensor: torch.Tensor) -> tuple[int, ...]:
    """Counts of what holds a tensor's memory, and of what holds its base."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)
    return holders if (base := tensor._base) is None else (*holders, base._use_count(), sys.getrefcount(base))  # type: ignore[attr-defined]


def has_live_aliases(tensor: torch.Tensor) -> bool:
    """Returns whether another tensor can reach this one's memory. A view's base counts only if it is held elsewhere."""
    with torch.inference_mode(False):
        alone = torch.empty(1) if tensor._base is None else torch.empty(1).view(1)
    return _references(tensor) != _references(alone)


def is_reachable_otherwise(tensor: torch.Tensor) -> bool:
    """Returns whether a write to its memory could come from anything but its Python object, such as a view or NumPy."""
    return has_live_aliases(tensor) or not tensor.untyped_storage().resizable()


@functools.cache
def references_to_temporary() -> int:
    """Returns what `sys.getrefcount` says, in a `__setattr__`, of a value that nothing else refers to."""
    counts = []

    class Probe:
        def __setattr__(self, name: str, value: Any) -> None:
            counts.append(sys.getrefcount(value))

    Probe().data = object()
    return counts[0]


def is_held_by_autograd(tensor: torch.Tensor) -> bool:
    """Returns whether anything but its Python object refers to the tensor, as a live autograd graph does."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def is_held_by_profiler(tensor: torch.Tensor) -> bool:
    """Returns whether a profiler that records shapes holds a weak reference to the tensor, which forbids a swap."""
    tensor.detach()  # One that is running would see the ops that prepare a swap.
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return True
    return False


def swap_tensors(first: torch.Tensor, second: torch.Tensor) -> None:
    """Exchanges what two objects are. `torch.utils.swap_tensors` refuses those that Dynamo has weak references to."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, Parameter)` true for a tensor subclass."""
    tensor._is_param = True


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Returns a module's own parameters and buffers, and the names of those buffers that a state dict leaves out."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(vars(module).get("_forward_pre_hooks", {}).values())


def pruned_name(hook: Any) -> str:
    return hook._tensor_name


def refuse_data_pointer(tensor: torch.Tensor) -> None:
    """Makes code that asks a wrapper tensor for its memory raise, where it would get a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def set_geometry(
    tensor: torch.Tensor, like: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
) -> None:
    """Points a wrapper tensor at the (empty) storage of `like`, without reaching `__torch_dispatch__`."""
    with torch.utils._mode_utils.no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(tensor, like.untyped_storage(), offset, shape, strides)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy that shares the memory of `tensor` until something asks to write to either."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Not every allocator's memory can be shared in this way.
        return tensor.new_empty(0).set_(tensor.untyped_storage().clone(), *_place_of(tensor))


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def read_only_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an alias of a copy-on-write tensor that generated code takes without a copy. It keeps nothing alive."""
    nbytes, address = tensor.untyped_storage().nbytes(), torch._C._data_address(tensor)  # type: ignore[attr-defined]
    storage = torch._C._construct_storage_from_data_pointer(address, tensor.device, nbytes)
    return tensor.new_empty(0).set_(storage, *_place_of(tensor))


def has_storage(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor has a storage, which sparse tensors and the wrappers of transforms lack."""
    return torch._C._has_storage(tensor) and not is_transformed(tensor)


def has_dtensor_calls(module: torch.fx.GraphModule) -> bool:
    """Returns whether a Dynamo graph converts between `DTensor`s and local tensors, or redistributes."""
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, torch.fx.GraphModule))
    names = (getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.nodes)
    return any(re.fullmatch(r"(prim[ _])?(to_local|from_local|redistribute|full_tensor)", str(name)) for name in names)
