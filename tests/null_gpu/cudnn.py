"""cuDNN cannot start without a device, so each op that calls it only allocates what its shape function gives."""

import functools

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
SHAPES_ONLY = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
    aten.convolution.default,
    aten.convolution_backward.default,
)
_LIBRARY = torch.library.Library("aten", "IMPL")


def allocate_results(op, *args, **kwargs):
    def alike(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    if op == SHAPES_ONLY[0] and any(args[5:6] or [kwargs.get("dropout_p")]):
        torch.rand(1, device=args[0].device)  # Its dropout advances the generator.
    with FakeTensorMode():  # Unlike the meta device, it knows which memory format cuDNN would choose.
        args, kwargs = tree_map_only(torch.Tensor, alike, (args, kwargs))
        results = op(*args, **kwargs)
    return tree_map_only(torch.Tensor, alike, results)


def _decomposed(op, *args):
    return torch._decomp.decomposition_table[op](*args)


def install():
    for op in SHAPES_ONLY:
        _LIBRARY.impl(op, functools.partial(allocate_results, op), "CUDA")
    for op in (aten.cudnn_batch_norm.default, aten.cudnn_batch_norm_backward.default):
        _LIBRARY.impl(op, functools.partial(_decomposed, op), "CUDA")
