"""Sets Dynamo up to trace for fxshard, for live calls and ahead of a job alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fxshard._torch.compiling import dynamo_settings
from fxshard.capture.recurrent import RECURRENT
from fxshard.capture.subclasses import prepare
from fxshard.hooks.dynamo import backward_reads, caches, checkpoints, frames, inputs
from fxshard.job import per_job


@per_job
def hook_dynamo() -> None:
    checkpoints.trace_checkpoints_exactly()
    caches.ask_caches()
    backward_reads.note_backward_reads()
    frames.compile_containers()
    frames.call_instead(RECURRENT)
    inputs.before_tracing(prepare)


@contextlib.contextmanager
def tracing_for_fxshard() -> Iterator[None]:
    hook_dynamo()
    with dynamo_settings():
        yield
