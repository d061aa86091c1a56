"""Names for a graph's arguments that users recognise."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fxshard._torch.dynamo import outermost_module
from fxshard._torch.subclasses import with_parts
from fxshard.formats.layout_table import dtype_name

Names = Callable[[], Sequence[str]]  # Finding them walks the model, so it waits until one is needed.


def plain_name(path: str) -> str:
    """Returns a module path without what `torch.compile`'s wrappers add."""
    return path.replace("_orig_mod.", "")


def module_paths() -> dict[int, str]:
    """Returns the path of each parameter and buffer of the model that is being called, by the tensor's id."""
    module = outermost_module()
    state = itertools.chain(module.named_parameters(), module.named_buffers()) if module is not None else ()
    return {id(tensor): plain_name(path) for path, tensor in with_parts(state)}


def describe_parameters(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, str]:
    """Returns the dtype and shape of each parameter, by which a saved plan recognises its model."""
    return {plain_name(name): f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for name, tensor in named}


def argument_names(sources: Sequence[str], args: Sequence[Any]) -> list[str]:
    """Returns module paths for parameters and buffers, and the expressions that reach anything else."""
    # After a graph break inside a submodule, Dynamo's expressions start from that submodule.
    paths = module_paths()
    return [paths.get(id(arg)) or _from_source(source) for source, arg in zip(sources, args, strict=True)]


def _from_source(source: str) -> str:
    path = re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", source)
    if path and (end := re.search(r"\._(?:parameters|buffers)\['[^']*'\]((?:\.\w+)*)$", source)):
        return ".".join(path) + end[1]
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", re.sub(r"\._modules\['([^']*)'\]", r".\1", source))
