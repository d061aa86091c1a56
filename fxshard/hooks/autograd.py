"""A hook in `torch.autograd`, which does not tell a node whose gradients the running backward was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fxshard._torch.dynamo import without_dynamo
from fxshard.hooks.patching import replace


def track_requested_inputs() -> list[Any]:
    """Returns a list that holds the `inputs` of each `grad` or `backward`, in any thread, while that runs."""
    requests: list[Any] = []
    original: Callable[..., Any] = torch.autograd._engine_run_backward

    @without_dynamo
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (inputs := list(args[3] if len(args) > 3 else kwargs.get("inputs", ()))):
            return original(outputs, *args, **kwargs)
        requests.append(inputs)
        try:
            return original(outputs, *args, **kwargs)
        finally:
            del requests[next(at for at, each in enumerate(requests) if each is inputs)]

    replace(torch.autograd, "_engine_run_backward", run_backward)
    return requests
