"""Notices when a compiled model runs largely outside compiled graphs, where nothing is planned, and says why."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fxshard._torch.compiling import is_recompile_limit, refusals, traced_frames
from fxshard._torch.subclasses import inner_tensors
from fxshard.capture.names import plain_name
from fxshard.distributed.launch import job_size
from fxshard.distributed.naming import user_line
from fxshard.errors import ShardingError
from fxshard.tensor.state import has_reached_graph, is_opened

_log = logging.getLogger("fxshard")
_FIRST_CALLS = 3
_LARGE_SHARE = 0.2


class Coverage:
    """Of one `torch.compile` callable."""

    graph_calls = 0  # Of all callables, since Dynamo lends one's graphs to another.

    def __init__(self, model: Callable[[], torch.nn.Module | None], is_strict: bool) -> None:
        self._model, self._is_strict, self._has_spoken = model, is_strict, False
        self._calls, self._idle_calls, self._is_broken_up = 0, 0, False
        self._causes: list[str] = []

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        frames, graph_calls, before = traced_frames(), Coverage.graph_calls, refusals()
        yield
        if self._has_spoken:
            return
        if traced_frames() != frames:
            self._causes += [cause for cause, count in refusals().items() if count > before.get(cause, 0)]
        graph_calls = Coverage.graph_calls - graph_calls
        self._calls, self._idle_calls = self._calls + 1, self._idle_calls + (not graph_calls)
        self._is_broken_up |= graph_calls != 1
        if self._causes and any(map(is_recompile_limit, self._causes)):
            self._report(
                "calls like this one run uncompiled, because Dynamo has reached its limit of recompiles. Find what "
                "keeps changing with TORCH_LOGS=recompiles, or raise torch._dynamo.config.recompile_limit"
            )
        elif self._calls == _FIRST_CALLS:
            self._review()

    def _review(self) -> None:
        model = self._model()
        named = () if model is None else model.named_parameters()
        parameters = {name: max(inner_tensors(p).values(), key=torch.numel, default=p) for name, p in named}
        whole = {name: p for name, p in parameters.items() if not has_reached_graph(p) and not isinstance(p, DTensor)}
        unplanned = {name: p for name, p in parameters.items() if is_opened(p)}
        total = max(1, sum(p.nbytes for p in parameters.values()))
        missed, fate = whole, "stay whole on every rank"
        if sum(p.nbytes for p in whole.values()) < _LARGE_SHARE * total:
            missed, fate = unplanned, "are split op by op, which is slower than a plan"
        share = sum(p.nbytes for p in missed.values()) / total
        # A model that is one graph may have parts that these calls do not use at all.
        is_in_use = self._causes or self._is_broken_up or any(p.grad is not None for p in missed.values())
        if share >= _LARGE_SHARE and is_in_use:
            largest = max(missed, key=lambda name: missed[name].nbytes)
            assert model is not None
            kind = type(model.get_submodule(largest.rpartition(".")[0])).__name__
            self._report(
                f"{share:.0%} of the model's parameters, such as {plain_name(largest)} ({kind}), never reached a "
                f"compiled graph, and {fate}. {self._cause()}"
            )
        elif self._idle_calls == _FIRST_CALLS and self._causes:
            self._report(f"nothing in this call was compiled, so every rank does all of the work. {self._cause()}")

    def _cause(self) -> str:
        causes = list(dict.fromkeys(cause.strip().splitlines()[0].rstrip(".") for cause in self._causes))
        said = f"Dynamo stopped at: {'; '.join(causes[:3])}. " if causes else ""
        return f"{said}TORCH_LOGS=graph_breaks shows where it leaves code uncompiled"

    def _report(self, fault: str) -> None:
        if job_size() > 1 and self._is_strict:
            self._causes = []
            raise ShardingError(f"strict: {user_line()}: {fault}.")
        if job_size() > 1 and not self._has_spoken and not (dist.is_initialized() and dist.get_rank()):
            _log.warning("%s: %s.", user_line(), fault)
        self._has_spoken = True

    @contextlib.contextmanager
    def method(self, model: torch.nn.Module, name: str) -> Iterator[None]:
        """Surrounds a method that the compiled module passes on to the original one, and warns if it ran uncompiled."""
        forwards, graph_calls = list[None](), Coverage.graph_calls
        with model.register_forward_pre_hook(lambda *_: forwards.append(None)):
            yield
        if forwards and Coverage.graph_calls == graph_calls:
            self._report(
                f"torch.compile(model).{name}() runs the model uncompiled, since it calls the original one. Compile "
                "the model in place, with model.compile(backend='fxshard')"
            )
