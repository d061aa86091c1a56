"""Gives a model on the meta device the layers and shapes that it has once it is quantized."""

from __future__ import annotations

import importlib
import weakref
from typing import Any, TypeVar

import torch

from fxshard.capture.subclasses import prepare
from fxshard.errors import UsageError
from fxshard.job import per_job

_Model = TypeVar("_Model", bound=torch.nn.Module)


@per_job
def torchao_configs() -> weakref.WeakKeyDictionary[torch.nn.Module, Any]:
    """Returns how each layer was quantized, which its weight alone does not say."""
    return weakref.WeakKeyDictionary()


def quantize_on_meta(model: _Model, config: Any) -> _Model:
    """Quantizes a model on the meta device in place, for `make_plan` and `materialize`, and returns it.

    `config` is one of torchao's, for all linear layers, or the `BitsAndBytesConfig` or `TorchAoConfig` that
    `from_pretrained` would take.
    """
    if name := next((name for name, weight in model.named_parameters() if not weight.is_meta), None):
        raise UsageError(f"quantize_on_meta: {name} has values. Build the model under torch.device('meta').")
    if any(base.__name__ == "AOBaseConfig" for base in type(config).__mro__):
        _with_torchao([module for module in model.modules() if isinstance(module, torch.nn.Linear)], config)
    elif hasattr(model, "hf_quantizer") or not hasattr(model, "save_pretrained") or _method(config) is None:
        raise UsageError(
            f"quantize_on_meta: cannot apply a {type(config).__name__} to this {type(model).__name__}. Pass a config "
            "of torchao's, or one of transformers' for a model of that library that is not quantized yet."
        )
    else:
        _with_transformers(model, config)
    for module in model.modules():
        prepare(module)
    return model


def quantize_as_configured(model: Any) -> Any:
    """Applies the `quantization_config` of a Hugging Face model's config, which only `from_pretrained` reads."""
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    is_due = config is not None and hasattr(model, "save_pretrained") and not getattr(model, "is_quantized", False)
    return quantize_on_meta(model, config) if is_due and all(p.is_meta for p in model.parameters()) else model


def _method(config: Any) -> str | None:
    method = config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)
    return getattr(method, "value", method)


def _with_torchao(layers: list[torch.nn.Module], config: Any) -> None:
    if hasattr(config, "fqn_to_config"):
        raise UsageError("quantize_on_meta: FqnToConfig is not supported. Call this on each part with its own config.")
    for layer in layers:
        importlib.import_module("torchao.quantization").quantize_(layer, config, lambda *_: True)
        torchao_configs()[layer] = config


def _with_transformers(model: Any, config: Any) -> None:
    if (method := _method(config)) == "fp8":  # Its weights are scaled as they load, into ordinary layers.
        vars(model.config).pop("quantization_config", None)
        return
    if method not in ("bitsandbytes", "torchao"):
        raise UsageError(
            f"the model's quantization is {method!r}, but fxshard builds only 'bitsandbytes', 'torchao' and 'fp8'. "
            "Load it with from_pretrained, or use a checkpoint that is not quantized."
        )
    quantizer = importlib.import_module("transformers.quantizers").AutoHfQuantizer.from_config(
        config, pre_quantized=False
    )
    before = torch.get_default_dtype()
    torch.set_default_dtype(model.dtype)  # Its new layers take that.
    try:
        quantizer.preprocess_model(model, device_map=None)
    finally:
        torch.set_default_dtype(before)
    if method == "torchao":
        names = [name for name, _ in model.named_parameters() if quantizer.param_needs_quantization(model, name)]
        layers = [model.get_submodule(name.rpartition(".")[0]) for name in names]
        _with_torchao(layers, quantizer.quantization_config.get_apply_tensor_subclass())
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
