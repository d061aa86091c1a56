"""Applies CUDA's autocast to the tensors that stand in for a GPU's while `make_plan` traces, which are on the CPU."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from fxshard._torch.ambient import autocast_nesting

_log = logging.getLogger("fxshard")


def _callers_dtype() -> torch.dtype | None:
    """Returns the dtype of the `autocast("cuda")` that surrounds the call, if one does."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    if torch.cuda.is_available() or torch.is_autocast_enabled("cpu") or not autocast_nesting():
        return None
    # Without a GPU, torch switches the context off, and keeps no trace of whether it was asked to be on.
    contexts = (each for each in gc.get_objects() if issubclass(type(each), torch.autocast))
    if not any(vars(each).get("device") == "cuda" and "prev" in vars(each) for each in contexts):
        return None
    dtype = torch.get_autocast_dtype("cuda")
    _log.warning(
        'make_plan takes autocast("cuda") to be on, in %s, although torch switches it off on a machine with no GPU. To '
        "plan without autocast, call make_plan outside that context.",
        dtype,
    )
    return dtype


@contextlib.contextmanager
def cuda_autocast_on_stand_ins() -> Iterator[None]:
    """Covers the caller's context, and those that the model opens."""
    dtype, start = _callers_dtype(), torch.autocast.__init__

    @functools.wraps(start)  # Dynamo reads the signature.
    def start_on_cpu(
        context: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        start(context, device_type, dtype, *args, **kwargs)

    outer = torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext()
    with outer, mock.patch.object(torch.autocast, "__init__", start_on_cpu):
        yield
