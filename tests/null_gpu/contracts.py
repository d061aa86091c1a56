"""What the real kernels need of their arguments, beyond what ATen checks before it launches them."""

import torch
from torch.backends import cuda

aten = torch.ops.aten
VECTOR_BYTES = 16
_OF_HEADS = ("query", "key", "value", "out", "grad_out", "grad_out_")


class Breach(RuntimeError):
    pass


def _require(op, holds, what):
    if not holds:
        raise Breach(f"null GPU: {op} needs {what}.")


def _require_vectors(op, name, tensor, rows_only=True):
    """Rows, or else either rows or columns, that are contiguous and start at multiples of 16 bytes."""
    steps = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride != 1]
    is_contiguous = tensor.shape[-1] == 1 or 1 in tensor.stride()[-1 if rows_only else -2 :]
    is_aligned = not any(n * tensor.itemsize % VECTOR_BYTES for n in (tensor.storage_offset(), *steps))
    where = f"its strides are {tensor.stride()} at the offset {tensor.storage_offset()}"
    _require(op, is_contiguous and is_aligned, f"`{name}` in aligned vectors of 16 bytes, but {where}")


def _attention(op, named):
    query, key, is_backward = named["query"], named["key"], "out" in named
    # Torch pads a mask only for the kernel that it calls efficient, and hands cuDNN any.
    for name in (
        name for name in _OF_HEADS + ("attn_bias",) * ("efficient" in op.name()) if named.get(name) is not None
    ):
        if name not in ("grad_out", "grad_out_") or named[name].is_contiguous():  # ATen copies any other.
            _require_vectors(op, name, named[name])
    for name in ("query", "value"):
        _require(op, not named[name].shape[-1] * query.itemsize % VECTOR_BYTES, f"heads of whole 16 bytes in `{name}`")
    if is_backward:
        _require(op, named["logsumexp"].is_contiguous(), "a contiguous `logsumexp`")
    if (is_usable := _LIMITS.get(op.overloadpacket)) is not None:
        # Torch's own table of each kernel's limits, which are tighter for backward.
        with torch.inference_mode(False), torch.set_grad_enabled(is_backward):
            tensors = [named[name].detach() for name in ("query", "key", "value")]
            settings = (named.get("dropout_p", 0.0), named.get("is_causal", False), key.shape[1] != query.shape[1])
            params = cuda.SDPAParams(*(t.requires_grad_() if is_backward else t for t in tensors), None, *settings)
            with torch.nn.attention.sdpa_kernel(_ALL_KERNELS):
                _require(op, is_usable(params), f"other sizes than {list(query.shape)} and {list(key.shape)}")


def _product(op, named):
    """cuBLAS reads through whatever pointers it is given."""
    tensors = {name: tensor for name, tensor in named.items() if isinstance(tensor, torch.Tensor) and tensor.is_cuda}
    _require(op, len({tensor.device for tensor in tensors.values()}) <= 1, "all of its tensors on one GPU")
    for name, tensor in tensors.items():
        _require(op, not torch._C._data_address(tensor) % tensor.itemsize, f"`{name}` aligned to its elements")
        if (
            op.overloadpacket in (aten._scaled_mm, aten._grouped_mm)
            and name in ("self", "mat2")
            and tensor.itemsize < 4
        ):
            _require_vectors(op, name, tensor, rows_only=False)


_BACKENDS = torch.nn.attention.SDPBackend
_ALL_KERNELS = [_BACKENDS.FLASH_ATTENTION, _BACKENDS.CUDNN_ATTENTION, _BACKENDS.EFFICIENT_ATTENTION, _BACKENDS.MATH]
_LIMITS = {
    aten._scaled_dot_product_flash_attention: cuda.can_use_flash_attention,
    aten._scaled_dot_product_flash_attention_backward: cuda.can_use_flash_attention,
    aten._scaled_dot_product_cudnn_attention: cuda.can_use_cudnn_attention,
    aten._scaled_dot_product_cudnn_attention_backward: cuda.can_use_cudnn_attention,
    aten._scaled_dot_product_efficient_attention: None,
    aten._scaled_dot_product_efficient_attention_backward: None,
}
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten._scaled_mm, aten._grouped_mm)
_CONTRACTS = dict.fromkeys(_LIMITS, _attention) | dict.fromkeys(_PRODUCTS, _product)


def check(op, args, kwargs):
    if (contract := _CONTRACTS.get(op.overloadpacket)) is not None:
        contract(op, dict(zip((formal.name for formal in op._schema.arguments), args, strict=False)) | kwargs)
