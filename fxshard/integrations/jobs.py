"""Builds the job that `fxshard plan` describes from a Hugging Face config, with the libraries that its user would."""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fxshard.capture.quantizing import quantize_on_meta
from fxshard.capture.stand_ins import model_from_config, read_config
from fxshard.errors import UsageError


class Precision(NamedTuple):
    weights: torch.dtype
    products: torch.dtype


PRECISIONS = {
    "fp32": Precision(torch.float32, torch.float32),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp16": Precision(torch.float16, torch.float16),
    "bf16-mixed": Precision(torch.float32, torch.bfloat16),
    "fp16-mixed": Precision(torch.float32, torch.float16),
    **dict.fromkeys(("float8", "nf4", "int8"), Precision(torch.bfloat16, torch.bfloat16)),
}


@dataclass(frozen=True)
class Recipe:
    batch: int
    sequence: int
    precision: str
    dtype: torch.dtype | None  # Of the weights, in place of the precision's.
    lora_rank: int | None
    checkpoints: bool
    decodes: bool
    trains: bool

    @property
    def tokens(self) -> int:
        return self.batch * (1 if self.decodes else self.sequence)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Planning traces on the CPU, whatever its tensors stand in for."""
        weights, products = PRECISIONS[self.precision]
        is_mixed = (self.dtype or weights) != products and products.itemsize == 2
        return torch.autocast("cpu", products) if is_mixed else contextlib.nullcontext()


def language_job(name: str, recipe: Recipe) -> tuple[Any, tuple[()], dict[str, Any]]:
    """Returns a model on the meta device, its args and its kwargs."""
    dtype = recipe.dtype or PRECISIONS[recipe.precision].weights
    try:
        model: Any = model_from_config(read_config(name), dtype)
    except (ImportError, OSError, ValueError) as error:
        remedy = "Name a model that the installed transformers knows, or FILE.py:FUNCTION."
        raise UsageError(f"cannot build {name!r}: {str(error).splitlines()[0]} {remedy}") from error
    if model.main_input_name != "input_ids":
        raise UsageError(f"{name!r} does not take tokens. Give its arguments through FILE.py:FUNCTION.")
    try:
        with torch.device("meta"):
            arguments = _decoding(model, recipe) if recipe.decodes else _whole_sequences(recipe)
            return _adapted(model, recipe), (), arguments
    except ValueError as error:
        raise UsageError(f"cannot plan this job for {name!r}: {str(error).splitlines()[0]}") from error


def _library(name: str, flag: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"{flag} needs the package {name.partition('.')[0]}. Install it.") from error


def _whole_sequences(recipe: Recipe) -> dict[str, Any]:
    tokens = torch.empty(recipe.batch, recipe.sequence, dtype=torch.int64)
    return {"input_ids": tokens, "use_cache": False, **({"labels": tokens.clone()} if recipe.trains else {})}


def _decoding(model: Any, recipe: Recipe) -> dict[str, Any]:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise UsageError("--decode is for causal language models. Give other jobs through FILE.py:FUNCTION.")
    config = model.config.get_text_config()
    cache = importlib.import_module("transformers").StaticCache(config, max_cache_len=recipe.sequence)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache.early_initialization(recipe.batch, heads, width, model.dtype, "meta")
    tokens = torch.empty(recipe.batch, 1, dtype=torch.int64)
    return {"input_ids": tokens, "past_key_values": cache, "use_cache": True}


def _adapted(model: Any, recipe: Recipe) -> Any:
    flag = f"--precision {recipe.precision}"
    if recipe.precision in ("nf4", "int8"):
        _library("bitsandbytes", flag)
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": model.dtype}
        settings = {"load_in_4bit": True, **nf4} if recipe.precision == "nf4" else {"load_in_8bit": True}
        quantize_on_meta(model, importlib.import_module("transformers").BitsAndBytesConfig(**settings))
    if recipe.trains and getattr(model, "is_quantized", False) and not recipe.lora_rank:
        raise UsageError("quantized weights cannot be trained. Add --lora, --inference or --decode.")
    if recipe.precision == "float8":  # As torchtitan does, it leaves the head alone.
        head = model.get_output_embeddings()
        convert = _library("torchao.float8", flag).convert_to_float8_training
        convert(model, module_filter_fn=lambda layer, _: layer is not head)
    if recipe.checkpoints:
        model.gradient_checkpointing_enable()
    if recipe.lora_rank:
        peft = _library("peft", "--lora")
        model = peft.get_peft_model(model, peft.LoraConfig(r=recipe.lora_rank, target_modules="all-linear"))
    return model.train(recipe.trains)
