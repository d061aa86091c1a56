"""Shows the objects that Dynamo is about to trace, while they can still be prepared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables.builder import VariableBuilder

from fxshard.hooks.dynamo.scope import wrap_own


def before_tracing(notify: Callable[[Any], None]) -> None:
    def build(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        notify(value)
        return original(builder, value)

    wrap_own(VariableBuilder, "_wrap", build)
