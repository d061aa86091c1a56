"""Sets Dynamo up to trace for fxshard, for live calls and ahead of a job alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fxshard._torch.compiling import dynamo_settings
from fxshard.capture.recurrent import RECURRENT
from fxshard.hooks.tracing import call_instead, keep_traces_exact
from fxshard.job import per_job


@per_job
def hook_dynamo() -> None:
    keep_traces_exact()
    call_instead(RECURRENT)


@contextlib.contextmanager
def tracing_for_fxshard() -> Iterator[None]:
    hook_dynamo()
    with dynamo_settings():
        yield
