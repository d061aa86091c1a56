"""What the hooks in Dynamo share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo.exc import unimplemented

from fxshard._torch.dynamo import IN_OWN_CALL
from fxshard.hooks.patching import wrap


def wrap_own(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a function for the frames of callables that were compiled for fxshard."""

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if IN_OWN_CALL.get() else original(*args, **kwargs)

    wrap(owner, name, choose)


def break_graph(what: str, why: str) -> NoReturn:
    unimplemented(gb_type=what, context="", explanation=why, hints=[])
