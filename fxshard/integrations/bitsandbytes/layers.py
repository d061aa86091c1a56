"""Takes over the 4-bit and 8-bit layers of a model that is traced.

Their weights are `Parameter` subclasses with scales hung on them, which their `forward` repacks and reassigns. A layer
that is taken over has a plain parameter with the same attributes, which can be sharded in place as any other, and a
`forward` that only computes.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable
from typing import Any, cast

import bitsandbytes.functional as library
import torch
from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit

from fxshard._torch.tracing import FakeTensor
from fxshard.distributed.storage import Wrapper
from fxshard.errors import UsageError
from fxshard.hooks.patching import wrap
from fxshard.integrations.bitsandbytes.products import dequantized_4bit, kernels, linear_4bit, linear_8bit
from fxshard.job import on_close, per_job
from fxshard.tensor.swap import unshard_in_place

NESTED_BLOCK = 256


def attached_parts(weight: Any) -> dict[str, torch.Tensor]:
    """Returns the scales and tables of a weight, under the names that its checkpoints give them."""
    if torch.is_tensor(scales := vars(weight).get("SCB")):
        return {"SCB": scales}
    if not isinstance(state := vars(weight).get("quant_state"), library.QuantState):
        return {}
    parts = {"absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        parts |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code}
        parts["nested_offset"] = state.offset
    return parts


def take_over(layer: Any) -> None:
    """Takes a layer over if its weight is quantized and frozen, or on the meta device and still to be quantized."""
    if not isinstance(layer, Linear4bit | Linear8bitLt) or not _is_frozen(layer):
        return
    _hook_layers()
    if not _is_quantized(layer):
        if not (layer.weight.is_meta or isinstance(layer.weight, FakeTensor)):
            return
        _quantize_without_data(layer)
    _attach_state(layer)
    if isinstance(layer.weight, Params4bit | Int8Params):
        cast(Any, layer.weight).__class__ = torch.nn.Parameter
        on_close(functools.partial(_give_back_if_whole, weakref.ref(layer)))
    if (dtype := getattr(layer, "compute_dtype", None)) and layer.bias is not None and layer.bias.dtype != dtype:
        layer.bias.data = layer.bias.data.to(dtype)  # As the library's first call does.


def _is_frozen(layer: Any) -> bool:
    if isinstance(layer, Linear8bitLt):
        return not layer.state.has_fp16_weights
    return not getattr(vars(layer.weight).get("quant_state"), "packing_format_for_cpu", False)


def _is_quantized(layer: Any) -> bool:
    if isinstance(layer, Linear8bitLt):
        return layer.weight.dtype == torch.int8
    return vars(layer.weight).get("quant_state") is not None or layer.quant_state is not None


def _attach_state(layer: Any) -> None:
    """Makes the weight and its layer refer to the same scales. A copy of a plain parameter has lost its attributes."""
    weight = layer.weight
    if isinstance(layer, Linear8bitLt):
        scales = layer.state.SCB if vars(weight).get("SCB") is None else weight.SCB
        vars(weight).update(CB=None, SCB=scales, has_fp16_weights=False)
        layer.state.CB, layer.state.SCB = weight, scales
        return
    state = layer.quant_state = vars(weight).get("quant_state") or layer.quant_state
    vars(weight).update(quant_state=state, module=layer, bnb_quantized=True, quant_storage=weight.dtype)
    vars(weight).update(blocksize=state.blocksize, compress_statistics=state.nested, quant_type=state.quant_type)


def _quantize_without_data(layer: Any) -> None:
    """Gives a layer tensors of the shapes that quantizing makes. The library leaves one on the meta device as it is."""
    weight = layer.weight

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=weight.device)

    if isinstance(layer, Linear8bitLt):
        codes, layer.state.SCB = empty(*weight.shape, dtype=torch.int8), empty(weight.shape[0])
        layer.unquantized_dtype = weight.dtype
    else:
        codes = empty(math.ceil(weight.numel() / 2 / weight.quant_storage.itemsize), 1, dtype=weight.quant_storage)
        blocks = math.ceil(weight.numel() / weight.blocksize)
        scales, nested = empty(blocks), {}
        if weight.compress_statistics:
            outer = empty(math.ceil(blocks / NESTED_BLOCK))
            state2 = library.QuantState(outer, code=empty(256), blocksize=NESTED_BLOCK, dtype=torch.float32)
            offset = torch.zeros((), device="cpu")  # The layer's state dict reads its value.
            scales, nested = empty(blocks, dtype=torch.uint8), {"offset": offset, "state2": state2}
        form = (weight.shape, empty(16), weight.blocksize, weight.quant_type, weight.dtype)
        layer.quant_state = library.QuantState(scales, *form, **nested)
    layer.weight = torch.nn.Parameter(codes, requires_grad=False)


def _is_taken_over(layer: Any) -> bool:
    return not isinstance(layer.weight, (Params4bit, Int8Params))


def give_back(layer: Any) -> None:
    """Makes a layer's weight the library's own again, and so whole. Every rank must call it."""
    for tensor in (layer.weight, *attached_parts(layer.weight).values()):
        if isinstance(tensor, Wrapper):
            unshard_in_place(tensor)
    layer.weight.__class__ = Params4bit if isinstance(layer, Linear4bit) else Int8Params
    if isinstance(layer, Linear8bitLt):
        vars(layer.weight)["CB"], layer.state.CB, layer.state.SCB = layer.weight.data, None, None


def _give_back_if_whole(reference: Callable[[], Any]) -> None:
    if (layer := reference()) is None or type(layer.weight) is not torch.nn.Parameter:
        return
    if not any(isinstance(part, Wrapper) for part in attached_parts(layer.weight).values()):
        give_back(layer)


def _scales(state: Any) -> torch.Tensor:
    if not state.nested:
        return state.absmax
    outer = state.state2
    return (
        kernels.dequantize_blockwise.default(state.absmax, outer.absmax, outer.code, outer.blocksize, outer.dtype)
        + state.offset
    )


def _form(weight: Any) -> tuple[Any, ...]:
    state = weight.quant_state
    if weight.dtype != weight.quant_storage:
        raise UsageError(
            f"a 4-bit weight whose codes are stored as {weight.quant_storage} has been converted to {weight.dtype}, "
            "which ruins them. Convert the model's other weights before it is first compiled or materialized."
        )
    return tuple(state.shape), state.blocksize, state.quant_type


def _forward_4bit(original: Callable[..., Any], layer: Any, x: torch.Tensor) -> torch.Tensor:
    if not _is_taken_over(layer):
        return original(layer, x)
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    weight, state, dtype = layer.weight, layer.weight.quant_state, layer.compute_dtype or x.dtype
    is_repacked = (
        x.device.type == "cpu" and layer.support_avx512bf16_for_cpu and not (layer.training or x.requires_grad)
    )
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return linear_4bit(x.to(dtype), weight, _scales(state), bias, _form(weight), state.dtype, is_repacked).to(x.dtype)


def _forward_8bit(original: Callable[..., Any], layer: Any, x: torch.Tensor) -> torch.Tensor:
    if not _is_taken_over(layer) or layer.state.has_fp16_weights:
        return original(layer, x)
    threshold = None if layer.training and x.device.type == "cpu" else layer.state.threshold
    return linear_8bit(
        x, layer.weight, layer.weight.SCB, None if layer.bias is None else layer.bias.to(x.dtype), threshold
    )


def _apply(original: Callable[..., Any], layer: Any, convert: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Converts a layer's tensors. Only the library's own parameter takes its scales along to another device."""
    probe = torch.empty(0, dtype=torch.uint8, device=layer.weight.device)
    if _is_taken_over(layer) and attached_parts(layer.weight) and convert(probe).device != probe.device:
        give_back(layer)
    return original(layer, convert, *args, **kwargs)


def _set_state(original: Callable[..., Any], layer: Any, state: dict[str, Any]) -> None:
    original(layer, state)
    if "weight" in layer._parameters and _is_taken_over(layer) and _is_quantized(layer):
        _attach_state(layer)


def _kind(weight: Any) -> str | bool:
    """Returns "4bit" or "8bit" for a weight that has been taken over, and else False."""
    if isinstance(weight, (Params4bit, Int8Params)) or not isinstance(weight, torch.nn.Parameter):
        return False
    return (
        "8bit" if weight.dtype == torch.int8 and hasattr(weight, "SCB") else hasattr(weight, "quant_state") and "4bit"
    )


def _dequantize(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    """Dequantizes a weight, or a module's, for libraries that know a quantized one by the name of its class."""
    weight: Any = getattr(owner, "weight", None) if isinstance(owner, torch.nn.Module) else owner
    if not (kind := _kind(weight)):
        return original(owner, *args, **kwargs)
    if kind == "8bit":
        return weight * weight.SCB.view(-1, 1) * (1 / 127)
    return dequantized_4bit(weight, _scales(weight.quant_state), _form(weight), weight.quant_state.dtype)


_IN_OTHER_LIBRARIES: dict[str, Callable[..., Any]] = {
    "dequantize_bnb_weight": _dequantize,
    "dequantize_module_weight": _dequantize,
    "get_bnb_param_type": lambda original, weight: original(weight) or _kind(weight),
}
_wrap_once = per_job(wrap)


@per_job
def _hook_layers() -> None:
    for cls, forward in ((Linear4bit, _forward_4bit), (Linear8bitLt, _forward_8bit)):
        wrap(cls, "forward", forward)
        wrap(cls, "_apply", _apply)
        wrap(cls, "__setstate__", _set_state)
    adapt_users()


def adapt_users() -> None:
    """Wraps the functions with which PEFT and transformers dequantize, in each module that has imported them."""
    for path, module in list(sys.modules.items()):
        if path.startswith(("peft.", "transformers.integrations.bitsandbytes")):
            for name in _IN_OTHER_LIBRARIES.keys() & vars(module).keys():
                _wrap_once(module, name, _IN_OTHER_LIBRARIES[name])
